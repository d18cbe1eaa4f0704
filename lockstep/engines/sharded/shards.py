"""What the sharded engine asks of a library that divides a model: FSDP2, or DeepSpeed."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor, nn

from lockstep.core.batch import Inputs
from lockstep.core.world import World
from lockstep.modules.info import ModelInfo
from lockstep.precision.network import Network


class Shards(Protocol):
    """A network as a library has divided it."""

    shard_group: World  # the ranks that each hold a piece of a tensor
    pieces: dict[str, Tensor]  # this rank's run of each flattened parameter that is divided: the library's own memory
    starts: dict[str, int]  # where in the flattened parameter it begins; ZeRO-0 leaves each whole, and has none
    gathering: list[nn.Module]  # the modules whose every call is a message between the ranks

    def forward(self, inputs: Inputs) -> Tensor: ...

    def backward(self, loss: Tensor, last: bool) -> None:
        """Add to the gradients. `last` is the update's last micro-batch."""

    def step(self, apply: Callable[[dict[str, Any]], Any]) -> Any:
        """Return what `apply` gives for the pieces of the gradients that there are, averaged over the ranks."""

    def publish(self) -> None:
        """Take notice of `pieces` that were changed outside a step."""


class Sharding(Protocol):
    """A library with its settings."""

    @property
    def divides_weights(self) -> bool:
        """Whether weights are sharded too. They then come from rank 0's host, a block at a time."""

    @property
    def has_dtensors(self) -> bool:
        """Whether the shards are DTensors, so that an optimizer still sees the model's own shapes."""

    @property
    def divides_nothing(self) -> bool:
        """Whether each rank's piece is the parameter itself, as under ZeRO-0."""

    def __call__(self, network: Network, info: ModelInfo) -> Shards: ...
