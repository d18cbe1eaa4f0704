"""A page's fenced blocks, and the options after each one's language."""

import re
import shlex
import textwrap
from dataclasses import dataclass

_FENCE = re.compile(r"^(?P<indent> *)```(?P<info>.*)\n(?P<body>(?s:.*?))^(?P=indent)```$", re.MULTILINE)
_FILE_NAME = re.compile(r"# ([\w./-]+\.\w+)\n")


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    body: str
    file: str | None = None
    exit: str = "0"
    short: str = ""
    needs: str | None = None
    slurm: bool = False
    tolerance: str | None = None
    close: bool = False
    unchecked: str | None = None


def read_blocks(page):
    text = page.read_text()
    blocks = []
    for fence in _FENCE.finditer(text):
        line = text.count("\n", 0, fence.start()) + 1
        language, *words = shlex.split(fence["info"]) or [""]
        body = textwrap.dedent(fence["body"])
        options = {key: value or True for key, _, value in (word.partition("=") for word in words)}
        if language != "text" and (named := _FILE_NAME.match(body)):
            options["file"] = named[1]
        blocks.append(Block(f"{page.name}:{line}", language, body, **options))
    return blocks
