"""One model that FSDP2 or ZeRO divides among the ranks."""
