"""What a data feed hands to an engine."""

from typing import NamedTuple

from torch import Tensor


class Batch(NamedTuple):
    """The samples of one update, shaped [members, samples, ...]. A first axis of 1 is shared by all members."""

    inputs: Tensor
    targets: Tensor

    @property
    def size(self) -> int:
        return self.inputs.shape[1]

    def of(self, members: slice) -> "Batch":
        """The part that some members train on, with a row for each."""
        count = members.stop - members.start
        return Batch(*(t.expand(count, *t.shape[1:]) if len(t) == 1 else t[members] for t in self))
