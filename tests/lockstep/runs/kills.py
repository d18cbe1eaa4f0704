"""Random weeks of work on a run or a sweep: train, extend, kill, delete a file, change or move the data, and rerun.

Each command is the real one. One that is to be killed runs in a fork of this process, and gets SIGKILL, or now and then
SIGTERM, just before one of its writes to the folder. A week follows from its seed. To run weeks until so many kills:

    python -m tests.lockstep.runs.kills KILLS [FIRST_SEED]
"""

import contextlib
import gc
import itertools
import json
import os
import pickle
import random
import shutil
import signal
import sys
import tempfile
import traceback
from collections import Counter
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.global_hydra import GlobalHydra

from lockstep.experiments import cli
from lockstep.experiments.running.outcome import Outcome
from tests.support import distance, rows, run, same_bits, summary, weights

RECIPE = (
    "data=csv data.target=y data.val_fraction=0.25 model=mlp model.hidden=[4] optimizer=sgd optimizer.lr=0.1 "
    "metric=loss train.batch_size=6 train.ema=0.5 train.checkpoint_every=2 train.eval_every=2 train.log_every=1 "
    "accelerator=cpu"
)
STEPS_PER_EPOCH = 3
EPOCHS, TABLES = (1, 2, 3), (0, 1)
KINDS = {"run": ("", ["0"]), "sweep": ("-m", ["0,1", "1,2"]), "fused": ("-m launcher=fused", ["0,1", "0,1,2"])}
REFUSALS = {  # each with what must have happened for it to be right
    "The data has changed": "change",
    "has taken": "shorten",
    "no checkpoint to go on from": "delete",
    "holds something other than": "delete",
}
OUT = Path("out")
WRITES_PER_JOB = 55  # about


class Model(NamedTuple):
    """What an unbroken run was given."""

    table: int
    seed: int
    epochs: int


def write_table(path, table):
    draw = random.Random(table)
    cells = [[draw.random(), draw.random(), draw.random(), "pq"[k % 2]] for k in range(30)]
    Path(path).write_text("".join(",".join(map(str, row)) + "\n" for row in ["abcy", *cells]))


@cache
def unbroken(model):
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), contextlib.redirect_stdout(None):
        write_table("t.csv", model.table)
        run(f"{RECIPE} data.path=t.csv seed={model.seed} train.epochs={model.epochs}")
        return {stem: {name: t.clone() for name, t in weights("run", stem).items()} for stem in ("model", "best")}


def call(arguments, output):
    with mock.patch.multiple(sys, stdout=output, stderr=output, path=[*sys.path], argv=["", *arguments.split()]):
        try:
            GlobalHydra.instance().clear()
            cli.main()
        except SystemExit as ending:
            return ending.code
        except BaseException:
            traceback.print_exc()
            return 99
        finally:
            output.flush()
    return 0


def call_and_kill(arguments, output, number, at):
    writes = itertools.count()

    def watch(event, details):
        opens_to_write = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        is_write = opens_to_write or event in ("os.rename", "os.remove", "os.mkdir", "os.chmod")
        if is_write and OUT.name in Path(str(details[0])).parts and next(writes) == at:
            os.kill(os.getpid(), number)

    if not (child := os.fork()):
        sys.addaudithook(watch)
        os._exit(call(arguments, output))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


class Week:
    def __init__(self, seed, counts):
        self.draw, self.counts = random.Random(seed), counts
        self.kind = list(KINDS)[seed % len(KINDS)]
        self.table, self.path, self.epochs = 0, "t.csv", self.draw.choice(EPOCHS[:2])
        self.happened, self.story = set(), []
        self.deleted = set()
        write_table(self.path, self.table)

    def live(self):
        actions = {self.kill: 24, self.train: 3, self.extend: 5, self.shorten: 1, self.delete: 3, self.change: 1}
        actions[self.move] = 1
        for action in self.draw.choices(list(actions), list(actions.values()), k=self.draw.randint(6, 16)):
            self.happened.add(action.__name__)
            action()
        self.train()

    def extend(self):
        self.epochs = min(self.epochs + 1, EPOCHS[-1])

    def shorten(self):
        self.epochs = max(self.epochs - 1, EPOCHS[0])

    def change(self):
        self.table = 1 - self.table
        write_table(self.path, self.table)
        self.story.append("change the data")

    def move(self):
        self.path = shutil.move(self.path, "u.csv" if self.path == "t.csv" else "t.csv")

    def delete(self):
        if paths := sorted(path for path in OUT.rglob("*") if not path.name.startswith(".tmp")):
            path = self.draw.choice(paths)
            (shutil.rmtree if path.is_dir() else os.unlink)(path)
            self.deleted.add(path)
            self.story.append(f"delete {path}")

    def kill(self):
        self.train(self.draw.choices([signal.SIGKILL, signal.SIGTERM], [9, 1])[0])

    def train(self, number=None):
        launch, choices = KINDS[self.kind]
        seeds = self.draw.choice(choices)
        arguments = f"train {launch} {RECIPE} data.path={self.path} seed={seeds} train.epochs={self.epochs}"
        arguments += f" output_dir={OUT}"
        at = self.draw.randrange(WRITES_PER_JOB * len(seeds.split(","))) // self.draw.choice([1, 2])
        before = self.models()
        with tempfile.TemporaryFile("w+") as output:
            status = call_and_kill(arguments, output, number, at) if number else call(arguments, output)
            output.seek(0)
            said = output.read()
        told = f"signal {number} at write {at}" if number else "no signal"
        self.story.append(f"{arguments.replace(RECIPE, '...')}: {told}, exit {status}\n{said[-600:] * (status != 0)}")

        after = self.check_folders()
        for folder, model in before.items():  # whatever happened, a model gives way only to its own continuation
            assert after[folder] >= model
            assert after[folder][:2] == model[:2]
        assert "Traceback" not in said, said
        if status == 0:
            self.check_result(after, list(map(int, seeds.split(","))))
            self.counts["ended as an unbroken run"] += 1
        elif status in (-signal.SIGKILL, cli.INTERRUPTED):
            assert number
            self.counts["kills" if status < 0 else "interruptions"] += 1
        else:
            assert status == cli.MISTAKE or (status == cli.FAILED and self.kind != "run")
            causes = {cause for words, cause in REFUSALS.items() if words in said}
            assert causes
            assert causes <= self.happened
            self.counts["refusals"] += 1

    def folders(self):
        return [OUT] if self.kind == "run" else sorted(OUT.glob("[0-9]*"))

    def is_like(self, found, model, stem="model"):
        """A kill may leave a stack in two, whose sums then have another order."""
        expected = unbroken(model)[stem]
        return distance(found, expected) < 1e-5 if self.kind == "fused" else same_bits(found, expected)

    def models(self):
        """All weights that are there are those of some unbroken run."""
        known = {}
        for folder in self.folders():
            if (folder / "model.safetensors").exists():
                found = weights(folder)
                candidates = itertools.starmap(Model, itertools.product(TABLES, range(3), EPOCHS))
                known[folder] = next((model for model in candidates if self.is_like(found, model)), None)
                assert known[folder], f"{folder} has the weights of no unbroken run"
        return known

    def check_folders(self):
        models = self.models()
        for folder in self.folders():
            if (file := folder / "config.yaml").exists():
                outcome, config = Outcome.read(folder), yaml.load(file.read_text(), yaml.CSafeLoader)
                assert outcome.status != "running"
                if outcome.status == "finished":
                    assert outcome.summary["steps"] == config["train"]["epochs"] * STEPS_PER_EPOCH
                    assert folder in models or folder / "model.safetensors" in self.deleted
                    assert folder not in models or models[folder][1:] == (config["seed"], config["train"]["epochs"])
        return models

    def check_result(self, models, seeds):
        assert {model.table for model in models.values()} == {self.table}
        assert len({model.seed for model in models.values()}) == len(models)
        for model in (Model(self.table, seed, self.epochs) for seed in seeds):
            (folder,) = (folder for folder in models if models[folder] == model)
            assert summary(folder)["status"] == "finished"
            assert self.is_like(weights(folder, "best"), model, "best")
            assert json.loads((folder / "data.json").read_text())
            if folder / "metrics.jsonl" not in self.deleted:
                assert [row["step"] for row in rows(folder)] == list(range(1, model.epochs * STEPS_PER_EPOCH + 1))


@contextlib.contextmanager
def hurried():
    """Drawing pages and composing configs would take most of the time. Forks hand back what they have composed."""
    compose = ConfigLoaderImpl.load_configuration

    def composed_once(loader, config_name, overrides, run_mode, *more, **options):
        file = Path(kept, str(hash((config_name, *overrides, run_mode))))
        if not file.exists():
            file.write_bytes(pickle.dumps(compose(loader, config_name, overrides, run_mode, *more, **options)))
        return pickle.loads(file.read_bytes())

    with (
        tempfile.TemporaryDirectory() as kept,
        mock.patch.object(ConfigLoaderImpl, "load_configuration", composed_once),
        mock.patch("lockstep.report.pages._write"),
    ):
        yield


def warm_up():
    """So that no fork has to import what training needs, or to copy the pages that a collection of garbage touches."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        week = Week(list(KINDS).index("fused"), Counter())
        week.train()
    gc.freeze()


def main(kills, first_seed=0):
    counts = Counter()
    with hurried():
        warm_up()
        for seed in itertools.count(first_seed):
            if counts["kills"] >= kills and counts["refusals"]:
                break
            with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
                week = Week(seed, counts)
                try:
                    week.live()
                except Exception as error:
                    error.add_note("\n".join([f"In the week of seed {seed}, after {dict(counts)}:", *week.story]))
                    raise
                counts[f"weeks of a {week.kind}"] += 1
    print(json.dumps(counts))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
