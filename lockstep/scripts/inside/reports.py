"""How a job's observers tell the command what they see: through files in the folder `settings["reports"]`.

Each process writes its own as things happen, since it may end without warning.
"""

import json
import os
import time
from pathlib import Path
from typing import Any, NoReturn

ARGUMENTS = "arguments.pickle"  # for `quantize`, which the command leaves there
ERROR, ENOUGH = "error", "enough"  # once either exists, the command is killed
NO_MODEL = (
    "The script took no step of a torch optimizer on an nn.Module, so Lockstep found no model to quantise. "
    "If it updates its weights by hand, call lockstep.quantize or lockstep.sensitivity in it."
)


def report(settings: dict[str, Any], **event: Any) -> None:
    with Path(settings["reports"], f"{os.getpid()}.jsonl").open("a") as file:
        file.write(json.dumps(event) + "\n")


def stop(settings: dict[str, Any], why: str, message: str = "") -> NoReturn:
    """Wait to be killed, for `ERROR` or `ENOUGH`. An exception would let the script go on, or save on its way out."""
    unfinished = Path(settings["reports"], f"{os.getpid()}.{why}")
    unfinished.write_text(message)
    unfinished.replace(unfinished.with_name(why))
    time.sleep(60)
    os._exit(1)
