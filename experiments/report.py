"""lockstep report: show how a run or a sweep stands, and write its report.html.

Usage: lockstep report run=DIR

DIR is the folder of a run, a sweep, a verdict, one of their jobs, a parity check or a sensitivity analysis.
"""

from pathlib import Path

from lockstep.core.errors import UserError
from lockstep.experiments import cli
from lockstep.experiments.using.stored import arguments
from lockstep.report.console import console, print_messages
from lockstep.report.pages import write_parity_page, write_run_page, write_sensitivity_page
from lockstep.report.sensitivity_page import RESULT
from lockstep.report.verdict_text import VERDICT_FILE, print_verdict, read_verdict
from lockstep.runs.folder import PAGE, RunFolder


def command() -> None:
    given = arguments(__doc__, ["run"])
    if not given.get("run"):
        raise UserError("This command needs the folder of a run or a sweep: add run=DIR.")

    from lockstep.experiments.running.manifest import MANIFEST
    from lockstep.experiments.running.outcome import Outcome, count_by_status
    from lockstep.experiments.sweeps.tabulation import print_sweep, tabulate

    print_messages()
    folder = Path(given["run"])
    before = _written_at(folder / PAGE)
    if (folder / "parity.json").is_file():
        write_parity_page(folder)
    elif (folder / RESULT).is_file():
        write_sensitivity_page(folder)
    elif (folder / VERDICT_FILE).is_file():
        tabulate(folder)
        print_verdict(read_verdict(folder))
    elif (folder / MANIFEST).is_file():
        entries = tabulate(folder)
        print_sweep(entries)
        console.print(f"{len(entries)} jobs: {count_by_status(entries)}")
    elif RunFolder(folder).config():
        outcome = Outcome.read(folder)
        outcome.tell()
        if error := outcome.summary.get("error"):
            console.print(error, soft_wrap=True)
        write_run_page(folder)
    else:
        raise UserError(f"There is no run in {folder}. Give the folder that training printed.")
    if _written_at(folder / PAGE) == before:  # a warning has said why
        raise cli.Unfinished("There is no new page.", cli.FAILED)
    console.print(f"Page: {folder / PAGE}", soft_wrap=True)


def _written_at(page: Path) -> tuple[int, int] | None:
    """Identify a version of the page by its time and its inode, since the clock alone may be too coarse."""
    return (page.stat().st_mtime_ns, page.stat().st_ino) if page.exists() else None


if __name__ == "__main__":
    cli.run_on_stored(command)
