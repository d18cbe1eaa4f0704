"""Tensors nested in dicts, tuples and lists.

Workers import this under Python 3.8 and torch 2.0.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

Tree = TypeVar("Tree")


def tree_map(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `function` to the leaves that stand at the same place in trees of one shape."""
    if not isinstance(tree, (dict, tuple, list)):
        return function(tree, *others)
    nodes: Any = (tree, *others)
    kind: Any = type(tree)
    if isinstance(tree, dict):
        return kind((key, tree_map(function, *(node[key] for node in nodes))) for key in tree)
    branches = [tree_map(function, *(node[index] for node in nodes)) for index in range(len(tree))]
    return kind(*branches) if hasattr(tree, "_fields") else kind(branches)


def select(tree: Tree, index: Any) -> Tree:
    """Index every tensor along its first axis."""
    return tree_map(lambda tensor: tensor[index], tree)


def leaves_by_path(tree: Any) -> dict[tuple[str | int, ...], Any]:
    """Every leaf under the keys and positions that lead to it."""
    if not isinstance(tree, (dict, tuple, list)):
        return {(): tree}
    branches = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {(key, *path): leaf for key, branch in branches for path, leaf in leaves_by_path(branch).items()}


def leaves(tree: Any) -> list[Any]:
    return list(leaves_by_path(tree).values())


def from_paths(paths: Sequence[Sequence[str | int]], values: Sequence[Any]) -> Any:
    """The inverse of `leaves_by_path`. A string in a path makes a dict, and a number a tuple."""
    if not paths[0]:
        return values[0]
    branches = {}
    for key in dict.fromkeys(path[0] for path in paths):
        below = [index for index, path in enumerate(paths) if path[0] == key]
        branches[key] = from_paths([paths[index][1:] for index in below], [values[index] for index in below])
    return branches if isinstance(paths[0][0], str) else tuple(branches.values())


def named_leaves(tree: Any, separator: str = "/") -> dict[str, Any]:
    """Everything in nested dicts and named tuples under its joined keys. A list counts as one leaf."""

    def walk(node: Any, path: str) -> Iterator[tuple[str, Any]]:
        branches = node._asdict() if hasattr(node, "_asdict") else node
        if isinstance(branches, dict):
            for key, branch in branches.items():
                yield from walk(branch, f"{path}{separator}{key}" if path else key)
        else:
            yield path, node

    return dict(walk(tree, ""))


def under(prefix: str, named: dict[str, Any]) -> dict[str, Any]:
    """Keep the entries whose names begin with `prefix`, and strip it from them."""
    return {key[len(prefix) :]: value for key, value in named.items() if key.startswith(prefix)}
