"""Run the GPU tests and then the GPU benchmarks, in parts of under eight minutes, into one results file.

It needs no network and no data. A part that fails or runs out of time keeps its rows, and the next one starts.
"""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from lockstep.core.files import to_json, write_atomically
from lockstep.runs.folder import provenance

_ROOT = Path(__file__).parents[2]
_STEPS = "tests/lockstep/engines/test_gpu.py"
_SHARES = 6  # of the tests that compile, which may take a minute or two each
_TESTS = {
    "tests": [_STEPS, "tests/lockstep/precision/test_experts.py", "-m", "gpu", "-k", "not compiled"],
    "scripts": ["tests/experiments/test_on_a_gpu.py"],
    **{f"compiled-{k}": [_STEPS, "-k", "compiled", f"--share={k}/{_SHARES}"] for k in range(1, _SHARES + 1)},
}
_WIDTHS = (512, 1024, 2048, 4096)
PARTS = ("bits", *_TESTS, "emulation", "members", "step", *(f"fp8-{width}" for width in _WIDTHS), "fast-4096")
_LIMIT = 450  # seconds
_OUTPUT_KEPT = 20_000  # characters


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--output", type=Path, default=Path("outputs/gpu.json"), help="parts that it has are kept")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, tiny and eager: the figures mean nothing")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(sorted(unknown))}; choose from {', '.join(PARTS)}")
    if not (arguments.rehearse or torch.cuda.is_available()):
        parser.error("torch sees no CUDA device. To try the command on the CPU, add --rehearse")
    try:
        results = dict(json.loads(arguments.output.read_bytes())) if arguments.output.exists() else {}
        arguments.output.parent.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError, TypeError) as error:
        parser.error(f"{arguments.output} cannot hold the results ({error}). Choose another --output")

    machine = _machine(arguments.rehearse)
    chosen = arguments.parts or PARTS
    for part in chosen:
        result = results[part] = run_part(part, machine["device"]) | {"machine": machine}
        write_atomically(arguments.output, to_json(results, indent=2))
        print(f"{part}: {result['status']} in {result['seconds']:.0f} s", flush=True)
        for row in result["rows"]:
            if part not in _TESTS or row["status"] in ("failed", "unfinished"):
                print("  " + ", ".join(f"{key}: {_brief(value)}" for key, value in row.items()), flush=True)
    print(f"The results are in {arguments.output}.")
    return int(any(results[part]["status"] in ("failed", "timed out") for part in chosen))


def _machine(rehearse: bool) -> dict[str, Any]:
    found = {"device": "cpu" if rehearse else "cuda", "platform": platform.platform(), **provenance()}
    if rehearse:
        return found
    gpu = {"gpu": torch.cuda.get_device_name(), "capability": torch.cuda.get_device_capability()}
    return found | gpu | {"cuda": torch.version.cuda}


def run_part(part: str, device: str) -> dict[str, Any]:
    """In a process of its own, which a crash of a kernel or a lack of memory then ends alone."""
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report")
        if part in _TESTS:
            plugins = ["-p", "no:cacheprovider", "-p", "no:logging", "-p", "benchmarks.gpu.rows"]
            command = ["pytest", *_TESTS[part], "-v", "--tb=short", *plugins, f"--rows={report}"]
        else:
            command = ["benchmarks.gpu.parts", part, device, str(report)]
        start = time.monotonic()
        exit_status, output = _run([sys.executable, "-m", *command], device)
        seconds = time.monotonic() - start
        rows = _rows(report)
    statuses = {row["status"] for row in rows}
    status = "failed" if exit_status or "failed" in statuses else "passed" if "passed" in statuses else "skipped"
    status = "timed out" if exit_status is None else status
    return {"status": status, "seconds": seconds, "rows": rows, "output": output[-_OUTPUT_KEPT:]}


def _run(command: list[str], device: str) -> tuple[int | None, str]:
    """The exit status, which is None at the time limit, and the output. The compiler's workers end with it."""
    env = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}) | {"PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, cwd=_ROOT, env=env, stdout=log, stderr=log, start_new_session=True)
        try:
            status = process.wait(_LIMIT)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        return status, log.read()


def _rows(report: Path) -> list[dict[str, Any]]:
    """The last of each name. A kill may have cut the last line short."""
    lines = report.read_text().split("\n")[:-1] if report.exists() else []
    return list({row["name"]: row for row in map(json.loads, lines)}.values())


def _brief(value: Any) -> str:
    if isinstance(value, list):
        return " to ".join(map(_brief, value))
    return f"{value:.3g}" if isinstance(value, float) else str(value).partition("\n")[0][:120]


if __name__ == "__main__":
    sys.exit(main())
