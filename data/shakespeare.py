"""Tiny Shakespeare: 1,115,394 characters of the plays, from Karpathy's char-rnn."""

import hashlib
import logging
from pathlib import Path

from lockstep.data.download import Source, ensure

log = logging.getLogger("lockstep.data")

FILE = "tinyshakespeare.txt"
URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
MD5 = "6fb458f1232090904fb40fe944165e91"


def location(root: Path) -> Path | None:
    """Where the text is, if it needs no download."""
    return root / FILE if (root / FILE).is_file() else None


def shakespeare(root: Path, download: bool) -> Path:
    source = Source("Shakespeare", ".", f"{URL}, as {FILE},", single_file=(URL, FILE, MD5))
    ensure(source, root, download, lambda: bool(location(root)))
    if hashlib.md5((root / FILE).read_bytes(), usedforsecurity=False).hexdigest() != MD5:
        log.warning(f"{root / FILE} is not the usual text, so scores will not compare. Delete it to download that.")
    return root / FILE
