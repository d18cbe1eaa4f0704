"""Lockstep against its peers, in one run on one machine. docs/performance.md has the method and the figures."""
