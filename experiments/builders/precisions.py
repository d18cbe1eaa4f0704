"""The `precision` group."""

from dataclasses import replace

import torch

from lockstep.core.errors import UserError
from lockstep.experiments.builders.targets import arguments_for, import_target
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.model import ViTSection
from lockstep.experiments.schema.precision import CustomPrecision, Delayed, LossScaled, Preset, Quantized, WeightOnly
from lockstep.precision.casts import Cast
from lockstep.precision.delayed import Window
from lockstep.precision.formats import E2M1, E4M3, E5M2, INT4, INT8
from lockstep.precision.half import HALVES, LossScaling
from lockstep.precision.policy import Precision
from lockstep.precision.recipes import GRADIENT, RECIPES, Recipe, Rule, quantized_passes, with_casts
from lockstep.precision.storage import LEVELS
from lockstep.vendors import npu, te

_FORMATS = {
    "hybrid": (E4M3, E5M2),
    "e4m3": (E4M3, E4M3),
    "e2m1": (E2M1, E2M1),
    "int8": (INT8, INT8),
    "int4": (INT4, INT4),
}


def build_precision(config: Config, device: torch.device, stacked: bool) -> Precision:
    """Build the precision as the config asks. Its back end is settled later, once vmap has been tried."""
    chosen = config.precision
    precision = Precision(HALVES.get(around(config, device)))
    if isinstance(chosen, LossScaled):
        precision = replace(precision, loss_scaling=_loss_scaling(chosen))
    if isinstance(chosen, Delayed):
        precision = replace(precision, window=Window(chosen.history, chosen.margin, chosen.amax == "most_recent"))
    if isinstance(chosen, Preset | CustomPrecision):
        precision = replace(
            precision,
            recipe=_preset_recipe(chosen) if isinstance(chosen, Preset) else _custom_recipe(chosen),
            include=_usual_layers(config, chosen) if chosen.include is None else tuple(chosen.include),
            exclude=tuple(chosen.exclude),
            convolutions=chosen.convolutions,
            attention=chosen.attention,
            accumulator=chosen.accumulator,
            grouped_kernel=chosen.grouped_kernel,
            linear_only=chosen.linear_only,
            named_only=chosen.named_only,
            rules=tuple(Rule.parse(rule.model_dump()) for rule in chosen.rules),
            level=LEVELS.get(chosen.level or ""),
        )
    return _with_vendor(config, precision, device, stacked)


def _usual_layers(config: Config, chosen: Quantized) -> tuple[str, ...] | None:
    """The ViT's patch embedding and head are spared. Its backbone may hold most of the FLOPs."""
    if not isinstance(config.model, ViTSection):
        return None
    takes_backbone = config.model.backbone and chosen.convolutions == "auto"
    return ("blocks.*", "patch_embed.backbone.*") if takes_backbone else ("blocks.*",)


def _preset_recipe(chosen: Preset) -> Recipe:
    """The named recipe, with the formats, blocks, scale rule and rounding that the config's keys ask for."""
    forward, backward = _FORMATS[chosen.format]

    def varied(role: int, cast: Cast) -> Cast:
        if not cast.rounds:
            return cast
        if isinstance(chosen, WeightOnly):
            cast = replace(cast, block=(1, chosen.group_size))
        cast = replace(cast, scale=getattr(chosen, "scale_rule", cast.scale))
        if role == GRADIENT:
            return replace(cast, format=backward, stochastic=chosen.stochastic_rounding)
        return replace(cast, format=forward)

    return with_casts(RECIPES[chosen.name], varied)


def _custom_recipe(chosen: CustomPrecision) -> Recipe:
    function = import_target("precision", chosen)
    recipe = function(**arguments_for("precision", function, chosen))
    if not isinstance(recipe, Recipe):
        raise UserError(f"{chosen.target} gave a {type(recipe).__name__}. It must give a lockstep.precision.Recipe.")
    if not quantized_passes(recipe):
        raise UserError(f"The Recipe from {chosen.target} quantises no matmul. Use Recipe.of(cast).")
    return recipe


def _with_vendor(config: Config, precision: Precision, device: torch.device, stacked: bool) -> Precision:
    model = config.model
    backend = config.precision.backend
    if config.worker:
        return replace(precision, vendor="msamp" if backend == "msamp" else "poptorch")
    if backend == "te" and precision.recipe:
        from lockstep.models.vit import Block  # only here, since a run records the models that it has imported

        blocks = te.Blocks(Block, model.activation, model.norm) if isinstance(model, ViTSection) else None
        return replace(precision, vendor="te", takeover=te.take_over(precision.recipe, device, blocks))
    if config.accelerator.name == "npu" and precision.loss_scaling.enabled and (flag := npu.overflow_flag()):
        if stacked or config.engine.name == "fsdp" or config.zero_stage is not None:
            raise UserError(
                "This NPU has one overflow flag, which a loss scale can use only for one whole model. "
                "Use ensemble.size=1 engine=ddp without a layout, or precision=fp32."
            )
        return replace(precision, overflowed=flag)
    return precision


def around(config: Config, device: torch.device) -> str:
    """The precision of everything but the quantised matmuls."""
    chosen = config.precision
    if not isinstance(chosen, Quantized):
        return chosen.name
    if chosen.around != "auto":
        return chosen.around
    return "bf16" if device.type == "cuda" or chosen.backend == "msamp" else "fp32"


def _loss_scaling(chosen: LossScaled) -> LossScaling:
    if chosen.dynamic:
        return LossScaling(
            chosen.initial_scale or 2.0**16, True, chosen.growth_interval or 2000, chosen.hysteresis or 1
        )
    return LossScaling(chosen.loss_scale) if isinstance(chosen.loss_scale, int | float) else LossScaling()
