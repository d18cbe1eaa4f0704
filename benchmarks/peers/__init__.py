"""What people write without Lockstep."""
