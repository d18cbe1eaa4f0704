"""The seam between the loop and whatever executes a step."""

from typing import Protocol

from torch import Tensor

from lockstep.batch import Batch


class Engine(Protocol):
    """Trains one or more members. Every tensor that it gives or takes has the member axis first, even for one."""

    def step(self, batch: Batch, step: int, observe: bool = False) -> dict[str, Tensor]:
        """Make update number `step`, counting from 1. With `observe`, return what it saw, by metric name."""

    def predict(self, inputs: Tensor) -> Tensor:
        """Every member's outputs for the same inputs. It changes nothing."""

    def diverged_at(self) -> Tensor:
        """The step at which each member diverged and was frozen, or 0."""

    def blame(self, member: int, batch: Batch, step: int) -> str:
        """Replay the step at which a member diverged, and say where it first went wrong."""

    def weights(self) -> dict[str, Tensor]:
        """The weights that `predict` uses, in fp32, under the plain model's names."""

    def state(self) -> dict[str, Tensor]:
        """All that a resume needs. The tensors may be the live ones."""

    def load(self, state: dict[str, Tensor]) -> None:
        """Take back what `state` gave."""
