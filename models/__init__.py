"""Plain modules. Each takes `input_shape`, the shape of one sample, and `num_classes`.

Workers import them under Python 3.8 and torch 2.0.
"""
