# Further keys, added with +data.KEY=VALUE, go to the constructor. If it names train, train=False must give the test set.
name: custom # your torch Dataset of (input, label) pairs
_target_: null # module.Class, importable from the current folder
file: null # the module's path, where its name collides with data, models, launch or experiments
test_fraction: null # the share that is held out for testing; null is 0.2, unless the constructor names train
