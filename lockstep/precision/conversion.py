"""Finding the layers of any model that can be quantised, converting them in place, and undoing that."""

import inspect
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from lockstep.core.errors import UserError, nearest
from lockstep.migration.layers import is_named_beside_a_matmul
from lockstep.precision import accumulators, grouped_kernel
from lockstep.precision.arithmetic import Arithmetic, Backend
from lockstep.precision.attention import arithmetic_for
from lockstep.precision.context import QuantizerContext
from lockstep.precision.coverage import MOST_MISSED, LayerPass
from lockstep.precision.interception import LAYERS, PRODUCTS, intercepting_forward, own_layers, watch_other_libraries
from lockstep.precision.layer import QuantizedLayer, Site
from lockstep.precision.layer_names import (
    ATTENTION,
    CONVOLUTIONS,
    MULTIPLYING,
    is_stack,
    layer_name,
    layers_with_matrices,
)
from lockstep.precision.policy import Precision
from lockstep.precision.recipes import PASSES, first_steps, quantized_passes, recipe_at
from lockstep.precision.spared import adapters, end_to_end, routers

_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
# These call their submodules at most, and multiply by no weight themselves.
_WITHOUT_MATMULS = (nn.Module.forward, nn.Sequential.forward, nn.Embedding.forward)
# Their weights go into one fused operation, or only into another weight.
_CLOSED = (nn.RNNBase, nn.RNNCellBase, nn.EmbeddingBag, ParametrizationList, torch.jit.ScriptModule)


class Conversion:
    """Converts `model`. Each module keeps its class, parameters, hooks and attributes, and at most gets a `forward`."""

    def __init__(
        self, model: nn.Module, precision: Precision, backend: Backend, context: QuantizerContext, prefix: str = ""
    ) -> None:
        """Messages name the options with `prefix` before them."""
        assert precision.recipe
        sites, names = _sites(model, precision)
        wanted = _wanted(model, names, precision, prefix)
        chosen = _chosen(sites, wanted, precision, prefix)
        level = precision.level if precision.stays_wide else None
        adder = _adder(precision, prefix)
        self.spared = [name for name in names if name not in wanted]  # on purpose
        self.unconverted = [name for name in sites if name not in chosen]
        self.routers = routers(model)
        self.layers: dict[str, QuantizedLayer] = {}
        self.rows: list[QuantizedLayer] = []  # a layer for each of its matrices
        for name, site in chosen.items():
            is_emulated = isinstance(site.module, CONVOLUTIONS) or (adder and backend == "auto")
            own: Backend = "emulated" if is_emulated else backend
            recipes = [recipe_at(precision.recipe, precision.rules, name, at) for at in first_steps(precision.rules)]
            phases = [Arithmetic(recipe, own, level, precision.kernel, adder) for recipe in recipes]
            if site.attribute in ATTENTION:
                phases = [arithmetic_for(site.attribute, linear) for linear in phases]
            self.layers[name] = QuantizedLayer(site, len(self.rows), phases, context)
            if precision.grouped_kernel and site.matrices > 1:
                self.layers[name].grouped_rules = [*map(grouped_kernel.scale_rule, recipes)]
            self.rows += [self.layers[name]] * site.matrices
        if precision.grouped_kernel and not any(any(layer.grouped_rules) for layer in self.layers.values()):
            raise UserError(
                f"{prefix}grouped_kernel is for stacked experts in fp8_rowwise, and found none. Turn it off."
            )

        self._stand_ins: list[tuple[nn.Module, object, object]] = []  # with what each `forward` has replaced
        self._intercept(model, sites, precision.only_linear)

    def _intercept(self, model: nn.Module, sites: Mapping[str, Site], only_linear: bool) -> None:
        watch_other_libraries()
        owned = defaultdict(list)
        products: dict[nn.Module, tuple[QuantizedLayer | None, ...]] = {}
        left = set()  # a weight that is tied to a layer which is left alone could not be told from that layer's
        for name, (module, _, attribute, *_) in sites.items():
            if attribute in ATTENTION:
                products[module] = (*products.get(module, ()), self.layers.get(name))
            elif name in self.layers:
                owned[module].append(self.layers[name])
            elif (weight := module._parameters.get(attribute)) is not None:
                left.add(id(weight))
        for module in model.modules():
            own = owned[module]
            if _has_forward(module, nn.Linear.forward) and isinstance(module, nn.Linear):
                if own:
                    self._stand_in(module, own[0].forward, {LAYERS: own})
            elif not (only_linear or _has_forward(module, *_WITHOUT_MATMULS)):
                inside = (layer for each in module.modules() if each is not module for layer in owned[each])
                used = [*own, *(layer for layer in inside if id(layer.stored_weight()) not in left)]
                if used or any(each in products for each in module.modules()):
                    self._stand_in(module, intercepting_forward(module), {LAYERS: used, PRODUCTS: products.get(module)})

    def _stand_in(self, module: nn.Module, forward: object, layers: Mapping[str, object]) -> None:
        self._stand_ins.append((module, forward, vars(module).get("forward")))
        vars(module).update({"forward": forward, **layers})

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
            vars(module).pop(PRODUCTS, None)
            if module.forward == forward or isinstance(module, nn.Linear):  # else it is wrapped, and now does nothing
                del vars(module)["forward"]
                if replaced is not None:
                    vars(module)["forward"] = replaced


def row_names(model: nn.Module, precision: Precision) -> list[str]:
    """Those of the `rows` that a conversion would have."""
    sites, names = _sites(model, precision)
    chosen = _chosen(sites, _wanted(model, names, precision, ""), precision, "")
    return [name for name, site in chosen.items() for _ in range(site.matrices)]


def is_converted(module: nn.Module) -> bool:
    return bool(own_layers(module)) or any(vars(module).get(PRODUCTS) or ())


def _adder(precision: Precision, prefix: str) -> accumulators.Adder | None:
    """It must serve every quantised matmul."""
    if not (adder := accumulators.find_adder(precision.accumulator)):
        return None
    asked = f"{prefix}accumulator={precision.accumulator}"
    if precision.grouped_kernel:
        raise UserError(f"{asked} emulates a GPU, and {prefix}grouped_kernel runs on one. Drop either.")
    for casts in precision.matmuls:
        if obstacle := accumulators.obstacle(casts, adder):
            raise UserError(f"{asked} {obstacle}.")
    return adder


def _has_forward(module: nn.Module, *stock: object) -> bool:
    return "forward" not in vars(module) and inspect.getattr_static(type(module), "forward") in stock


def _sites(model: nn.Module, precision: Precision) -> tuple[dict[str, Site], list[str]]:
    """The layers that can be converted, and the names of all that patterns can match."""
    if precision.attention and precision.only_linear:
        raise UserError(
            "A storage level, a vendor's back end and precision.linear_only convert only plain linear layers. "
            "Leave that out, or precision.attention=true."
        )
    if precision.attention and not any(casts[0].rounds for casts in precision.matmuls):
        raise UserError("This precision rounds only weights, and attention has none. Turn attention off.")
    attention = list(_attention(model)) if precision.attention else []
    if precision.attention and not attention:
        raise UserError("Attention was to be quantised, and this model has none. Turn that off.")
    sites = {layer_name(*site[:3]): site for site in (*_weights(model, precision), *attention)}
    return sites, list(dict.fromkeys([*sites, *layers_with_matrices(model)]))


def _attention(model: nn.Module) -> Iterator[Site]:
    """Any module with a `forward` of its own may call it. Whether it does shows when the model runs."""
    for path, module in model.named_modules():
        is_custom = not (isinstance(module, _CLOSED) or type(module).forward.__module__.startswith("torch.nn."))
        if is_custom or isinstance(module, nn.MultiheadAttention):
            yield from (Site(module, path, product) for product in ATTENTION)


def _weights(model: nn.Module, precision: Precision) -> Iterator[Site]:
    """Every weight that may reach a matmul or a convolution. Whether it does shows when the model runs."""
    bypassed = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    joined = {} if precision.named_only else end_to_end(model)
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
            names = []
            for name, weight in module.named_parameters(recurse=False):
                if is_stack(module, weight) and not precision.named_only:
                    yield Site(module, path, name, len(weight))
                elif id(weight) in joined:
                    yield Site(module, path, name, joined[id(weight)])
                elif not nn.parameter.is_lazy(weight) and weight.ndim == 2:
                    names += [name] if not precision.named_only or is_named_beside_a_matmul(module, name) else []
        yield from (Site(module, path, name, 1, not precision.named_only) for name in names)


def _wanted(model: nn.Module, names: Collection[str], precision: Precision, prefix: str) -> set[str]:
    """The layers that the patterns ask for, be they convertible or not."""
    if precision.include is not None:
        included = _matching(f"{prefix}include", precision.include, names, "layer with a weight matrix")
    else:
        included = set(names) if precision.named_only else set(names) - routers(model).keys() - adapters(model)
    return included - _matching(f"{prefix}exclude", precision.exclude, names, "layer with a weight matrix")


def _chosen(sites: Mapping[str, Site], wanted: Collection[str], precision: Precision, prefix: str) -> dict[str, Site]:
    chosen = {name: site for name, site in sites.items() if name in wanted}
    if not _takes_convolutions(chosen, precision):
        chosen = {name: each for name, each in chosen.items() if not isinstance(each.module, CONVOLUTIONS)}
    if all(isinstance(each.module, nn.Embedding) for each in chosen.values()):
        raise UserError(
            f"This precision converts no layer: it needs a matmul with a weight that {prefix}include matches and that "
            f"{prefix}exclude does not. Such layers: {', '.join(sites) or 'none'}. "
            f"Change the patterns, or turn on {prefix}convolutions."
        )
    for rule in precision.rules:  # one that quantises nothing holds for an unconverted layer too
        names = chosen if quantized_passes(rule.precision) else sites
        _matching(f"{prefix}rules", [rule.layers], names, "converted layer")
    return chosen


def _takes_convolutions(layers: Mapping[str, Site], precision: Precision) -> bool:
    if precision.convolutions != "auto":
        return precision.convolutions
    layers = {name: layer for name, layer in layers.items() if layer.attribute not in ATTENTION}
    others = [name for name, layer in layers.items() if not isinstance(layer.module, CONVOLUTIONS)]
    patterns = [rule.layers for rule in precision.rules if quantized_passes(rule.precision)]
    patterns += ["*"] if precision.include is None else precision.include
    is_asked_for = not all(any(fnmatchcase(name, pattern) for name in others) for pattern in patterns)
    return is_asked_for or not _has_light_convolutions(layers.values())


def _has_light_convolutions(layers: Collection[Site]) -> bool:
    """Whether they hold a small share of the FLOPs, as far as that shows in the weights. The coverage shows any miss.

    A convolution uses its weights at every position. So does a linear layer that takes its channels, as in a
    transformer, and only then is its share of the weights that of the FLOPs.
    """
    convolutions: list[Tensor] = []
    matrices: list[Tensor] = []
    for module, _, attribute, *_ in layers:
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
