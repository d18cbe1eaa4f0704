"""The executors run a job's function, and need not know what it does."""

import json
import os
from pathlib import Path

import pytest

from lockstep.experiments.executors import Job, Stopped, Sweep, executor_for
from lockstep.experiments.running.outcome import Outcome
from tests.support import MLP, ROOT, job, summary

BROKEN, SIGNALLED = 13, 14  # seeds


def score_the_seed(configs):
    for config in configs:
        if config.seed == BROKEN:
            raise OSError("planted crash")
        if config.seed == SIGNALLED:
            return False
        ending = {"status": "finished", "test": {"loss": config.seed}, "ranks": int(os.environ.get("WORLD_SIZE", 1))}
        Path(config.output_dir).mkdir(parents=True)
        Path(config.output_dir, "summary.json").write_text(json.dumps(ending))
    return True


class Scoring(Job):
    function = f"{__name__}:score_the_seed"


def scoring(seed, overrides="", **fields):
    return Scoring(job(f"{MLP} seed={seed} {overrides}", f"sweep/{seed}"), **fields)


def sweep(errors):
    def note_error(stack, error):
        errors.update({each.config.seed: error for each in stack})

    return Sweep(Path("sweep"), lambda point: [], lambda job: None, note_error, after_job="builtins:print")


@pytest.mark.parametrize(("launcher", "ranks"), [("local", 1), pytest.param("torchrun", 2, marks=pytest.mark.slow)])
def test_a_job_alone_leaves_its_folder(launcher, ranks, monkeypatch, warm):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    alone = scoring(3, f"launcher={launcher}")
    assert executor_for(alone.config).run([alone])
    assert (Outcome.read(alone.path).value, summary(alone.path)["ranks"]) == (3, ranks)


def test_a_job_alone_raises_its_error():
    alone = scoring(BROKEN)
    with pytest.raises(OSError, match="planted crash"):
        executor_for(alone.config).run([alone])


def test_a_sweep_hears_of_an_error_skips_what_is_done_and_ends_at_a_signal():
    errors = {}
    jobs = [scoring(1, is_done=True), scoring(BROKEN), scoring(2), scoring(SIGNALLED), scoring(3)]
    with pytest.raises(Stopped):
        executor_for(jobs[0].config, sweep(errors)).run(jobs)
    assert errors == {BROKEN: "OSError: planted crash"}
    assert [Outcome.read(each.path).value for each in jobs] == [None, None, 2, None, None]
