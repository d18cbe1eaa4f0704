"""What every command shares: the `lockstep` entry point, the exit statuses and the reporting of mistakes."""

import importlib
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from lockstep.core.errors import RankFailed, UserError, machine_errors, nearest
from lockstep.experiments.config.composition import checked_config_files, explain, for_hydra, is_swept, job_values
from lockstep.experiments.config.script_words import with_command_as_a_key
from lockstep.experiments.running.interruption import hang_ups, outlive_lost_output

Result = TypeVar("Result")

FAILED, MISTAKE, INTERRUPTED = 1, 2, 75
_COMMANDS = {
    "train": "train a model, an ensemble or a sweep",
    "parity": "check a way of training against plain fp32 PyTorch",
    "diff": "say whether two scripts are the same training, and where they first differ",
    "record": "keep a script's first steps, to diff against later",
    "verdict": "decide over paired seeds whether a change leaves the loss the same",
    "sensitivity": "rank the layers by the damage of a low precision, and plan which to spare",
    "report": "show how a run or a sweep stands, and write its page",
    "evaluate": "score a trained model, in any precision",
    "predict": "apply a trained model to an image, a folder or a table",
    "export": "write a trained model as torch.export or ONNX",
    "doctor": "list what this machine can run, and what it lacks",
}
_TRAINING = ("train", "parity", "verdict", "sensitivity")


class Unfinished(Exception):
    """A run or a sweep did not end well. Its arguments are the message and the exit status."""


def run(command: Callable[[], object], own_code: Path | None = None) -> None:
    """Run a command, with signals and errors turned into exit statuses. `own_code` has the user's modules."""
    sys.path.insert(0, str(own_code or Path.cwd()))
    _run(command)


def run_on_stored(command: Callable[[], object]) -> None:
    """Likewise for a command that reads a folder, which may be someone else's and may be the current one."""
    if any(word.lower() == "allow_custom=true" or "._target_=" in word for word in sys.argv):
        sys.path.insert(0, str(Path.cwd()))
    elif sys.path[0] in ("", str(Path.cwd())):  # as `python -m` leaves it
        del sys.path[0]
    _run(command)


def _run(command: Callable[[], object]) -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then passes errors on, in place of printing them and exiting 1
    outlive_lost_output()
    for number in (signal.SIGTERM, *hang_ups()):
        signal.signal(number, signal.default_int_handler)
    with exit_statuses():
        command()


def compose_and_call(main: Callable[[], object], with_a_script: Sequence[str] = ()) -> None:
    """Run a Hydra command, on the first rank if a launcher has started several.

    `with_a_script` are the trainer's keys that mean something beside a command after `--`.
    """
    from lockstep.experiments.running import ranks

    sys.argv[1:] = with_command_as_a_key(sys.argv[1:], with_a_script)

    def lead() -> None:
        with exit_statuses(), checked_config_files():
            sys.argv[1:] = for_hydra(sys.argv[1:])
            main()

    ranks.under_any_launcher(lead)


def call_job(job: Callable[[dict[str, Any]], Result], composed: DictConfig) -> Result:
    """Call `job` with its config. Outside a sweep, report its errors here, before Hydra adds a line of its own."""
    with nullcontext() if is_swept() else exit_statuses():
        return job(job_values(composed))


@contextmanager
def exit_statuses() -> Iterator[None]:
    """Turn the errors that a user can expect into a message and an exit status, without a traceback."""
    try:
        with machine_errors():
            yield
    except Unfinished as ending:
        _exit(*ending.args)
    except KeyboardInterrupt:
        _exit("Interrupted.", INTERRUPTED)
    except RankFailed as error:
        _exit(str(error), FAILED)
    except UserError as error:
        _exit(f"Error: {error}", MISTAKE)
    except YAMLError as error:
        _exit(f"Error: A config file is not valid YAML. Correct it, and indent with spaces only.\n{error}", MISTAKE)
    except (HydraException, OmegaConfBaseException) as error:
        _exit(f"Error: {explain(error, sys.argv[1:])}", MISTAKE)


def _exit(message: str, status: int) -> None:
    print(message, file=sys.stderr)
    raise SystemExit(status)


def main() -> None:
    name = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if name in ("-h", "--help"):
        print("Usage: lockstep COMMAND [--help] [KEY=VALUE ...]\n")
        print("\n".join(f"  {command:<12} {purpose}" for command, purpose in _COMMANDS.items()))
    elif name in _COMMANDS:
        start = run if name in _TRAINING else run_on_stored
        start(importlib.import_module(f"lockstep.experiments.{name}").command)
    else:
        _exit(f"Error: There is no command {name}. Nearest: lockstep {nearest(name, _COMMANDS)}", MISTAKE)
