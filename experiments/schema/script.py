"""A user's own command, which takes the place of the trainer."""

from typing import Literal

from pydantic import ConfigDict

from lockstep.experiments.schema.base import Count, Section, Text


class Script(Section):
    """Further keys fill the command's placeholders."""

    model_config = ConfigDict(extra="allow")
    command: Text | None = None
    score: Text | None = None
    val_score: Text | None = None
    higher_is_better: bool = False
    unquantize_after: Count | None = None
    parallel: Literal["auto"] | Count = "auto"
