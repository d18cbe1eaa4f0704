"""Follows a page as its reader would: one folder, one shell and one Python session, from the top to the bottom."""

import json
import os
import random
import re
import struct
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
from hydra.core.override_parser.overrides_parser import OverridesParser
from PIL import Image

from lockstep.experiments.config.composition import compose, resolved, without_needless_plus
from lockstep.experiments.config.script_words import with_command_as_a_key
from lockstep.experiments.config.validation import validate
from tests.manual.outputs import first_missing_line
from tests.manual.shorten import TRAINING_COMMANDS
from tests.warm import warm_python, write_program

ROOT = Path(__file__).parents[2]
_END = "-- end of block --\n"
_SESSION = f"""
import doctest, json, sys
names = {{"__name__": "__main__"}}
for line in sys.stdin:
    language, body, place = json.loads(line)
    if language == "pycon":
        examples = doctest.DocTestParser().get_doctest(body, names, place, None, 0)
        assert not doctest.DocTestRunner().run(examples).failed
    else:
        exec(compile(body, place, "exec"), names)
    print({_END!r}, end="", flush=True)
"""
_TRAINS = re.compile(rf"(?:experiments\.|lockstep )({'|'.join(TRAINING_COMMANDS)})\b(.*)")


def install_tools(folder):
    """Gives the environment variables under which `python`, `lockstep` and `torchrun` start warm."""
    scripts = Path(sys.executable).parent
    python = [sys.executable, "-IS", ROOT / "tests/manual/shorten.py", warm_python()]
    write_program(folder / "python", *python)
    for name in ("lockstep", "torchrun"):
        write_program(folder / name, *python, scripts / name)
    return {
        "PATH": os.pathsep.join([str(folder), str(scripts), os.environ["PATH"]]),
        "PYTHONPATH": str(ROOT),
        "CHECKOUT": str(ROOT),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "COLUMNS": "120",
    }


def write_stand_in_data(root):
    """Noise in the files of MNIST, Fashion-MNIST, CIFAR-10 and Tiny Shakespeare, so that nothing is downloaded."""
    generator = np.random.default_rng(0)
    for name in ("MNIST", "FashionMNIST"):
        (root / name / "raw").mkdir(parents=True)
        for split, count in {"train": 600, "t10k": 50}.items():
            arrays = {"images": generator.integers(256, size=(count, 28, 28)), "labels": np.arange(count) % 10}
            for kind, array in arrays.items():
                header = struct.pack(f">{1 + array.ndim}I", 0x0800 + array.ndim, *array.shape)
                file = root / name / "raw" / f"{split}-{kind}-idx{array.ndim}-ubyte"
                file.write_bytes(header + array.astype("uint8").tobytes())
    for label in ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"):
        for split, count in {"train": 60, "test": 5}.items():
            folder = root / "cifar10" / split / label
            folder.mkdir(parents=True)
            for index in range(count):
                Image.fromarray(generator.integers(256, size=(32, 32, 3), dtype="uint8")).save(folder / f"{index}.png")
    words = ["ROMEO:\n", "JULIET:\n", "O", "the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog,", "I.\n"]
    (root / "tinyshakespeare.txt").write_text(" ".join(random.Random(0).choices(words, k=4000)))


class Reader:
    def __init__(self, folder, variables, shorten=True):
        self.folder = Path(folder)
        self.environment = os.environ | variables
        self.shorten = shorten
        self.session = None
        self.printed = None
        self.was_shortened = False

    def follow(self, block):
        """Gives what the block printed, if it ran."""
        if block.unchecked:
            assert isinstance(block.unchecked, str), f'{block.place}: give the reason, as unchecked="..."'
        elif block.file:
            (self.folder / block.file).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / block.file).write_text(block.body)
        elif block.language == "text":
            self._compare(block)
        else:
            assert block.language in ("bash", "python", "pycon"), f"{block.place}: name the file that this block is"
            self.printed = None
            self.was_shortened = self.shorten and bool(block.short)
            if block.needs:
                self._validate(block)
            else:
                self.printed = self._run_shell(block) if block.language == "bash" else self._run_python(block)
                return self.printed
        return None

    def close(self):
        if self.session:
            self.session.communicate()

    def _compare(self, block):
        assert self.printed is not None, f"{block.place}: no block that ran stands before this output"
        tolerance = "any" if self.was_shortened else block.tolerance
        missing = first_missing_line(block.body, self.printed, tolerance, block.close)
        assert missing is None, f"{block.place}: this line is not in its place:\n{missing}\n\nPrinted:\n{self.printed}"

    def _bash(self, script, *flags, **variables):
        return subprocess.run(
            ["bash", *flags, "-c", script],
            cwd=self.folder,
            env=self.environment | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900 if self.shorten else None,
        )

    def _run_shell(self, block):
        with tempfile.NamedTemporaryFile("r") as state:
            script = f"trap 'env -0 > {state.name}' EXIT\n{block.body}"
            result = self._bash(script, "-ea", MANUAL_SHORT=block.short if self.shorten else "")
            self.environment = dict(entry.split("=", 1) for entry in state.read().split("\0") if entry)
        self.folder = Path(self.environment["PWD"])
        status = str(result.returncode)
        assert status in block.exit.split(","), f"{block.place}: exit status {status}\n{result.stdout}"
        return result.stdout

    def _run_python(self, block):
        if self.session is None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            self.session = subprocess.Popen(["python", "-c", _SESSION], cwd=self.folder, env=self.environment, **pipes)
        print(json.dumps([block.language, block.body, block.place]), file=self.session.stdin, flush=True)
        printed = ""
        for line in self.session.stdout:
            printed += line
            if printed.endswith(_END):
                return printed.removesuffix(_END)
        raise AssertionError(f"{block.place}: the program failed\n{printed}")

    def _validate(self, block):
        """Check the syntax of a block that cannot run here, and the config of each command in it that trains."""
        if block.language == "python":
            compile(block.body, block.place, "exec")
            return
        assert self._bash(block.body, "-n").returncode == 0, f"{block.place}: this is not valid bash"
        for command, arguments in _TRAINS.findall(block.body.replace("\\\n", " ")):
            words = self._bash(rf"printf '%s\0' {arguments}").stdout.split("\0")[:-1]
            words = with_command_as_a_key(words) if "--" in words else words
            overrides = [_last_job(word) for word in words if "=" in word and not word.startswith("-")]
            with chdir(self.folder):
                validate(resolved(compose(overrides, command)))


def _last_job(word):
    override = OverridesParser.create().parse_override(without_needless_plus(word))
    if override.is_sweep_override():
        return f"{override.get_key_element()}={list(override.sweep_string_iterator())[-1]}"
    return override.input_line
