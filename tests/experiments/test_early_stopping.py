"""The metrics that choose the best weights, and `train.patience`."""

import csv
import json
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
from sklearn import metrics

from lockstep.core.errors import UserError
from lockstep.engines.plain import PlainEngine
from lockstep.experiments.running.jobs import run_together
from lockstep.experiments.running.outcome import Outcome
from lockstep.training.run import Run
from tests.experiments.tuning_code import Net
from tests.ranks import lead
from tests.support import distance, job, rows, run, same_bits, summary, training, weights

pytestmark = pytest.mark.usefixtures("without_pages")

CODE = "tests.experiments.tuning_code"
NET = (
    f"data=custom data._target_={CODE}.rare data.val_fraction=0.3 model=custom model._target_={CODE}.Net "
    "train.batch_size=12 train.drop_last=true train.eval_batch_size=7 optimizer=sgd"
)
OWN = "custom_metric.better=higher custom_metric._target_="
PATIENT = f"{NET} model.freeze=stem train.epochs=60 metric=loss train.patience=2 optimizer.lr=0.1"


def outputs_of(folder, data, outputs):
    """Each member's, on the test split."""
    stored, model = weights(folder), Net(outputs).eval()
    inputs, labels = data.test.take(torch.arange(data.test.size))
    each = []
    for k in range(len(stored["head.bias"])):
        model.load_state_dict({name: tensor[k] for name, tensor in stored.items()})
        each.append(model(inputs).detach().double())
    return torch.stack(each), labels


@pytest.mark.parametrize(
    ("overrides", "outputs", "expected"),
    [
        ("metric=auc", 3, lambda y, p: metrics.roc_auc_score(y, p, multi_class="ovr")),
        ("metric=auc +data.classes=2", 2, lambda y, p: metrics.roc_auc_score(y, p[:, 1])),
        ("metric=f1", 3, lambda y, p: metrics.f1_score(y, p.argmax(1), average="macro")),
        ("metric=f1 +data.classes=2 task=binary", 1, lambda y, p: metrics.f1_score(y, p.argmax(1))),
        (
            f"{OWN}sklearn.metrics.balanced_accuracy_score",
            3,
            lambda y, p: metrics.balanced_accuracy_score(y, p.argmax(1)),
        ),
        (
            f"{OWN}sklearn.metrics.average_precision_score +data.classes=2",
            2,
            lambda y, p: metrics.average_precision_score(y, p[:, 1]),
        ),
    ],
)
def test_a_metric_is_scikit_learns_for_the_vote_and_for_each_member(overrides, outputs, expected):
    overrides = f"{NET} {overrides} ensemble.size=2 train.epochs=4 optimizer.lr=0.2 train.class_weights=balanced"
    result = run(overrides)
    logits, labels = outputs_of("run", training(overrides).data, outputs)
    each = torch.cat([1 - logits.sigmoid(), logits.sigmoid()], -1) if outputs == 1 else logits.softmax(-1)
    name = result["metric"]
    assert 0 < result["test"][name] == pytest.approx(expected(labels, each.mean(0)))
    assert [member["test"][name] for member in result["members"]] == pytest.approx([expected(labels, p) for p in each])
    assert result["best"]["val"][name] == max(row[f"val/{name}"] for row in rows("run") if "val/loss" in row)


@pytest.mark.slow
def test_an_own_metric_gets_a_regressions_own_units_and_ranks_a_sweep(command):
    own = f"custom_metric._target_={CODE}.worst_error +custom_metric.scale=2 custom_metric.better=lower"
    overrides = f"{NET} +data.values=true {own} ensemble.size=2 train.epochs=3 train.eval_every=1"
    with mock.patch("lockstep.experiments.running.jobs.write_run_page"):
        status, said = command(f"train -m {overrides} launcher=fused optimizer.lr=0,0.05 output_dir=sweep")
    assert status == 0, said
    data, result = training(overrides).data, summary("sweep/1")
    guesses, labels = outputs_of("sweep/1", data, 1)
    worst = (guesses.mean(0)[:, 0] - labels).abs().max().item() * data.target.std
    assert result["test"]["custom"] == pytest.approx(2 * worst, rel=1e-5)
    assert result["best"]["val"]["custom"] == min(row["val/custom"] for row in rows("sweep/1") if "val/loss" in row)
    table = list(csv.DictReader(Path("sweep/results.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert float(table[1]["val/custom"]) < float(table[0]["val/custom"])
    assert Outcome.read(Path("sweep/1")).cost < Outcome.read(Path("sweep/0")).cost

    assert command("evaluate run=sweep/1 allow_custom=true output=scores.json")[0] == 0
    assert json.loads(Path("scores.json").read_text())["test"]["custom"] == pytest.approx(2 * worst, rel=1e-5)


def test_evaluate_imports_no_metric_unasked_and_takes_another(command):
    overrides = "data=digits model=mlp train.max_steps=5"
    run(f"{overrides} {OWN}sklearn.metrics.matthews_corrcoef")
    status, said = command("evaluate run=run")
    assert (status, "allow_custom=true" in said) == (2, True)
    assert command("evaluate run=run metric=auc output=scores.json")[0] == 0
    assert json.loads(Path("scores.json").read_text())["test"] == run(f"{overrides} metric=auc", "auc")["test"]


def expected_stop(losses, patience):
    """The step at which a plain loop with early stopping ends, and that of its best weights."""
    best = None
    for number, (step, loss) in enumerate(losses):
        if best is None or loss < losses[best][1]:
            best = number
        if number - best == patience:
            return step, losses[best][0]
    raise AssertionError("it never stops")


def test_patience_ends_a_run_where_a_plain_loop_would_and_more_of_it_goes_on():
    run(f"{PATIENT} train.patience=null train.eval_every=3 train.max_steps=90", "long")
    losses = [(row["step"], row["val/loss"]) for row in rows("long") if "val/loss" in row]
    for patience in (2, 4):
        result = run(f"{PATIENT} train.patience={patience}")
        assert (result["steps"], result["best"]["step"]) == expected_stop(losses, patience)
        assert (result["status"], result["stopped_early"]) == (
            "finished",
            f"no better val loss in {patience} validations",
        )
    run(f"{PATIENT} train.patience=4 train.restore_best=false", "last")
    for step, folder in ((result["steps"], "last"), (result["best"]["step"], "run")):
        run(f"{PATIENT} train.patience=null train.max_steps={step}", f"to-{step}")
        assert same_bits(weights(folder), weights(f"to-{step}"))
    assert same_bits(weights("run"), weights("last", "best"))
    for change in ("train.patience=3", "train.patience=null", "train.patience=4 train.eval_every=5"):
        with pytest.raises(UserError, match=change.split()[-1].partition("=")[0]):
            run(f"{PATIENT} {change}")


@pytest.mark.parametrize("how", ["precision=fp8", "ensemble.size=2 ensemble.sampling=bootstrap"])
def test_the_result_of_a_patient_run_is_all_that_a_run_to_its_best_step_has(how, command):
    overrides = f"{PATIENT.replace('.Net', '.Counts')} {how}"
    steps = run(overrides, "whole")["steps"]
    run(f"{overrides} train.max_steps={steps - 1}")
    result = run(overrides)
    assert result["result_step"] == result["best"]["step"] < result["steps"] == steps
    short = run(f"{overrides} train.patience=null train.max_steps={result['result_step']}", "short")
    assert all(result.get(key) == short.get(key) for key in ("val", "test", "out_of_bag", "members"))
    assert all(same_bits(weights("run", stem), weights("short", stem)) for stem in ("model", "exhibits"))
    assert Outcome.read(Path("run")).value == short["val"]["loss"]
    for lost in ("exhibits", "model"):  # without its weights, it has them in its checkpoint
        Path(f"run/{lost}.safetensors").unlink()
        assert command("evaluate run=run allow_custom=true output=scores.json")[0] == 0
        assert json.loads(Path("scores.json").read_text())["test"] == short["test"]
        Path("scores.json").unlink()


def test_a_run_that_is_cut_off_while_it_waits_or_as_it_stops_ends_where_it_would_have():
    whole = run(PATIENT, "whole")
    run(f"{PATIENT} train.max_steps={whole['steps'] - 1}")
    with mock.patch.object(Run, "finish", side_effect=KeyboardInterrupt), suppress(KeyboardInterrupt):
        run(PATIENT)
    assert summary("run")["status"] == "interrupted"
    again = run(PATIENT)
    assert [again[key] for key in ("steps", "best", "test")] == [whole[key] for key in ("steps", "best", "test")]
    assert same_bits(weights("run"), weights("whole"))


def run_without_pages(configs):
    with mock.patch("lockstep.experiments.running.jobs.write_run_page"):
        run_together(configs)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "engine"), [(1, "auto"), (2, "auto"), (2, "ddp")])
def test_fused_jobs_stop_at_their_own_steps_and_equal_their_solo_runs(ranks, engine):
    shared = f"{PATIENT} metric=auc ensemble.size=2 ensemble.sampling=bootstrap train.epochs=8"
    jobs = [f"{shared} {own}" for own in ("train.patience=1", "seed=1 optimizer.lr=1e-6", "train.patience=3")]
    alone = [run(overrides, f"alone/{k}") for k, overrides in enumerate(jobs)]
    ends = sorted(result["steps"] for result in alone)
    assert len(set(ends)) == 3
    for length in (f"train.max_steps={ends[0] + 1}", ""):
        lead(
            ranks,
            run_without_pages,
            [job(f"{each} engine={engine} {length}", f"fused/{k}") for k, each in enumerate(jobs)],
        )
    for k, solo in enumerate(alone):
        fused = summary(f"fused/{k}")
        assert (fused["steps"], fused["best"]["step"]) == (solo["steps"], solo["best"]["step"])
        assert rows(f"fused/{k}")[-1]["step"] == solo["steps"]
        for split in ("val", "test", "out_of_bag"):
            assert fused[split]["auc"] == pytest.approx(solo[split]["auc"])
        for stem in ("model", "best"):
            assert distance(weights(f"fused/{k}", stem), weights(f"alone/{k}", stem)) < 1e-5
        assert weights(f"fused/{k}", "exhibits")["confusion"].equal(weights(f"alone/{k}", "exhibits")["confusion"])


def test_a_job_that_has_stopped_takes_no_more_turns():
    shared = f"{PATIENT.replace('.Net', '.Counts')} train.epochs=4 train.log_every=1"
    jobs = [f"{shared} optimizer.lr=0 train.patience=1", f"{shared} train.patience=3"]
    with mock.patch.object(PlainEngine, "step", autospec=True, side_effect=PlainEngine.step) as step:
        run_without_pages([job(each, f"fused/{k}") for k, each in enumerate(jobs)])
    assert [summary(f"fused/{k}")[key] for k in range(2) for key in ("engine", "steps")] == [
        "in_turn",
        6,
        "in_turn",
        12,
    ]
    assert step.call_count == 6 + 12
    run(jobs[1], "alone")
    assert same_bits(weights("fused/1"), weights("alone"))
    assert rows("fused/1") == rows("alone")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.patience=2 data.val_fraction=0", "Add data.val_fraction"),
        ("metric=auc +data.values=true", "need data with classes"),
        ("metric=custom", "custom_metric._target_"),
        (f"custom_metric._target_={CODE}.worst_error", "custom_metric.better=higher or"),
        (f"{OWN}{CODE}.worst_error metric=f1", "Drop either"),
        (f"{OWN}{CODE}.worst_error", r"fails on answers shaped \[16, 3\] and targets shaped \[16\]"),
        (f"{OWN}{CODE}.several_numbers", "must give one number"),
    ],
)
def test_mistakes_show_before_training(overrides, message):
    with pytest.raises(UserError, match=message):
        training(f"{NET} {overrides}")
