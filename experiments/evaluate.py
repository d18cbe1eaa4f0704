"""python -m experiments.evaluate: score a trained model, in its own precision or in another.

Usage: python -m experiments.evaluate run=DIR [GROUP=CHOICE ...] [KEY=VALUE ...]

  run=DIR              a run folder, which is only read
  weights=model        or best: those that did best on the validation split
  output=FILE.json     also write the scores there
  allow_custom=false   true lets a run import the code that its config names
  precision, data, accelerator, their keys, metric and train.eval_batch_size replace the run's own

Example: python -m experiments.evaluate run=outputs/vit precision=mxfp4
"""

import sys
from pathlib import Path
from typing import Any

from lockstep.core.errors import UserError, nearest
from lockstep.core.files import to_json, write_atomically
from lockstep.experiments import cli
from lockstep.experiments.config.composition import check_choices, compose, resolved, unknown_key
from lockstep.experiments.config.validation import validate
from lockstep.experiments.schema import Config
from lockstep.experiments.using.stored import StoredRun, arguments

_GROUPS = ("precision", "data", "accelerator")
_KEPT = ("root", "download", "context")  # of the run's data, when other data is chosen
_OWN = ("run", "weights", "output", "allow_custom", "metric")


def command() -> None:
    check_choices(sys.argv[1:])
    given = arguments(__doc__, None)
    run, output = StoredRun.open(given), given.pop("output", None)
    if "data" not in given:
        run.permit("data")
    if run.data_info["task"] == "custom":  # whose only score is the user's loss
        run.permit("loss")
    else:
        run.frozen["loss"] = {"_target_": None, "file": None}
    if "metric" in given and given["metric"] != "custom":
        run.frozen["custom_metric"] = dict.fromkeys(("_target_", "file", "better"))
    run.frozen["metric"] = given.pop("metric", run.frozen["metric"])
    run.permit("custom_metric")
    config = _changed(run.frozen, given)

    from lockstep.experiments.using.scoring import score
    from lockstep.report.console import print_messages
    from lockstep.report.tables import print_scores

    print_messages()
    as_trained = run.file.stem == "model" and config.precision == _changed(run.frozen, {}).precision
    print_scores(scores := score(config, run, as_trained))
    if output:
        write_atomically(Path(output), to_json(scores, indent=2))


def _changed(frozen: dict[str, Any], given: dict[str, Any]) -> Config:
    values = {key: dict(value) if isinstance(value, dict) else value for key, value in frozen.items()}
    plain = resolved(compose(["optimizer=adam", "optimizer.lr=0"]))
    values |= {key: plain[key] for key in ("accelerator", "launcher", "engine", "logger")} | {"search": None}
    if values["precision"]["backend"] in ("te", "msamp"):  # which this machine may lack
        values["precision"]["backend"] = "auto"
    for group in _GROUPS:
        if group in given:
            values[group] = resolved(compose([f"{group}={given.pop(group)}"]))[group]
    values["data"] |= {key: frozen["data"][key] for key in _KEPT if key in frozen["data"] and key in values["data"]}
    if "data.tokenizer" in given:
        raise UserError("evaluate cannot change data.tokenizer: a model reads only the tokens that it was trained on.")
    for key, value in given.items():
        section, _, name = key.partition(".")
        if section not in _GROUPS and key != "train.eval_batch_size":
            raise UserError(
                f"evaluate cannot change {key}. Nearest: {nearest(key, [*_OWN, *_GROUPS, 'train.eval_batch_size'])}"
            )
        if name not in values[section]:
            raise UserError(unknown_key(key, values))
        values[section][name] = value
    if values["accelerator"]["name"] == "ipu" or values["precision"]["backend"] == "msamp":
        raise UserError("PopTorch and MS-AMP only train. Evaluate without accelerator=ipu or precision.backend=msamp.")
    # The steps that calibrate delayed scales must apply in any precision, and move nothing.
    values["optimizer"] = plain["optimizer"]
    values["train"] |= {"compile": False, "ema": None, "patience": None, "class_weights": None}
    if values["normalize_images"] == "auto":  # a run has stored any other than its data's own
        values["normalize_images"] = "data"
    if "loss_scale" in values["precision"]:
        values["precision"] |= dict.fromkeys(("loss_scale", "initial_scale", "growth_interval", "hysteresis"))
    return validate(values)


if __name__ == "__main__":
    cli.run(command)
