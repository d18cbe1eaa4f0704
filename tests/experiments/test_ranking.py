"""What a sweep's tables rank by, and what they keep apart."""

import csv
import re
from pathlib import Path

from tests.support import MLP, summary

SWEEP = f"train -m {MLP} accelerator=cpu train.epochs=2 output_dir=s"
RATES = ["0.0001", "0.05", "0.002"]


def printed(output):
    return re.findall(r"^ (\S+) .*\d finished", output, re.MULTILINE)


def test_without_held_out_training_data_there_is_no_winner(command):
    status, output = command(f"{SWEEP} metric=loss optimizer.lr={','.join(RATES)}")
    assert summary("s/1")["test"]["loss"] < summary("s/0")["test"]["loss"]
    assert (status, printed(output), "add data.val_fraction" in output) == (0, RATES, True)
    page = Path("s/report.html").read_text()
    assert ("Best " in page, "<th>rank" in page, "add data.val_fraction" in page) == (False, False, True)


def test_folds_rank_by_the_out_of_fold_score(command):
    output = command(f"{SWEEP} metric=loss ensemble.size=2 ensemble.sampling=kfold optimizer.lr={','.join(RATES)}")[1]
    losses = {rate: summary(f"s/{job}")["out_of_fold"]["loss"] for job, rate in enumerate(RATES)}
    assert printed(output) == sorted(RATES, key=losses.get) != RATES
    assert "Best out of fold loss" in Path("s/report.html").read_text()


def test_jobs_that_trained_otherwise_do_not_share_a_mean(command, without_pages):
    assert command(f"{SWEEP} seed=0,1 train.accumulate=2")[0] == 0
    assert command(f"{SWEEP} seed=1,2")[0] == 0
    output = command(f"{SWEEP} seed=2,3 train.epochs=3")[1]
    with Path("s/results.csv").open() as file:
        rows = [(row["seed"], row["train.accumulate"], row["train.epochs"]) for row in csv.DictReader(file)]
    assert rows == [("0", "2", "2"), ("1", "2", "2"), ("1", "1", "2"), ("2", "1", "3"), ("3", "1", "3")]
    assert re.findall(r"(\d) finished", output) == ["2", "1", "2"]
