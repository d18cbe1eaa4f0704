"""The layers that practice keeps in high precision: the routers of a mixture of experts, and low-rank adapters."""

import re
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from torch import Tensor, nn

from lockstep.precision.layer_names import is_stack, layer_name

_ROUTER = re.compile(r"(^|_)rout(er|ing)(_weight|_proj|_gate)?$", re.IGNORECASE)
_GATE = re.compile(r"rout|gat(e|ing)", re.IGNORECASE)
_ADAPTER = re.compile(r"(^|[._])lora[._]?(embedding_)?([ab12]|up|down|in|out)([._]|$)", re.IGNORECASE)
_LISTS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList)
_REACH = 2  # modules, from a block down to its router, its experts or its adapters


class Router(NamedTuple):
    block: nn.Module  # in whose `forward` the experts are chosen
    part: nn.Module  # of the block, that holds it, and stands in for a block whose `forward` is not called
    shape: tuple[int, ...]  # of its weight, one side of which counts them


class _Matrix(NamedTuple):
    name: str  # of its layer
    steps: list[str]  # the parts of that name below the module that was searched
    weight: Tensor


def routers(model: nn.Module) -> dict[str, Router]:
    """A router is the matrix nearest to some experts that has a side for each of them, or one that is named so."""
    found: dict[str, Router] = {}
    for path, block in model.named_modules():
        matrices = [matrix for matrix in _matrices(block, path) if not re.search("bias|shared", ".".join(matrix.steps))]
        chosen = [matrix for matrix in matrices if matrix.steps and _ROUTER.search(matrix.steps[0])]
        for holder, count, is_evident in _experts(block):
            outside = [matrix for matrix in matrices if matrix.steps[:1] != [holder] and count in matrix.weight.shape]
            fitting = [matrix for matrix in outside if is_evident or _GATE.search(".".join(matrix.steps))]
            nearest = min((len(matrix.steps) for matrix in fitting), default=0)
            fitting = [matrix for matrix in fitting if len(matrix.steps) == nearest]
            chosen += [matrix for matrix in fitting if _GATE.search(".".join(matrix.steps))] or fitting
        children = dict(block.named_children())
        for name, steps, weight in chosen:  # the innermost block comes last
            found[name] = Router(block, children.get(steps[0], block) if steps else block, tuple(weight.shape))
    return found


def _experts(block: nn.Module) -> Iterator[tuple[str | None, int, bool]]:
    """What may be experts in a block: the child that holds them, their number, and whether nothing else would fit."""
    for holder, module in ((None, block), *block.named_children()):
        named = "expert" in (holder or "").lower()
        for owner in module.modules() if named else [module]:  # another library may have wrapped them
            for attribute, weight in owner.named_parameters(recurse=False):
                if is_stack(owner, weight):
                    yield holder, len(weight), named or "expert" in f"{attribute} {type(owner).__name__}".lower()
        if holder and isinstance(module, _LISTS) and len(module) > 1:
            yield holder, len(module), named


def end_to_end(model: nn.Module) -> dict[int, int]:
    """By the `id` of a matrix that holds all the experts of a router, one below the other, their number."""
    found = {}
    for block, _, shape in routers(model).values():
        for name, weight in block.named_parameters():
            is_of_all = "expert" in name and not re.search(r"shared|bias|weight$|(\.|expert_?)\d+\.", name)
            if is_of_all and not nn.parameter.is_lazy(weight) and weight.ndim == 2 and not len(weight) % min(shape):
                found[id(weight)] = min(shape)
    return found


def adapters(model: nn.Module) -> set[str]:
    """An adapter is named as LoRA's matrices are, or is a trained pair whose product fits a frozen matrix beside it."""
    found = set()
    for path, module in model.named_modules():
        for attribute, _ in module.named_parameters(recurse=False):
            if _ADAPTER.search(name := layer_name(module, path, attribute)):
                found.add(name)
        matrices = list(_matrices(module, path))
        frozen = {tuple(sorted(matrix.weight.shape)) for matrix in matrices if not matrix.weight.requires_grad}
        trained = [matrix for matrix in matrices if matrix.weight.requires_grad and frozen]
        for up, down in product(trained, trained):
            (outer, rank), (other_rank, inner) = up.weight.shape, down.weight.shape
            if rank == other_rank < min(outer, inner) and tuple(sorted((outer, inner))) in frozen:
                found |= {up.name, down.name}
    return found


def _matrices(module: nn.Module, path: str, steps: tuple[str, ...] = ()) -> Iterator[_Matrix]:
    for attribute, weight in module.named_parameters(recurse=False):
        if not nn.parameter.is_lazy(weight) and weight.ndim == 2 and not isinstance(module, nn.Embedding):
            name = layer_name(module, path, attribute)
            yield _Matrix(name, [*steps] if name == path else [*steps, attribute], weight)
    for step, child in module.named_children() if len(steps) < _REACH else ():
        yield from _matrices(child, f"{path}.{step}".lstrip("."), (*steps, step))
