# Further keys, added with +data.KEY=VALUE, go to the constructor. If it names train, train=False must give the test set.
name: custom # your torch Dataset of pairs, tuples or dicts
_target_: null # module.Class, importable from the current folder
file: null # the module's path, where its name does not find it
test_fraction: null # the share that is held out for testing; null is 0.2, unless the constructor names train
preparation: auto # legacy reads, prepares and splits the data as runs of formats 1 and 2 did; auto is that only for them
