"""Data sets, their splits, and the batches made from them."""
