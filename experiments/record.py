"""lockstep record: keep a script's first steps, as a side for `lockstep diff`.

Usage: lockstep record [output_dir=DIR] [steps=5] [dropout=false] [megabytes=100] -- COMMAND

  output_dir=DIR  the record's folder; by default a new one in outputs/. An earlier record there is replaced
  steps=5         how many optimizer steps to keep
  dropout=true    false switches dropout off, here and in any script that is compared with the record
  megabytes=100   how much of the weights and gradients is kept; of a larger model, a sample is
"""

import os
import shlex
import sys
import tempfile
from pathlib import Path

from lockstep.core.errors import UserError
from lockstep.experiments import cli
from lockstep.experiments.using.script_options import output_folder, read_options
from lockstep.scripts.inside.store import ARCHIVE, HEADER
from lockstep.scripts.record import Options, make_record


def command() -> None:
    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    if end >= len(words) - 1 and not {"-h", "--help"} & set(words):
        raise UserError("Give the command after --, as in: lockstep record output_dir=golden -- python train.py")
    given = read_options(__doc__, words[:end])
    folder = output_folder(given.pop("output_dir", None), (HEADER, ARCHIVE), "a record")
    # The script's output may show samples or secrets, so it stays out of the record. It is kept if the script fails.
    descriptor, log = tempfile.mkstemp(prefix="lockstep-", suffix=".log")
    os.close(descriptor)
    record = make_record(words[end + 1 :], folder, Path(log), Options(**given))
    Path(log).unlink()
    print(f"Recorded {record.steps} steps in {folder}, which takes {record.bytes / 1e6:.3g} MB.")
    if record.is_sampled:
        print(f"Of the weights of a larger tensor, it keeps {record.kept:,}. megabytes= keeps more.")
    print(f"To compare a command with it: lockstep diff {shlex.quote(str(folder))} COMMAND")


if __name__ == "__main__":
    cli.run_on_stored(command)
