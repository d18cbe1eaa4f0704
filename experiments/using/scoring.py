"""Scoring stored weights with the engine that would train them."""

import json
import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lockstep.core.errors import UserError, describe, machine_errors
from lockstep.core.files import to_json
from lockstep.data.dataset import DataSet
from lockstep.data.vocabulary import Vocabulary
from lockstep.engines.engine import DELAYED_SCALES
from lockstep.experiments.builders import build, introduce
from lockstep.experiments.builders.datasets import build_data, quietly
from lockstep.experiments.builders.starting_weights import check_unseen, normalized
from lockstep.experiments.schema import Config
from lockstep.experiments.using.scoring_config import open_to_score, with_groups, with_keys
from lockstep.experiments.using.stored import StoredRun
from lockstep.experiments.using.weights import StoredWeights, stored_weights
from lockstep.migration.checkpoints import upgrade_scales
from lockstep.runs.checkpoints import load_checkpoint
from lockstep.training.assembly import Training
from lockstep.training.evaluation import evaluate
from lockstep.training.run import in_full

log = logging.getLogger("lockstep.evaluate")

_CALIBRATION_STEPS = 8
_MAY_DIFFER = ("fingerprint", "inputs", "largest_id", "vocabulary")  # a text is encoded with the run's vocabulary


def score(config: Config, run: StoredRun, as_trained: bool) -> dict[str, Any]:
    """The scores of a run's weights, in the form of a summary. Members that diverged do not vote."""
    weights = stored_weights(run)
    with run.checking_code():
        training = build([config], initialize=weights.load, trains=False, data=_data(config, run))
    facts = introduce(config, training)
    if training.members.precision.delayed:
        state = {name: tensor.clone() for name, tensor in training.engine.state().items()}
        scales = _trained_scales(run, weights, training) if as_trained else None
        training.engine.load(state | {DELAYED_SCALES: _calibrated(training) if scales is None else scales})
    training.members.clock.enter(weights.step)  # the rules that held when the weights were saved

    voting = torch.tensor(run.voting)
    splits = training.splits
    predict = training.engine.predictor()
    task = training.task
    scores: dict[str, Any] = {"steps": weights.step, "precision": facts["precision"]}
    for name in filter(splits.__contains__, ("val", "test")):
        (of,) = evaluate(predict, task, splits[name], [slice(0, len(voting))], voting)
        scores[name] = in_full(of)
    return scores


def score_in_precision(folder: Path, precision: dict[str, Any], command: Config) -> dict[str, Any]:
    """Quietly, for a job of this command: its `test` scores in another precision, or else the `error`."""
    try:
        given = {"run": folder, "allow_custom": True, "allow_changed_code": command.allow_changed_code}
        with quietly(), machine_errors():
            run = open_to_score(given, replaced=())
            values = with_groups(run.frozen | {"precision": precision}, {})
            values["accelerator"] = command.plain()["accelerator"]
            return {"test": score(with_keys(values, {}), run, as_trained=False)["test"]}
    except Exception as error:  # such as a model that fits only when it is sharded, which must not cost the verdict
        return {"error": describe(error)}


def _data(config: Config, run: StoredRun) -> DataSet:
    """The data to score on, which must be new to the run, and prepared as its own was."""
    vocabulary = run.data_info["vocabulary"] and Vocabulary(**run.data_info["vocabulary"])
    is_table = config.data.name == run.frozen["data"]["name"] == "csv"
    data = build_data(config, vocabulary, keeps_split=is_table and not run.frozen["data"]["test_path"])
    check_unseen(config, data, run.folder)
    now = json.loads(to_json(normalized(config, data).info()))
    then = run.folder.data_info() or run.data_info  # as it was stored, since an earlier format has fewer keys
    free = (*_MAY_DIFFER, *(("input_shape", "label_shape") if now["task"] == "language" else ()))
    differing = [key for key in then if key not in free and now[key] != then[key]]
    if differing and is_table:
        raise UserError(
            f"{config.plain()['data']['path']} does not give the {differing[0]} that the run has. Leave data.path and "
            "its settings as they were in training, and give a new table to score as data.test_path."
        )
    if "classes" in differing:
        raise UserError(
            f"data={config.data.name} has other classes than the run's: {', '.join(run.data_info['classes'])}."
        )
    if differing:
        raise UserError(
            f"This data would be prepared in another way than the run's was, in its {differing[0]}. "
            "To apply the model to new data, use lockstep predict."
        )
    return data


def _trained_scales(run: StoredRun, weights: StoredWeights, training: Training) -> Tensor | None:
    if weights.scales is not None:
        return weights.scales
    checkpoint = run.checkpoint or load_checkpoint(run.folder.path)
    if not checkpoint or checkpoint.step != weights.step:
        return None
    blank = training.engine.state()[DELAYED_SCALES]
    return upgrade_scales(checkpoint.format_version, checkpoint.tensors, blank, training.execution.network)


def _calibrated(training: Training) -> Tensor:
    log.info(f"           scales calibrated on {_CALIBRATION_STEPS} training batches")
    for step in range(1, _CALIBRATION_STEPS + 1):
        training.engine.step(training.loader.batch(step), step)
    return training.engine.state()[DELAYED_SCALES].clone()
