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

import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lockstep.core.errors import UserError
from lockstep.core.files import to_json, write_atomically
from lockstep.experiments import cli
from lockstep.experiments.config.composition import check_choices, check_nesting
from lockstep.experiments.config.overrides import choice_takes
from lockstep.experiments.running.interruption import require_output
from lockstep.experiments.schema import Config
from lockstep.experiments.using.scoring_config import GROUPS, OWN_KEYS, open_to_score, with_groups, with_keys
from lockstep.experiments.using.stored import StoredRun, arguments, check_output, combinations, json_object

log = logging.getLogger("lockstep.evaluate")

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
        named = {key: given.pop(key) for key in OWN_KEYS if key in given}
        if (name := repr(named)) not in opened:
            opened[name] = open_to_score(named, replaced=given.keys() & GROUPS)
        runs.append(opened[name])
    chosen = [with_groups(run.frozen, given) for run, given in zip(runs, commands, strict=True)]
    jobs = []
    for run, given, values in zip(runs, commands, chosen, strict=True):
        ignored = [key for key in given if not _takes(values, key) and any(_takes(other, key) for other in chosen)]
        if ignored:
            log.info(f"{_choice(values, ignored[0])} ignores what it has no use for: {', '.join(ignored)}.")
        config = with_keys(values, {key: value for key, value in given.items() if key not in ignored})
        own = with_keys(with_groups(run.frozen, {}), {})
        jobs.append((config, run, config.precision == own.precision))
    return jobs


def _takes(values: dict[str, Any], key: str) -> bool:
    section, _, name = key.partition(".")
    return section in GROUPS and name in values[section] and choice_takes(key, values[section]["name"])


def _choice(values: dict[str, Any], key: str) -> str:
    group = key.partition(".")[0]
    return f"{group}={values[group]['name']}"


if __name__ == "__main__":
    cli.run_on_stored(command)
