"""A config's parity check."""

from collections.abc import Sequence
from pathlib import Path

from lockstep.core.files import to_json, write_atomically
from lockstep.core.world import World
from lockstep.experiments.builders import build, introduce
from lockstep.experiments.builders.optimizers import build_optimizer
from lockstep.experiments.running.ranks import run_on_all_ranks
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.precision import Quantized
from lockstep.parity.findings import Report, Tolerances, as_json
from lockstep.parity.trainings import check_training, usual_tolerances
from lockstep.report.console import print_messages
from lockstep.report.pages import write_parity_page
from lockstep.runs.folder import FORMAT_VERSION, locked

_MSAMP_UPDATES = 0.25  # its rounded moments stay in the worker, so the reference cannot restart from them


def check_into_folder(configs: Sequence[Config]) -> None:
    (config,) = configs
    folder = Path(config.output_dir)
    print_messages()
    with locked(folder):
        plain = config.plain()
        model, data = (plain[group].get("_target_") or plain[group]["name"] for group in ("model", "data"))
        title = f"{model} on {data} in {config.precision.name}, against fp32 on the CPU"
        check = {"format_version": FORMAT_VERSION, "title": title, **as_json(run_on_all_ranks(check_parity, config))}
        write_atomically(folder / "parity.json", to_json(check | {"config": plain}, indent=2))
        write_parity_page(folder)


def check_parity(world: World, config: Config) -> Report:
    assert config.parity
    steps = config.parity.steps
    notes = []
    if config.layout.iterations > 1:
        notes.append("Each of the layout's iterations is made and compared as a step of its own.")
    config = config.model_copy(
        update={"layout": config.layout.model_copy(update={"iterations": 1, "outputs": "final"})}
    )
    if late := _late_steps(config, steps):
        notes.append(f"The rules from step {min(late)} on are brought forward, to one step each after step {steps}.")
        config = _with_rules_from(config, {old: new for new, old in enumerate(late, steps + 1)})
        steps += len(late)
    training = build([config], world, capture=True)
    introduce(config, training, world)
    optimizer = build_optimizer(config.optimizer, vendors=False) if config.uses_apex else None
    return check_training(training, _tolerances(config, usual_tolerances(training)), steps, optimizer, notes)


def _late_steps(config: Config, steps: int) -> list[int]:
    """Those from which a rule holds that the check would not reach."""
    return sorted({rule.from_step for rule in getattr(config.precision, "rules", ()) if rule.from_step > steps})


def _with_rules_from(config: Config, steps: dict[int, int]) -> Config:
    assert isinstance(config.precision, Quantized)
    rules = [r.model_copy(update={"from_step": steps.get(r.from_step, r.from_step)}) for r in config.precision.rules]
    return config.model_copy(update={"precision": config.precision.model_copy(update={"rules": rules})})


def _tolerances(config: Config, usual: Tolerances) -> Tolerances:
    assert config.parity
    given = config.parity
    if config.precision.level in ("O2", "O3") and config.precision.backend == "msamp":
        usual = usual._replace(update=_MSAMP_UPDATES)
    by_kind = (given.output_tolerance, given.gradient_tolerance, given.update_tolerance)
    return usual.overridden(*(tolerance or given.tolerance for tolerance in by_kind))
