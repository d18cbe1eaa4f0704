"""lockstep diff: are two scripts the same training, and where do they first differ?

Usage: lockstep diff BASELINE CANDIDATE [steps=5] [output_dir=DIR] [dropout=false] [megabytes=100]

Each side is a command in quotes, such as "python train.py --compile", or a folder that `lockstep record` wrote.
It exits 0 if the two are the same training, 1 if they differ, and 2 if they cannot be run or compared.

  steps=5         how many optimizer steps to compare; with a record, by default as many as that has
  output_dir=DIR  where diff.json, report.html and the scripts' output go; by default a new folder in outputs/
  dropout=true    false switches dropout off on both sides, for two scripts that draw different masks
  megabytes=100   how much of a script's weights and gradients is kept; of a larger model, a sample is
"""

import os
import shlex
import shutil
import sys
from pathlib import Path

from lockstep.core.errors import UserError
from lockstep.experiments import cli
from lockstep.experiments.using.script_options import is_option, output_folder, read_options
from lockstep.report.console import console, print_messages
from lockstep.report.pages import write_diff_page
from lockstep.runs.folder import PAGE
from lockstep.scripts.diff import LOGS, RESULT, Side, diff
from lockstep.scripts.record import Options, Record

_SHELL_WORDS = ("&&", "||", "|", ";", ">", ">>", "<", "2>&1", "&")


def command() -> None:
    words = sys.argv[1:]
    given = read_options(__doc__, [word for word in words if is_option(word)])
    texts = [word for word in words if not is_option(word)]
    if len(texts) != 2:
        raise UserError('Give two sides, each in quotes, as in: lockstep diff "python old.py" "python new.py"')
    baseline, candidate = sides = [_side(text) for text in texts]
    if records := [side for side in sides if isinstance(side, Record)]:
        stopped = [record.steps for record in records if record.stopped]
        given = {
            "steps": min(stopped, default=max(Options.steps, records[0].steps + 1)),
            "dropout": records[0].dropout,
            **given,
        }
    ours = (RESULT, PAGE, *LOGS)
    folder = output_folder(given.pop("output_dir", None), ours, "a diff")
    for name in ours:  # an earlier result must not outlive a failure
        (folder / name).unlink(missing_ok=True)

    print_messages()
    result = diff(baseline, candidate, folder, Options(**given))
    write_diff_page(folder)
    lines = [
        "",
        result["conclusion"],
        result["explanation"],
        *result["notes"],
        f"Report: {folder / PAGE}",
    ]
    console.print("\n".join(lines), soft_wrap=True)
    if not result["same"]:
        raise SystemExit(cli.MISTAKE if result["same"] is None else cli.FAILED)


def _side(text: str) -> Side:
    if os.path.isdir(folder := os.path.expanduser(text)):  # noqa: PTH111, PTH112 (a Path raises if the text is long)
        return Record(Path(folder))
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UserError(f"Cannot split {text} into words: {error}.") from None
    if operator := next((word for word in words if word in _SHELL_WORDS), None):
        raise UserError(
            f"A command is run without a shell, so it cannot have {operator}. Use sh -c, or a shell script."
        )
    if len(words) == 1 and not shutil.which(words[0]):
        raise UserError(f'{text} is neither a record nor a program. Give a whole command, as in "python train.py".')
    return words


if __name__ == "__main__":
    cli.run_on_stored(command)
