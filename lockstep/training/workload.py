"""What a training costs on a CPU, estimated from its shapes, to choose between ways to the same result.

No timing enters, so the same command chooses alike each time. The constants were fitted to MLPs, CNNs, ViTs and GPTs on
one AVX2 core. They put a step within about a factor of two, and only their ratios matter much.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from lockstep.engines.memory import Footprint, block_size
from lockstep.modules.info import ModelInfo

# In seconds.
_STEP = 4e-4  # of Python, in any step
_OPERATION = 3e-5  # of Python, for each operation with its backward pass
_ACTIVATION = 2e-9  # of arithmetic, for each byte that is kept for the backward pass
_WEIGHT = 1e-10  # of arithmetic, for each weight and sample
_STACKED_ACTIVATION = 4.5e-10  # more in a stack, whose tensors do not stay in the cache
_STACKED_WEIGHT = 1e-8  # more in a stack, whose optimizer is not fused
_WORTHWHILE = 1.0  # the least that members must save to take turns

_VMAP = 3.5  # times the Python of a plain step, for all members of a block
_QUANTIZED = 2  # times the cost in fp32
_THREAD_SCALING = 0.7  # arithmetic is faster by the number of threads to this power, and Python is not


@dataclass(frozen=True)
class Workload:
    """Of one member. Any number of them may train together."""

    info: ModelInfo
    footprint: Footprint
    steps: int  # that the schedule spans
    passes: int  # in a step
    batch_size: int
    quantized: bool
    compiles: Callable[[int], bool]  # whether a stack of so many members is compiled
    stack: bool | Literal["auto"]  # the user's choice

    @property
    def is_tiny(self) -> bool:
        """Whether a member's arithmetic takes less time than the Python that any step runs."""
        return self._arithmetic_seconds < _STEP

    @property
    def is_small(self) -> bool:
        """Whether a stack adds little to a member's arithmetic, beside the Python that it spares the member."""
        return self._stacking_seconds < self._python_seconds / 2

    @property
    def _python_seconds(self) -> float:
        return _STEP + _OPERATION * self.info.operations * self.passes

    @property
    def _stacking_seconds(self) -> float:
        activations = self.info.activation_bytes * self.batch_size
        return _STACKED_ACTIVATION * activations + _STACKED_WEIGHT * self.info.parameters

    @property
    def _arithmetic_seconds(self) -> float:
        return (_ACTIVATION * self.info.activation_bytes + _WEIGHT * self.info.parameters) * self.batch_size

    def reason_for_turns(self, members: int) -> str | None:
        """None if a stack is to be tried. Compiling wins back what a stack loses."""
        if self.stack != "auto":
            return None if self.stack else "launcher.stack=false"
        saved = self.steps * (self._step_seconds(members, 1, True) - self._step_seconds(members, 1, False))
        if saved < _WORTHWHILE or self.compiles(members):
            return None
        return f"vmap would be slower for {members} members of this size"

    def is_stacked(self, members: int) -> bool:
        return members > 1 and not self.info.vmap_obstacle and not self.reason_for_turns(members)

    def step_seconds(self, members: int, threads: int) -> float:
        return self._step_seconds(members, threads, self.is_stacked(members))

    def _step_seconds(self, members: int, threads: int, stacked: bool) -> float:
        python = self._python_seconds
        arithmetic = self._arithmetic_seconds
        if stacked:
            python *= _VMAP * math.ceil(members / block_size(self.footprint, torch.device("cpu"), members))
            arithmetic += self._stacking_seconds
        else:
            python *= members
        return (python + members * arithmetic / threads**_THREAD_SCALING) * (_QUANTIZED if self.quantized else 1)
