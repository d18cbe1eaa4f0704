"""`quantize` and its companions: 8 and 4 bits for any model, in the user's own loop."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import ParametrizationList
from torch.utils.hooks import RemovableHandle

from lockstep.core.errors import UserError
from lockstep.precision.arithmetic import READINGS, over_calls
from lockstep.precision.conversion import Conversion, is_converted, row_names
from lockstep.precision.coverage import Coverage
from lockstep.precision.interception import own_layers
from lockstep.precision.layer_names import layer_name
from lockstep.precision.loop_context import LoopContext, watchers
from lockstep.precision.policy import Precision
from lockstep.precision.recipes import GRADIENT, ROLES, Recipe, Rule, find_recipe
from lockstep.precision.rerouting import measuring

_Model = TypeVar("_Model", bound=nn.Module)
_RECORD = "_lockstep_quantized"  # the attribute of a model that `quantize` was given


class _Record(NamedTuple):
    conversion: Conversion
    context: LoopContext
    hook: RemovableHandle
    precision: Precision


def quantize(
    model: _Model,
    precision: str | Recipe,
    *,
    include: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    rules: Sequence[Mapping[str, Any]] = (),
    convolutions: bool | Literal["auto"] = "auto",
    attention: bool = False,
    accumulator: str = "fp32",
    grouped_kernel: bool = False,
) -> _Model:
    """Make a model's weight matmuls run in 8 or 4 bits, forward and backward, in place. Its loop needs no change.

    Parameters keep their identity, and `state_dict` its keys. Call it before DDP, FSDP2 or `torch.compile` wraps the
    model. Stochastic rounding takes its seed from the last `torch.manual_seed`, and draws from no generator. The step
    count, that seed and the delayed scales are saved and loaded with the optimizer's `state_dict`, as the entry
    `lockstep` of its first parameter group. For that, `quantize` wraps two methods of `torch.optim.Optimizer`.

    Args:
        model: Any module.
        precision: A name in `lockstep.precision.RECIPES`, such as "fp8", "mxfp8", "nvfp4" or "int8", or a `Recipe`.
        include: Shell patterns for the names of the layers to convert. None is all but routers and low-rank adapters.
        exclude: Patterns for those to leave alone.
        rules: Dicts that give some `layers` another `precision`, in some `passes` and `from_step` on.
        convolutions: Whether to convert convolutions too, which are always emulated. "auto" does, unless they hold
            only a small share of the FLOPs.
        attention: Whether to quantise the two matmuls of `scaled_dot_product_attention` too, which are emulated.
        accumulator: "h100", "h100_fast" or "ada" emulates, on any device, how that GPU adds the products of FP8.
        grouped_kernel: Whether experts in "fp8_rowwise" go through an H100's grouped matmul.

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
    if not isinstance(rules, list | tuple):
        raise UserError(f"rules is a list of dicts, not {rules!r}.")
    if not isinstance(convolutions, bool) and convolutions != "auto":
        raise UserError(f"convolutions is True, False or 'auto', not {convolutions!r}.")
    if not isinstance(attention, bool) or not isinstance(grouped_kernel, bool):
        raise UserError(f"attention and grouped_kernel are True or False, not {attention!r} and {grouped_kernel!r}.")
    asked = Precision(
        recipe=find_recipe(precision),
        include=None if include is None else _patterns("include", include),
        exclude=_patterns("exclude", exclude),
        convolutions=convolutions,
        attention=attention,
        accumulator=accumulator,
        grouped_kernel=grouped_kernel,
        rules=tuple(map(Rule.parse, rules)),
    )
    if not asked.matmuls:
        raise UserError("This recipe quantises no matmul. Give it a pair of casts, or use Recipe.of(cast).")
    _warn_of_what_is_left(model, _convert(model, asked))
    return model


def _convert(model: nn.Module, precision: Precision) -> Conversion:
    context = LoopContext(model, precision, torch.initial_seed())
    conversion = Conversion(model, precision, "auto", context)
    context.start(conversion.rows, partial(_with_stored_layout, model))
    vars(model)[_RECORD] = _Record(conversion, context, model.register_forward_pre_hook(_close_fused_path), precision)
    return conversion


def _close_fused_path(*_: Any) -> None:
    """Should the model be a part of one of torch's transformer layers, any hook on it makes that layer call it."""


def _patterns(name: str, patterns: Any) -> tuple[str, ...]:
    if not isinstance(patterns, list | tuple | set) or not all(isinstance(pattern, str) for pattern in patterns):
        raise UserError(f"{name} is a list of patterns, such as ['blocks.0.*', 'head'], not {patterns!r}.")
    return tuple(patterns)


def _warn_of_what_is_left(model: nn.Module, conversion: Conversion) -> None:
    """Nothing has run yet, so this goes by the weights' sizes, and leaves out those that the user has excluded."""
    converted = {layer.weight_name for layer in conversion.layers.values()}
    sizes = {
        f"{path}.{attribute}".lstrip("."): weight.numel()
        for path, module in model.named_modules()
        if not isinstance(module, nn.Embedding | nn.EmbeddingBag | ParametrizationList)
        for attribute, weight in module.named_parameters(recurse=False)
        if layer_name(module, path, attribute) not in conversion.spared and not is_lazy(weight) and weight.ndim > 1
    }
    left = {name: size for name, size in sizes.items() if name not in converted}
    if 2 * sum(left.values()) > sum(sizes.values()):
        warnings.warn(
            f"Most weights are in layers that stay unquantised, such as {max(left, key=left.__getitem__)}. "
            "lockstep.precision.health measures the coverage. If that is meant, list them in exclude.",
            stacklevel=3,
        )


def _find(model: nn.Module) -> tuple[nn.Module, _Record]:
    """The module that `quantize` was given, which may since have been wrapped, or have handed out the one inside it."""
    searched = [("", model)] if _RECORD in vars(model) else model.named_modules()
    found = {name: module for name, module in searched if _RECORD in vars(module)}
    inside = set(model.modules())
    contexts = {layer.context for module in inside for layer in own_layers(module) if not found}
    if len(contexts) == 1 and isinstance(context := contexts.pop(), LoopContext):  # after PEFT's `merge_and_unload`
        lost = set(context.model.modules()) - inside
        found = {} if any(map(is_converted, lost)) else {"": context.model}
    if len(found) != 1:
        problem = f"{', '.join(found)} were quantised one by one" if found else "This model was not quantised"
        raise UserError(f"{problem}. Pass the module that lockstep.quantize was given.")
    (module,) = found.values()
    return module, vars(module)[_RECORD]


def unquantize(model: _Model) -> _Model:
    """Undo `quantize`, in place.

    Args:
        model: A quantised model, a wrapper of one, or what PEFT's `merge_and_unload` has left of one.

    Returns:
        The same model, which computes as it did before `quantize`.

    Example:
        >>> model = unquantize(quantize(nn.Linear(32, 32), "mxfp8"))
    """
    module, record = _find(model)
    record.conversion.undo()
    record.hook.remove()
    watchers.discard(record.context)
    del vars(module)[_RECORD]
    return model


def state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Return the state that `quantize` adds to a training: delayed scales, the rounding seed and the step count.

    Args:
        model: A quantised model, or a wrapper of one, between two steps.

    Returns:
        A dict of tensors. An optimizer's `state_dict` has them too, so only a loop that saves none needs this.

    Example:
        >>> model = quantize(nn.Linear(32, 32), "fp8")
        >>> checkpoint = {"model": model.state_dict(), "precision": state_dict(model)}
    """
    return _find(model)[1].context.state_dict()


def load_state_dict(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Take back what `state_dict` gave, so that training goes on as if it had never stopped.

    Args:
        model: A model that was quantised with the same arguments.
        state: What `state_dict` returned.

    Example:
        >>> model = quantize(nn.Linear(32, 32), "fp8")
        >>> load_state_dict(model, state_dict(model))
    """
    module, record = _find(model)
    if isinstance(state, Mapping) and (rows := len(state.get("scales", ()))) != len(record.conversion.rows):
        _as_in_format_2(module, lambda names: len(names) == rows)
    context = _find(model)[1].context
    own = context.state_dict()
    fits = isinstance(state, Mapping) and own.keys() == state.keys()
    if not fits or any(state[key].shape != tensor.shape for key, tensor in own.items()):
        raise UserError("This state is not that of lockstep.precision.state_dict for a model with these layers.")
    context.load_state_dict(dict(state))


def _with_stored_layout(model: nn.Module, layout: int) -> LoopContext | None:
    return _as_in_format_2(model, lambda names: _find(model)[1].context.layout(names) == layout)


def _as_in_format_2(model: nn.Module, were_stored: Callable[[list[str]], bool]) -> LoopContext | None:
    """Go on with that format's layers, if those are the stored training's."""
    earlier = _find(model)[1].precision.as_in_format_2()
    with suppress(UserError):  # the patterns may match layers that it could not convert
        if were_stored(row_names(model, earlier)):
            _convert(unquantize(model), earlier)
            return _find(model)[1].context
    return None


@dataclass
class Health:
    coverage: float = 0.0
    measured: Coverage = field(default=Coverage({}, {}, {}), repr=False)  # matmul by matmul
    left: dict[str, float] = field(default_factory=dict)
    layers: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)
    attention: float = 0.0
    rerouted: dict[str, float] = field(default_factory=dict)


@contextmanager
def health(model: nn.Module) -> Iterator[Health]:
    """Measure what the low precision does in the passes inside a `with` block, which run eagerly and train as usual.

    Args:
        model: A quantised model, or any module that holds one. The coverage is that of all of it.

    Yields:
        An object that is filled in when the block ends. Its `coverage` is the share of the FLOPs of weight matmuls and
        convolutions that was quantised, and `left` has the other layers' shares, the largest first.
        `layers[name][role][reading]` has the "amax", "scale", "saturated", "flushed" and "snr_db" of each layer's
        "input", "weight" and, if a backward pass has reached it, "gradient". `attention` is the share of attention's
        own matmuls in all FLOPs. For a mixture of experts, `rerouted[router]` is the share of the tokens that went to
        other experts than they do without `quantize`, which takes a second forward pass.

    Example:
        >>> model = quantize(nn.Sequential(nn.Linear(32, 32)), "mxfp8")
        >>> with health(model) as found:
        ...     model(torch.randn(8, 32)).square().mean().backward()
        >>> found.coverage, found.layers["0"]["weight"]["snr_db"] > 25
        (1.0, True)
    """
    module, (conversion, context, *_) = _find(model)
    found = Health()
    phase = context.clock.phase
    readings: dict[int, list[Tensor]] = {}
    context.health = readings
    try:
        with context.counting(model, module) as counted, measuring(module, conversion.routers, context) as rerouted:
            yield found
    finally:
        context.health = None
    coverage = counted.coverage(conversion.low_shares({phase: 1.0}))
    if not coverage.layers:
        raise UserError("The model did not run inside this block. Put its forward and backward pass there.")
    found.measured = coverage
    found.coverage = coverage.share
    found.left = coverage.left()
    found.attention = coverage.attention
    found.rerouted = {router: torch.cat(tokens).mean().item() for router, tokens in rerouted.items()}
    for name, layer in conversion.layers.items():
        if calls := [call for row in layer.rows for call in readings.get(row, ())]:
            rows = over_calls(torch.stack(calls)).tolist()
            by_role = zip(ROLES if rows[GRADIENT][0] else ROLES[:GRADIENT], rows, strict=False)
            found.layers[name] = {role: dict(zip(READINGS, row, strict=True)) for role, row in by_role}
