"""A sweep's job is known by its settings, whatever command names it."""

import csv
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest

from lockstep.experiments.config.overrides import meaning, parsed, spelled
from lockstep.experiments.running.manifest import SweepManifest
from lockstep.experiments.sweeps import grid
from lockstep.runs.folder import RunFolder
from tests.support import MLP, ROOT, custom, summary

pytestmark = pytest.mark.usefixtures("without_pages")

SWEEP = f"train -m accelerator=cpu output_dir=sweep {MLP} train.epochs=1"


def columns(*names):
    with Path("sweep/results.csv").open() as file:
        return [" ".join(row[name] for name in names) for row in csv.DictReader(file)]


def stamps():
    return {file.parent.name: file.stat().st_mtime_ns for file in Path("sweep").glob("*/summary.json")}


def frozen(job):
    return RunFolder(Path("sweep", str(job))).config()


@pytest.mark.parametrize("launcher", [pytest.param("local", marks=pytest.mark.slow), "fused"])
def test_a_sweep_gains_seeds_and_values_and_is_rerun_in_part(command, launcher):
    sweep = f"{SWEEP} launcher={launcher}"
    assert command(f"{sweep} optimizer.lr=0.1,0.2 seed=0,1")[0] == 0
    first = stamps()
    status, output = command(f"{sweep} seed=2,1,0 optimizer.lr=2e-1,0.10")
    assert (status, "4 of 6 jobs have finished already" in output, first.items() < stamps().items()) == (0, True, True)
    Path("sweep/sweep.json").write_text("{")
    assert command(f"{sweep} optimizer.lr=0.3")[0] == 0
    status, output = command(f"{sweep} optimizer.lr=0.1 seed=1 train.epochs=2")
    assert (status, "train.epochs" in output) == (0, True)
    expected = ["0.1 0 5", "0.1 1 10", "0.2 0 5", "0.2 1 5", "0.2 2 5", "0.1 2 5", "0.3 0 5"]
    assert columns("optimizer.lr", "seed", "steps") == expected
    assert [f"{frozen(job)['optimizer']['lr']} {frozen(job)['seed']}" for job in range(7)] == columns(
        "optimizer.lr", "seed"
    )


@pytest.mark.slow
def test_a_sweep_gains_keys_and_groups(command):
    assert command(f"{SWEEP} optimizer=adam optimizer.weight_decay=0")[0] == 0
    assert command(f"{SWEEP} optimizer=adam optimizer.weight_decay=0 seed=1")[0] == 0
    first = stamps()
    assert command(f"{SWEEP} optimizer=sgd,adam optimizer.weight_decay=0,0.5")[0] == 0
    assert first.items() < stamps().items()
    assert columns("seed", "optimizer", "optimizer.weight_decay") == [
        "0 adam 0.0",
        "1 adam 0.0",
        "0 sgd 0.0",
        "0 sgd 0.5",
        "0 adam 0.5",
    ]
    before = stamps()
    assert (command(f"{SWEEP} optimizer.weight_decay=0.5")[0], stamps()) == (0, before)


@pytest.mark.slow
def test_the_exit_status_is_of_the_commands_own_jobs_and_the_others_keep_their_errors(command):
    sweep = SWEEP.replace(MLP, custom("Small"))
    assert command(sweep.replace("Small", "Small,nowhere.Net"))[0] == 1
    before = columns("status", "error")
    assert before[1].startswith("failed ")
    assert "nowhere" in before[1]
    assert (command(sweep)[0], columns("status", "error")) == (0, before)


def test_a_job_that_starts_again_cannot_take_another_recipe_than_the_rest(command):
    assert command(f"{SWEEP} optimizer.lr=0.1,1e30")[0] == 1
    status, output = command(f"{SWEEP} optimizer.lr=1e30 train.clip_norm=1")
    assert (status, "train.clip_norm: None there, 1.0 now" in output) == (2, True), output


def test_a_sweep_of_the_first_format_keeps_its_numbers(command):
    shutil.copytree(ROOT / "tests/fixtures/format-1/fused-sweep", "sweep")
    overrides = " ".join(json.loads(Path("sweep/sweep.json").read_text())["overrides"][:-1])
    overrides = overrides.replace("momentum=0,0.9", "momentum=0.5,0.9")
    before = summary("sweep/1")
    assert command(f"train -m {overrides} output_dir=sweep")[0] == 0
    assert (columns("job", "optimizer.momentum"), summary("sweep/1")) == (["0 0", "1 0.9", "2 0.5"], before)


@pytest.mark.parametrize("value", [None, True, "true", "0", 0.1, 2**62 + 1, "a b", "it's", "é", [1, [2]], {"a": "b,c"}])
def test_a_value_is_spelled_as_hydra_reads_it(value):
    assert repr(parsed(spelled(value))) == repr(value)


def test_only_spellings_of_one_value_mean_the_same():
    alike = [["1", "1.0", "1e0"], ["true", "True"], ["[1,a]", "[1.0,'a']"], [str(2**62)], [str(2**62 + 1)], ["null"]]
    assert [len(set(map(meaning, texts))) for texts in alike] == [1] * len(alike)
    assert len({meaning(texts[0]) for texts in alike}) == len(alike)


def test_the_costly_work_does_not_grow_with_the_jobs(command):
    def calls(jobs):
        with (
            mock.patch.object(SweepManifest, "read", wraps=SweepManifest.read) as reads,
            mock.patch.object(grid, "resolved", wraps=grid.resolved) as resolves,
        ):
            assert command(f"{SWEEP} launcher=fused launcher.max_jobs=2 seed=range({jobs}) output_dir={jobs}s")[0] == 0
        return reads.call_count, resolves.call_count

    assert calls(2) == calls(6)
