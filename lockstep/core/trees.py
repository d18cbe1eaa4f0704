"""Nested dicts and named tuples of tensors."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

Tree = TypeVar("Tree")


def tree_map(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `function` to the leaves that stand at the same place in trees of one shape."""
    nodes: Any = (tree, *others)
    if isinstance(tree, dict):
        return type(tree)((key, tree_map(function, *(node[key] for node in nodes))) for key in tree)
    if isinstance(tree, tuple):
        return type(tree)(*(tree_map(function, *branches) for branches in zip(*nodes, strict=True)))
    return function(*nodes)


def named_leaves(tree: Any, separator: str = "/") -> dict[str, Any]:
    """Every leaf under its path, in the order in which `tree_map` visits them."""

    def walk(node: Any, path: str) -> Iterator[tuple[str, Any]]:
        branches = node._asdict() if hasattr(node, "_asdict") else node
        if isinstance(branches, dict):
            for key, branch in branches.items():
                yield from walk(branch, f"{path}{separator}{key}" if path else key)
        else:
            yield path, node

    return dict(walk(tree, ""))
