"""Writes docs/reference.md from conf/ and the commands' help. Run it from the root of the checkout: make docs."""

import ast
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from lockstep.experiments.config.composition import CONF, GROUPS, choices

_CONFIGURED = ("parity", "verdict", "sensitivity")  # commands that add keys to those of `train`
_OTHERS = ("diff", "record", "evaluate", "predict", "export", "report", "doctor")  # whose help is their docstring
_KEY = re.compile(r"(?P<indent> *)(?P<key>\w+):(?: (?P<value>[^#].*?))?(?: # (?P<meaning>.*))?")
_INTRODUCTION = """# Config reference

This page has every command and every key, with its general default, which a [recipe](configuration.md#recipes) may
replace. A key exists only with the choices that use it, so that none is accepted and then ignored. A word in capitals
stands for a value that you give. `make docs` writes this page from `conf/` and the commands' help, and a test holds it
to the schema.
"""


def reference() -> str:
    parts = [_INTRODUCTION, "## The train command\n", _key_table(CONF / "train.yaml")]
    for command in _CONFIGURED:
        parts += [f"## The {command} command\n", "It also has the keys of `train`.\n"]
        parts.append(_key_table(CONF / f"{command}.yaml"))
    for command in _OTHERS:
        parts += [f"## The {command} command\n", *_help(command)]
    for group in GROUPS:
        parts += [f"## `{group}`\n", *_group(group)]
    return "\n".join(parts)


def _help(command: str) -> Iterator[str]:
    """A docstring's paragraphs are its summary, its usage, indented arguments, prose and examples."""
    text = ast.get_docstring(ast.parse((CONF.parent / "experiments" / f"{command}.py").read_text())) or ""
    summary, *paragraphs = text.split("\n\n")
    yield _sentence(summary.partition(": ")[2]) + "\n"
    for paragraph in paragraphs:
        if paragraph.startswith(("Usage:", "Example:")):
            title, _, commands = paragraph.partition(":")
            yield f"{title}:\n\n" + "".join(f"    {line.strip()}\n" for line in commands.splitlines())
        elif paragraph.startswith(" "):
            arguments = re.findall(r"^  (\S+) +(.*(?:\n {4,}.*)*)", paragraph, re.MULTILINE)
            yield _table(("Argument", "Meaning"), ((f"`{word}`", _text(meaning)) for word, meaning in arguments))
        else:
            yield paragraph + "\n"


def _group(group: str) -> Iterator[str]:
    files = {choice: CONF / group / f"{choice}.yaml" for choice in choices(group)}
    yield _table(("Choice", "Meaning"), ((f"`{group}={name}`", _described(file)) for name, file in files.items()))
    for choice, file in files.items():
        if table := _key_table(file, group):
            yield from (f"### `{choice}`\n", table)


def _described(file: Path) -> str:
    text = file.read_text()
    notes = [_sentence(meaning) for key, _, meaning in _keys(text, []) if _is_label(key, file)]
    notes += [line[2:] for line in text.splitlines() if line.startswith("# ") and "@package" not in line]
    if notes and (base := re.search(r"^defaults:\n  - (\w+)$", text, re.MULTILINE)):
        notes.append(f"It has the keys of `{base[1]}`.")
    return _text(" ".join(notes))


def _key_table(file: Path, group: str = "") -> str:
    text = file.read_text()
    keys = _keys(text, [] if "@package _global_" in text or not group else [group])
    rows = [(f"`{key}`", f"`{value}`", _text(meaning)) for key, value, meaning in keys if not _is_label(key, file)]
    return _table(("Key", "Default", "Meaning"), rows) if rows else ""


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ("---",) * len(header), *rows))


def _text(comment: str) -> str:
    return " ".join(comment.split()).replace("|", "\\|").replace("<", "\\<")


def _sentence(phrase: str) -> str:
    return f"{phrase[0].upper()}{phrase[1:]}{'' if phrase.endswith(('.', '?')) else '.'}"


def _is_label(key: str, file: Path) -> bool:
    """A `name` only repeats the choice, unless the user is meant to set it."""
    return key.rpartition(".")[2] == "name" and file.stem not in ("train", "timm", "hf")


def _keys(text: str, package: list[str]) -> Iterator[tuple[str, str, str]]:
    """Those that have a value and a comment. The others only change the default of a key that stands elsewhere."""
    path: list[str] = []
    for match in filter(None, map(_KEY.fullmatch, text.splitlines())):
        path[len(match["indent"]) // 2 :] = [match["key"]]
        if match["value"] and match["meaning"]:
            value = "outputs/<time>_<unique>" if match["key"] == "output_dir" else match["value"]
            yield ".".join(package + path), value, match["meaning"]


if __name__ == "__main__":
    Path("docs/reference.md").write_text(reference())
