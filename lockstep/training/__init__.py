"""A whole training: its assembly from a model, data and an optimizer, the loop, and the results."""
