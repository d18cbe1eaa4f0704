"""What the tests of all vendors ask."""

from lockstep.core.world import ALONE
from lockstep.experiments.running.parity import check_parity
from lockstep.runs.checkpoints import Checkpoint
from lockstep.training.assembly import stored_state
from tests.support import ROOT, advance, config, same_bits, snapshot, training

STAND_INS = ROOT / "tests" / "stand_ins"


def parity(overrides):
    return check_parity(ALONE, config(f"parity.steps=3 {overrides}", "parity"))


def resumes_exactly(overrides, steps=2):
    """Whether a new engine, given another's state as a checkpoint would give it, goes on to the same bits."""
    first, second = training(overrides), training(overrides)
    advance(first, steps)
    saved = Checkpoint(step=steps, tensors=snapshot(first.engine.state()), notes={})
    second.engine.load(stored_state([saved], second))
    for built in (first, second):
        advance(built, 2, first=steps + 1)
    return same_bits(first.engine.state(), second.engine.state())
