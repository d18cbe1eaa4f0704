"""A config's parity check: its engine as training would build it, and a reference made of torch's own parts."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from lockstep.core.world import World
from lockstep.experiments.builders import build
from lockstep.experiments.builders.datasets import build_data
from lockstep.experiments.builders.modules import model_spec, signature
from lockstep.experiments.builders.objectives import build_objective
from lockstep.experiments.builders.optimizers import custom_optimizer
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.optimizer import Adam, AnyOptimizer, CustomOptimizer, Sgd
from lockstep.modules.activations import train_without_noise
from lockstep.optim import Lamb
from lockstep.parity.engines import EngineCheck
from lockstep.parity.findings import TOLERANCES, Report, Tolerances
from lockstep.parity.reference import Reference
from lockstep.replicas.local import as_one_replica

_MSAMP_UPDATES = 0.25  # its rounded moments stay in the worker, so the reference cannot restart from them
_WARM_UP = 4  # updates in which delayed FP8 scales find the sizes of their tensors


def check_parity(world: World, config: Config) -> Report:
    assert config.parity
    steps, notes = config.parity.steps, ["Dropout and stochastic depth are off on both sides."]
    if config.layout.iterations > 1:
        notes.append("Each of the layout's iterations is made and compared as a step of its own.")
    config = config.model_copy(
        update={"layout": config.layout.model_copy(update={"iterations": 1, "outputs": "final"})}
    )
    warm_up = _WARM_UP if config.precision.name == "fp8" else 0
    if warm_up:
        notes.append(f"The first {warm_up} updates warm the delayed scales, and are not compared.")

    training, layout = build([config], world, watched=True), config.layout.built(config.train.accumulate)
    model, objective = (
        as_one_replica(model_spec(config, training.data_info).create(0), layout, 0),
        training.learner.objective,
    )
    train_without_noise(model)
    if config.loss.target:  # which may hold tensors on the device
        soft = bool(config.data.mixup or config.train.label_smoothing)
        objective = build_objective(config, build_data(config.data), torch.device("cpu"), soft)
    check = EngineCheck(
        training.engine,
        Reference(model, signature(config), objective, layout if config.layout.used else None),
        partial(_plain_optimizer, config.optimizer),
        config.train.clip_norm,
        training.learner.micro_batch,
        _tolerances(config),
        world,
    )
    whole = training.loader.unshared()
    return check.run(lambda step: (training.loader.batch(step), whole.batch(step)), steps, warm_up, notes)


def _tolerances(config: Config) -> Tolerances:
    assert config.parity
    given, usual = config.parity, TOLERANCES[config.precision.name]
    if config.precision.level in ("O2", "O3") and config.precision.backend == "msamp":
        usual = usual._replace(update=_MSAMP_UPDATES)
    chosen: dict[str, Any] = {
        kind: getattr(given, f"{kind}_tolerance") or given.tolerance for kind in ("output", "gradient", "update")
    }
    return usual._replace(**{kind: tolerance for kind, tolerance in chosen.items() if tolerance})


def _plain_optimizer(chosen: AnyOptimizer, weights: list[Tensor]) -> torch.optim.Optimizer:
    if isinstance(chosen, CustomOptimizer):
        return custom_optimizer(chosen)(weights)
    spared = [weight for weight in weights if chosen.exclude_bias_and_norm and weight.ndim <= 1]
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in weights if not chosen.exclude_bias_and_norm or weight.ndim > 1]},
        {"params": spared, "weight_decay": 0.0, "pin_ratio": True},
    ]
    if isinstance(chosen, Sgd):
        return torch.optim.SGD(groups, chosen.lr, chosen.momentum, 0, chosen.weight_decay, chosen.nesterov)
    numbers = (chosen.lr, (chosen.beta1, chosen.beta2), chosen.eps, chosen.weight_decay)
    if isinstance(chosen, Adam):
        return (torch.optim.AdamW if chosen.name == "adamw" else torch.optim.Adam)(groups, *numbers)
    return Lamb(groups, *numbers, **chosen.model_dump(include={"bias_correction", "max_weight_norm", "pin_ratio"}))
