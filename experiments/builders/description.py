"""What a run says about itself before it starts, and repeats in its summary."""

import logging
import re
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import nn

from lockstep.core.world import ALONE, World
from lockstep.data.dataset import DataSet
from lockstep.experiments.builders.losses import chosen_metric
from lockstep.experiments.builders.modules import for_the_constructor
from lockstep.experiments.builders.precisions import around
from lockstep.experiments.builders.starting_weights import with_normalization
from lockstep.experiments.schema import Config
from lockstep.launch.slurm import own_job
from lockstep.native.build import Choice, choose
from lockstep.optim.rules import MuonRule
from lockstep.precision.wrapper import PrecisionWrapper
from lockstep.replicas.layout import table
from lockstep.report import numerals
from lockstep.runs.folder import provenance
from lockstep.training.assembly import Training

log = logging.getLogger("lockstep.build")

_MATMULS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_INDENT = " " * 11  # the width of a heading such as "precision"


def introduce(config: Config, training: Training, world: World = ALONE) -> dict[str, Any]:
    """Log the opening lines of a run, and return the facts that its summary repeats."""
    facts = _facts(config, training, world)
    _log_data(config, training.data)
    _log_model(config, training, world)
    _log_device(config, training, facts)
    if layout := training.members.setup.layout:
        log.info("layout     " + str(layout).replace("\n", f"\n{_INDENT}"))
    _log_precision(config, training, facts["precision"])
    for warning in training.warnings:
        log.warning(warning)
    return facts


def _facts(config: Config, training: Training, world: World) -> dict[str, Any]:
    metric, higher_is_better = chosen_metric(config, training.data)
    facts: dict[str, Any] = {"metric": metric, "higher_is_better": higher_is_better}
    facts |= {"engine": _engine_name(config, training, world), "world_size": world.size}
    if job := own_job():
        facts["slurm_job"] = job
    if layout := training.members.setup.layout:
        header, *rows = table(layout)
        facts["layout"] = {"header": header, "rows": rows}
    of_worker = "ipu simulator" if getattr(config.accelerator, "simulator", False) else config.accelerator.name
    facts["device"] = of_worker if config.worker else str(training.execution.network.device)
    facts["compiled"] = training.execution.compiled
    facts["precision"] = _precision_facts(config, training)
    return facts | provenance()


def _precision_facts(config: Config, training: Training) -> dict[str, Any]:
    network = training.execution.network
    facts: dict[str, Any] = {"name": config.precision.name, "backend": network.precision.backend}
    if coverage := training.coverage:
        facts |= {"around": around(config, network.device), "layers": list(network.layers)}
        facts |= coverage.summary()
        if kernel := _kernel(network):
            facts["kernel"] = kernel.path
        if network.precision.accumulator != "fp32":
            facts["accumulator"] = network.precision.accumulator
    elif network.precision.half:
        facts["layers"] = [name for name, module in network.model.named_modules() if isinstance(module, _MATMULS)]
    return facts


def _kernel(network: PrecisionWrapper) -> Choice | None:
    """What emulates the quantised matmuls, if a CPU does."""
    precision = network.precision
    return choose(precision.kernel) if network.device.type == "cpu" and precision.backend == "emulated" else None


def _log_detail(text: str) -> None:
    log.info(_INDENT + text)


def _log_data(config: Config, data: DataSet) -> None:
    counts = ", ".join(f"{split.size:,} {name}" for name, split in data.splits.items())
    if data.source:
        counts = counts.replace(f"{data.train.size:,} train", "a stream to train on") if data.is_endless else counts
        counts += f"; batches of {data.source.loader.batch_size or 'its sampler'} from a DataLoader"
    text = f"; context {data.train.labels.shape[1]:,}, over {data.vocabulary}" if data.task == "language" else ""
    log.info(f"data       {config.data.name}: {counts}{text}")
    if data.redraw:
        _log_detail("its samples are random, so training reads each anew")
    moments = with_normalization(config, data).normalize_images
    if isinstance(moments, list):
        mean, std = (", ".join(f"{value:.3g}" for value in each) for each in moments)
        _log_detail(f"normalised with means of {mean} and deviations of {std}")


def _log_model(config: Config, training: Training, world: World) -> None:
    members = training.members.setup.size
    in_turn = training.execution.in_turn
    stack = f", {members:,} members{'' if in_turn else ' in one vmapped step'}" if members > 1 else ""
    log.info(f"model      {config.model.name}: {training.members.info.parameters:,} parameters{stack}")
    if in_turn:
        _log_detail(f"The {'replicas' if config.layout.used else 'members'} take turns: {in_turn}.")
    if config.optimizer.name == "muon" and not world.rank:  # this builds a whole model, and only rank 0 logs
        _log_detail(_left_to_adamw(training))
    for key in for_the_constructor(config.model):
        _log_detail(f"model.{key} goes to the constructor, which takes an argument of that name.")
    for note in training.notes:
        _log_detail(note)


def _log_device(config: Config, training: Training, facts: dict[str, Any]) -> None:
    parts = [facts["device"]]
    if facts["engine"] not in ("single", "stacked", "in_turn"):
        ranks = facts["world_size"]
        parts.append(f"{facts['engine']} on {ranks} rank{'s' * (ranks > 1)}")
    if config.worker:
        parts.append("scored on the cpu")
    elif facts["compiled"]:
        parts.append("compiled (the first step takes a while; train.compile=false skips that)")
    else:
        parts.append("eager")
    log.info(f"device     {', '.join(parts)}")
    on_gpus = training.execution.network.device.type == "cuda" and training.batch_world.size > 1
    if on_gpus and "nccl" not in dist.get_backend():
        log.warning("Some ranks share a GPU, so their messages go through the host. Expect that to be slow.")


def _log_precision(config: Config, training: Training, facts: dict[str, Any]) -> None:
    network = training.execution.network
    precision = network.precision
    why = f" ({precision.reason})" if precision.emulated and precision.reason else ""
    level = f" at level {config.precision.level}" if precision.level else ""
    log.info(f"precision  {facts['name']}{level} on the {precision.backend} back end{why}")
    if coverage := training.coverage:
        if kernel := _kernel(network):
            _log_detail(f"multiplied by {kernel}")
        only = "only plain linear layers: " if precision.only_linear else ""
        _log_detail(f"converted {only}{_folded(network.layers)}")
        for rule in getattr(config.precision, "rules", ()):
            when = f", from step {rule.from_step}" if rule.from_step > 1 else ""
            _log_detail(f"{rule.precision} for {rule.layers}: {', '.join(rule.passes)}{when}")
        left = [name for name in coverage.layers if name not in network.layers]
        others = f"{_folded(left)} and " if left else ""
        converted = "these matmuls" if precision.attention else "matmuls with a weight"
        emulated = "emulated " if precision.half and precision.half.emulated and not config.worker else ""
        _log_detail(f"left in {emulated}{facts['around']}: {others}everything but {converted}")
        _log_detail(f"coverage {numerals.coverage(coverage.summary())}")
        if coverage.missed:
            _log_detail(f"missed {coverage.missed:.1%}: {_folded(coverage.missed_by_layer)}")
    elif precision.half:
        rest = "all else but BatchNorm" if precision.half.whole_model else "any other matmul"
        _log_detail(f"converted {_folded(facts['layers'])} and {rest}")
    if precision.level and training.members.setup.shard:
        _log_detail("weights and gradients are rounded tensor by tensor, and stay in this engine's fp32 buffers")


def _left_to_adamw(training: Training) -> str:
    """Say which matrices Muon leaves to AdamW. It guesses which is the head, and the user should see that."""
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
    if training.execution.in_turn:
        return "in_turn"
    return "stacked" if training.members.setup.size > 1 else "single"


def _folded(names: Iterable[str]) -> str:
    """Join names, and write those that differ in one number once: blocks.{0,1}.mlp.fc1."""
    numbers: dict[tuple[str, str], list[str]] = {}
    for name in names:
        before, number, after = (*re.split(r"(?<=\.)(\d+)(?=\.|$)", name, maxsplit=1), "", "")[:3]
        numbers.setdefault((before, after), []).append(number)
    return ", ".join(
        f"{before}{found[0] if len(found) == 1 else '{' + ','.join(found) + '}'}{after}"
        for (before, after), found in numbers.items()
    )
