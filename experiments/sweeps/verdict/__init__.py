"""A verdict: a sweep that adds seeds until each candidate is decided against the baseline."""
