"""Scoring stored weights with the engine that would train them."""

import logging
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from experiments.builders import Training, build
from experiments.schema import Config
from lockstep.errors import UserError
from lockstep.evaluation import evaluate
from lockstep.runs import results
from lockstep.runs.checkpoints import load_checkpoint
from lockstep.runs.folder import RunFolder

log = logging.getLogger("lockstep.evaluate")

_CALIBRATION_STEPS = 8
_SCALES = "history/scales"


def score(config: Config, folder: RunFolder, file: Path, as_trained: bool) -> dict[str, Any]:
    """The scores of the weights in `file`, in the form of a summary. Members that diverged do not vote."""
    try:
        weights = load_file(file)
    except SafetensorError as error:
        raise UserError(
            f"{file} is damaged. Delete it and summary.json, and run the training command again."
        ) from error
    members = len(config.ensemble.members)

    def load(member: int, model: nn.Module) -> None:
        try:
            model.load_state_dict({name: t[member] for name, t in weights.items()} if members > 1 else weights)
        except RuntimeError as error:
            cause = str(error).splitlines()[1].strip()
            raise UserError(f"{file} does not fit a model for data={config.data.name}: {cause}") from error

    training, summary = build([config], load), folder.summary()
    if "test" not in summary:
        log.warning(f"{file} is from an earlier end of this run, which has since gone on without finishing.")
    trained_on = list(summary.get("test", {}).get("per_class", training.objective.classes))
    if trained_on != list(training.objective.classes):
        raise UserError(f"data={config.data.name} has other classes than the run's: {', '.join(trained_on)}.")
    if config.precision.name == "fp8":
        checkpoint = load_checkpoint(folder.path) if as_trained and "test" in summary else None
        state = {name: tensor.clone() for name, tensor in training.engine.state().items()}
        training.engine.load(state | {_SCALES: checkpoint.tensors[_SCALES] if checkpoint else _calibrated(training)})

    voting = torch.tensor([m["status"] != "diverged" for m in summary.get("members", [])] or [True] * members)
    splits = training.feed.splits(config.train.eval_batch_size)
    scores: dict[str, Any] = {"precision": training.facts["precision"]}
    for name in filter(splits.__contains__, ("val", "test")):
        (of,) = evaluate(training.engine, training.objective, splits[name], [slice(0, members)], voting)
        scores[name] = results.in_full(of)
    return scores


def _calibrated(training: Training) -> Tensor:
    log.info(f"           scales calibrated on {_CALIBRATION_STEPS} training batches")
    for step in range(1, _CALIBRATION_STEPS + 1):
        training.engine.step(training.feed.batch(step), step)
    return training.engine.state()[_SCALES].clone()
