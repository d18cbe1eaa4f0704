"""Where a sweep's jobs run, and which of them run together."""
