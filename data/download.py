"""Fetching a data set so that the cache is either whole or absent."""

import logging
import shutil
import socket
from collections.abc import Callable
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

from filelock import FileLock

from lockstep.core.errors import UserError

log = logging.getLogger("lockstep.data")

_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class Source:
    name: str  # of the class in torchvision.datasets, unless it is a single file
    folder: str  # that the download makes, under the root
    layout: str  # what to put under the root by hand
    archive: str | None = None  # a file under the root that spares the download
    single_file: tuple[str, str, str] | None = None  # its address, its name and its MD5 sum


def ensure(source: Source, root: Path, download: bool, present: Callable[[], bool]) -> None:
    """Download unless `present()`. Jobs that arrive together wait for the first, and use what it fetched."""
    if present():
        return
    reason = "data.download is false"
    archive = root / source.archive if source.archive and (root / source.archive).is_file() else None
    if download or archive:
        try:
            root.mkdir(parents=True, exist_ok=True)
            with FileLock(root / f".{source.name}.lock"):
                if not present():
                    _fetch(source, root, archive)
            return
        except (OSError, RuntimeError, HTTPException) as error:
            reason = f"the download failed ({str(error).strip().splitlines()[-1] if str(error) else repr(error)})"
    raise UserError(
        f"{source.name} is not under {root}, and {reason}.\n"
        f"Put {source.layout} there, or point data.root at a copy. data=digits needs no download."
    )


def _fetch(source: Source, root: Path, archive: Path | None) -> None:
    """torchvision checks each file's MD5 sum in a scratch folder, and only then do the files move into place."""
    import torchvision

    scratch = root / f".{source.name}.partial"
    target = root / source.folder
    shutil.rmtree(scratch, ignore_errors=True)
    previous = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_TIMEOUT_SECONDS)  # torchvision sets none, and would wait for minutes behind a firewall
    try:
        if archive is None:
            log.info(f"Downloading {source.name} to {root}")
        if source.single_file:
            url, name, md5 = source.single_file
            torchvision.datasets.utils.download_url(url, scratch, name, md5)
        elif archive is None:
            getattr(torchvision.datasets, source.name)(scratch, download=True)
        elif torchvision.datasets.utils.check_integrity(archive, getattr(torchvision.datasets, source.name).tgz_md5):
            torchvision.datasets.utils.extract_archive(archive, scratch)
        else:
            raise UserError(f"{archive} fails its MD5 check. Replace it, or delete it to have it downloaded.")
        target.mkdir(parents=True, exist_ok=True)
        for file in (scratch / source.folder).iterdir():
            file.replace(target / file.name)
    finally:
        socket.setdefaulttimeout(previous)
        shutil.rmtree(scratch, ignore_errors=True)
