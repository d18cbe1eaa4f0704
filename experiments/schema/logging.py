"""The `logger` group."""

from typing import Literal

from experiments.schema.base import Section


class NoLogger(Section):
    name: Literal["none"]


AnyLogger = NoLogger
