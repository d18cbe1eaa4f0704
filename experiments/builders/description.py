"""What a run says about itself before it starts, and repeats in its summary."""

import logging
import re
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import nn

from lockstep.core.world import ALONE, World
from lockstep.experiments.builders.metrics import chosen_metric
from lockstep.experiments.builders.modules import for_the_constructor
from lockstep.experiments.builders.normalization import with_normalization
from lockstep.experiments.builders.precisions import around
from lockstep.experiments.schema import Config
from lockstep.launch.slurm import own_job
from lockstep.optim.rules import MuonRule
from lockstep.replicas.layout import table
from lockstep.runs.provenance import provenance
from lockstep.training.assembly import Training

log = logging.getLogger("lockstep.build")

_MATMULS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def introduce(config: Config, training: Training, world: World = ALONE) -> dict[str, Any]:
    """Log the opening lines, and give the facts for the summary."""
    data, execution = training.data, training.execution
    network, precision = execution.network, execution.network.precision
    members, compile, name = training.members.models.setup.size, execution.compiled, config.precision.name
    sizes = {"train": data.train, "val": data.val, "test": data.test}
    counts = ", ".join(f"{split.size:,} {label}" for label, split in sizes.items() if split)
    text = f"; context {data.train.labels.shape[1]:,}, over {data.vocabulary}" if data.task == "language" else ""
    log.info(f"data       {config.data.name}: {counts}{text}")
    if isinstance(moments := with_normalization(config, data).normalize_images, list):
        mean, std = (", ".join(f"{value:.3g}" for value in each) for each in moments)
        log.info(f"           normalised with means of {mean} and deviations of {std}")
    stack = f", {members:,} members{'' if execution.in_turn else ' in one vmapped step'}" if members > 1 else ""
    log.info(f"model      {config.model.name}: {training.members.info.parameters:,} parameters{stack}")
    if execution.in_turn:
        log.info(f"           The {'replicas' if config.layout.used else 'members'} take turns: {execution.in_turn}.")
    if config.optimizer.name == "muon" and not world.rank:  # which alone logs, since this builds a whole model
        log.info(f"           {_left_to_adamw(training)}")
    for key in for_the_constructor(config.model):
        log.info(f"           model.{key} goes to the constructor, which takes an argument of that name.")
    for note in training.notes:
        log.info(f"           {note}")
    mode = "compiled (the first step takes a while; train.compile=false skips that)" if compile else "eager"
    engine = _engine_name(config, training, world)
    ranks = (
        f", {engine} on {world.size} rank{'s' * (world.size > 1)}"
        if engine not in ("single", "stacked", "in_turn")
        else ""
    )
    device = _in_worker(config) if config.worker else str(network.device)
    log.info(f"device     {device}{ranks}, {'scored on the cpu' if config.worker else mode}")
    if network.device.type == "cuda" and training.batch_world.size > 1 and "nccl" not in dist.get_backend():
        log.warning("Some ranks share a GPU, so their messages go through the host. Expect that to be slow.")
    metric, higher_is_better = chosen_metric(config, data)
    whole: dict[str, Any] = {"metric": metric, "higher_is_better": higher_is_better}
    whole |= {"engine": engine, "world_size": world.size}
    if job := own_job():
        whole["slurm_job"] = job
    if layout := training.members.models.setup.layout:
        header, *rows = table(layout)
        whole["layout"] = {"header": header, "rows": rows}
        log.info("layout     " + str(layout).replace("\n", "\n           "))

    why = f" ({precision.reason})" if precision.emulated and precision.reason else ""
    level = f" at level {config.precision.level}" if precision.level else ""
    log.info(f"precision  {name}{level} on the {precision.backend} back end{why}")
    facts: dict[str, Any] = {"name": name, "backend": precision.backend}
    if coverage := training.coverage:
        facts |= {"around": around(config, network.device), "layers": list(network.layers)}
        facts |= {"coverage": coverage.share, "warning": coverage.warning()}
        emulated = "emulated " if precision.half and precision.half.emulated and not config.worker else ""
        only = "only plain linear layers: " if precision.only_linear else ""
        log.info(f"           converted {only}{_folded(network.layers)}")
        for rule in getattr(config.precision, "rules", ()):
            when = f", from step {rule.from_step}" if rule.from_step > 1 else ""
            log.info(f"           {rule.precision} for {rule.layers}: {', '.join(rule.passes)}{when}")
        left = dict.fromkeys([*network.unconverted, *(name for name in coverage.flops if name not in network.layers)])
        others = f"{_folded(left)} and " if left else ""
        log.info(f"           left in {emulated}{facts['around']}: {others}all that is no matmul with a weight")
        log.info(f"           coverage {coverage.share:.1%} of the FLOPs of weight matmuls and convolutions")
    elif precision.half:
        facts["layers"] = [name for name, module in network.model.named_modules() if isinstance(module, _MATMULS)]
        rest = "all else but BatchNorm" if precision.half.whole_model else "any other matmul"
        log.info(f"           converted {_folded(facts['layers'])} and {rest}")
    if precision.level and training.members.models.setup.shard:
        log.info(
            "           weights and gradients are rounded tensor by tensor, and stay in this engine's fp32 buffers"
        )
    for warning in training.warnings:
        log.warning(warning)
    return whole | {"device": device, "compiled": compile, "precision": facts, **provenance()}


def _left_to_adamw(training: Training) -> str:
    """Muon takes the last matrix for the head, which the user should see."""
    shapes = training.execution.network.shapes
    groups = [group for group in training.members.groups(range(1)) or () if not isinstance(group.rule, MuonRule)]
    matrices = [name for group in groups for name in group.names if len(shapes.get(name, ())) > 1]
    return f"Muon leaves to AdamW: {', '.join(filter(None, [_folded(matrices), 'all vectors']))}."


def _engine_name(config: Config, training: Training, world: World) -> str:
    if config.worker:
        return "worker"
    if config.zero_stage is not None:
        return f"zero{config.zero_stage}"
    if config.layout.used:
        return "replicas"
    if config.engine.name != "auto":
        return config.engine.name
    if world.size > 1:
        return "ddp" if training.batch_world.size > 1 else "member_parallel"
    return (
        "in_turn" if training.execution.in_turn else "stacked" if training.members.models.setup.size > 1 else "single"
    )


def _in_worker(config: Config) -> str:
    return "ipu simulator" if getattr(config.accelerator, "simulator", False) else config.accelerator.name


def _folded(names: Iterable[str]) -> str:
    """Names that differ in one number, written once: blocks.{0,1}.mlp.fc1."""
    numbers: dict[tuple[str, str], list[str]] = {}
    for name in names:
        before, number, after = (*re.split(r"(?<=\.)(\d+)(?=\.|$)", name, maxsplit=1), "", "")[:3]
        numbers.setdefault((before, after), []).append(number)
    return ", ".join(
        f"{before}{found[0] if len(found) == 1 else '{' + ','.join(found) + '}'}{after}"
        for (before, after), found in numbers.items()
    )
