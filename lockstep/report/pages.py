"""report.html: one self-contained page, made without data or a model. Nothing here imports torch.

A page that cannot be made is a warning and never an error, since the work that it describes is done and saved.
"""

import logging
import re
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lockstep.core.errors import describe
from lockstep.core.files import write_atomically
from lockstep.report import numerals
from lockstep.report.ranking import Entry
from lockstep.runs.folder import PAGE, RunFolder

if TYPE_CHECKING:
    from jinja2 import Environment

log = logging.getLogger(__name__)


def write_run_page(folder: Path) -> None:
    _write(folder, "script" if "script" in RunFolder(folder).summary() else "run")


def write_sweep_page(folder: Path, entries: Sequence[Entry], overrides: Sequence[str]) -> None:
    _write(folder, "sweep", entries, _as_typed(overrides))


def write_verdict_page(folder: Path, entries: Sequence[Entry], overrides: Sequence[str]) -> None:
    _write(folder, "verdict", entries, _as_typed(overrides))


def _as_typed(overrides: Sequence[str]) -> list[str]:
    """Without the `choice()` in which a sweep wraps values for Hydra."""
    return [re.sub(r"=choice\((.*)\)$", r"=\1", line) for line in overrides]


def write_parity_page(folder: Path) -> None:
    _write(folder, "parity")


def write_sensitivity_page(folder: Path) -> None:
    _write(folder, "sensitivity")


def write_diff_page(folder: Path) -> None:
    _write(folder, "diff")


def _write(folder: Path, kind: str, *given: Any) -> None:
    try:
        # Imported late, because matplotlib takes half a second.
        contents = import_module(f"lockstep.report.{kind}_page").contents(folder, *given)
        html = _templates().get_template(f"{kind}.html").render(contents, folder=folder.resolve().name)
        write_atomically(folder / PAGE, html.encode(errors="replace"))
    except Exception as error:
        log.warning(f"{folder / PAGE} was not written. {describe(error)}")
        log.debug("The page failed", exc_info=True)


@cache
def _templates() -> "Environment":
    from jinja2 import Environment, PackageLoader

    templates = Environment(
        loader=PackageLoader("lockstep.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters.update(number=numerals.number, percent=numerals.percent, score=numerals.score)
    templates.filters.update(fraction=numerals.fraction, coverage=numerals.coverage)
    return templates
