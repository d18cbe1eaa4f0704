import logging

import pytest


@pytest.fixture
def said(caplog, monkeypatch):
    """Gives what has been logged, even if a command has turned the messages to the terminal before."""
    monkeypatch.setattr(logging.getLogger("lockstep"), "propagate", True)
    caplog.set_level(logging.INFO, "lockstep")
    return lambda: caplog.text
