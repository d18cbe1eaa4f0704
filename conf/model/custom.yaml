# Further keys, added with +model.KEY=VALUE, go to the constructor. So do input_shape and num_classes, if it names them.
name: custom # a torch module of your own
_target_: null # module.Class, importable from the current folder
file: null # the module's path, where its name does not find it
output: null # the index or key of the output that counts, where there are several; null is logits, or else the last
