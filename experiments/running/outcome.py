"""How a job stands, as its folder tells it and, for one that was sent to SLURM, as the queue does."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.core.errors import describe
from lockstep.launch import slurm
from lockstep.launch.ranks import RankStatusDir
from lockstep.report.console import console
from lockstep.report.numerals import coverage, fraction
from lockstep.report.ranking import SPLITS, Entry
from lockstep.report.tables import print_scores, show
from lockstep.runs.folder import RunFolder

SLURM_DIR = "slurm"  # within a run's folder; in a sweep's it holds the logs and the code
_OPEN = ("queued", "running", "interrupted")


@dataclass(frozen=True)
class Outcome:
    folder: Path
    summary: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "Outcome":
        return cls.read_all([folder])[0]

    @classmethod
    def read_all(cls, folders: Sequence[Path], queue: dict[str, str] | None = None) -> list["Outcome"]:
        """The queue is asked before the folders are read, or a job that ends in between would look lost."""
        if queue is None:
            queue = slurm.queue(open_jobs(folders))
        return [cls(folder, _with_queue(folder, queue)) for folder in folders]

    @property
    def status(self) -> str:
        return self.summary.get("status", "waiting")

    @property
    def length_share(self) -> float:
        """Below 1 if the job has finished at a rung of a search."""
        return self.summary.get("length_share", 1) if self.status == "finished" else 1

    @property
    def metric(self) -> str:
        return self.summary.get("metric", "loss")

    @property
    def split(self) -> str:
        """The first that has the metric. A choice must not be made by the last."""
        return next((split for split in SPLITS if self.metric in self.summary.get(split, {})), "test")

    @property
    def value(self) -> float | None:
        return self.summary.get(self.split, {}).get(self.metric)

    @property
    def cost(self) -> float:
        return self.cost_of(self.value)

    def cost_of(self, value: float | None) -> float:
        """A value of the metric, turned so that less is better. Without one it is infinite."""
        if value is None:
            return math.inf
        return -value if self.summary.get("higher_is_better", self.metric == "accuracy") else value

    def tell(self) -> None:
        """Print the closing lines of a single run."""
        summary = self.summary
        if "script" in summary:
            _print_of_a_script(summary)
        elif "test" in summary:
            print_scores(summary)
        if lost := [member for member in summary.get("members", []) if member["status"] == "diverged"]:
            console.print(f"{len(lost)} of {len(summary['members'])} members diverged and are left out of the vote.")
        if reason := summary.get("stopped_early"):
            console.print(f"Stopped early: {reason}.")
        if self.length_share < 1:
            console.print(f"A search stopped it at {fraction(self.length_share)} of its length.")
        if summary.get("result_step", summary.get("steps")) != summary.get("steps"):
            console.print(
                f"These scores and the saved weights are those of step {summary['result_step']}, the best on val."
            )
        elif best := summary.get("best"):
            score = show(self.metric, best["test"][self.metric])
            console.print(f"Best on val: step {best['step']}, where the test {self.metric} was {score}")
        if "max_error" in summary:
            console.print(f"Largest difference in W from the unsharded run: {show('error', summary['max_error'])}")
        speed = f", {summary['samples_per_second']:,.0f} samples/s" if summary.get("samples_per_second") else ""
        console.print(f"{self.status.capitalize()} at step {summary.get('steps', 0)}{speed}")
        console.print(f"Run folder: {self.folder}", soft_wrap=True)
        if (page := self.folder / "report.html").exists():
            console.print(f"Report: {page}", soft_wrap=True)


def _print_of_a_script(summary: dict[str, Any]) -> None:
    if precision := summary.get("precision"):
        console.print(f"\nCoverage: {coverage(precision)}", soft_wrap=True)
        for router, share in precision["rerouted"].items():
            console.print(f"In step 1, {router} sent {share:.1%} of the tokens to other experts.", soft_wrap=True)
        if precision["warning"]:
            console.print(precision["warning"], style="yellow", soft_wrap=True)
    if "test" in summary:
        console.print(f"Score: {summary['test']['loss']:g}, from the line: {summary['script']['line']}", soft_wrap=True)


def count_by_status(jobs: Sequence[Outcome | Entry]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(job.status for job in jobs).items())


def open_jobs(folders: Iterable[Path]) -> list[str]:
    """The ids of the SLURM jobs that these runs were last given to, unless they have ended."""
    summaries = (RunFolder(folder).summary() for folder in folders if (folder / SLURM_DIR).is_dir())
    return [summary["slurm_job"] for summary in summaries if "slurm_job" in summary and summary["status"] in _OPEN]


def _with_queue(folder: Path, queue: dict[str, str] | None) -> dict[str, Any]:
    if (
        queue is None
        or not (folder / SLURM_DIR).is_dir()
        or "slurm_job" not in (summary := RunFolder(folder).summary())
    ):
        return RunFolder(folder).current_summary()
    job = summary["slurm_job"]
    status = summary["status"]
    failure = RankStatusDir(folder / SLURM_DIR).first_failure()
    if job in queue and status in _OPEN:
        return summary | {"status": "queued" if queue[job] == "queued" else "running"}
    if failure and status in (*_OPEN, "failed"):
        return summary | {"status": "failed", "error": describe(failure.error())}
    if status in ("queued", "running"):
        return summary | {"status": "failed", "error": f"Job {job} was cancelled or killed. Run the command again."}
    return summary
