"""A user's own training script: attaching to it, recording it, and comparing two of them."""
