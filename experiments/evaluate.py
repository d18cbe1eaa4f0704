"""lockstep evaluate: score a trained model, in its own precision or in another.

Usage: lockstep evaluate [-m] run=DIR [GROUP=CHOICE ...] [KEY=VALUE ...]

  run=DIR              a run folder, which is only read; one that has not finished gives its newest checkpoint
  data.test_path=FILE  a new labelled table, which is scored in place of the test split
  weights=model        model is the run's result, and best the weights that did best on the validation split
  output=FILE.json     also write the scores there
  allow_custom=false   true lets a run import the code that its config names
  allow_changed_code=false   true uses that code although it has been edited since the training
  overwrite=false      true lets output replace a file that this command did not write
  -m                   score every combination of values that commas divide, and print a table

The groups precision, data and accelerator, their keys, metric and train.eval_batch_size replace the run's own.

Example: lockstep evaluate run=outputs/vit precision=mxfp4
         lockstep evaluate -m run=outputs/vit precision=fp32,fp8,mxfp4
"""

import copy
import logging
import sys
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from lockstep.core.errors import UserError, nearest
from lockstep.core.files import to_json, write_atomically
from lockstep.experiments import cli
from lockstep.experiments.config.composition import check_choices, check_nesting, compose, resolved, unknown_key
from lockstep.experiments.config.overrides import choice_takes
from lockstep.experiments.config.validation import validate
from lockstep.experiments.running.interruption import require_output
from lockstep.experiments.schema import Config
from lockstep.experiments.using.stored import StoredRun, arguments, check_output, combinations, json_object

log = logging.getLogger("lockstep.evaluate")

_GROUPS = ("precision", "data", "accelerator")
_KEPT = ("root", "download", "context", "preparation")  # of the run's data, when other data is chosen
_OWN = ("run", "weights", "output", "overwrite", "allow_custom", "allow_changed_code", "metric")
_OUTPUT_KEYS = ({"steps", "precision", "test"}, {"steps", "precision", "val", "test"}, {"evaluations"})


def command() -> None:
    from lockstep.report.console import print_messages
    from lockstep.report.tables import print_scores, print_scores_by_setting

    print_messages()
    words = [word for word in sys.argv[1:] if word not in ("-m", "--multirun")]
    check_nesting(words)
    is_sweep = len(words) < len(sys.argv[1:])
    points = combinations(words) if is_sweep else [{}]
    commands = [_arguments(words, point) for point in points]
    output = commands[0].get("output")
    if output and not Path(output).parent.is_dir():
        raise UserError(f"output must be in a folder that exists, not {output}.")
    if output:
        check_output(Path(output), commands[0], lambda: set(json_object(Path(output))) in _OUTPUT_KEYS)
    jobs = _jobs(commands)  # so that no mistake shows only after the first has been scored

    from lockstep.experiments.using.scoring import score

    scores = [score(*job) for job in jobs]
    result: dict[str, Any] = scores[0]
    if is_sweep:
        print_scores_by_setting(points, scores)
        overrides = ([f"{key}={value}" for key, value in point.items()] for point in points)
        result = {"evaluations": [{"overrides": own, **of} for own, of in zip(overrides, scores, strict=True)]}
    else:
        print_scores(result)
    if output:
        write_atomically(Path(output), to_json(result, indent=2))
    else:
        require_output()


def _arguments(words: Sequence[str], point: dict[str, str]) -> dict[str, Any]:
    own = [word for word in words if word.partition("=")[0] not in point]
    own += [f"{key}={value}" for key, value in point.items()]
    check_choices(own)
    return arguments(__doc__, None, own)


def _jobs(commands: Sequence[dict[str, Any]]) -> list[tuple[Config, StoredRun, bool]]:
    """For each evaluation, return its config, its run, and whether it is scored in the precision that it trained in."""
    opened: dict[str, StoredRun] = {}
    runs = []
    for given in commands:
        named = {key: given.pop(key) for key in _OWN if key in given}
        if (name := repr(named)) not in opened:
            opened[name] = _open(named, replaced=given.keys() & _GROUPS)
        runs.append(opened[name])
    chosen = [_with_groups(run.frozen, given) for run, given in zip(runs, commands, strict=True)]
    jobs = []
    for run, given, values in zip(runs, commands, chosen, strict=True):
        ignored = [key for key in given if not _takes(values, key) and any(_takes(other, key) for other in chosen)]
        if ignored:
            log.info(f"{_choice(values, ignored[0])} ignores what it has no use for: {', '.join(ignored)}.")
        config = _changed(values, {key: value for key, value in given.items() if key not in ignored})
        own = _changed(_with_groups(run.frozen, {}), {})
        jobs.append((config, run, config.precision == own.precision))
    return jobs


def _open(named: dict[str, Any], replaced: Collection[str]) -> StoredRun:
    """The code that a run names is imported only with permission, and not for the groups that are `replaced`."""
    run = StoredRun.open(named)
    for group in ("data", "precision"):
        if group not in replaced:
            run.permit(group)
    run.permit("objective")
    schedule = {"name": "constant", "_target_": None, "file": None, "every": "auto", "cooldown": None}
    run.frozen["schedule"] = schedule | {key: run.frozen["schedule"][key] for key in ("warmup", "warmup_steps")}
    if run.data_info["task"] in ("custom", "unlabelled"):  # whose only score is the user's loss
        run.permit("loss")
    else:
        run.frozen["loss"] = {"_target_": None, "file": None}
    if "metric" in named and named["metric"] != "custom":
        run.frozen["custom_metric"] = dict.fromkeys(("_target_", "file", "better"))
    run.frozen["metric"] = named.pop("metric", run.frozen["metric"])
    run.permit("custom_metric")
    return run


def _takes(values: dict[str, Any], key: str) -> bool:
    section, _, name = key.partition(".")
    return section in _GROUPS and name in values[section] and choice_takes(key, values[section]["name"])


def _choice(values: dict[str, Any], key: str) -> str:
    group = key.partition(".")[0]
    return f"{group}={values[group]['name']}"


@cache
def _defaults() -> dict[str, Any]:
    return resolved(compose(["optimizer=adam", "optimizer.lr=0"]))


def _with_groups(frozen: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A copy of the run's config, with the choices of groups that it takes out of `given`."""
    # The steps that calibrate delayed scales must apply in any precision, and so get an optimizer that moves nothing.
    replaced = {key: _defaults()[key] for key in ("accelerator", "launcher", "engine", "logger", "optimizer")}
    values: dict[str, Any] = copy.deepcopy(frozen | replaced | {"search": None})
    if values["precision"]["backend"] in ("te", "msamp"):  # which this machine may lack
        values["precision"]["backend"] = "auto"
    for group in _GROUPS:
        if group in given:
            values[group] = resolved(compose([f"{group}={given.pop(group)}"]))[group]
    values["data"] |= {key: frozen["data"][key] for key in _KEPT if key in frozen["data"] and key in values["data"]}
    return values


def _changed(values: dict[str, Any], given: dict[str, Any]) -> Config:
    """Apply the command's keys to the run's config, turn off what only training needs, and validate it."""
    values = copy.deepcopy(values)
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
    values["train"] |= {"compile": False, "ema": None, "patience": None, "class_weights": None}
    if values["normalize_images"] == "auto":  # a run has stored any other than its data's own
        values["normalize_images"] = "data"
    if "loss_scale" in values["precision"]:
        values["precision"] |= dict.fromkeys(("loss_scale", "initial_scale", "growth_interval", "hysteresis"))
    return validate(values)


if __name__ == "__main__":
    cli.run_on_stored(command)
