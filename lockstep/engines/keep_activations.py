"""Passes for Inductor that name the results which a backward pass must not compute again."""

from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph
from torch.utils.checkpoint import CheckpointPolicy

from lockstep.core.torch_private import OpOverload


class _Keep(CustomGraphPass):
    """A checkpointed block is left alone."""

    operators: tuple[str, ...]

    def __call__(self, graph: Graph) -> None:
        for node in graph.nodes:
            if isinstance(node.target, OpOverload) and node.target.name() in self.operators:
                node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,), type(self).__name__)


class KeepCostlyActivations(_Keep):
    """Inductor takes these for cheap, but a CPU reads them back several times faster than it computes them."""

    operators = ("aten::tanh", "aten::erf")  # those of GELU's two forms


class KeepMatmuls(_Keep):
    """Told to save as little as it can, the compiler repeats every matmul that is not on its own list."""

    operators = (
        *("aten::_scaled_mm_v2", "aten::_grouped_mm", "aten::_scaled_grouped_mm"),
        "aten::_scaled_dot_product_cudnn_attention",
        *("lockstep::blockwise_mm", "lockstep::quantized_matmul", "lockstep::tensor_core_sums"),
    )
