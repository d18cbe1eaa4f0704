"""`python -m benchmarks.gpu`, as far as a CPU can take it."""

import json
import sys
from pathlib import Path

import pytest

from benchmarks.gpu import __main__ as command
from benchmarks.gpu.parts import Unavailable, measure


def test_a_contender_that_fails_stops_no_other():
    def ending_in(error):
        def contender():
            raise error

        return contender

    contenders = [
        ("first", lambda: {"ms": 6.0}),
        ("broken", ending_in(RuntimeError("out of memory"))),
        ("absent", ending_in(Unavailable("no such matmul"))),
        ("last", lambda: {"ms": 2.0}),
    ]
    rows = list(measure(iter(contenders)))
    assert [row["status"] for row in rows] == ["passed", "failed", "skipped", "passed"]
    assert rows[-1]["speedup"] == 3


def test_a_part_that_runs_out_of_time_stops_no_other_and_earlier_results_stay(monkeypatch):
    Path("gpu.json").write_text('{"tests": {"status": "passed"}}')
    monkeypatch.setattr(command, "_LIMIT", 0.01)
    monkeypatch.setattr(sys, "argv", ["gpu", "--rehearse", "--output=gpu.json", "step", "members"])
    assert command.main() == 1
    statuses = {part: result["status"] for part, result in json.loads(Path("gpu.json").read_text()).items()}
    assert statuses == {"tests": "passed", "step": "timed out", "members": "timed out"}


@pytest.mark.slow
def test_a_rehearsal_of_fp8_beside_torchao():
    result = command.run_part("fp8-512", "cpu")
    assert [row["status"] for row in result["rows"]] == ["passed"] * 4, result["output"]
