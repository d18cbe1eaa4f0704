"""Sweeps under either launcher."""

import csv
import signal
import statistics
from pathlib import Path

import pytest
import yaml

from lockstep.experiments.config.composition import compose, resolved
from lockstep.experiments.config.validation import validate
from lockstep.experiments.running.jobs import run_together
from tests.support import MLP, cli, custom, distance, job, rows, run, same_bits, summary, training, weights

pytestmark = pytest.mark.usefixtures("without_pages")

SWEEP = "train -m accelerator=cpu output_dir=sweep"
launchers = pytest.mark.parametrize("launcher", ["local", "fused"])


def table(folder="sweep"):
    with Path(folder, "results.csv").open() as file:
        return list(csv.DictReader(file))


def update(overrides, folder):
    initial = training(overrides).engine.weights()
    return {name: (tensor - initial[name].view(tensor.shape)).float() for name, tensor in weights(folder).items()}


@pytest.mark.parametrize(
    ("model", "optimizer"),
    [(f"{MLP} model.batch_norm=true", "sgd"), (MLP, "adamw"), (f"{MLP} ensemble.size=2", "lamb")],
    ids=["norm-sgd", "adamw", "two-lamb"],
)
def test_each_job_of_a_stack_equals_the_job_alone(model, optimizer):
    own = (
        ["optimizer.momentum=0", "optimizer.momentum=0.7"]
        if optimizer == "sgd"
        else ["optimizer.beta1=0.5", "optimizer.beta2=0.9"]
    )
    jobs = [
        f"{model} optimizer={optimizer} schedule=cosine train.epochs=4 {values}"
        for values in (
            f"seed=0 optimizer.lr=0.01 optimizer.weight_decay=0 train.clip_norm=0.3 {own[0]}",
            f"seed=1 optimizer.lr=0.003 optimizer.weight_decay=0.3 train.label_smoothing=0.2 {own[1]}",
            "seed=1 optimizer.lr=0.02 train.clip_norm=0.05 schedule.warmup_steps=6",
        )
    ]
    run_together([job(overrides, k) for k, overrides in enumerate(jobs)])
    for k, overrides in enumerate(jobs):
        alone = run(overrides, f"alone{k}")
        assert alone["steps"] == 20
        assert distance(update(overrides, str(k)), update(overrides, f"alone{k}")) < 1e-4
        assert rows(str(k)) == [pytest.approx(row, rel=1e-3) for row in rows(f"alone{k}")]


@pytest.mark.parametrize(
    "arguments",
    [
        "model=mlp,vit data=digits optimizer=sgd,lamb optimizer.lr=0.1,1e-3 seed=range(2) train.clip_norm=null,1",
        "precision=fp8,mxfp8 precision.around=bf16 precision.exclude=[head] model.hidden=[4],[8,8] "
        "train.compile=auto,false",
        "seed=1,2 data.seed=${seed} schedule=glob(co*) ++train.epochs=3,4",
        "model=custom model._target_=tests.custom_models.Small +model.width=2,3 "
        "train={epochs:2},{batch_size:5} seed=0,1",
    ],
)
def test_our_sweeper_composes_what_hydra_would(command, arguments, monkeypatch):
    seen = []
    monkeypatch.setattr("lockstep.experiments.sweeps.runner.Runner.run", lambda _, jobs: seen.extend(jobs))
    assert command(f"{SWEEP} {arguments}")[0] == 0
    assert len({str(each.point) for each in seen}) == len(seen) >= 8
    for each in seen[1 :: 1 + len(seen) // 4]:
        line = [f"{key}={each.point.get(key, value)}" for key, value in (a.split("=") for a in arguments.split())]
        hydras = compose([*line, "accelerator=cpu", f"output_dir=sweep/{each.number}"])
        assert each.config.plain() == validate(resolved(hydras)).plain()


@pytest.mark.parametrize(
    ("swept", "keys", "jobs"),
    [
        (
            "precision=fp32,mxfp4",
            "precision.exclude=[0]",
            ["precision=fp32", "precision=mxfp4 precision.exclude=['0']"],
        ),
        ("precision=fp8,fp32", "precision.level=O1 precision.backend=emulated", ["precision=fp8 KEYS", ""]),
        ("schedule=cosine,trapezoid", "schedule.cooldown=0.5", ["schedule=cosine", "schedule=trapezoid KEYS"]),
        ("model=mlp,custom", "model._target_=a.B +model.width=3", ["", "model=custom KEYS"]),
        ("model=mlp,gemm", "data.noise=0.3", ["KEYS", "model=gemm"]),  # which brings other data
        (
            "optimizer=adam,sgd",
            "optimizer.momentum=0.1,0.2",
            ["optimizer=adam", "optimizer=adam", "optimizer.momentum=0.1", "optimizer.momentum=0.2"],
        ),
    ],
)
def test_a_key_that_only_some_swept_choices_have_goes_to_those(command, monkeypatch, swept, keys, jobs):
    seen = []
    monkeypatch.setattr("lockstep.experiments.sweeps.runner.Runner.run", lambda _, jobs: seen.extend(jobs))
    status, output = command(f"{SWEEP} {swept} {keys}")
    assert (status, output.count("have no use for")) == (0, 1), output
    expected = [job(overrides.replace("KEYS", keys), f"sweep/{k}") for k, overrides in enumerate(jobs)]
    assert [each.config.plain() for each in seen] == [each.plain() for each in expected]


def test_jobs_come_in_the_order_and_with_the_results_of_hydras_own_sweeper(command):
    arguments = f"{MLP} train.epochs=1 seed=0,1 optimizer=sgd,adam"
    assert (
        command(f"{SWEEP} {arguments}")[0]
        == command(f"{SWEEP} {arguments} hydra/sweeper=basic output_dir=basic")[0]
        == 0
    )
    assert all(same_bits(weights(f"sweep/{k}"), weights(f"basic/{k}")) for k in range(4))


@pytest.mark.slow
def test_one_of_hydras_launchers_can_run_the_jobs():
    result = cli(f"-m hydra/launcher=joblib hydra.launcher.n_jobs=2 {MLP} optimizer.lr=0.01,1e30")
    (folder,) = Path("outputs").iterdir()
    assert (result.returncode, [row["status"] for row in table(folder)]) == (1, ["finished", "diverged"])


def test_a_fused_sweep_prints_its_plan_and_gives_each_job_a_folder_and_a_row(command):
    status, output = command(
        f"{SWEEP} launcher=fused {MLP} train.epochs=1 optimizer.lr=0.01,0.1 model.dropout=0,0.1 seed=0,1,2"
    )
    assert status == 0
    assert output.startswith(
        "Plan: 12 jobs in 2 stacks\n  6 jobs, 6 members: model.dropout=0 over optimizer.lr, seed\n"
    )
    assert len(table()) == 12
    for row in table():
        folder = Path("sweep", row["job"])
        frozen = yaml.safe_load((folder / "config.yaml").read_text())
        assert (frozen["optimizer"]["lr"], frozen["seed"]) == (float(row["optimizer.lr"]), int(row["seed"]))
        assert (row["status"], float(row["test/accuracy"])) == ("finished", summary(folder)["test"]["accuracy"])
        assert weights(folder)["head.weight"].shape == (4, 24)
        assert "6 members" in (folder / "train.log").read_text()
    accuracies = [float(row["test/accuracy"]) for row in table()[:3]]
    assert f"{statistics.mean(accuracies):.2%} ± {statistics.stdev(accuracies):.2%}" in output


@launchers
def test_failed_jobs_stop_no_others_and_running_again_does_only_those(command, launcher):
    arguments = f"{SWEEP} launcher={launcher} {custom('Crashing')} train.epochs=1 +model.fragile=true,false seed=0,1"
    Path("broken").touch()
    status, output = command(arguments)
    assert status == 1
    assert [row["status"] for row in table()] == ["failed", "failed", "finished", "finished"]
    assert "job 1 (+model.fragile=true seed=1) failed: OSError: planted crash" in output.replace("True", "true")
    assert "2 of 4 jobs did not finish" in output

    Path("broken").unlink()
    stamp = Path("sweep/3/summary.json").stat().st_mtime_ns
    assert command(arguments)[0] == 0
    assert [row["status"] for row in table()] == ["finished"] * 4
    assert Path("sweep/3/summary.json").stat().st_mtime_ns == stamp


def test_a_job_that_diverges_leaves_its_stack_going(command):
    status, output = command(f"{SWEEP} launcher=fused {MLP} optimizer.lr=0.01,1e30,0.02 train.log_every=5")
    assert (status, [row["status"] for row in table()]) == (1, ["finished", "diverged", "finished"])
    assert "1 diverged" in output
    assert len(rows("sweep/2")) == 10


def test_a_stack_with_dropout_resumes_bit_for_bit_without_a_job_that_diverged():
    jobs = [f"{MLP} model.dropout=0.3 train.epochs=2 optimizer.lr={lr}" for lr in (1e30, 0.01, 0.02)]
    for folder, length in [("whole", ""), ("resumed", "train.max_steps=4"), ("resumed", "")]:
        run_together([job(f"{overrides} {length}", f"{folder}{k}") for k, overrides in enumerate(jobs)])
    assert summary("resumed0")["status"] == "diverged"
    assert all(same_bits(weights(f"resumed{k}"), weights(f"whole{k}")) for k in (1, 2))


@pytest.mark.slow
@launchers
def test_an_interrupted_sweep_resumes_bit_for_bit(command, launcher):
    arguments = f"launcher={launcher} {custom('Signalling')} train.epochs=4 seed=0,1 optimizer.lr=0.01,0.1"
    assert cli(f"-m output_dir=sweep {arguments}", SIGNAL=str(int(signal.SIGTERM))).returncode == 75
    assert [row["status"] for row in table()] == ["interrupted"] + [
        "interrupted" if launcher == "fused" else "waiting"
    ] * 3
    assert command(f"{SWEEP} {arguments}")[0] == command(f"{SWEEP} {arguments} output_dir=whole")[0] == 0
    assert "Resuming after" in Path("sweep/0/train.log").read_text()
    assert all(same_bits(weights(f"sweep/{k}"), weights(f"whole/{k}")) for k in range(4))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train.epochs=1,0", "In job 1 (train.epochs=0)"),
        ("optimizer=adam,lamb optimizer.momentum=0.5", "no key optimizer.momentum with optimizer=adam"),
        ("precision=fp32,bf16 precision.level=O1", "precision.level needs one scale a tensor"),
        ("precision=fp32,fp8 precision.history=0", "In job 1 (precision=fp8): precision.history must be"),
        ("precision=fp32,fp9 precision.history=4", "There is no precision=fp9"),
        ("optimizer.lrr=1,2", "Nearest: optimizer.lr"),
        ("data=digits,mnist data.download=false", "MNIST is not under"),
        ("launcher=local,fused", "cannot be swept"),
        ("seed=0,1 seed=2", "given again"),
        ("seed=range(10001)", "10,001 jobs, and the limit is 10,000"),
        ("seed=range(1000000000000)", "raise sweep.max_jobs"),
        ("seed=0,1,2 sweep.max_jobs=2", "the limit is 2"),
        ("seed=range(0)", "no values"),
        ("optimizer.lr=interval(0,1)", "search=optuna"),
        ("search=optuna data.val_fraction=0.2", "nothing to search"),
        ("search=optuna data.val_fraction=0.2 optimizer.momentum=interval(0,2)", "optimizer.momentum must be less"),
        ("search=optuna data.val_fraction=0.2 optimizer.lr=tag(log,interval(0,1))", "Cannot search"),
    ],
)
def test_a_mistake_in_any_job_stops_the_sweep_before_its_first(command, arguments, message):
    status, output = command(f"{SWEEP} {arguments}")
    assert (status, message in output) == (2, True), output
    assert not Path("sweep").exists()


def test_a_changed_sweep_and_a_strangers_folder_are_refused(command):
    assert command(f"{SWEEP} {MLP} train.epochs=1 seed=0,1")[0] == 0
    before = table()
    for seeds in ("0,2", "2,3"):
        status, output = command(f"{SWEEP} {MLP} train.epochs=1 seed={seeds} train.ema=0.5")
        assert (status, "train.ema: None there, 0.5 now" in output) == (2, True)
        assert (Path("sweep/2").exists(), table()) == (False, before)
    assert "something other than a Lockstep sweep" in command(f"{SWEEP} seed=0,1 output_dir=sweep/0")[1]


def test_text_stays_text_in_the_csv_and_the_table(command):
    status, output = command(f"{SWEEP} {MLP} train.max_steps=0 data.root=@SUM,'[red]x'")
    assert (status, table()[0]["data.root"], "[red]x" in output) == (0, "'@SUM", True)


@pytest.mark.slow
def test_a_search_homes_in_and_resumes(command):
    space = "optimizer.lr=tag(log,interval(1e-9,0.1)) optimizer.momentum=0,0.5 schedule.warmup_steps=range(0,4,2)"
    search = "search=optuna search.batch=6 data.val_fraction=0.3 metric=loss"
    arguments = f"{SWEEP} launcher=fused {MLP} train.epochs=1 {search} {space}"
    assert command(f"{arguments} search.trials=12")[0] == 0
    status, output = command(f"{arguments} search.trials=24")
    assert (status, output.count("6 of 6 jobs have finished already")) == (0, 2)
    assert {row["schedule.warmup_steps"] for row in table()} == {"0", "2"}
    # Random draws would have a median of 1e-5.
    assert statistics.median(float(row["optimizer.lr"]) for row in table()[12:]) > 1e-3


def test_seeds_are_grouped_however_the_key_is_spelled(command):
    status, output = command(f"{SWEEP} train.epochs=1 ensemble.size=1 optimizer.lr=0.1,0.2 ++seed=0,1")
    assert status == 0
    assert output.count("2 finished") == 2
    assert "gap" in output
