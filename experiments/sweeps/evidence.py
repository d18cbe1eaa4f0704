"""What a verdict needs besides its statistics: one test set, one device, and the score of the untrained model."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lockstep.core.errors import UserError
from lockstep.experiments.running.dispatch import run_job
from lockstep.experiments.running.outcome import Outcome
from lockstep.experiments.running.queueing import enqueue
from lockstep.experiments.running.resuming import as_begun
from lockstep.experiments.running.same_data import source_of
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.logging import NoLogger
from lockstep.experiments.sweeps.conditions import conditions_of
from lockstep.runs.folder import RunFolder

log = logging.getLogger("lockstep.verdict")

# These change how a sample reaches the model, and not which samples are tested.
_PREPARATION = {"ignore", "categorical", "ids", "dates", "scaling", "shape", "context", "val_fraction", "train_tokens"}
_SAMPLES_AT_ONCE = 256
_OWN_LOSS = ("custom", "unlabelled")  # the tasks that the user's loss scores
SCORED_BY_THE_BATCH = (
    "The same untrained weights get another loss on batches of this size, so the two losses measure different things. "
    "If that is only noise, add verdict.allow_other_test=true."
)


def check_same_test(key: str, configs: Mapping[str, Config]) -> None:
    """Refuse to compare losses that are of other samples, or that measure something else. `configs` are by value."""
    (baseline, first), *candidates = configs.items()
    assert first.verdict
    key = key.lstrip("+")
    for value, config in () if first.verdict.allow_other_test else candidates:
        if source_of(config.plain()) != source_of(first.plain()) or config.loss != first.loss:
            with_inputs = key.partition(".")[0] != "model" and key.removeprefix("data.") not in _PREPARATION
            ours, theirs = (_test(each, with_inputs) for each in (first, config))
            if differing := [name for name in ours if ours[name] != theirs[name]]:
                raise UserError(
                    f"{key}={baseline} and {key}={value} differ in {differing[0]}, so their losses cannot be compared. "
                    "If they do measure the same thing, add verdict.allow_other_test=true."
                )


def _test(config: Config, with_inputs: bool) -> dict[str, Any]:
    import torch

    from lockstep.core.batch import IGNORED
    from lockstep.core.trees import leaves
    from lockstep.experiments.builders.datasets import build_data

    data = build_data(as_begun(config, RunFolder(Path(config.output_dir)).config()))
    samples = hashlib.sha256()
    if contents := data.lineage.contents:  # which are the inputs before a training set has standardised them
        tested = data.lineage.samples["test"]
        samples.update((contents.hashes[tested] if with_inputs else tested).tobytes())
    for indices in torch.arange(data.test.size).split(_SAMPLES_AT_ONCE):
        inputs, labels = data.test.take(indices)
        if data.task == "language":  # whose windows may have another length
            inputs, labels = (), labels[labels != IGNORED]
        elif data.target:
            labels = labels.argsort(stable=True)  # which is the same in any units
        for tensor in [labels, *(leaves(inputs) if with_inputs and not contents else ())]:
            samples.update(tensor.double().numpy().tobytes())
    return {
        "their test sets": samples.digest(),
        "their tasks": data.task.replace("binary", "classification"),
        "the units of their targets": data.target,
        "the loss that scores them": config.loss if data.task in _OWN_LOSS else None,
    }


def may_score_by_the_batch(key: str, job: Config) -> bool:
    """A loss of the user's is scored on batches like those of training, and may depend on their size."""
    assert job.verdict
    if key not in ("train.batch_size", "train.accumulate") or job.verdict.allow_other_test:
        return False
    return (RunFolder(Path(job.output_dir)).data_info() or {}).get("task") in _OWN_LOSS


def untrained(job: Config, folder: Path) -> Outcome:
    """The scores with which a job began, from a run of no steps in `folder`."""
    config = as_begun(job, RunFolder(Path(job.output_dir)).config())
    train = config.train.model_copy(update={"max_steps": 0, "min_accuracy": None, "compile": False})
    config = config.model_copy(update={"train": train, "output_dir": str(folder), "logger": NoLogger(name="none")})
    log.info("\nScoring the untrained model")
    if config.launcher.name == "slurm":
        enqueue([config], folder)
    elif not run_job([config]):
        raise KeyboardInterrupt
    outcome = Outcome.read(folder)
    if outcome.status not in ("finished", "diverged"):
        raise UserError(f"The untrained model could not be scored in {folder}. {outcome.summary.get('error', '')}")
    return outcome


def doubt_about_devices(outcomes: Sequence[Outcome]) -> str | None:
    """With `accelerator=auto`, the jobs of two commands may have found different devices."""
    devices = sorted({conditions_of(RunFolder(outcome.folder)).get("device", "") for outcome in outcomes} - {""})
    return f"Its jobs have run on {' and '.join(devices)}. Name one as accelerator." if devices[1:] else None
