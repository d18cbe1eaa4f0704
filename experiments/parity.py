"""python -m experiments.parity: is this way of training still the same training?"""

import json
from pathlib import Path
from typing import Any

import hydra
from omegaconf import DictConfig

from lockstep.core.errors import UserError
from lockstep.experiments import cli
from lockstep.experiments.config.composition import CONF

_CHECK = "lockstep.experiments.running.parity:check_into_folder"  # by name, since it imports torch
_RESULT = "parity.json"


@hydra.main(str(CONF), "parity", version_base="1.3")
def main(composed: DictConfig) -> None:
    cli.call_job(_job, composed)


def _job(values: dict[str, Any]) -> None:
    from lockstep.experiments.config.validation import validate
    from lockstep.runs.folder import PAGE, contents

    config = validate(values)
    folder = Path(values["output_dir"])
    if config.search or config.logger.name != "none" or config.launcher.name == "fused":
        raise UserError(
            "A parity check has no use for search, logger or launcher=fused. For a stack, set ensemble.size."
        )
    ours = {"slurm", *((_RESULT, PAGE) if (folder / _RESULT).exists() else ())}
    if folder.is_file() or (folder.exists() and set(contents(folder)) - ours):
        raise UserError(f"{folder} holds something other than a parity check. Choose another output_dir.")

    from lockstep.experiments.executors import call_once
    from lockstep.report.console import console
    from lockstep.report.parity_text import parity_lines

    if not call_once(_CHECK, config, folder / _RESULT):
        return
    check = json.loads((folder / _RESULT).read_bytes())
    *table, conclusion = parity_lines(check)
    console.print(
        "\n".join(["", *table, f"Every tensor is in {folder / _RESULT}, and in report.html."]), soft_wrap=True
    )
    if not check["passed"]:
        raise cli.Unfinished(conclusion, cli.FAILED)
    console.print(conclusion)


def command() -> None:
    cli.compose_and_call(main)


if __name__ == "__main__":
    cli.run(command)
