# Further keys, added with +model.KEY=VALUE, go to the constructor. So do input_shape and num_classes, if it names them.
name: custom
_target_: null # module.Class, importable from the current folder
file: null # the module's path, where its name collides with data, models, launch or experiments
output: null # the index or key of the output that counts, where there are several; null is the last
