"""The only place that imports transformer_engine, apex, torch_npu, msamp and poptorch."""
