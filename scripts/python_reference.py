"""Writes docs/python.md from the docstrings of the public names. Run it from the root of the checkout: make docs."""

import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MODULES = ("lockstep", "lockstep.precision", "lockstep.optim", "lockstep.parity")
_SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Examples?):\n((?:(?: {4}.*)?(?:\n|$))+)", re.MULTILINE)
_INTRODUCTION = """# Python reference

These names are Lockstep's public Python API, and stay compatible. Everything else is private. `make docs` writes this
page from their docstrings. The examples assume these imports:

```python
import copy

import torch
import torch.nn.functional as F
from torch import nn

{imports}
```
"""


def python_reference() -> str:
    modules = {name: importlib.import_module(name) for name in MODULES}
    imports = [f"from {name} import {', '.join(modules[name].__all__)}" for name in sorted(modules)]
    parts = [_INTRODUCTION.format(imports="\n".join(imports)), "| Name | Summary |\n|---|---|"]
    public = {f"{path}.{name}": getattr(module, name) for path, module in modules.items() for name in module.__all__}
    for name, item in public.items():
        summary = " ".join(_docstring(name, item).partition("\n\n")[0].split())
        parts[-1] += f"\n| [`{name}`](#{name.replace('.', '').lower()}) | {summary} |"
    for name, item in public.items():
        parts += _entry("##", name, item)
        if inspect.isclass(item):
            for attribute, member in vars(item).items():
                if _is_documented_method(attribute, member):
                    parts += _entry("###", f"{item.__name__}.{attribute}", getattr(item, attribute))
    return "\n\n".join(part.strip() for part in parts if part.strip()) + "\n"


def _is_documented_method(name: str, member: Any) -> bool:
    is_method = inspect.isfunction(member) or isinstance(member, property | classmethod | staticmethod)
    return is_method and not name.startswith("_") and bool(member.__doc__)


def _docstring(name: str, item: Any) -> str:
    """A constant has none, and so its module describes it under "Attributes"."""
    if callable(item) or isinstance(item, property):
        return inspect.cleandoc(item.__doc__ or "")
    module, _, constant = name.rpartition(".")
    return re.findall(rf"^ +{constant}: (.+)", importlib.import_module(module).__doc__ or "", re.MULTILINE)[0]


def _entry(level: str, name: str, item: Any) -> Iterator[str]:
    yield f"{level} `{name}`"
    if callable(item) and not (inspect.isclass(item) and issubclass(item, Exception)):
        yield f"`{name.rpartition('.')[2]}{_signature(item)}`"
    text = _docstring(name, item)
    end = 0
    for section in _SECTION.finditer(text):
        yield text[end : section.start()]
        yield _section(section[1], textwrap.dedent(section[2]).strip())
        end = section.end()
    yield text[end:]


def _signature(item: Any) -> str:
    """Without annotations, which name private types and are spelled differently by each version of Python."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(item).parameters.values()
        if parameter.name != "self" and not parameter.name.startswith("_")
    ]
    return str(inspect.Signature(parameters)).replace("<factory>", "...")


def _section(title: str, body: str) -> str:
    if title.startswith("Example"):
        return f"```pycon\n{body}\n```"
    if title in ("Returns", "Yields", "Raises"):
        return f"**{title}:** {body}"
    entries = (" ".join(entry.split()).partition(": ") for entry in re.split(r"\n(?=\S)", body))
    return "\n".join(f"- `{name}`: {meaning}" for name, _, meaning in entries)


if __name__ == "__main__":
    Path("docs/python.md").write_text(python_reference())
