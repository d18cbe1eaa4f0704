"""How a job ended, as its folder tells it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from experiments.cli import FAILED, INTERRUPTED, Unfinished
from lockstep.report.console import console
from lockstep.report.tables import print_scores
from lockstep.runs.folder import RunFolder


@dataclass(frozen=True)
class Outcome:
    folder: Path
    summary: dict[str, Any]
    metric: str

    @classmethod
    def read(cls, folder: Path, metric: str) -> "Outcome":
        return cls(folder, RunFolder(folder).summary(), metric)

    @property
    def status(self) -> str:
        return self.summary.get("status", "waiting")

    @property
    def value(self) -> float | None:
        """The metric on the validation split or, where there is none, on the test split."""
        return (self.summary.get("val") or self.summary.get("test") or {}).get(self.metric)

    def announce(self) -> float:
        """Print the closing lines of a single run, and return its metric if it finished."""
        summary = self.summary
        if "test" in summary:
            print_scores(summary)
        if lost := [member for member in summary.get("members", []) if member["status"] == "diverged"]:
            console.print(f"{len(lost)} of {len(summary['members'])} members diverged and are left out of the vote.")
        if best := summary.get("best"):
            console.print(
                f"Best on val: step {best['step']}, where the test accuracy was {best['test']['accuracy']:.2%}"
            )
        speed = f", {summary['samples_per_second']:,.0f} samples/s" if summary.get("samples_per_second") else ""
        console.print(f"{self.status.capitalize()} at step {summary['steps']}{speed}")
        console.print(f"Run folder: {self.folder}", soft_wrap=True)
        if self.status == "interrupted":
            raise Unfinished(f"To resume, run the same command with output_dir={self.folder}", INTERRUPTED)
        if self.status != "finished" or self.value is None:
            raise Unfinished(summary.get("error", f"The {self.metric} is not finite."), FAILED)
        return self.value
