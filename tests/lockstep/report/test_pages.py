import csv
import json
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest

from lockstep.core.files import to_json
from lockstep.data.loader import BatchLoader
from lockstep.experiments.running.manifest import JobEntry, SweepManifest
from lockstep.report.pages import write_parity_page, write_run_page
from lockstep.runs.folder import RunFolder
from lockstep.training.recorder import Recorder
from tests import support
from tests.support import MLP, cli, rows, summary

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")

HOSTILE = ["<script>alert(1)</script>", "=1+1", '"><img src=x onerror=alert(1)>', r"$\oops{$ 猫 قطة 🐈"]
run = partial(support.run, page=True)
SHORT = f"{MLP} train.max_steps=6 train.log_every=2"
SPIRALS = "data.test_size=50 train.max_steps=4 train.compile=false"


def texts(page, selector):
    return [text.strip() for text in page.locator(selector).all_text_contents()]


def table(page, selector):
    return page.locator(f"{selector} tbody tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.textContent.trim()))"
    )


def edit(path, **changes):
    Path(path).write_text(to_json(json.loads(Path(path).read_text()) | changes))


def test_a_runs_page_agrees_with_its_files(visit):
    test = run(f"{SHORT} optimizer=lamb precision=fp8 data.val_fraction=0.2")["test"]
    page = visit("run")
    assert texts(page, "h2") == [
        "Curves",
        "Classes",
        "Images",
        "Calibration",
        "Trust ratios",
        "Quantised layers",
        "Setup",
    ]
    assert texts(page, ".tile b")[0] == f"{test['accuracy']:.2%}"
    matrix = [[int(cell or 0) for cell in row[1:]] for row in table(page, ".matrix")]
    assert [row[k] / sum(row) for k, row in enumerate(matrix)] == list(test["per_class"].values())
    assert [row[0] for row in table(page, "#quantised-layers")] == summary("run")["precision"]["layers"]
    ratios = {f"lamb/{row[0]}/trust_ratio": float(row[2]) for row in table(page, "#trust-ratios")}
    assert ratios == pytest.approx({k: v for k, v in rows("run")[-1].items() if "trust_ratio" in k}, rel=0.01)


def test_the_test_split_is_read_once_for_the_scores_and_the_page(monkeypatch):
    passes, scored = [], BatchLoader._scored
    monkeypatch.setattr(BatchLoader, "_scored", lambda *given: passes.append(1) or scored(*given))
    run(f"{SHORT} train.eval_every=6")
    assert len(passes) == 1
    assert "Confusion matrix" in Path("run/report.html").read_text()


def test_an_ensemble_on_two_inputs_shows_its_boundary_and_its_members(visit):
    run(f"{SPIRALS} ensemble.size=3")
    page = visit("run")
    assert texts(page, "#decision-boundary h3") == ["Predicted class", "Where members disagree"]
    assert texts(page, "#members h3") == ["Loss", "Accuracy"]


def test_a_tables_pages_use_its_own_names_and_units(visit):
    with Path("t.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerow([HOSTILE[3], "kind", "$price$"])
        csv.writer(file).writerows([k % 7, HOSTILE[k % 2], 5_000 + 10 * k] for k in range(100))
    short = "data=csv data.path=t.csv train.max_steps=4 train.log_every=2"

    run(f"{short} data.target=kind", "kinds")
    page = visit("kinds")
    assert texts(page, ".matrix tbody th") == HOSTILE[:2]
    assert {HOSTILE[3], "$price$", "5,400"} <= set(texts(page, "#decision-boundary text"))

    test = run(f"{short} data.target='$price$' data.task=regression ensemble.size=2", "prices")["test"]
    page = visit("prices")
    assert texts(page, "h2") == ["Curves", "Predictions", "Members", "Setup"]
    tiles = dict(zip(texts(page, ".tile span"), texts(page, ".tile b"), strict=True))
    assert (tiles["Test RMSE"], tiles["Disagreement"]) == (f"{test['rmse']:.4g}", f"{test['disagreement']:.4g}")
    assert {"true $price$", "5,400"} <= set(texts(page, "#predictions text"))


def test_a_replica_layout_shows_its_table(visit):
    layout = run("experiment=ipu_replication train.max_steps=2")["layout"]
    page = visit("run")
    assert table(page, "#replicas") == layout["rows"]
    assert "Largest difference" in texts(page, ".tile span")


def test_a_moved_run_gets_its_page_again_and_any_class_name_stays_text(visit, command):
    run(SHORT)
    shutil.move("run", "<b>moved")
    edit("<b>moved/data.json", classes=HOSTILE)
    assert command("report run=<b>moved")[0] == 0
    page = visit("<b>moved")
    assert texts(page, ".matrix tbody th") == HOSTILE
    assert set(texts(page, ".gallery b")) == set(HOSTILE)


@pytest.mark.parametrize(
    ("overrides", "status", "words"),
    [
        ("train.max_steps=0", "finished", "0 steps"),
        ("train.max_steps=6 optimizer.lr=1e30", "diverged", "is not finite"),
        ("train.max_steps=1 train.min_accuracy=1", "failed", "below train.min_accuracy"),
    ],
)
def test_a_page_tells_how_its_run_ended(visit, overrides, status, words):
    run(f"{MLP} train.log_every=1 {overrides}")
    page = visit("run")
    assert texts(page, "header .status") == [status]
    assert words in page.inner_text("main")


@pytest.mark.slow
def test_the_page_follows_a_run_through_an_interruption_a_crash_and_its_end(monkeypatch, visit):
    with monkeypatch.context() as patch:
        patch.setattr(Recorder, "log", lambda *_: signal.raise_signal(signal.SIGTERM))
        run(SHORT)
        assert texts(visit("run"), "header .status") == ["interrupted"]
        patch.setattr(Recorder, "log", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run(SHORT)
        assert texts(visit("run"), ".alert") == ["ZeroDivisionError: division by zero"]
    run(SHORT)
    assert texts(visit("run"), "header .status") == ["finished"]


@pytest.mark.slow
def test_a_page_stays_small_with_many_classes_members_and_steps(visit):
    run("data=synthetic data.classes=150 data.shape=[1,4,4] data.size=150 data.test_size=300 train.max_steps=1")
    members = [{"status": "finished", "test": {"loss": 1 + k / 1e4, "accuracy": 0.5}} for k in range(9_000)]
    edit("run/summary.json", members=members + [{"status": "diverged", "error": "Diverged at step 3."}] * 1_000)
    steps = (f'{{"step": {step}, "train/loss": {1 + step % 97}, "train/lr": 0.1}}\n' for step in range(100_000))
    Path("run/metrics.jsonl").write_text("".join(steps))
    write_run_page(Path("run"))
    page = visit("run")
    assert Path("run/report.html").stat().st_size < 300_000
    assert texts(page, ".alert summary") == ["1,000 of 10,000 members diverged, and are left out."]
    assert len(table(page, "#classes .pair")) == 150


def test_a_page_that_fails_is_a_warning_to_a_training_and_an_error_to_the_command(monkeypatch, command):
    monkeypatch.setattr("lockstep.report.run_page.read_curves", lambda _: 1 / 0)
    for arguments, expected in ((f"train {SHORT} output_dir=run", 0), ("report run=run", 1)):
        status, output = command(arguments)
        assert status == expected
        assert "report.html was not written. ZeroDivisionError" in output


def test_a_damaged_folder_keeps_the_page_that_it_had(command):
    run(SHORT)
    page = Path("run/report.html").read_text()
    Path("run/data.json").write_text("{")
    status, output = command("report run=run")
    assert (status, Path("run/report.html").read_text()) == (1, page)
    assert "data.json is damaged" in output


def test_a_sweeps_page_ranks_its_jobs_shows_failures_and_links_to_their_pages(visit, command):
    rates = "optimizer.lr=1e-6,1e30,0.05 data.val_fraction=0.2"
    assert command(f"train -m launcher=fused {SHORT} {rates} seed=0,1 metric=loss output_dir=s")[0]
    page = visit("s")
    assert [row[1] for row in table(page, "#settings")] == ["0.05", "1e-06", "1e+30"]
    finished = sorted((0, 1, 4, 5), key=lambda job: summary(f"s/{job}")["val"]["loss"])
    assert texts(page, "#jobs a") == [f"job {job}" for job in (*finished, 2, 3)]
    assert texts(page, "#failures .soft") == [summary(f"s/{job}")["error"] for job in (2, 3)]
    assert texts(page, ".chart h3") == ["optimizer.lr", "Training loss", "Validation loss"]
    page.click("#failures a")
    assert texts(page, "header .status") == ["diverged"]


def test_a_sweep_over_seeds_shows_paired_differences_coverage_time_and_memory(visit, command):
    points = [{"precision": name, "seed": seed} for name in ("fp32", "fp8", "mxfp4") for seed in "012"]
    losses = [1.0, 1.0, 1.0, 1.0001, 1.0002, 1.0003, None, 1.0, 1.0]
    for job, loss in enumerate(losses):
        (folder := Path("s", str(job))).mkdir(parents=True)
        found = {"status": "finished", "test": {"loss": loss}} if loss else {"status": "diverged"}
        coverage = {"coverage": 0.9 if job < 6 else 0.25} if job > 2 else {}
        coverage |= {"warning": "Much was missed."} if job >= 6 else {}
        usage = {"train_seconds": job + 0.5, "peak_memory_bytes": job * 2**20}
        RunFolder(folder).summarize(found | usage | {"precision": coverage})
    SweepManifest(Path("s"), [], [JobEntry(point, str(job)) for job, point in enumerate(points)]).write()
    status, output = command("report run=s")
    # The gaps are 0.01, 0.02 and 0.03%, whose standard error is 0.00577%, and t(0.95, 2) is 2.92.
    gap, caveat = "+0.02% (+0.003% to +0.04%)", "In job 6 and 2 more: Much was missed."
    assert (status, gap in output, "90.0%" in output, caveat in output) == (0, True, True, True)
    page = visit("s")
    assert [row[-4:] for row in table(page, "#settings")] == [
        ["baseline", "-", "1.5 s", "1 MiB"],
        [gap, "90.0%", "4.5 s", "4 MiB"],
        ["diverged", "25.0%", "7.5 s", "7 MiB"],
    ]
    assert texts(page, ".alert")[0].startswith(caveat)
    with Path("s/results.csv").open() as file:
        assert [row["precision.coverage"] for row in csv.DictReader(file)][::3] == ["", "0.9", "0.25"]


def test_a_verdicts_page_agrees_with_its_file(visit, command, monkeypatch):
    monkeypatch.setattr("lockstep.experiments.running.jobs.write_run_page", lambda _: None)
    rates = "optimizer.lr=0.02,0.0201,1e30"
    assert command(f"verdict {SHORT} precision=fp8 precision.include=[head] {rates} verdict.max_seeds=3 output_dir=v")[
        0
    ]
    Path("v/report.html").unlink()
    status, output = command("report run=v")
    assert (status, f"{summary('v/1')['precision']['coverage']:.1%}" in output) == (0, True)
    page, (close, _) = visit("v"), json.loads(Path("v/verdict.json").read_text())["candidates"]
    assert [row[1:3] for row in table(page, "#candidates")] == [
        [close["outcome"], f"{close['gap']:+.2%}"],
        ["worse", "-"],
    ]
    assert texts(page, ".chart h3") == ["Gaps against the margin", "optimizer.lr=0.0201", "Training loss"]
    assert table(page, "#candidates")[0][-1] == f"{close['coverage']:.1%}"
    assert summary("v/0")["train_seconds"] == pytest.approx(6 * 8 / summary("v/0")["samples_per_second"])


@pytest.mark.slow
def test_a_job_of_a_large_sweep_gets_its_page_on_request(visit, command):
    assert command(f"train -m launcher=fused {SPIRALS} ensemble.size=1 seed=range(17) output_dir=s")[0] == 0
    assert list(Path("s").rglob("report.html")) == [Path("s/report.html")]
    assert texts(visit("s"), ".chart h3") == ["seed", "Training loss"]
    assert command("report run=s/7")[0] == 0
    assert "Decision boundary" in texts(visit("s/7"), "h2")


def test_swept_text_stays_text_in_the_page_its_chart_and_the_csv(visit, command):
    folder = Path("s")
    for job in range(4):
        (folder / str(job)).mkdir(parents=True)
        RunFolder(folder / str(job)).summarize({"status": "finished", "metric": "loss", "test": {"loss": job + 1.0}})
    jobs = [JobEntry({"data.target": text}, str(job)) for job, text in enumerate(HOSTILE)]
    SweepManifest(folder, HOSTILE, [*jobs, JobEntry({"data.target": "y"}, "4", HOSTILE[0])]).write()
    assert command("report run=s")[0] == 0
    page = visit("s")
    assert texts(page, "#jobs code")[:4] == HOSTILE
    assert {HOSTILE[1], HOSTILE[3]} <= set(texts(page, "svg text"))
    with (folder / "results.csv").open(encoding="utf-8-sig") as file:
        assert list(csv.DictReader(file))[1]["data.target"] == "'=1+1"


def parity_check(rows):
    first = next((row for row in rows if not row["passed"]), None)
    check = {"passed": not first, "title": HOSTILE[0], "steps": 2, "notes": HOSTILE, "first": first, "rows": rows}
    Path("parity.json").write_text(to_json(check))


def test_a_parity_page_names_the_first_tensor_that_differs(visit):
    exact = {"kind": "output", "name": "head", "step": 1, "largest": 0.0, "relative": 0.0, "db": 200.0}
    exact |= {"tolerance": 0.0, "passed": True}
    wrong = exact | {"kind": "gradient", "name": HOSTILE[2], "relative": 0.1, "db": 20.0, "passed": False}
    parity_check([exact, wrong, wrong | {"kind": "update", "largest": None, "relative": None, "db": None}])
    write_parity_page(Path())
    page = visit(".")
    assert texts(page, "h1, .alert code") == [HOSTILE[0], HOSTILE[2]]
    assert texts(page, ".tile b") == ["0", "0.1", "not finite"]
    assert texts(page, ".notes li") == HOSTILE


@pytest.mark.slow
def test_writing_a_page_does_not_import_torch():
    run(SHORT)
    result = cli("run=run", "report", python=("-X", "importtime"))
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "matplotlib" in imported
    assert not imported & {"torch", "matplotlib.pyplot"}
