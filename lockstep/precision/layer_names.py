"""The names by which patterns, rules and the coverage know a model's weights."""

from torch import Tensor, nn

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
MULTIPLYING = (nn.Linear, nn.MultiheadAttention, *CONVOLUTIONS)  # whose weights are known to go into a matmul
# Attention's own matmuls count as two layers of the module that calls it.
ATTENTION = QK, PV = ("sdpa_qk", "sdpa_pv")


def is_stack(module: nn.Module, weight: Tensor) -> bool:
    """Whether a parameter may hold one matrix for each of several experts."""
    is_kernel = isinstance(module, nn.Conv1d | nn.ConvTranspose1d | nn.Bilinear)
    return not (is_kernel or nn.parameter.is_lazy(weight)) and weight.ndim == 3 and min(weight.shape) > 1


def layer_name(module: nn.Module, path: str, attribute: str) -> str:
    """Name a layer after its module. Attention's `in_proj_weight` becomes `in_proj`, beside its `out_proj`."""
    is_one_layer = isinstance(module, (nn.Linear, nn.RNNBase, nn.RNNCellBase, *CONVOLUTIONS))
    if attribute == "weight" or (is_one_layer and attribute not in ATTENTION):
        return path
    return f"{path}.{attribute.removesuffix('_weight')}".lstrip(".")


def owner_name(module: nn.Module, path: str, attribute: str) -> str:
    """The layer to which a tensor belongs. Those of a parametrisation are parts of the weight that it computes."""
    owner, is_parametrized, below = f".{path}".partition(".parametrizations.")
    return layer_name(module, *((owner[1:], below.partition(".")[0]) if is_parametrized else (path, attribute)))


def layers_with_matrices(model: nn.Module) -> list[str]:
    """Every layer that may take part in a matmul, whether or not it can be converted."""
    names = (
        owner_name(module, path, attribute)
        for path, module in model.named_modules()
        for attribute, weight in module.named_parameters(recurse=False)
        if nn.parameter.is_lazy(weight) or weight.ndim > 1
    )
    return list(dict.fromkeys(names))
