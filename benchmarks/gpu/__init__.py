"""The GPU tests and benchmarks, as one command."""
