"""python -m experiments.parity: is this way of training still the same training?"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import hydra
from omegaconf import DictConfig

from lockstep.core.errors import UserError
from lockstep.experiments import cli
from lockstep.experiments.config.composition import CONF

if TYPE_CHECKING:
    from lockstep.experiments.schema import Config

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

    # This module may be running as `__main__`, under which name the ranks could not import the function.
    from lockstep.experiments.parity import check_into_folder
    from lockstep.experiments.running.dispatch import on_ranks, starts_ranks
    from lockstep.experiments.running.queueing import call_in_queue
    from lockstep.report.console import console
    from lockstep.report.parity_text import parity_lines

    if not starts_ranks(config):
        check_into_folder([config])
    elif config.launcher.name != "slurm":
        on_ranks(check_into_folder, config)
    elif not call_in_queue(check_into_folder, config, folder / _RESULT):
        return
    check = json.loads((folder / _RESULT).read_bytes())
    *table, conclusion = parity_lines(check)
    console.print(
        "\n".join(["", *table, f"Every tensor is in {folder / _RESULT}, and in report.html."]), soft_wrap=True
    )
    if not check["passed"]:
        raise cli.Unfinished(conclusion, cli.FAILED)
    console.print(conclusion)


def check_into_folder(configs: Sequence["Config"]) -> None:
    from lockstep.core.files import to_json, write_atomically
    from lockstep.experiments.running import ranks
    from lockstep.experiments.running.checking import check_parity
    from lockstep.parity.findings import as_json
    from lockstep.report.console import print_messages
    from lockstep.report.pages import write_parity_page
    from lockstep.runs.folder import FORMAT_VERSION, locked

    (config,) = configs
    folder = Path(configs[0].output_dir)
    print_messages()
    with locked(folder):
        title = f"{config.model.name} on {config.data.name} in {config.precision.name}, against fp32 on the CPU"
        check = {
            "format_version": FORMAT_VERSION,
            "title": title,
            **as_json(ranks.run_on_all_ranks(check_parity, config)),
        }
        write_atomically(folder / _RESULT, to_json(check | {"config": config.plain()}, indent=2))
        write_parity_page(folder)


def command() -> None:
    cli.compose_and_call(main)


if __name__ == "__main__":
    cli.run(command)
