import json
import os
import signal
import struct
import sys
from pathlib import Path

import pytest

from lockstep.core.errors import UserError
from lockstep.experiments.running.jobs import run_together
from lockstep.experiments.running.manifest import JobEntry, SweepManifest
from lockstep.training.recorder import Recorder
from tests.support import MLP, cli, job, rows, run, summary

SHORT = f"{MLP} train.max_steps=6 train.log_every=1 train.eval_every=3 train.checkpoint_every=2"


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for folder in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{folder}_DIR", str(tmp_path_factory.getbasetemp() / "wandb"))
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()


def after_logging(monkeypatch, step, action):
    def log(self, at, seen, original=Recorder.log):
        original(self, at, seen)
        if at == step:
            action()

    monkeypatch.setattr(Recorder, "log", log)


def crash():
    raise RuntimeError("out of luck")


def events(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(Path(folder, "tensorboard")), {"scalars": 0, "histograms": 0}).Reload()


def assert_scalars_are_the_metrics(folder):
    board = events(folder)
    logged = [(event.step, tag, event.value) for tag in board.Tags()["scalars"] for event in board.Scalars(tag)]
    expected = [(row["step"], tag, value) for row in rows(folder) for tag, value in row.items() if tag != "step"]
    assert sorted(logged) == [(step, tag, pytest.approx(value)) for step, tag, value in sorted(expected)]


def test_tensorboard_has_each_metric_once_and_lambs_histograms_over_the_tensors():
    run(f"{SHORT} optimizer=lamb logger=tensorboard")
    assert_scalars_are_the_metrics("run")
    for statistic in ("weight_norm", "update_norm", "trust_ratio"):
        values = [value for name, value in rows("run")[-1].items() if name.endswith(f"/{statistic}")]
        last = events("run").Histograms(f"lamb/{statistic}")[-1]
        assert (last.step, last.histogram_value.num) == (6, 4)
        assert last.histogram_value.sum == pytest.approx(sum(values))


@pytest.mark.parametrize("step", [1, 5])
def test_tensorboard_shows_the_steps_after_the_last_checkpoint_once(monkeypatch, step):
    with monkeypatch.context() as patch:
        after_logging(patch, step, crash)
        with pytest.raises(RuntimeError):
            run(f"{SHORT} logger=tensorboard")
    assert events("run").Scalars("train/loss")[-1].step == step
    run(f"{SHORT} logger=tensorboard")
    assert_scalars_are_the_metrics("run")


def sessions(folder):
    """What each `wandb.init` wrote, as records by type. The file is a LevelDB log: 7-byte headers, 32 KiB blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    found = []
    for path in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb*"), key=os.path.getmtime):
        data, at, body, records = path.read_bytes(), 7, b"", {}
        while at + 7 <= len(data):
            if (left := -at % 32768) and left < 7:
                at += left
                continue
            _, size, kind = struct.unpack_from("<IHB", data, at)
            body, at = body + data[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):
                record, body = Record.FromString(body), b""
                records.setdefault(name := record.WhichOneof("record_type"), []).append(getattr(record, name))
        found.append(records)
    return found


def values(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def history(session):
    logged = [values(row.item) for row in session["history"]]
    return [{"step": row["_step"], **{k: v for k, v in row.items() if not k.startswith("_")}} for row in logged]


def test_each_job_of_a_fused_sweep_is_a_wandb_run_of_its_own_in_one_group():
    rates = [0.1, 0.2, 1e30]
    Path("rates").mkdir()
    SweepManifest(Path("rates"), [], [JobEntry({}, str(job)) for job in range(17)]).write()
    logged = f"{SHORT} logger=wandb logger.project=spirals"
    run_together([job(f"{logged} optimizer.lr={lr}", f"rates/{k}") for k, lr in enumerate(rates)])
    written = [session for k in range(3) for session in sessions(f"rates/{k}")]
    starts = [session["run"][0] for session in written]
    assert len({start.run_id for start in starts}) == 3
    assert [(s.project, s.run_group, s.display_name) for s in starts] == [
        ("spirals", "rates", f"rates/{k}") for k in range(3)
    ]
    assert [values(start.config.update)["optimizer"]["lr"] for start in starts] == rates
    assert [history(session) for session in written] == [rows(f"rates/{k}") for k in range(3)]
    assert [session["exit"][0].exit_code for session in written] == [0, 0, 1]
    told = values(item for record in written[0]["summary"] for item in record.update)
    assert told["status"] == "finished"


def test_a_resumed_run_is_the_same_wandb_run(monkeypatch):
    with monkeypatch.context() as patch:
        after_logging(patch, 2, lambda: signal.raise_signal(signal.SIGTERM))
        assert run(f"{SHORT} logger=wandb")["status"] == "interrupted"
    Path("run").rename("moved")
    run(f"{SHORT} logger=wandb", "moved")
    first, second = sessions("moved")
    assert first["run"][0].run_id == second["run"][0].run_id
    assert not first["run"][0].run_group
    assert ("preempting" in first, "preempting" in second) == (True, False)
    assert history(first) + history(second) == rows("moved")


def test_a_crash_is_not_a_finished_wandb_run(monkeypatch):
    after_logging(monkeypatch, 3, crash)
    with pytest.raises(RuntimeError):
        run(f"{SHORT} logger=wandb")
    assert sessions("run")[0]["exit"][0].exit_code == 1


@pytest.mark.parametrize("offline", [False, True])
def test_wandb_is_put_offline_only_on_request(monkeypatch, offline):
    asked = {}
    monkeypatch.setattr("wandb.init", lambda **arguments: asked.update(arguments))
    run(f"{SHORT} logger=wandb logger.offline={offline}")
    assert asked["mode"] == ("offline" if offline else None)


@pytest.mark.parametrize("method", ["__init__", "add_scalar", "close"])
def test_a_loggers_failure_is_one_warning_and_the_training_goes_on(monkeypatch, capsys, method):
    monkeypatch.setattr(f"torch.utils.tensorboard.SummaryWriter.{method}", lambda *_, **__: crash())
    assert run(f"{SHORT} logger=tensorboard", page=True)["status"] == "finished"
    assert len(rows("run")) == 6
    assert capsys.readouterr().out.count("logger=tensorboard failed") == 1


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
def test_a_logger_that_is_not_installed_is_refused_before_training(monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(UserError, match=rf"pip install 'lockstep-lab\[{name}\]'"):
        run(f"{SHORT} logger={name}")
    assert not Path("run").exists()


@pytest.mark.slow
def test_two_ranks_leave_one_log_and_exhibits_of_the_whole_test_split():
    from safetensors.numpy import load_file

    ranks = "launcher=torchrun launcher.nproc=2 accelerator=cpu train.eval_batch_size=7"
    assert cli(f"{SHORT} {ranks} logger=tensorboard output_dir=run").returncode == 0
    assert len(list(Path("run/tensorboard").iterdir())) == 1
    assert_scalars_are_the_metrics("run")
    true, predicted, count = load_file("run/exhibits.safetensors")["confusion"].T
    assert (count.sum(), count[true == predicted].sum() / 20) == (20, summary("run")["test"]["accuracy"])
    assert "The worst mistakes" in Path("run/report.html").read_text()
