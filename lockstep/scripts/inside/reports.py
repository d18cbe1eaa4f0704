"""How a job's observers tell the command what they see: through files in the folder `settings["reports"]`.

Each process writes its own as things happen, since it may end without warning.
"""

import json
import os
from pathlib import Path
from typing import Any

ARGUMENTS = "arguments.pickle"  # for `quantize`, which the command leaves there
ERROR, ENOUGH = "error", "enough"  # once either exists, the command is killed
NO_MODEL = (
    "The script took no step of a torch optimizer on an nn.Module, so Lockstep found no model to quantise. "
    "If it updates its weights by hand, call lockstep.quantize or lockstep.sensitivity in it."
)


def report(settings: dict[str, Any], **event: Any) -> None:
    with Path(settings["reports"], f"{os.getpid()}.jsonl").open("a") as file:
        file.write(json.dumps(event) + "\n")


def report_error(settings: dict[str, Any], message: str) -> None:
    """This ends the job even if the script would catch an exception and go on."""
    unfinished = Path(settings["reports"], f"{os.getpid()}.{ERROR}")
    unfinished.write_text(message)
    unfinished.replace(unfinished.with_name(ERROR))
