"""What a vendor's software cannot express, as far as the config tells. It is refused, and never approximated."""

from collections.abc import Iterator

from lockstep.experiments.schema import Config
from lockstep.experiments.schema.machine import Cuda, Ipu
from lockstep.experiments.schema.model import ViTSection
from lockstep.experiments.schema.optimizer import LambSection
from lockstep.experiments.schema.precision import Delayed, Quantized
from lockstep.vendors.installation import REMEDIES

_IPUS_IN_A_PROCESS = 64
_MSAMP_WINDOW = 16

Needs = dict[str, bool]  # the settings that a vendor needs, and whether the config has each


def vendor_conflicts(config: Config) -> Iterator[str]:
    accelerator = config.accelerator
    backend = config.precision.backend
    if backend == "te":
        yield from _unmet("precision.backend=te", _te(config), "precision.backend=auto")
    if backend == "msamp":
        yield from _unmet("precision.backend=msamp", _msamp(config), "precision.backend=auto")
    if config.uses_apex:
        yield from _unmet("optimizer.backend=apex", _apex(config), "optimizer.backend=native")
    if isinstance(accelerator, Ipu):
        yield from _unmet("accelerator=ipu", _ipu(config), "accelerator=cpu")
        if config.layout.replicas > _IPUS_IN_A_PROCESS:
            yield (
                f"layout.replicas={config.layout.replicas} asks for {config.layout.replicas} IPUs, and one process "
                f"can drive {_IPUS_IN_A_PROCESS}. Lower it, or use accelerator=cpu."
            )
    if accelerator.name in ("npu", "mps"):
        yield from _unmet(f"accelerator={accelerator.name}", _without_fp8(config), "accelerator=cpu")
    if isinstance(accelerator, Cuda | Ipu):
        if config.worker and not accelerator.python:
            yield f"{config.worker} runs under an interpreter of its own. {REMEDIES[config.worker]}"
        elif accelerator.python and not config.worker:
            yield "accelerator.python is the interpreter of MS-AMP. Add precision.backend=msamp, or set it to null."


def _unmet(choice: str, needs: Needs, portable: str) -> Iterator[str]:
    if missing := [setting for setting, met in needs.items() if not met]:
        yield f"{choice} needs {'; '.join(missing)}. Change that, or use {portable}."


def _one_eager_model(config: Config) -> Needs:
    return {
        "ensemble.size=1": len(config.ensemble.members) == 1,
        "train.compile=false": config.train.compile is not True,
    }


def _te(config: Config) -> Needs:
    precision = config.precision
    model = config.model
    needs = _one_eager_model(config) | {
        "precision=fp8, fp8_current or mxfp8": precision.name in ("fp8", "fp8_current", "mxfp8"),
        "precision.level=null": precision.level is None,
        "precision.stochastic_rounding=false": not getattr(precision, "stochastic_rounding", False),
        "no layout": not config.layout.used,
        "whole weights on every rank, as under engine=ddp": config.engine.name != "fsdp" and config.zero_stage != 3,
    }
    if isinstance(model, ViTSection):
        needs |= {
            "model.activation=gelu_tanh, relu or silu": model.activation in ("gelu_tanh", "relu", "silu"),
            "model.attention_scale=null": model.attention_scale is None,
            "model.dropout=0, since it drops nothing inside the MLP": not model.dropout,
        }
    return needs


def _apex(config: Config) -> Needs:
    return {
        "optimizer=adam, adamw or lamb": config.optimizer.name != "sgd",
        "optimizer.groups=null with LAMB": not (config.optimizer.groups and config.optimizer.name == "lamb"),
        "precision.level=null or O1": config.precision.level not in ("O2", "O3"),
        "whole tensors, as under engine=ddp": config.engine.name != "fsdp" and config.zero_stage is None,
    }


def _in_worker(config: Config) -> Needs:
    return _one_eager_model(config) | {
        "optimizer.backend=native": not config.uses_apex,
        "loss._target_=null": config.loss.target is None,
        "objective._target_=null": config.objective.target is None,
        "a built-in schedule": config.schedule.name != "custom",
        "train.ema=null": config.train.ema is None,
        "train.class_weights=null": config.train.class_weights is None,
        "optimizer.groups=null": not config.optimizer.groups,
    }


def _msamp(config: Config) -> Needs:
    precision = config.precision
    sharded = config.precision.level == "O3"
    needs = _in_worker(config) | {
        "accelerator=cuda": config.accelerator.name == "cuda",
        "precision=fp8": precision.name == "fp8",
        "precision.level=O1, O2 or O3": precision.level is not None,
        "optimizer=adam or adamw": config.optimizer.name in ("adam", "adamw"),
        "no layout": not config.layout.used,
    }
    if isinstance(precision, Delayed):
        needs |= {
            f"precision.history={_MSAMP_WINDOW}": precision.history == _MSAMP_WINDOW,
            "precision.margin=0": precision.margin == 0,
            "precision.amax=max": precision.amax == "max",
            "precision.format=hybrid": precision.format == "hybrid",
            "precision.stochastic_rounding=false": not precision.stochastic_rounding,
            "precision.around=bf16 or fp32": precision.around in ("auto", "bf16", "fp32"),
            "precision.loss_scale=null": precision.loss_scale in (None, "auto"),
        }
    if sharded:
        return needs | {
            "engine=deepspeed at stage 1 or 2, for level O3": config.zero_stage in (1, 2),
            "level O1 or O2 for a parity check, since its ZeRO shows no gradients": config.parity is None,
        }
    alone = config.zero_stage is None and config.engine.name == "auto" and (config.launcher.ranks or 1) == 1
    return needs | {"precision.level=O3 engine=deepspeed for any other engine, or several ranks": alone}


def _ipu(config: Config) -> Needs:
    layout = config.layout
    optimizer = config.optimizer
    train = config.train
    steady = config.schedule.name == "constant" and not config.schedule.warmup_steps
    sharded = [group.name for group in layout.weights if group.kind != "all"]
    needs = _in_worker(config) | {
        "precision=fp32": config.precision.name == "fp32",
        "optimizer=sgd, adam, adamw or lamb": optimizer.name not in ("custom", "muon"),
        "one process, with layout.replicas for more IPUs": (config.launcher.ranks or 1) == 1,
        "engine=auto": config.engine.name == "auto" and config.zero_stage is None,
        "a constant rate without warm-up for layout.iterations": steady or layout.iterations == 1,
        "layout.read_back=group": layout.read_back == "group",
        "data.shrink_until=0, since its program has one image size": not config.data.shrink_until,
        "top-level parameters in layout.weights": not any("." in name for name in sharded),
        "train.clip_norm=null with sharded weights": not (sharded and train.clip_norm),
        "layout.iterations=1 and train.accumulate=1 with grouped inputs": (
            layout.inputs.kind == "none" or layout.iterations * train.accumulate == 1
        ),
    }
    if isinstance(optimizer, LambSection):
        needs |= {
            "train.clip_norm=null with LAMB": train.clip_norm is None,
            "optimizer.pin_ratio=false": not optimizer.pin_ratio,
            "optimizer.exclude_bias_and_norm=false with LAMB": not optimizer.exclude_bias_and_norm,
        }
    return needs


def _without_fp8(config: Config) -> Needs:
    precision = config.precision
    return {
        "precision.level=null, since it has no FP8 tensors": precision.level is None,
        "precision.backend=emulated": not isinstance(precision, Quantized) or precision.backend in ("auto", "emulated"),
        "one process": config.accelerator.name != "mps" or (config.launcher.ranks or 1) == 1,
    }
