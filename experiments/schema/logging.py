"""The `logger` group."""

from importlib.util import find_spec
from typing import Annotated, Literal

from lockstep.core.errors import UserError
from lockstep.experiments.schema.base import BY_NAME, Section, Text


class _Logger(Section):
    name: str

    def require(self) -> None:
        """Not part of validation, since using a stored run does not need its logger."""
        if self.name != "none" and not find_spec(self.name):
            raise UserError(f"logger={self.name} needs {self.name}: pip install 'lockstep-lab[{self.name}]'")


class NoLogger(_Logger):
    name: Literal["none"]


class TensorBoardLogger(_Logger):
    name: Literal["tensorboard"]


class WandBLogger(_Logger):
    name: Literal["wandb"]
    project: Text | None
    offline: bool


AnyLogger = Annotated[NoLogger | TensorBoardLogger | WandBLogger, BY_NAME]
