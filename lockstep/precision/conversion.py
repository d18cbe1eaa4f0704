"""Finding the layers of any model that can be quantised, converting them in place, and undoing that."""

import dis
import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache
from types import CodeType
from typing import NamedTuple

from torch import Tensor, nn

from lockstep.core.errors import UserError, nearest
from lockstep.precision.arithmetic import Arithmetic, Backend
from lockstep.precision.coverage import MOST_MISSED, LayerPass
from lockstep.precision.interception import InterceptedForward
from lockstep.precision.layer import QuantizedLayer
from lockstep.precision.layer_names import CONVOLUTIONS, layer_name, layers_with_matrices
from lockstep.precision.policy import Precision
from lockstep.precision.recipes import PASSES, first_steps, quantized_passes, recipe_at
from lockstep.precision.tape import Tape

_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
_MATMUL_WORDS = {"linear", "addmm", "matmul", "mm", "@"}


class Candidate(NamedTuple):
    module: nn.Module
    path: str
    attribute: str


class Conversion:
    """Converts `model`. Each module keeps its class, parameters, hooks and attributes, and at most gets a `forward`."""

    def __init__(self, model: nn.Module, precision: Precision, backend: Backend, tape: Tape, prefix: str = "") -> None:
        """Messages name the options with `prefix` before them."""
        assert precision.recipe
        candidates = {layer_name(*found): found for found in _candidates(model, precision)}
        names = list(dict.fromkeys([*candidates, *layers_with_matrices(model)]))
        wanted = _wanted(names, precision, prefix)
        chosen = _chosen(candidates, wanted, precision, prefix)
        level = precision.level if precision.stays_wide else None
        self.spared = [name for name in names if name not in wanted]  # on purpose
        self.unconverted = [name for name in candidates if name not in chosen]
        self.layers: dict[str, QuantizedLayer] = {}
        for name in chosen:
            own: Backend = "emulated" if isinstance(candidates[name].module, CONVOLUTIONS) else backend
            recipes = [recipe_at(precision.recipe, precision.rules, name, at) for at in first_steps(precision.rules)]
            phases = [Arithmetic(recipe, own, level, precision.kernel) for recipe in recipes]
            self.layers[name] = QuantizedLayer(*candidates[name], len(self.layers), phases, tape)

        self._stand_ins: list[tuple[nn.Module, object]] = []  # with the `forward` that each had in its `__dict__`
        # A weight that is tied to a layer which is left alone could not be told from that layer's.
        left = {id(candidates[name].module._parameters.get(candidates[name].attribute)) for name in self.unconverted}
        for path, module in model.named_modules():
            if isinstance(module, nn.Linear) and _is_stock(module):
                if path in self.layers:
                    self._stand_in(module, self.layers[path].forward)
            elif not precision.only_linear and (used := list(self._used_by(module, path, left - {id(None)}))):
                self._stand_in(module, InterceptedForward(module, used).as_forward())

    def _used_by(self, module: nn.Module, path: str, ambiguous: Collection[int]) -> Iterator[QuantizedLayer]:
        """Its own layers, and those of its submodules whose weights its `forward` seems to read."""
        words = _words_of_forward(module)
        inside = f"{path}." if path else ""
        for layer in self.layers.values():
            if layer.module is module:
                yield layer
            elif layer.attribute in words and layer.weight_name.startswith(inside):
                child = layer.weight_name.removeprefix(inside).partition(".")[0]
                if child in words and id(layer.stored_weight()) not in ambiguous:
                    yield layer

    def _stand_in(self, module: nn.Module, forward: object) -> None:
        self._stand_ins.append((module, vars(module).get("forward")))
        vars(module)["forward"] = forward

    def low_shares(self, phases: Mapping[int, float]) -> dict[LayerPass, float]:
        """How much of each matmul is meant to be quantised, if these phases take up these shares of the steps."""
        shares = {(name, which): 0.0 for name in (*self.spared, *self.layers) for which in PASSES}
        for name, layer in self.layers.items():
            for phase, share in phases.items():
                for which in quantized_passes(layer.recipes[phase]):
                    shares[name, which] += share
        return shares

    def undo(self) -> None:
        for module, forward in self._stand_ins:
            del vars(module)["forward"]
            if forward is not None:
                vars(module)["forward"] = forward


def converted_layers(module: nn.Module) -> Sequence[QuantizedLayer]:
    """Those whose matmuls the stand-in for this module's `forward` quantises."""
    forward = vars(module).get("forward")
    owner = getattr(getattr(forward, "func", forward), "__self__", None)
    if isinstance(owner, InterceptedForward):
        return owner.layers
    return [owner] if isinstance(owner, QuantizedLayer) else []


def is_converted(module: nn.Module) -> bool:
    return bool(converted_layers(module))


def _is_stock(linear: nn.Module) -> bool:
    return type(linear).forward is nn.Linear.forward and "forward" not in vars(linear)


def _candidates(model: nn.Module, precision: Precision) -> Iterator[Candidate]:
    bypassed = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    for path, module in model.named_modules():
        if not precision.only_linear:
            yield from (Candidate(module, path, name) for name in _weights_of(module))
        elif _is_stock(module) and "weight" in module._parameters and module not in bypassed:
            yield Candidate(module, path, "weight")


def _weights_of(module: nn.Module) -> list[str]:
    """Name the module's weights that may go into a matmul or a convolution."""
    if isinstance(module, (nn.Linear, *CONVOLUTIONS)):
        return ["weight"]
    if isinstance(module, nn.MultiheadAttention):
        return list(_ATTENTION_WEIGHTS[:1] if module._qkv_same_embed_dim else _ATTENTION_WEIGHTS[1:])
    words = _words_of_forward(module)
    if words.isdisjoint(_MATMUL_WORDS):
        return []
    own = module.named_parameters(recurse=False)
    return [name for name, weight in own if name in words and not nn.parameter.is_lazy(weight) and weight.ndim == 2]


def _words_of_forward(module: nn.Module) -> set[str]:
    """The names and operators in a module's `forward`, and in the methods and properties that it names in turn.

    This only decides where to look for matmuls, so that other modules run at full speed. The coverage shows any miss.
    """
    words = {"forward"}
    waiting = ["forward"]
    while waiting:
        name = waiting.pop()
        for base in type(module).__mro__:
            member = vars(base).get(name)
            function = member.fget if isinstance(member, property) else member
            if base is not nn.Module and inspect.isfunction(function):
                found = _words(getattr(inspect.unwrap(function), "__code__", function.__code__)) - words
                words |= found
                waiting += found
    return words


@cache
def _words(code: CodeType) -> frozenset[str]:
    operators = [each.argrepr for each in dis.get_instructions(code) if each.opname == "BINARY_OP"]
    nested = [_words(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return frozenset(code.co_names).union(operators, *nested)


def _wanted(names: Collection[str], precision: Precision, prefix: str) -> set[str]:
    """The layers that the patterns ask for, be they convertible or not."""
    included = _matching(f"{prefix}include", precision.include, names, "layer with a weight matrix")
    return included - _matching(f"{prefix}exclude", precision.exclude, names, "layer with a weight matrix")


def _chosen(
    candidates: Mapping[str, Candidate], wanted: Collection[str], precision: Precision, prefix: str
) -> list[str]:
    chosen = {name: candidate for name, candidate in candidates.items() if name in wanted}
    if not _takes_convolutions(chosen, precision):
        chosen = {name: each for name, each in chosen.items() if not isinstance(each.module, CONVOLUTIONS)}
    if not chosen:
        raise UserError(
            f"This precision converts no layer: it needs a matmul with a weight that {prefix}include matches and that "
            f"{prefix}exclude does not. Such layers: {', '.join(candidates) or 'none'}. "
            f"Change the patterns, or turn on {prefix}convolutions."
        )
    for rule in precision.rules:  # one that quantises nothing holds for an unconverted layer too
        names = chosen if quantized_passes(rule.precision) else candidates
        _matching(f"{prefix}rules", [rule.layers], names, "converted layer")
    return list(chosen)


def _takes_convolutions(layers: Mapping[str, Candidate], precision: Precision) -> bool:
    if precision.convolutions != "auto":
        return precision.convolutions
    others = [name for name, layer in layers.items() if not isinstance(layer.module, CONVOLUTIONS)]
    patterns = [*precision.include, *(rule.layers for rule in precision.rules if quantized_passes(rule.precision))]
    is_asked_for = not all(any(fnmatchcase(name, pattern) for name in others) for pattern in patterns)
    return is_asked_for or not _has_light_convolutions(layers.values())


def _has_light_convolutions(layers: Collection[Candidate]) -> bool:
    """Whether they hold a small share of the FLOPs, as far as that shows in the weights. The coverage shows any miss.

    A convolution uses its weights at every position. So does a linear layer that takes its channels, as in a
    transformer, and only then is its share of the weights that of the FLOPs.
    """
    convolutions: list[Tensor] = []
    matrices: list[Tensor] = []
    for module, _, attribute in layers:
        weights = list(module.parameters()) if attribute == "weight" else [getattr(module, attribute)]
        if any(map(nn.parameter.is_lazy, weights)):
            return False
        (convolutions if isinstance(module, CONVOLUTIONS) else matrices).append(max(weights, key=Tensor.numel))
    widths = {matrix.shape[-1] for matrix in matrices}
    own, others = (sum(weight.numel() for weight in of) for of in (convolutions, matrices))
    return own < MOST_MISSED * (own + others) and all(len(filters) in widths for filters in convolutions)


def _matching(option: str, patterns: Sequence[str], names: Collection[str], what: str) -> set[str]:
    matched = set()
    for pattern in patterns:
        matches = {name for name in names if fnmatchcase(name, pattern)}
        if names and not matches:
            is_parent = any(fnmatchcase(name, f"{pattern}.*") for name in names)
            fix = f"For the layers in it, write '{pattern}.*'." if is_parent else f"Nearest: {nearest(pattern, names)}"
            raise UserError(f"{option} has '{pattern}', which matches no {what}. {fix}")
        matched |= matches
    return matched
