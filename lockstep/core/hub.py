"""Loading from transformers, which is an optional extra."""

from collections.abc import Iterator
from contextlib import contextmanager
from logging import LogRecord, getLogger
from pathlib import Path
from typing import Any

from lockstep.core.errors import UserError, first_line, import_extra


def import_transformers(needed_by: str) -> Any:
    return import_extra("transformers", "hf", needed_by)


@contextmanager
def loading(what: str, name: str) -> Iterator[None]:
    """Turn any failure to load `name`, from a folder or from the hub, into a short `UserError`."""
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise UserError(f"There is no folder {name}. Give one that save_pretrained wrote, or a name on the hub.")
    try:
        with quiet():
            yield
    except UserError:
        raise
    except Exception as error:  # a failed download raises whatever the hub's HTTP client does
        raise UserError(f"transformers cannot load {what}: {first_line(error)[:300]}") from error


@contextmanager
def quiet() -> Iterator[None]:
    """Hide transformers' progress bars and reports, which every trial would repeat."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    getLogger("torch.utils._pytree").addFilter(_is_not_about_torchao)
    try:
        yield
    finally:
        getLogger("torch.utils._pytree").removeFilter(_is_not_about_torchao)
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _is_not_about_torchao(record: LogRecord) -> bool:
    """transformers imports torchao if it is installed, and torch then deprecates how that registers its enums."""
    return "is an Enum subclass" not in record.getMessage()
