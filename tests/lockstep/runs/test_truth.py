"""What a folder says and what a command does with it, after files were lost, data has changed or a kill has come."""

import os
import shutil
import signal
import time
from pathlib import Path
from unittest import mock

import pytest
from PIL import Image

from lockstep.core.errors import UserError
from lockstep.experiments.running.interruption import deferred_signals
from lockstep.experiments.running.jobs import _resume_and_train
from lockstep.experiments.running.outcome import Outcome
from lockstep.experiments.using.predictor import Predictor
from lockstep.experiments.using.stored import StoredRun
from lockstep.runs.folder import RunFolder, locked
from lockstep.training.recorder import Recorder
from tests.lockstep.runs.kills import write_table
from tests.lockstep.runs.test_resume import SHORT, contents
from tests.ranks import on_each
from tests.support import MLP, distance, job, run, same_bits, weights

pytestmark = pytest.mark.usefixtures("without_pages")

TABLE = "data=csv data.target=y model=mlp model.hidden=[4] train.epochs=2"


def write_images(path, version):
    for name in "ab":
        Path(path, name).mkdir(parents=True, exist_ok=True)
        for number in range(5):
            shade = 20 * number + ord(name) + version * (number == 3)
            Image.new("L", (2, 2), shade).save(Path(path, name, f"{number}.png"))


def write_text(path, version):
    Path(path).write_text("abcd" * 50 + ("ab", "ba")[version] + "abcd" * 50)


def write_numbers(path, version):
    Path(path).write_text(" ".join(map(str, range(version, 20 + version))))


def numbers(source):
    return [([float(word)], k % 2) for k, word in enumerate(Path(source).read_text().split())]


OWN_DATA = {
    "table": (write_table, f"{TABLE} data.path="),
    "images": (write_images, "data=folder data.shape=[1,2,2] model=mlp model.hidden=[4] data.path="),
    "text": (write_text, "data=text data.context=4 model=gpt model.width=8 model.depth=1 model.heads=1 data.path="),
    "dataset": (write_numbers, f"data=custom data._target_={__name__}.numbers model=mlp +data.source="),
}


def assert_refused(overrides, message):
    before = contents("run")
    with pytest.raises(UserError, match=message):
        run(overrides)
    assert contents("run") == before


@pytest.mark.parametrize("kind", OWN_DATA)
def test_data_may_move_and_may_not_change(kind):
    write, recipe = OWN_DATA[kind]
    recipe = "train.max_steps={} " + recipe + "{}"
    write("here.csv", 0)
    run(recipe.format(2, "here.csv"), "whole")
    run(recipe.format(1, "here.csv"))
    shutil.move("here.csv", "there.csv")
    run(recipe.format(2, "there.csv"))
    assert same_bits(weights("run"), weights("whole"))
    before = contents("run")
    run(recipe.format(2, "./there.csv"))
    assert contents("run") == before
    write("there.csv", 1)
    assert_refused(recipe.format(2, "there.csv"), "The data has changed")


def test_a_checkpoint_knows_its_data_without_data_json():
    write_table("t.csv", 0)
    run(f"{TABLE} data.path=t.csv")
    Path("run/data.json").unlink()
    write_table("t.csv", 1)
    assert_refused(f"{TABLE} data.path=t.csv", "The data has changed")


@pytest.mark.parametrize("seeds", ["0,1", "1"])
def test_a_sweep_takes_no_mean_over_two_data_sets(command, monkeypatch, seeds):
    monkeypatch.setattr("lockstep.report.pages._write", lambda *_: None)
    sweep = f"train -m {TABLE} data.path=t.csv accelerator=cpu output_dir=s"
    write_table("t.csv", 0)
    assert command(f"{sweep} seed=0,2")[0] == 0
    write_table("t.csv", 1)
    found, said = command(f"{sweep} seed={seeds}")
    assert (found, "The data has changed" in said) == (2, True), said
    assert len(list(Path("s").glob("*/model.safetensors"))) == 2


def test_data_that_changes_between_two_jobs_fails_the_second(command, monkeypatch):
    monkeypatch.setattr("lockstep.report.pages._write", lambda *_: write_table("t.csv", 1))  # as the first job ends
    write_table("t.csv", 0)
    status, said = command(f"train -m {TABLE} data.path=t.csv accelerator=cpu output_dir=s seed=0,1")
    assert (status, "The data has changed since s/0" in said, Path("s/1").exists()) == (1, True, False), said


def test_a_sweep_does_not_pass_off_an_earlier_result_as_that_of_a_refused_job(command, monkeypatch):
    monkeypatch.setattr("lockstep.report.pages._write", lambda *_: None)
    sweep = f"train -m {MLP} accelerator=cpu output_dir=s"
    assert command(f"{sweep} train.max_steps=2")[0] == 0
    status, said = command(f"{sweep} train.max_steps=1")
    assert (status, "keeps its earlier result" in said) == (2, True), said


@pytest.mark.parametrize("length", ["train.max_steps=2", "train.epochs=8"])
def test_weights_without_checkpoints_are_not_replaced(length):
    run(SHORT)
    shutil.rmtree("run/checkpoints")
    assert_refused(f"{SHORT} {length}", "no checkpoint to go on from")
    assert run(SHORT)["status"] == "finished"


def test_weights_are_not_replaced_from_an_older_checkpoint():
    run(SHORT)
    for name in ("checkpoints/step-000000020.safetensors", "summary.json"):
        Path("run", name).unlink()
    assert_refused(f"{SHORT} train.max_steps=17", "has taken 20 steps")


@pytest.mark.parametrize("lose", [os.unlink, lambda path: os.truncate(path, 300)], ids=["deleted", "cut"])
@pytest.mark.parametrize("name", ["model.safetensors", "best.safetensors"])
def test_lost_weights_are_written_again(name, lose):
    run(f"{SHORT} data.val_fraction=0.2")
    before = Path("run", name).read_bytes()
    lose(Path("run", name))
    run(f"{SHORT} data.val_fraction=0.2")
    assert Path("run", name).read_bytes() == before


def test_a_run_that_is_stopped_as_its_config_changes_goes_on(monkeypatch):
    def freeze_and_stop(folder, config):
        freeze(folder, config)
        raise KeyboardInterrupt

    run(f"{SHORT} train.epochs=2")
    freeze = RunFolder._freeze
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "_freeze", freeze_and_stop)
        with pytest.raises(KeyboardInterrupt):
            run(SHORT)
    assert run(SHORT)["steps"] == 20


def test_a_run_resumes_with_other_micro_batches():
    run(f"{SHORT} train.max_steps=7")
    run(f"{SHORT} train.accumulate=2")
    run(SHORT, "whole")
    assert "Resuming after step 7" in Path("run/train.log").read_text()
    assert distance(weights("run"), weights("whole")) < 1e-6


def test_micro_batches_that_a_layout_adds_up_belong_to_the_recipe():
    summed = f"{SHORT} layout.replicas=2 layout.reduction=sum"
    run(f"{summed} train.max_steps=1")
    assert_refused(f"{summed} train.accumulate=2", "train.accumulate: 1 there, 2 now")


def test_a_run_that_diverged_before_any_checkpoint_takes_another_rate():
    assert run(f"{MLP} optimizer.lr=1e30")["status"] == "diverged"
    run(MLP)
    run(MLP, "whole")
    assert same_bits(weights("run"), weights("whole"))
    assert Path("run/metrics.jsonl").read_text() == Path("whole/metrics.jsonl").read_text()


def test_an_unreadable_checkpoint_falls_back_to_the_one_before():
    run(f"{SHORT} train.max_steps=13")
    newest = Path("run/checkpoints/step-000000013.safetensors")
    newest.unlink()
    newest.symlink_to(newest.name)  # which even root cannot open
    assert run(SHORT)["status"] == "finished"
    assert "cannot be read" in Path("run/train.log").read_text()
    assert "Resuming after step 10" in Path("run/train.log").read_text()


@pytest.mark.pages
def test_a_killed_run_is_reported_at_its_checkpoint_and_a_live_one_as_running(command, monkeypatch):
    def look(recorder, step):
        seen.append(Outcome.read(Path("run")).summary)
        shutil.copytree("run", "killed")
        finish(recorder, step)

    seen, finish = [], Recorder.finish
    monkeypatch.setattr(Recorder, "finish", look)
    run(SHORT)
    assert [(each["status"], each["steps"]) for each in seen] == [("running", 15)]
    status, said = command("report run=killed")
    assert (status, "Interrupted at step 15" in said, "It was killed" in said) == (0, True, True), said
    assert "Interrupted" in Path("killed/report.html").read_text()
    with locked(Path("killed")):
        assert Outcome.read(Path("killed")).status == "running"


@pytest.mark.parametrize(("minutes", "expected"), [("3", [3, 6, 9, 10]), ("null", [10])])
def test_checkpoints_go_by_time_too(monkeypatch, minutes, expected):
    class Clock:
        """Each step takes a minute."""

        now = 0.0
        perf_counter = staticmethod(time.perf_counter)

        def monotonic(self):
            return self.now

    def count(self, samples):
        clock.now += 60

    clock, saved, save = Clock(), [], Recorder.save
    monkeypatch.setattr("lockstep.training.recorder.time", clock)
    monkeypatch.setattr("lockstep.training.recorder.ThroughputTimer.count", count)
    monkeypatch.setattr(Recorder, "save", lambda self, step, *more: (saved.append(step), save(self, step, *more)))
    run(f"{MLP} train.max_steps=10 train.checkpoint_minutes={minutes}")
    assert saved == expected


def test_a_hang_up_asks_to_stop_unless_nohup_has_it_ignored():
    for before, stops in ((signal.SIG_DFL, True), (signal.SIG_IGN, False)):
        original = signal.signal(signal.SIGHUP, before)
        try:
            with deferred_signals() as interrupted:
                signal.raise_signal(signal.SIGHUP)
                assert interrupted() == stops
        finally:
            signal.signal(signal.SIGHUP, original)


def train_with_one_late_clock(world, folder):
    with mock.patch.object(Recorder, "is_overdue", side_effect=(world.rank == 1 and step == 3 for step in range(1, 6))):
        _resume_and_train(world, [job(f"{MLP} engine=fsdp train.max_steps=5", folder)])


@pytest.mark.slow
def test_the_clock_of_one_rank_makes_all_save():
    Path("run").mkdir()
    on_each(2, train_with_one_late_clock, "run")
    assert list(RunFolder(Path("run")).checkpoints()) == [5, 3]
    Path("run/model.safetensors").rename("saved.safetensors")
    joined = Predictor(StoredRun.open({"run": "run"})).members[0].state_dict()
    assert same_bits(joined, weights(".", "saved"))
