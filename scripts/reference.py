"""Writes docs/reference.md from the comments in conf/. Run it from the root of the checkout: make docs."""

import re
from collections.abc import Iterator
from pathlib import Path

from lockstep.experiments.config.composition import CONF, GROUPS, choices

_KEY = re.compile(r"(?P<indent> *)(?P<key>\w+):(?: (?P<value>[^#].*?))?(?: # (?P<meaning>.*))?")
_INTRODUCTION = """# Config reference

Every key, with its general default, which a [recipe](configuration.md#recipes) may replace. A key exists only with the
choices that use it, so that none is accepted and then ignored. `make docs` writes this page from `conf/`, and a test
holds both to the schema.
"""


def reference() -> str:
    parts = [_INTRODUCTION, "## Always\n", *_section(CONF / "train.yaml", "")]
    parts += ["## The parity command\n", *_section(CONF / "parity.yaml", "")]
    parts += ["## The verdict command\n", *_section(CONF / "verdict.yaml", "")]
    parts += ["## The sensitivity command\n", *_section(CONF / "sensitivity.yaml", "")]
    for group in GROUPS:
        parts.append(f"## `{group}`\n")
        for choice in choices(group):
            parts += [f"### `{choice}`\n", *_section(CONF / group / f"{choice}.yaml", group)]
    return "\n".join(parts)


def _section(file: Path, group: str) -> Iterator[str]:
    text = file.read_text()
    notes = [line[2:] for line in text.splitlines() if line.startswith("# ") and "@package" not in line]
    keys = list(_keys(text, [] if "@package _global_" in text or not group else [group]))
    notes = [f"{meaning[0].upper()}{meaning[1:]}." for key, _, meaning in keys if _is_label(key, file)] + notes
    if base := re.search(r"^defaults:\n  - (\w+)$", text, re.MULTILINE):
        notes.append(f"It has the keys of `{base[1]}`.")
    if notes and file.stem != "train":
        yield " ".join(notes) + "\n"
    rows = [f"| `{key}` | `{value}` | {meaning} |\n" for key, value, meaning in keys if not _is_label(key, file)]
    if rows:
        yield "| Key | Default | Meaning |\n|---|---|---|\n" + "".join(rows)


def _is_label(key: str, file: Path) -> bool:
    """A `name` only repeats the choice, unless the user is meant to set it."""
    return key.endswith(".name") and file.stem not in ("train", "timm", "hf")


def _keys(text: str, package: list[str]) -> Iterator[tuple[str, str, str]]:
    """Those that have a value and a comment. The others only change the default of a key that stands elsewhere."""
    path: list[str] = []
    for match in filter(None, map(_KEY.fullmatch, text.splitlines())):
        path[len(match["indent"]) // 2 :] = [match["key"]]
        if match["value"] and match["meaning"]:
            value = "outputs/<time>_<unique>" if match["key"] == "output_dir" else match["value"]
            yield ".".join(package + path), value, match["meaning"].replace("|", "\\|").replace("<", "\\<")


if __name__ == "__main__":
    Path("docs/reference.md").write_text(reference())
