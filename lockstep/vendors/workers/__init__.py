"""What runs under a vendor's interpreter: Python 3.8 and torch 2.0 at the oldest, with NumPy and nothing else."""
