# Further keys, added with +data.KEY=VALUE, go to the constructor. If it names train, train=False must give the test set.
name: custom # your torch Dataset or DataLoader
_target_: null # module.Class, importable from the current folder
file: null # the module's path, where its name does not find it
collate: null # module.function, which makes a batch from a list of the Dataset's samples
reading: auto # once copies a Dataset although it is random or has no known end; auto is that only for runs of formats 1 and 2
test_fraction: null # the share that is held out for testing; null is 0.2, unless the constructor names train
preparation: auto # legacy reads, prepares and splits the data as runs of formats 1 and 2 did; auto is that only for them
