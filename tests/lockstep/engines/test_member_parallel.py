"""Members that are divided among real ranks, against the same members in one process."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lockstep.data.augment import Augmentation
from tests.library import ADAMW, LENET, MLP, precision, trained
from tests.ranks import lead, on_each
from tests.support import MLP as MLP_JOB
from tests.support import advance, cli, distance, parity, rows, run, same_bits, snapshot, summary, weights

CASES = {
    "bootstrap": {"sampling": "bootstrap", "augmentation": Augmentation(1, True, 0.2), "label_smoothing": 0.1},
    "shared": {"sampling": "shared", "accumulate": 2, "optimizer": ADAMW},
    "dropout": {"model": partial(MLP, dropout=0.3)},
    "8-bit state": {"precision": precision("fp8", level="O3"), "optimizer": ADAMW},
    "own optimizer": {"model": LENET, "optimizer": lambda model: torch.optim.RMSprop(model.parameters(), lr=1e-3)},
}


def resumed_state(world, case):
    build = partial(trained, members=5, world=world, divides_members=True, **CASES[case])
    first, second = build(), build()
    advance(first, 2)
    second.engine.load(snapshot(first.engine.state()))
    with mock.patch.multiple(dist, all_reduce=None, all_gather=None, all_gather_object=None, broadcast=None):
        second.engine.step(second.loader.batch(3), 3)
    return {name: tensor.float() for name, tensor in second.engine.state().items() if name.startswith("weights/")}


@pytest.mark.parametrize("case", CASES)
def test_each_member_trains_as_in_one_process_with_no_message_in_a_step(case):
    (alone,), (first, second) = on_each(1, resumed_state, case), on_each(2, resumed_state, case)
    assert same_bits(first, second)
    assert distance(first, alone) < 1e-6


def test_a_run_scores_and_logs_all_members_and_resumes_in_one_process():
    job = f"{MLP_JOB} ensemble.size=3 ensemble.sampling=kfold train.epochs=2 train.log_every=2"
    alone, divided = run(job, "alone"), lead(2, run, job, "divided")
    assert divided["engine"] == "member_parallel"
    for split in ("test", "out_of_fold"):
        assert divided[split]["count"] == alone[split]["count"]
        assert [m[split]["loss"] for m in divided["members"]] == pytest.approx(
            [m[split]["loss"] for m in alone["members"]]
        )
    assert [r["train/loss"] for r in rows("divided")] == pytest.approx([r["train/loss"] for r in rows("alone")])
    run(f"{job} train.max_steps=3", "mixed")
    lead(2, run, f"{job} train.max_steps=5", "mixed")
    run(job, "mixed")
    assert distance(weights("mixed"), weights("alone")) < 1e-6


def test_divided_members_have_parity():
    report, _ = on_each(2, parity, f"{MLP_JOB} ensemble.size=3")
    assert report.passed


@pytest.mark.slow
def test_a_fused_sweep_on_two_ranks_gives_each_job_the_weights_that_it_gets_on_one():
    sweep = f"-m launcher=fused {MLP_JOB} train.epochs=2 optimizer=sgd seed=0,1 optimizer.lr=0.05,0.1,1e30"
    results = [cli(f"{sweep} launcher.nproc={ranks} output_dir=on{ranks}") for ranks in (1, 2)]
    assert [result.returncode for result in results] == [1, 1], results[1].stdout + results[1].stderr
    for job in (0, 1, 3, 4):
        assert summary(f"on2/{job}")["engine"] == "member_parallel"
        assert same_bits(weights(f"on2/{job}"), weights(f"on1/{job}"))
    assert summary("on2/5")["error"] == summary("on1/5")["error"]
