"""Replaying the operations of a stack's step, which spares a small model most of its time and needs no compiler.

The operations are those of the eager step, so the results have the same bits. What could break that is Python whose
effect changes from step to step. So a step is replayed only if it changes nothing that its Python can reach, and only
once some later steps have given the same bits both ways.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.core.trees import tree_map
from lockstep.engines.functional import State
from lockstep.engines.stack.constants import model_snapshot, snapshot
from lockstep.engines.stack.tracing import Trace, tensors_of
from lockstep.tasks.task import Task

log = logging.getLogger(__name__)

_CHECKS = 3  # calls that are made both ways


class Replay:
    """Stands in for `function(state, *arguments)`, which runs this model and task, and changes only the state."""

    def __init__(self, function: Callable[..., Any], model: nn.Module, task: Task) -> None:
        self._function = function
        self._model = model
        self._task = task
        self._traces: dict[tuple[Any, ...], Trace | None] = {}  # by the layout of the arguments
        self._checks: dict[Trace, int] = {}  # that each has passed

    @property
    def is_replaying(self) -> bool:
        return any(self._checks[trace] == _CHECKS for trace in self._traces.values() if trace)

    def __call__(self, state: State, *arguments: Any) -> Any:
        layout = tuple([(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors_of(arguments)])
        if layout not in self._traces:
            self._traces[layout] = _attempt(self._record, state, arguments)
            return self._function(state, *arguments)
        trace = self._traces[layout]
        if trace is None:
            return self._function(state, *arguments)
        if self._checks[trace] == _CHECKS:
            return trace(state, *arguments)

        spare = tree_map(torch.clone, state)
        replayed = _attempt(trace, spare, *arguments)
        before = self._python_state()
        results = self._function(state, *arguments)
        if replayed and self._python_state() == before and _same_bits((spare, replayed), (state, results)):
            self._checks[trace] += 1
        else:
            self._traces[layout] = None
        return results

    def _record(self, state: State, arguments: tuple[Any, ...]) -> Trace:
        trace = Trace(self._function, (tree_map(torch.clone, state), *arguments), "real")
        trace.streamline()
        self._checks[trace] = 0
        return trace

    def _python_state(self) -> list[Any]:
        return [*map(snapshot, vars(self._task).values()), *model_snapshot(self._model)]


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    """None if it fails, as a trace does where Python reads a constant tensor. The eager step raises any real fault."""
    try:
        return function(*arguments)
    except Exception as error:
        log.debug(f"The step is not replayed: {error}")
        return None


def _same_bits(ours: Any, theirs: Any) -> bool:
    def raw(tensor: Tensor) -> Tensor:
        return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)

    return all(raw(a).equal(raw(b)) for a, b in zip(tensors_of(ours), tensors_of(theirs), strict=True))
