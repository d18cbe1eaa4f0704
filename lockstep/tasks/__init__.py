"""A task owns the loss that is trained and the metrics that are reported."""
