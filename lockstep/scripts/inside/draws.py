"""torch's random generators, as they stand when the first pass after an optimizer's step begins.

A further evaluation may draw from them, which changes every later dropout mask and nothing that matters. So a follower
gets its leader's state. That would also hide a script that rewinds its generator, so both must only have drawn onwards
from one seed.
"""

import zlib

import torch
from torch import Tensor

from . import digests
from .store import Document

_SEED = slice(16)  # of the CPU's state in hexadecimal


class Draws:
    def __init__(self) -> None:
        self._noted: Document = {}
        self._used: set[int] = set()  # the states from which passes have drawn
        self._began = self._rewound = False

    def seeded(self) -> None:
        self._rewound |= self._began

    def begin(self, shapes: list[list[int]], led: Document) -> None:
        """`shapes` has that of the pass's first argument, and `led` is what the leader noted at this point."""
        if self._noted:
            return
        self._began, start = True, random_state()
        self._rewound |= start in self._used
        ours, theirs = [bytes(state.tolist()).hex() for state in _states()], led.get("states", [])
        is_alike = list(map(len, ours)) == list(map(len, theirs)) and ours[0][_SEED] == theirs[0][_SEED]
        given = is_alike and ours != theirs and shapes == led["shapes"] and not self._rewound
        self._noted = {"start": start, "rewound": self._rewound, "given": given, "shapes": shapes, "states": ours}
        if given:
            for restore, state in zip((torch.set_rng_state, torch.cuda.set_rng_state), theirs, strict=False):
                restore(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))

    def take(self, drew: bool) -> Document:
        """Give what was noted. The states are kept only if the model drew from them, and a follower may have them."""
        noted, self._noted = self._noted, {}
        if noted and drew:
            self._used.add(noted["start"])
        if self._rewound or not drew:
            noted.pop("states", None)
        return noted


def random_state() -> int:
    """A checksum of the generators."""
    return zlib.crc32(b"".join(map(digests.to_bytes, _states())))


def _states() -> list[Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
