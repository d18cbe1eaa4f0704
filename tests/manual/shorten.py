"""Runs its arguments. A command that trains gets the block's `short` overrides, in place of its own for those keys."""

import os
import shlex
import sys

TRAINING_COMMANDS = ("train", "parity", "verdict", "sensitivity")

if __name__ == "__main__":
    words = sys.argv[1:]
    if {word.removeprefix("experiments.") for word in words[1:3]} & set(TRAINING_COMMANDS):
        overrides = shlex.split(os.environ.get("MANUAL_SHORT", ""))
        keys = {override.partition("=")[0] for override in overrides}
        words = [word for word in words if word.partition("=")[0] not in keys] + overrides
    os.execv(words[0], words)
