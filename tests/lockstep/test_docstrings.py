"""Every public name explains its arguments and its result, and has an example that runs."""

import copy
import doctest
import inspect
import re

import pytest
import torch

import lockstep.optim
import lockstep.parity
import lockstep.precision

MODULES = (lockstep, lockstep.optim, lockstep.parity, lockstep.precision)
PUBLIC = {name: getattr(module, name) for module in MODULES for name in module.__all__}
IMPORTS = {"copy": copy, "torch": torch, "nn": torch.nn, "F": torch.nn.functional}


@pytest.mark.parametrize("name", [name for name, public in PUBLIC.items() if callable(public)])
def test_a_docstring_is_complete_and_its_example_runs(name):
    public, text = PUBLIC[name], PUBLIC[name].__doc__
    if public is not lockstep.UserError:
        signature = inspect.signature(public)
        assert [each for each in signature.parameters if each[0] != "_" and not re.search(rf"[ *]{each}: ", text)] == []
        if inspect.isfunction(public) and signature.return_annotation is not None:
            assert "Returns:" in text or "Yields:" in text
    result = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(text, IMPORTS | PUBLIC, name, None, 0))
    assert (result.failed, result.attempted > 0) == (0, True)
