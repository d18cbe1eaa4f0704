"""The only place that imports transformer_engine, apex, torch_npu, msamp and poptorch."""

from __future__ import annotations

__all__: list[str] = []
