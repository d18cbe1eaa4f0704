"""`quantize` and its companions: 8 and 4 bits for any model, in the user's own loop."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from lockstep.core.errors import UserError
from lockstep.precision.arithmetic import READINGS, over_calls
from lockstep.precision.conversion import Conversion, is_converted
from lockstep.precision.coverage import LOW_COVERAGE
from lockstep.precision.loop_tape import LoopTape
from lockstep.precision.policy import Precision
from lockstep.precision.recipes import ROLES, Recipe, Rule, find_recipe

_Model = TypeVar("_Model", bound=nn.Module)
_RECORD = "_lockstep_quantized"  # the attribute of a model that `quantize` was given


class _Record(NamedTuple):
    conversion: Conversion
    tape: LoopTape


def quantize(
    model: _Model,
    precision: str | Recipe,
    *,
    include: Sequence[str] = ("*",),
    exclude: Sequence[str] = (),
    rules: Sequence[Mapping[str, Any]] = (),
    convolutions: bool = False,
) -> _Model:
    """Make a model's weight matmuls run in 8 or 4 bits, forward and backward, in place. Its loop needs no change.

    Parameters keep their identity, and `state_dict` its keys. Call it before DDP, FSDP2 or `torch.compile` wraps the
    model. Stochastic rounding takes its seed from the last `torch.manual_seed`, and draws from no generator.

    Args:
        model: Any module.
        precision: "fp8", "fp8_current", "fp8_rowwise", "fp8_blockwise", "mxfp8", "mxfp4", "nvfp4", or a `Recipe`.
        include: Shell patterns for the names of the layers to convert.
        exclude: Patterns for those to leave alone.
        rules: Dicts that give some `layers` another `precision`, in some `passes` and `from_step` on.
        convolutions: Whether to convert convolutions too, which are always emulated.

    Returns:
        The same model.

    Example:
        >>> model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2))
        >>> model = quantize(model, "nvfp4", exclude=["2"])
    """
    if not isinstance(model, nn.Module):
        raise UserError(f"quantize takes an nn.Module, not a {type(model).__name__}.")
    if any(map(is_converted, model.modules())):
        raise UserError("This model is quantised already. Call lockstep.precision.unquantize first, or use rules.")
    if isinstance(rules, Mapping):
        raise UserError("rules is a list of dicts. Put this one in brackets.")
    asked = Precision(
        recipe=find_recipe(precision),
        include=_patterns("include", include),
        exclude=_patterns("exclude", exclude),
        convolutions=convolutions,
        rules=tuple(map(Rule.parse, rules)),
    )
    tape = LoopTape(asked, torch.initial_seed())
    conversion = Conversion(model, asked, "auto", tape)
    tape.start(list(conversion.layers.values()))
    vars(model)[_RECORD] = _Record(conversion, tape)
    _warn_of_what_is_left(model, conversion)
    return model


def _patterns(name: str, patterns: Any) -> tuple[str, ...]:
    if not isinstance(patterns, list | tuple | set) or not all(isinstance(pattern, str) for pattern in patterns):
        raise UserError(f"{name} is a list of patterns, such as ['blocks.0.*', 'head'], not {patterns!r}.")
    return tuple(patterns)


def _warn_of_what_is_left(model: nn.Module, conversion: Conversion) -> None:
    """Nothing has run yet, so this goes by the weights' sizes, and leaves out those that the user has excluded."""
    converted = {layer.module for layer in conversion.layers.values()}
    sizes = {
        name: sum(w.numel() for w in module.parameters(recurse=False) if not nn.parameter.is_lazy(w) and w.ndim > 1)
        for name, module in model.named_modules()
        if module in converted or isinstance(module, nn.modules.conv._ConvNd | nn.RNNBase | nn.RNNCellBase)
    }
    left = {name: size for name, size in sizes.items() if model.get_submodule(name) not in converted}
    left = {name: size for name, size in left.items() if name not in conversion.unconverted}
    if sum(left.values()) > (1 - LOW_COVERAGE) * sum(sizes.values()):
        warnings.warn(
            f"Most weights are in layers that stay unquantised, such as {max(left, key=left.__getitem__)}. "
            "convolutions=True converts convolutions, and lockstep.precision.health measures the coverage.",
            stacklevel=3,
        )


def _find(model: nn.Module) -> tuple[nn.Module, _Record]:
    """The module that `quantize` was given, which may since have been wrapped."""
    found = {name: module for name, module in model.named_modules() if _RECORD in vars(module)}
    if len(found) != 1:
        problem = f"{', '.join(found)} were quantised one by one" if found else "This model was not quantised"
        raise UserError(f"{problem}. Pass the module that lockstep.quantize was given.")
    (module,) = found.values()
    return module, vars(module)[_RECORD]


def unquantize(model: _Model) -> _Model:
    """Undo `quantize`, in place.

    Args:
        model: A quantised model, or a wrapper of one.

    Example:
        >>> model = unquantize(quantize(nn.Linear(32, 32), "mxfp8"))
    """
    module, record = _find(model)
    record.conversion.undo()
    del vars(module)[_RECORD]
    return model


def state_dict(model: nn.Module) -> dict[str, Tensor]:
    """What `quantize` adds to a checkpoint: the delayed scales, the seed of stochastic rounding, and the step count.

    Args:
        model: A quantised model, or a wrapper of one, between two steps.

    Example:
        >>> model = quantize(nn.Linear(32, 32), "fp8")
        >>> checkpoint = {"model": model.state_dict(), "precision": state_dict(model)}
    """
    return _find(model)[1].tape.state_dict()


def load_state_dict(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Take back what `state_dict` gave, so that training goes on as if it had never stopped.

    Args:
        model: A model that was quantised with the same arguments.
        state: From `state_dict`.

    Example:
        >>> model = quantize(nn.Linear(32, 32), "fp8")
        >>> load_state_dict(model, state_dict(model))
    """
    tape = _find(model)[1].tape
    own = tape.state_dict()
    if own.keys() != state.keys() or any(state[key].shape != tensor.shape for key, tensor in own.items()):
        raise UserError("This state is not that of lockstep.precision.state_dict for these layers and this precision.")
    tape.load_state_dict(dict(state))


@dataclass
class Health:
    coverage: float = 0.0
    left: dict[str, float] = field(default_factory=dict)
    layers: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)


@contextmanager
def health(model: nn.Module) -> Iterator[Health]:
    """Measure what the low precision does in the passes inside a `with` block, which run eagerly and train as usual.

    Args:
        model: A quantised model, or a wrapper of one.

    Yields:
        An object that is filled in when the block ends. Its `coverage` is the share of the FLOPs of weight matmuls and
        convolutions that was quantised, and `left` has the other layers' shares, the largest first. After a backward
        pass, `layers[name][role][reading]` has the "amax", "scale", "saturated", "flushed" and "snr_db" of each
        layer's "input", "weight" and "gradient".

    Example:
        >>> model = quantize(nn.Sequential(nn.Linear(32, 32)), "mxfp8")
        >>> with health(model) as found:
        ...     model(torch.randn(8, 32)).square().mean().backward()
        >>> found.coverage, found.layers["0"]["weight"]["snr_db"] > 25
        (1.0, True)
    """
    module, (conversion, tape) = _find(model)
    found = Health()
    low_shares = {name: layer.low_share(tape.clock.phase) for name, layer in conversion.layers.items()}
    readings: dict[int, list[Tensor]] = {}
    tape.health = readings
    try:
        with tape.counting(module) as counted:
            yield found
    finally:
        tape.health = None
    coverage = counted.coverage(low_shares)
    if not coverage.flops:
        raise UserError("The model did not run inside this block. Put its forward and backward pass there.")
    found.coverage = coverage.share
    found.left = coverage.left()
    for name, layer in conversion.layers.items():
        if layer.index in readings:
            rows = over_calls(torch.stack(readings[layer.index])).tolist()
            by_role = zip(ROLES, rows, strict=True)
            found.layers[name] = {role: dict(zip(READINGS, row, strict=True)) for role, row in by_role}
