"""The parts of a model that are compiled one by one, so that a block which repeats is compiled once."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence

from torch import nn

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_WORTH_SPLITTING = 1 / 2  # the share of a model's parameter tensors that must lie in the repeats of a block


def split_at_repeats(model: nn.Module, quantized: Collection[nn.Module] = ()) -> list[nn.Module]:
    """The repeated blocks, and the largest modules beside them. A model that repeats little stays whole.

    Nothing fuses across regions. A lone layer has nothing to fuse with, and is left out unless it is `quantized`.
    """
    families = list(_families(model))
    spared = sum(_tensors(block) for family in families for block in family[1:])
    if not families or spared < _WORTH_SPLITTING * _tensors(model):
        return [model]
    blocks = {block for family in families for block in family}

    def regions(module: nn.Module) -> Iterator[nn.Module]:
        inside = list(module.modules())
        is_callable = type(module).forward is not nn.Module.forward
        if module in blocks:
            yield module
        elif not (is_callable and blocks.isdisjoint(inside)):
            for child in module.children():
                yield from regions(child)
        elif sum(bool(each._parameters) for each in inside) > 1 or any(each in quantized for each in inside):
            yield module

    return list(dict.fromkeys(regions(model)))


def innermost(units: Sequence[nn.Module]) -> list[nn.Module]:
    return [unit for unit in units if sum(module in units for module in unit.modules()) == 1]


def _families(module: nn.Module) -> Iterator[list[nn.Module]]:
    """The outermost blocks that stand in one list, and are alike in their classes and their parameters."""
    alike: dict[Hashable, list[nn.Module]] = defaultdict(list)
    for child in module.children():
        alike[_build(child)].append(child)
    for family in alike.values():
        if isinstance(module, _LISTS) and len(family) > 1 and _is_block(family[0]):
            yield family
        else:
            for child in family:
                yield from _families(child)


def _build(module: nn.Module) -> Hashable:
    parameters = tuple((name, weight.shape, weight.requires_grad) for name, weight in module.named_parameters())
    return type(module).__name__, parameters


def _is_block(module: nn.Module) -> bool:
    """A module that can be called, with more than one layer that has parameters."""
    is_callable = type(module).forward is not nn.Module.forward
    return is_callable and sum(bool(each._parameters) for each in module.modules()) > 1


def _tensors(module: nn.Module) -> int:
    return len(list(module.parameters()))
