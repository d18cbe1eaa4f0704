"""A config's parity check."""

from typing import Any

from lockstep.core.world import World
from lockstep.experiments.builders import build, introduce
from lockstep.experiments.builders.optimizers import build_optimizer
from lockstep.experiments.schema import Config
from lockstep.parity.findings import TOLERANCES, Report, Tolerances
from lockstep.parity.trainings import check_training

_MSAMP_UPDATES = 0.25  # its rounded moments stay in the worker, so the reference cannot restart from them


def check_parity(world: World, config: Config) -> Report:
    assert config.parity
    steps, notes = config.parity.steps, []
    if config.layout.iterations > 1:
        notes.append("Each of the layout's iterations is made and compared as a step of its own.")
    config = config.model_copy(
        update={"layout": config.layout.model_copy(update={"iterations": 1, "outputs": "final"})}
    )
    training = build([config], world, capture=True)
    introduce(config, training, world)
    optimizer = build_optimizer(config.optimizer, vendors=False) if config.uses_apex else None
    return check_training(training, _tolerances(config), steps, world, optimizer, notes)


def _tolerances(config: Config) -> Tolerances:
    assert config.parity
    given, usual = config.parity, TOLERANCES[config.precision.name]
    if config.precision.level in ("O2", "O3") and config.precision.backend == "msamp":
        usual = usual._replace(update=_MSAMP_UPDATES)
    chosen: dict[str, Any] = {
        kind: getattr(given, f"{kind}_tolerance") or given.tolerance for kind in ("output", "gradient", "update")
    }
    return usual._replace(**{kind: tolerance for kind, tolerance in chosen.items() if tolerance})
