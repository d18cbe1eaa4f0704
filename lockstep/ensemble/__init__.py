"""Many seeds or hyperparameters in one step, in a user's own loop."""
