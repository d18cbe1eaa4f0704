"""What is done with a stored run."""
