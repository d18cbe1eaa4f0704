"""Whether vmap computes for a model what a plain loop does. If not, the members take turns, to the same result."""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.core.batch import BatchShard, Inputs
from lockstep.core.tf32 import without_tf32
from lockstep.core.trees import leaves, select, tree_map
from lockstep.engines.functional import FunctionalModel, State
from lockstep.engines.stack.constants import SCALARS
from lockstep.engines.stack.engine import member_gradients
from lockstep.engines.stack.noise import Generators, NoOtherDraws
from lockstep.engines.stack.vmapping import CannotVmap, explain_vmap_error, over_members
from lockstep.engines.step import Gradients, bound_gradients
from lockstep.modules.info import static_vmap_obstacle
from lockstep.modules.noise import StepSeeds
from lockstep.modules.tensors import named_tensors
from lockstep.precision.policy import Precision
from lockstep.training.members import MemberFactory

Tensors = Mapping[str, Any]

_COMPARED_SAMPLES = 16
_TOLERANCE = 1e-3  # far above the order of sums, and far below a term that is missing


def try_vmap(
    members: MemberFactory, inputs: Inputs, targets: Tensor, sizes: Collection[int]
) -> tuple[MemberFactory, bool]:
    """Returns the members as vmap takes them and whether a training pass draws random numbers, or raises `CannotVmap`.

    What vmap can take depends on shapes alone, so each size of micro-batch is tried once.
    """
    if members.info.vmap_obstacle:
        raise CannotVmap(members.info.vmap_obstacle)
    model = members.prepared(0)
    if obstacle := static_vmap_obstacle(model):
        raise CannotVmap(obstacle)

    def first(count: int) -> tuple[Inputs, Tensor]:
        return select((inputs, targets), torch.arange(count) % len(targets))

    try:
        with warnings.catch_warnings():
            # Where vmap has no rule it loops over the members, which they do better themselves.
            warnings.filterwarnings("error", "There is a performance drop")
            tensors = {name: tensor.detach().clone() for name, tensor in named_tensors(model).items()}
            functional = members.functional(model, None)
            state = tree_map(lambda t: t[None], functional.start(tensors))
            generators = Generators([StepSeeds(0, functional.network.device)])
            with generators.in_step(0), NoOtherDraws():
                for size in sizes:
                    _vmapped(functional, state, *first(size), noisy=True)
                    _check_shared(model, members.info.caches)
            over_members(functional.predict, in_dims=(0, None))(state, first(2)[0])
            noisy = generators.turn is not None
            agrees = _agrees(replace(members, precision=Precision()), *first(min(max(sizes), _COMPARED_SAMPLES)), noisy)
    except (torch.OutOfMemoryError, CannotVmap):
        raise
    except Exception as error:  # the same model has run alone, so vmap is the cause
        if members.rewrites:
            raise CannotVmap(explain_vmap_error(error)) from error
        # The rewrites slow every operation a little, so only a model that needs them gets them.
        return try_vmap(replace(members, rewrites=True), inputs, targets, sizes)
    if not agrees:
        raise CannotVmap("vmap gives this model other gradients or buffers, or other noise, than a plain pass does")
    return members, noisy


def _check_shared(model: nn.Module, caches: list[str]) -> None:
    """One cache serves all members, unless it comes from their data, tensors or noise. vmap then gives it an axis."""
    for name in caches:
        for value in leaves(attrgetter(name)(model)):
            is_shared = isinstance(value, Tensor) and torch.func.debug_unwrap(value).ndim == value.ndim
            if not (is_shared or isinstance(value, (*SCALARS, torch.dtype, torch.device))):
                raise CannotVmap(f"the model changes its attribute {name} as it runs")


def _vmapped(
    functional: FunctionalModel, state: State, inputs: Inputs, targets: Tensor, noisy: bool = False
) -> Gradients:
    gradients = partial(member_gradients, functional, noisy, BatchShard(len(targets)))
    rows = tree_map(lambda tensor: tensor.expand(len(state.alive), *tensor.shape), (inputs, targets))
    return over_members(gradients)(state, *rows)


@without_tf32()  # cuDNN has it on by default, and may use it for only one of the two, which then differ by 1e-3
def _agrees(members: MemberFactory, inputs: Inputs, targets: Tensor, noisy: bool) -> bool:
    """Compares the second member of a stack with its own model. On a CPU that includes the noise."""
    without_dropout = noisy and members.setup.device.type != "cpu"
    last = min(1, members.setup.size - 1)
    first, second = (
        FunctionalModel(members.network(members.prepared(k), without_dropout), members.settings, None)
        for k in (0, last)
    )
    states = [each.start(named_tensors(each.network.model)) for each in (first, second)]
    stack = tree_map(lambda *rows: torch.stack(rows), *states)
    seeds = StepSeeds(0, second.network.device)
    generators = Generators([seeds, seeds])
    if members.info.caches:  # a pass that finds them filled must do just what the pass that fills them does
        with generators.in_step(1):
            _vmapped(first, tree_map(torch.clone, stack), inputs, targets, noisy)
    with generators.in_step(1):
        stacked = select(_vmapped(first, stack, inputs, targets, noisy).weights, 1)
    if without_dropout and generators.turn is not None:  # other noise leaves nothing to compare
        return True
    alone = second.bind(states[1])
    seeds.enter(1)
    plain = bound_gradients(second, BatchShard(len(targets)), alone, inputs, targets).weights
    buffers = {name: buffer for name, buffer in alone.buffers.items() if name not in members.info.caches}
    return (
        _close(stacked, plain)
        and _close(select(stack.buffers, 1), buffers)
        and _close(select(stack.weights, 1), alone.weights)
    )


def _close(ours: Tensors, theirs: Tensors) -> bool:
    if ours.keys() != theirs.keys():
        return False
    pairs = [[of[name].detach().double().nan_to_num(0, 0, 0) for of in (ours, theirs)] for name in theirs]
    error = sum((a - b).square().sum().item() for a, b in pairs)
    return error <= _TOLERANCE**2 * sum(b.square().sum().item() for _, b in pairs)
