"""`python -m benchmarks.gpu`, as far as a CPU can take it."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import bits
from benchmarks.gpu.parts import Unavailable, measure
from lockstep.precision import scaled_mm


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


def test_tests_that_run_out_of_time_keep_the_rows_of_those_before(monkeypatch):
    Path("test_slow.py").write_text(
        "import os, pytest\n"
        "def test_passes(): pass\n"
        "def test_fails(): assert 1 == 2\n"
        "def test_skips(): pytest.skip('no such chip')\n"
        "def test_is_killed(): os._exit(1)\n"
        "def test_never_begins(): pass\n"
    )
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setitem(command._TESTS, "tests", [str(Path("test_slow.py").absolute()), "-c", os.devnull])
    rows = command.run_part("tests", "cpu")["rows"]
    assert [row["status"] for row in rows] == ["passed", "failed", "skipped", "unfinished"]
    assert "1 == 2" in rows[1]["reason"]


def chip(accumulator, parts=1):
    def matmul(a, b, scale_a, scale_b, out_dtype, use_fast_accum):
        pairs = zip(a.chunk(parts, 1), b.chunk(parts), strict=True)
        total = sum(scaled_mm(left, right, 1.0, 1.0, accumulator=accumulator) for left, right in pairs)
        return (total * (scale_a * scale_b)).to(out_dtype)

    return matmul


@pytest.mark.parametrize(
    ("matmul", "parts"),
    [(chip("h100_fast"), 1), (chip("h100_fast", 3), 3), (chip("h100"), None), (chip("fp32"), None)],
    ids=["the same", "split", "not fast", "exact"],
)
def test_the_comparison_of_bits_finds_a_split_and_fails_any_other_chip(matmul, parts):
    row = bits.compare(matmul, "h100_fast", bits.Case(768, by_row=True), 16, torch.device("cpu"))
    assert (row.get("parts_of_k"), row.get("status"), row["equal"] == 1) == (
        parts,
        None if parts else "failed",
        bool(parts),
    )


@pytest.mark.slow
def test_a_rehearsal_of_fp8_beside_torchao():
    result = command.run_part("fp8-512", "cpu")
    assert [row["status"] for row in result["rows"]] == ["passed"] * 4, result["output"]
