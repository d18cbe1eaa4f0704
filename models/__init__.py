"""Plain modules. Each takes `input_shape`, the shape of one sample, and `num_classes`."""
