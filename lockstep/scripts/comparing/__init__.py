"""Comparing two records, in numpy. `comparison.py` puts together what the other modules find."""
