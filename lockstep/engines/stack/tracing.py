"""A vmapped step as a graph of plain operations, which runs without vmap, autograd or the model's Python."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from lockstep.core.torch_private import OpOverload
from lockstep.core.trees import tree_map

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
