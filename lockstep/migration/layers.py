"""The layers that format 2 quantised, with which its runs and state dicts go on."""

import dis
import inspect
from types import CodeType

from torch import nn

_MATMUL_WORDS = {"linear", "addmm", "matmul", "mm", "@"}


def is_named_beside_a_matmul(module: nn.Module, attribute: str) -> bool:
    """Whether the module's `forward`, or a method or a property that it names in turn, names both."""
    words = {"forward"}
    waiting = ["forward"]
    while waiting:
        name = waiting.pop()
        for base in type(module).__mro__:
            member = vars(base).get(name)
            function = member.fget if isinstance(member, property) else member
            if base is not nn.Module and inspect.isfunction(function):
                found = _words(getattr(inspect.unwrap(function), "__code__", function.__code__)) - words
                words |= found
                waiting += found
    return attribute in words and not words.isdisjoint(_MATMUL_WORDS)


def _words(code: CodeType) -> set[str]:
    operators = [each.argrepr for each in dis.get_instructions(code) if each.opname == "BINARY_OP"]
    nested = [_words(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(operators, *nested)
