"""Finding the layers of any model that can be quantised, converting them in place, and undoing that."""

import inspect
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from lockstep.core.errors import UserError, nearest
from lockstep.migration.layers import is_named_beside_a_matmul
from lockstep.precision.arithmetic import Arithmetic, Backend
from lockstep.precision.context import QuantizerContext
from lockstep.precision.coverage import MOST_MISSED, LayerPass
from lockstep.precision.interception import LAYERS, intercepting_forward, own_layers
from lockstep.precision.layer import QuantizedLayer
from lockstep.precision.layer_names import CONVOLUTIONS, MULTIPLYING, layer_name, layers_with_matrices
from lockstep.precision.policy import Precision
from lockstep.precision.recipes import PASSES, first_steps, quantized_passes, recipe_at

_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
# These call their submodules at most, and multiply by no weight themselves.
_WITHOUT_MATMULS = (nn.Module.forward, nn.Sequential.forward, nn.Embedding.forward)
# Their weights go into one fused operation, or only into another weight.
_CLOSED = (nn.RNNBase, nn.RNNCellBase, nn.EmbeddingBag, ParametrizationList, torch.jit.ScriptModule)


class Candidate(NamedTuple):
    module: nn.Module
    path: str
    attribute: str


class Conversion:
    """Converts `model`. Each module keeps its class, parameters, hooks and attributes, and at most gets a `forward`."""

    def __init__(
        self, model: nn.Module, precision: Precision, backend: Backend, context: QuantizerContext, prefix: str = ""
    ) -> None:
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
            back_end: Backend = "emulated" if isinstance(candidates[name].module, CONVOLUTIONS) else backend
            recipes = [recipe_at(precision.recipe, precision.rules, name, at) for at in first_steps(precision.rules)]
            phases = [Arithmetic(recipe, back_end, level, precision.kernel) for recipe in recipes]
            self.layers[name] = QuantizedLayer(*candidates[name], len(self.layers), phases, context)

        self._stand_ins: list[tuple[nn.Module, object, object]] = []  # with what each `forward` has replaced
        # A weight that is tied to a layer which is left alone could not be told from that layer's.
        left = {id(candidates[name].module._parameters.get(candidates[name].attribute)) for name in self.unconverted}
        left.discard(id(None))
        owned = defaultdict(list)
        for layer in self.layers.values():
            owned[layer.module].append(layer)
        for module in model.modules():
            own = owned[module]
            if _has_forward(module, nn.Linear.forward) and isinstance(module, nn.Linear):
                if own:
                    self._stand_in(module, own[0].forward, own)
            elif not (precision.only_linear or _has_forward(module, *_WITHOUT_MATMULS)):
                inside = (layer for each in module.modules() if each is not module for layer in owned[each])
                if used := [*own, *(layer for layer in inside if id(layer.stored_weight()) not in left)]:
                    self._stand_in(module, intercepting_forward(module), used)

    def _stand_in(self, module: nn.Module, forward: object, layers: list[QuantizedLayer]) -> None:
        self._stand_ins.append((module, forward, vars(module).get("forward")))
        vars(module).update({"forward": forward, LAYERS: layers})

    def low_shares(self, phases: Mapping[int, float]) -> dict[LayerPass, float]:
        """How much of each matmul is meant to be quantised, if these phases take up these shares of the steps."""
        shares = {(name, which): 0.0 for name in (*self.spared, *self.layers) for which in PASSES}
        for name, layer in self.layers.items():
            for phase, share in phases.items():
                for which in quantized_passes(layer.recipes[phase]):
                    shares[name, which] += share
        return shares

    def undo(self) -> None:
        for module, forward, replaced in self._stand_ins:
            del vars(module)[LAYERS]
            if module.forward == forward or isinstance(module, nn.Linear):  # else it is wrapped, and now does nothing
                del vars(module)["forward"]
                if replaced is not None:
                    vars(module)["forward"] = replaced


def count_layers(model: nn.Module, precision: Precision) -> int:
    candidates = {layer_name(*found): found for found in _candidates(model, precision)}
    wanted = _wanted([*candidates, *layers_with_matrices(model)], precision, "")
    return len(_chosen(candidates, wanted, precision, ""))


def is_converted(module: nn.Module) -> bool:
    return bool(own_layers(module))


def _has_forward(module: nn.Module, *stock: object) -> bool:
    return "forward" not in vars(module) and inspect.getattr_static(type(module), "forward") in stock


def _candidates(model: nn.Module, precision: Precision) -> Iterator[Candidate]:
    """Every weight that may reach a matmul or a convolution. Whether it does shows when the model runs."""
    bypassed = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    heads = {id(each._parameters.get("weight")) for each in model.modules() if not isinstance(each, nn.Embedding)}
    for path, module in model.named_modules():
        if precision.only_linear:
            is_plain = _has_forward(module, nn.Linear.forward) and "weight" in module._parameters
            names = ["weight"] if is_plain and module not in bypassed else []
        elif isinstance(module, nn.MultiheadAttention):
            names = list(_ATTENTION_WEIGHTS[:1] if module._qkv_same_embed_dim else _ATTENTION_WEIGHTS[1:])
        elif isinstance(module, MULTIPLYING):
            names = ["weight"]
        elif isinstance(module, _CLOSED) or (isinstance(module, nn.Embedding) and id(module.weight) in heads):
            names = []  # a table that is tied to a head goes by the head's name
        else:
            own = module.named_parameters(recurse=False)
            names = [name for name, weight in own if not nn.parameter.is_lazy(weight) and weight.ndim == 2]
            names = [name for name in names if not precision.named_only or is_named_beside_a_matmul(module, name)]
        yield from (Candidate(module, path, name) for name in names)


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
    if all(isinstance(each.module, nn.Embedding) for each in chosen.values()):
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
        if not isinstance(module, nn.Embedding):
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
