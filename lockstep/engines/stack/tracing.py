"""A vmapped step as a graph of plain operations, which runs without vmap, autograd or the model's Python.

The graph is compiled or, with no compiler, replayed. A replay spares a small model most of its time, and has the bits
of the eager step. What could break that is Python whose effect changes from step to step. So a step is replayed only if
it changes nothing that its Python can reach, and only once some later steps have given the same bits both ways.
"""

import logging
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from lockstep.core.serialization import raw_bytes
from lockstep.core.torch_private import OpOverload
from lockstep.core.trees import tree_map
from lockstep.engines.functional import State
from lockstep.engines.stack.constants import model_snapshot, snapshot
from lockstep.tasks.task import Task

log = logging.getLogger(__name__)

_CHECKS = 3  # calls that are made both ways
_aten = torch.ops.aten
_RESHAPES = (_aten.view.default, _aten._unsafe_view.default, _aten.expand.default)
# These take their operation's arguments, and reach its kernel in half the time that `torch.ops` takes.
_METHODS = (
    *("view", "expand", "permute", "transpose", "select", "unsqueeze", "clone", "copy_", "add_", "bmm", "sum"),
    *("add", "sub", "mul", "div", "lerp", "neg", "abs", "sqrt", "relu", "tanh", "clamp", "eq", "lt"),
    *("bitwise_and", "bitwise_and_"),
)
_FUNCTIONS = ("where", "stack", "cat", "ones_like", "zeros_like", "full_like", "scalar_tensor", "arange")


class Trace:
    """`function` for trees of tensors laid out like `arguments`. A "real" trace changes those as a call does."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...], mode: Literal["fake", "real"]) -> None:
        from torch.fx.experimental.proxy_tensor import make_fx

        def on_tensors(*tensors: Tensor) -> list[Tensor]:
            results = function(*_filled(arguments, tensors))
            self._results = tree_map(lambda _: None, results)
            return tensors_of(results)

        distinct = [tensor.detach() for tensor in tensors_of(arguments)]  # one tensor may stand in two places
        self.graph: GraphModule = make_fx(on_tensors, tracing_mode=mode, _allow_non_fake_inputs=True)(*distinct)
        self.run: Callable[..., Any] = self.graph

    def __call__(self, *arguments: Any) -> Any:
        return _filled(self._results, self.run(*tensors_of(arguments)))

    def streamline(self) -> None:
        """For a graph that Python runs, where an operation on a small tensor costs little more than its call."""
        graph = self.graph.graph
        for node in reversed(graph.nodes):
            operation: Any = node.target
            if not isinstance(operation, OpOverload):
                continue
            name = operation.overloadpacket.__name__ if operation.namespace == "aten" else None
            if operation in _RESHAPES and _layout(node) == _layout(node.all_input_nodes[0]):
                node.replace_all_uses_with(node.all_input_nodes[0])
            if not node.users and (operation.is_view or operation in _RESHAPES or not node.all_input_nodes):
                graph.erase_node(node)
            elif name in _METHODS and isinstance(node.args[0], Node):
                node.op = "call_method"
                node.target = name
            elif name in _FUNCTIONS:
                node.target = getattr(torch, name)
        self.graph.recompile()
        self.run = self.graph.forward


def _layout(node: Node) -> tuple[Any, ...]:
    return node.meta["val"].shape, node.meta["val"].stride()


def tensors_of(tree: Any) -> list[Tensor]:
    """Its `leaves`, at a fraction of the cost."""
    found = []
    for branch in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(branch, Tensor):
            found.append(branch)
        elif branch:
            found += tensors_of(branch)
    return found


def _filled(tree: Any, tensors: Any) -> Any:
    remaining = iter(tensors)
    return tree_map(lambda _: next(remaining), tree)


class Replay:
    """Stands in for `function(state, *arguments)`, which runs this model and task, and changes only the state."""

    def __init__(self, function: Callable[..., Any], model: nn.Module, task: Task) -> None:
        self._function = function
        self._model = model
        self._task = task
        self._traces: dict[tuple[Any, ...], Trace | None] = {}  # by the layout of the arguments
        self._checks: dict[Trace, int] = {}  # that each has passed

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
    pairs = zip(tensors_of(ours), tensors_of(theirs), strict=True)
    return all(np.array_equal(raw_bytes(a), raw_bytes(b)) for a, b in pairs)
