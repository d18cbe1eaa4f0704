"""Settings that are each valid and cannot be right together: all refused here, with the nearest thing that works."""

import math
from collections.abc import Iterator

from lockstep.core.errors import UserError
from lockstep.experiments.config.script_conflicts import script_conflicts
from lockstep.experiments.config.vendor_conflicts import vendor_conflicts
from lockstep.experiments.schema import Config, Optuna
from lockstep.experiments.schema.data import Corpus, Csv, CustomData, Outline, OwnText
from lockstep.experiments.schema.machine import Cuda, Slurm
from lockstep.experiments.schema.model import (
    Cnn,
    CustomModel,
    GemmSection,
    Gpt,
    Hf,
    LeNetSection,
    Mlp,
    Timm,
    ViTSection,
)
from lockstep.experiments.schema.optimizer import Sgd
from lockstep.experiments.schema.precision import CustomPrecision, LossScaled, Preset, Quantized
from lockstep.replicas.layout import per_rank

NO_VALIDATION = "A search would fit itself to the test data. Give it a validation split: data.val_fraction=0.2."
PATIENCE_NEEDS_VALIDATION = "train.patience watches the validation split, and there is none. Add data.val_fraction=0.2."


def check(config: Config, outline: Outline | None) -> None:
    """Refuse every conflict at once. Where only reading the data gives its `outline`, this is called again then."""
    if of_a_script := list(script_conflicts(config)):
        raise UserError("\n".join(of_a_script))
    found = [*_model_conflicts(config), *_training_conflicts(config), *_precision_conflicts(config)]
    found += [*_engine_conflicts(config), *_launch_conflicts(config), *_layout_conflicts(config)]
    found += [*_text_conflicts(config), *_tuning_conflicts(config, outline), *vendor_conflicts(config)]
    if outline:
        found += _data_conflicts(config, *outline)
    if found:
        raise UserError("\n".join(found))


def _nearest_divisor(number: int, wanted: int) -> int:
    return min((d for d in range(1, min(number, 2 * wanted) + 1) if number % d == 0), key=lambda d: abs(d - wanted))


def _model_conflicts(config: Config) -> Iterator[str]:
    model = config.model
    for group in ("model", "data", "optimizer", "schedule"):
        if (section := getattr(config, group)).name == "custom" and section.target is None:
            yield f"{group}=custom needs a class: add {group}._target_=my_module.MyClass."
    if config.loss.target is None and (config.loss.file or config.loss.model_extra):
        yield "The keys under loss need a loss of your own: add loss._target_=my_module.MyLoss."
    yield from _objective_conflicts(config)
    if isinstance(model, GemmSection) and config.data.name != "described":
        yield "model=gemm computes its own loss, and has no use for targets. Use data=described."
    if config.data.name == "described" and config.loss.target:
        yield "data=described has no targets to give to loss._target_. Let the model return its loss."
    if not isinstance(model, ViTSection):
        return
    if model.width % model.heads:
        yield (
            f"model.heads={model.heads} does not divide model.width={model.width}. "
            f"Nearest: model.heads={_nearest_divisor(model.width, model.heads)}"
        )
    if model.width * model.mlp_ratio < 1:
        yield f"model.mlp_ratio={model.mlp_ratio} leaves the MLP no units. Use at least {1 / model.width:g}."


def _objective_conflicts(config: Config) -> Iterator[str]:
    objective, train = config.objective, config.train
    if objective.target is None:
        if objective.file or objective.model_extra:
            yield "The keys under objective need a function: add objective._target_=my_module.my_objective."
        return
    of_a_task = {
        "loss._target_": config.loss.target,
        "custom_metric._target_": config.custom_metric.target,
        f"metric={config.metric}": config.metric not in ("auto", "loss"),
        "train.class_weights": train.class_weights,
        "train.min_accuracy": train.min_accuracy,
        "model.output": isinstance(config.model, CustomModel) and config.model.output is not None,
    }
    for key in filter(of_a_task.get, of_a_task):
        yield f"An objective computes the loss and the scores itself, so {key} has no part in it. Drop either."


def _data_conflicts(config: Config, shape: list[int], classes: int) -> Iterator[str]:
    model = config.model
    data = config.data
    sides = shape[1:] if len(shape) == 3 else []
    if isinstance(model, LeNetSection | Cnn | ViTSection | Timm) and not sides:
        yield f"model={model.name} needs images, and data={data.name} has none. Use data=digits or model=mlp."
    elif isinstance(model, LeNetSection) and min(sides) < 4:
        yield f"model=lenet pools twice, so it needs images with sides of at least 4, not {sides}."
    elif isinstance(model, ViTSection):
        seen = [math.ceil(side / 2 ** len(model.backbone)) for side in sides]
        if any(side % model.patch for side in seen):
            yield (
                f"model.patch={model.patch} does not divide the {seen[0]}x{seen[1]} input. "
                f"Nearest: model.patch={_nearest_divisor(math.gcd(*seen), model.patch)}"
            )
        if not model.head and model.width != classes:
            yield f"model.head=false makes the class token the class scores, so it needs model.width={classes}."
    if not sides and (data.crop or data.flip):
        yield f"data.crop and data.flip need images, and data={data.name} has none. Use data.mixup."
    elif data.crop and data.crop >= min(sides):
        yield f"data.crop={data.crop} can move the whole image out of sight. Use less than {min(sides)}."
    if data.shrink_until and not (sides and isinstance(model, Cnn | Timm | CustomModel)):
        yield "data.shrink_until needs images, and a model that takes them at any size, such as model=cnn. Set it to 0."
    if not classes and (config.metric == "accuracy" or config.train.min_accuracy or config.train.label_smoothing):
        yield "metric=accuracy, train.min_accuracy and train.label_smoothing need data with classes. Drop them."


def _training_conflicts(config: Config) -> Iterator[str]:
    data = config.data
    train = config.train
    ensemble = config.ensemble
    if data.name == "described" and data.mixup:
        yield "data.mixup would blend the tokens, lengths and masks of data=described. Set it to 0."
    if train.batch_size % train.accumulate:
        yield (
            f"train.accumulate={train.accumulate} does not divide train.batch_size={train.batch_size}, which counts "
            f"all micro-batches. Nearest: train.accumulate={_nearest_divisor(train.batch_size, train.accumulate)}"
        )
    if isinstance(config.optimizer, Sgd) and config.optimizer.nesterov and not config.optimizer.momentum:
        yield "optimizer.nesterov=true needs momentum: add optimizer.momentum=0.9."
    if config.schedule.cooldown and config.schedule.name != "trapezoid":
        yield "schedule.cooldown is the end of a trapezoid. Add schedule=trapezoid, or set schedule.cooldown=null."
    schedule = config.schedule
    if schedule.name != "custom" and (
        schedule.target or schedule.file or schedule.model_extra or schedule.every != "auto"
    ):
        yield "schedule._target_, schedule.every and further keys are for a scheduler of your own. Add schedule=custom."
    if schedule.name == "custom" and (
        config.layout.used or config.zero_stage or config.precision.level in ("O2", "O3")
    ):
        yield "A scheduler needs a torch optimizer, which a layout, ZeRO and levels O2 and O3 replace. Drop either."
    if ensemble.sampling == "kfold" and ensemble.size < 2:
        yield "ensemble.sampling=kfold has a fold for each member, so it needs at least two: add ensemble.size=5."
    if ensemble.member is not None and ensemble.member >= ensemble.size:
        yield f"ensemble.member={ensemble.member} is not in the ensemble. The last is {ensemble.size - 1}."
    if config.search and not data.val_fraction and data.name != "folder":  # which may have a val/ of its own
        yield NO_VALIDATION
    if isinstance(config.search, Optuna) and config.search.rungs and config.search.batch == 1:
        yield "search.rungs compares the trials of a batch, and search.batch=1 has only one. Raise it."


def _precision_conflicts(config: Config) -> Iterator[str]:
    precision = config.precision
    if precision.name == "fp32" and precision.backend == "emulated":
        yield "precision.backend=emulated has nothing to emulate in fp32. Name a precision, such as precision=fp8."
    if precision.level and precision.name not in ("fp8", "fp8_current"):
        yield f"precision.level needs one scale a tensor, unlike {precision.name}. Use precision=fp8 or fp8_current."
    if precision.level in ("O2", "O3") and config.optimizer.name in ("sgd", "custom"):
        lack = "SGD has none" if config.optimizer.name == "sgd" else "your optimizer keeps its own"
        yield f"precision.level={precision.level} shrinks Adam's moments, and {lack}. Use O1 or optimizer=adamw."
    if isinstance(precision, LossScaled) and not precision.dynamic:
        for key in ("initial_scale", "growth_interval", "hysteresis"):
            if getattr(precision, key) is not None:
                yield f"precision.{key} needs precision.loss_scale=dynamic. Add that, or set precision.{key}=null."
    if not isinstance(precision, Quantized):
        return
    if isinstance(config.accelerator, Cuda) and config.accelerator.tf32:
        yield f"accelerator.tf32=true would round the emulation of {precision.name} a second time. Set it to false."
    if isinstance(precision, CustomPrecision) and precision.target is None:
        yield "precision=custom needs a function that returns a Recipe: add precision._target_=my_module.my_recipe."
    if isinstance(precision, Preset) and precision.format not in precision.formats:
        fits = precision.formats[0]
        yield f"precision.format={precision.format} does not fit {precision.name}. Nearest: precision.format={fits}"
    is_not_fp8 = isinstance(precision, Preset) and "e4m3" not in precision.formats
    if precision.backend == "torch" and (is_not_fp8 or len(config.ensemble.members) > 1):
        yield "precision.backend=torch has no four-bit or int8 matmuls, and none for an ensemble. Set it to emulated."
    if precision.accumulator != "fp32":
        asked = f"precision.accumulator={precision.accumulator}"
        if is_not_fp8 or precision.name == "mxfp8":
            yield f"{asked} has no rule for {precision.name}. Use fp8, fp8_current or fp8_rowwise, or drop it."
        if precision.backend not in ("auto", "emulated", "torch") or config.worker:
            other = "accelerator=ipu" if config.accelerator.name == "ipu" else f"precision.backend={precision.backend}"
            yield f"{asked} is emulated, and {other} adds in its own way. Drop either."
    if precision.convolutions is True and precision.linear_only:
        yield "precision.linear_only=true leaves no room for precision.convolutions=true. Drop either."
    is_mixed = precision.convolutions is True or precision.rules
    if is_mixed and (precision.level or precision.backend in ("te", "msamp")):
        yield (
            "Storage levels and the vendors' back ends have one recipe, for linear layers. Drop precision.rules and "
            "precision.convolutions, or use precision.level=null precision.backend=auto."
        )
    if precision.backend == "te" and getattr(precision, "scale_rule", "mx_ceil") == "mx_floor":
        yield "TransformerEngine rounds MX scales up. Use precision.scale_rule=mx_ceil, or precision.backend=auto."


def _engine_conflicts(config: Config) -> Iterator[str]:
    engine = config.engine
    precision = config.precision
    if config.zero_stage is None and (engine.zero_stage is not None or engine.config):
        yield "engine.zero_stage and engine.config are DeepSpeed's, which does not run here. Add engine=deepspeed."
    if engine.name != "fsdp" and not engine.reduce_micro_batches:
        yield "engine.reduce_micro_batches is FSDP2's, which does not run here. Drop it, or add engine=fsdp."
    if engine.name != "fsdp" and config.zero_stage is None:
        return
    name = "engine=fsdp" if engine.name == "fsdp" else f"ZeRO-{config.zero_stage}"
    if len(config.ensemble.members) > 1 or config.launcher.name == "fused" or config.layout.used:
        yield f"{name} divides one model, not a stack of them. Use engine=ddp, or ensemble.size=1 without a layout."
    if config.zero_stage and config.optimizer.name == "custom":
        yield f"{name} gives an optimizer flat pieces, which yours may take for whole tensors. Use engine=ddp or fsdp."
    half = getattr(precision, "around", precision.name)
    if config.zero_stage == 3 and half.endswith("_o2"):
        yield (
            f"{half} casts all weights at once, and {name} never holds them all. Use {half.removesuffix('_o2')}, or "
            "engine=ddp, engine=fsdp or engine.zero_stage=2."
        )


def _launch_conflicts(config: Config) -> Iterator[str]:
    launcher = config.launcher
    if not isinstance(launcher, Slurm):
        return
    if 0 < (launcher.gpus or 0) < launcher.nproc:
        yield f"launcher.nproc={launcher.nproc} ranks need a GPU each, and launcher.gpus={launcher.gpus}. Raise it."
    if launcher.grace >= 60 * launcher.minutes:
        yield f"launcher.grace={launcher.grace} seconds leave nothing of launcher.minutes={launcher.minutes}. Lower it."
    if config.search and (launcher.dry_run or not launcher.wait):
        yield "A search draws its trials from the results so far. Add launcher.wait=true, without a dry run."


def _layout_conflicts(config: Config) -> Iterator[str]:
    layout = config.layout
    if not layout.used:
        given = (layout.inputs.kind, layout.reduction, layout.outputs, layout.read_back)
        if given != ("none", "mean", "final", "group"):
            yield "The keys under layout need replicas to lay out. Add layout.replicas=2 or more."
        return
    if len(config.ensemble.members) > 1 or config.launcher.name == "fused":
        yield "A stack holds replicas or members, not both. With a layout, use ensemble.size=1 launcher=local."
    try:
        per_rank(layout.built(config.train.accumulate), config.launcher.ranks or 1)
    except UserError as error:
        yield str(error)


def _text_conflicts(config: Config) -> Iterator[str]:
    model = config.model
    data = config.data
    if isinstance(model, Gpt):
        yield from _head_conflicts(model)
        yield from _expert_conflicts(model)
        if not isinstance(data, Corpus | CustomData):
            yield f"model=gpt needs text, and data={data.name} has none. Use data=shakespeare or data=text."
    if isinstance(model, Hf) and not isinstance(data, Corpus | CustomData | Csv):
        yield f"model=hf needs text, and data={data.name} has none. Use data=shakespeare, data=text or data=csv."
    if isinstance(model, Mlp) and isinstance(data, Corpus):
        yield f"data={data.name} needs a language model, which model=mlp is not. Add model=gpt."
    if isinstance(data, Corpus) and data.mixup:
        yield "data.mixup cannot blend tokens. Set it to 0."
    if isinstance(data, OwnText) and data.test_path and data.test_fraction:
        yield f"data.test_path is the test split. Remove data.test_fraction={data.test_fraction}."


def _head_conflicts(model: Gpt) -> Iterator[str]:
    """An attention head needs an even width, since rotary positions turn its features in pairs."""
    if model.width % 2:
        yield f"model.width={model.width} is odd, and so is a head. Nearest: model.width={model.width + 1}"
    elif model.width % (2 * model.heads):
        fitting = [heads for heads in range(1, min(model.width, 2 * model.heads)) if model.width % (2 * heads) == 0]
        yield (
            f"model.heads={model.heads} does not divide model.width={model.width} into heads of an even width. "
            f"Nearest: model.heads={min(fitting, key=lambda heads: abs(heads - model.heads))}"
        )


def _tuning_conflicts(config: Config, outline: Outline | None) -> Iterator[str]:
    train = config.train
    moments = config.normalize_images
    yield from _metric_conflicts(config)
    if train.patience and not config.data.val_fraction and config.data.name != "folder":  # which may have a val/
        yield PATIENCE_NEEDS_VALIDATION
    if train.class_weights and config.loss.target:
        yield "train.class_weights is for the built-in loss. Give the weights to your own, as in +loss.weight=[1,9]."
    if isinstance(train.class_weights, list) and not any(train.class_weights):
        yield "train.class_weights needs a weight above 0. For no weights, set it to null."
    if outline and not outline[1] and (train.class_weights or config.metric in ("auc", "f1")):
        yield "metric=auc, metric=f1 and train.class_weights need data with classes. Drop them."
    if isinstance(moments, list) and not (len(moments[0]) == len(moments[1]) > 0 and min(moments[1]) > 0):
        yield "normalize_images needs as many means as deviations, which are above 0: [[0.5,0.5,0.5],[0.2,0.2,0.2]]."
    elif isinstance(moments, list) and max(moments[0] + moments[1]) > 1:
        yield "normalize_images is for pixels from 0 to 1. Divide its numbers by 255."
    for group in config.optimizer.groups or ():
        if group.lr_scale is None and group.weight_decay is None:
            yield f"The entry of optimizer.groups for '{group.match}' changes nothing. Add lr_scale or weight_decay."


def _metric_conflicts(config: Config) -> Iterator[str]:
    own = config.custom_metric
    if own.target is None and (config.metric == "custom" or own.file or own.better or own.model_extra):
        yield "A metric of your own needs a function: add custom_metric._target_=my_module.my_metric."
    if own.target and own.better is None:
        yield f"Say which way {own.target} improves: add custom_metric.better=higher or custom_metric.better=lower."
    if own.target and config.metric in ("auc", "f1"):
        yield f"A run has metric={config.metric} or a metric of your own. Drop either."


def _expert_conflicts(model: Gpt) -> Iterator[str]:
    if model.experts == 1 or 0 < model.experts < model.active_experts:
        yield (
            f"model.experts={model.experts} leaves no choice of model.active_experts={model.active_experts}. "
            "Use more experts, or model.experts=0 for a plain MLP."
        )
    if model.experts and model.width % 8:
        yield f"Experts need a width that 8 divides. Nearest: model.width={8 * max(1, round(model.width / 8))}"
