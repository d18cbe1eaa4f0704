import math

from lockstep.core.files import to_json
from lockstep.report.history import read_curves


def test_a_long_history_is_thinned_but_keeps_every_loss_its_rare_evaluations_and_its_end(tmp_path):
    rows = [{"step": step, "train/loss": 1e-7 / step, "train/lr": step / 10} for step in range(1, 10_000)]
    rows[4_321] |= {"train/loss": 50.0, "test/loss": 2.0}
    rows[7]["train/loss"] = math.nan
    (tmp_path / "metrics.jsonl").write_text("".join(map(to_json, rows)))
    curves = read_curves(tmp_path / "metrics.jsonl")
    assert curves["train/loss"].values.tolist() == [row["train/loss"] for row in rows if row["step"] != 8]
    assert curves["test/loss"].steps.tolist() == [4_322]
    assert 400 <= len(curves["train/lr"].steps) <= 803
    assert curves["train/lr"].steps[[0, -1]].tolist() == [1, 9_999]


def test_a_line_that_a_kill_cut_short_is_passed_over(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "train/loss": 0.25}\n{"step": 2, "train/loss": 1')
    assert read_curves(tmp_path / "metrics.jsonl")["train/loss"].values.tolist() == [0.25]
