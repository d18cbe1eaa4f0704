"""The C++ kernels of a CPU, which are built on first use."""
