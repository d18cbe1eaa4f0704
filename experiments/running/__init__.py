"""What a job does once it has been started, and what its folder then tells of it."""
