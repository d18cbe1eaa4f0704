"""A pass for Inductor, which takes every elementwise operation for cheap and repeats it in the backward pass."""

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph
from torch.utils.checkpoint import CheckpointPolicy

_COSTLY = (torch.ops.aten.tanh.default, torch.ops.aten.erf.default)  # those of GELU's two forms


class KeepCostlyActivations(CustomGraphPass):
    """A CPU reads these results back several times faster than it computes them. A checkpointed block is left alone."""

    def __call__(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.target in _COSTLY:
                node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))
