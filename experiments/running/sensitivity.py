"""A config's sensitivity analysis: its ranking and its plan, in a folder and on the terminal."""

import glob
import json
import logging
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lockstep.core.environment import redacted
from lockstep.core.errors import UserError
from lockstep.experiments.config.script_words import placeholders
from lockstep.experiments.running.script import observe, quantize_arguments, words_for
from lockstep.experiments.running.script_folder import stored
from lockstep.experiments.schema import Config
from lockstep.report.console import console, print_messages
from lockstep.report.numerals import percent
from lockstep.report.sensitivity_page import OF_A_SCRIPT, OVERRIDE, RESULT, save_sensitivity
from lockstep.report.tables import print_table
from lockstep.runs.folder import PAGE, locked
from lockstep.scripts.inside.reports import NO_MODEL
from lockstep.scripts.job import ScriptRun

if TYPE_CHECKING:
    from lockstep.parity.sensitivity import Plan
    from lockstep.training.assembly import Training

log = logging.getLogger("lockstep.sensitivity")

_MOST_ROWS = 20
_NOT_MEASURED = (
    "From step {} on, the script made no call of loss.backward() that gave a finite gradient. "
    "Lower train.max_steps, or call lockstep.sensitivity in it."
)


def plan_into_folder(configs: Sequence[Config]) -> None:
    (config,) = configs
    assert config.sensitivity
    folder = Path(config.output_dir)
    print_messages()
    with locked(folder):
        result = _analyse_script(config) if config.script.command else _analyse(config)
        settings = stored(config) | {"sensitivity": config.sensitivity.model_dump()}
        save_sensitivity(folder, result | {"config": settings})


def _analyse_script(config: Config) -> dict[str, Any]:
    """The length of a script is not known, so it is measured at steps 1, 2, 4 and so on, or up to train.max_steps."""
    from lockstep.parity.damage import Measurement
    from lockstep.parity.sensitivity import make_plan

    settings, last = config.sensitivity, config.train.max_steps
    assert settings
    numbers = range(settings.batches)
    steps = [2**at if last is None else max(1, last * (at + 1) // len(numbers)) for at in numbers]
    arguments = quantize_arguments(config)
    assert arguments
    own = Path(config.output_dir, OF_A_SCRIPT)
    script = ScriptRun(words_for(config.model_copy(update={"output_dir": str(own)})), Path(config.output_dir))
    if "output_dir" in placeholders(str(config.script.command)):
        own.mkdir(exist_ok=True)
    order = {"steps": steps, "groups": settings.groups, "share": settings.share}
    try:
        observe(script, config, "lockstep.scripts.sensitivity:start", order, arguments, lambda: False)
    except UserError as error:
        raise UserError(redacted(str(error))) from None
    if not (events := [event for event in script.events if "matmuls" in event]):
        raise UserError(_NOT_MEASURED.format(steps[0]) if script.steps else NO_MODEL)
    log.info(f"\nMeasured at these steps of the script: {', '.join(str(event['step']) for event in events)}")
    measurements = [
        Measurement(
            damage={(layer, which): damage for layer, which, damage, _ in event["matmuls"]},
            flops={(layer, which): flops for layer, which, _, flops in event["matmuls"]},
            grouped=set(event["grouped"]),
            high=event["high"],
        )
        for event in events
    ]
    result = make_plan(measurements, arguments | {"precision": config.precision.name}, settings.share).plain()
    result["plan"]["override"] = _override(result["plan"]["rules"])
    return result


def _analyse(config: Config) -> dict[str, Any]:
    from lockstep.core.matmul import fast_fp32_matmuls
    from lockstep.experiments.builders import build, introduce
    from lockstep.precision.layer_names import CONVOLUTIONS
    from lockstep.precision.recipes import PASSES

    one_member = config.ensemble.model_copy(update={"member": config.ensemble.members[0]})
    config = config.model_copy(update={"ensemble": one_member})
    training = build([config])
    high = "bf16" if introduce(config, training)["precision"]["around"].startswith("bf16") else "fp32"
    with fast_fp32_matmuls():
        result = _plan_along(training, config).plain()

    network = training.execution.network
    rules = [rule | {"precision": high} for rule in result["plan"]["rules"]]
    # With these, the rules alone tell `quantize` of the layers that the command leaves out, such as a head.
    left_out = [{"layers": glob.escape(name), "precision": high, "passes": [*PASSES]} for name in network.unconverted]
    result["plan"] |= {
        "precision": config.precision.name,
        "rules": rules + left_out,
        "include": ["*"],
        "convolutions": any(isinstance(layer.module, CONVOLUTIONS) for layer in network.layers.values()),
        "override": _override(rules),
    }
    return result


def _plan_along(training: "Training", config: Config) -> "Plan":
    """Measure at evenly spaced points of the same training in fp32."""
    from lockstep.core.batch import collated
    from lockstep.core.trees import select
    from lockstep.modules.tensors import load_stored_state_dict
    from lockstep.parity.sensitivity import sensitivity
    from lockstep.precision.policy import Precision
    from lockstep.training.assembly import assemble
    from lockstep.training.setup import Setup

    members, settings = training.members, config.sensitivity
    assert settings
    assert isinstance(members.setup, Setup)
    arguments = quantize_arguments(config)
    assert arguments
    converted = [glob.escape(name) for name in training.execution.network.layers]
    arguments |= {"include": converted, "exclude": [], "convolutions": True}
    exact = assemble(replace(members.setup, precision=Precision(), backend="auto", ema=None, scheduler=None))
    model = members.prepared(0)
    signature = members.models.signature(model)
    last = training.steps if config.train.max_steps is None else min(training.steps, config.train.max_steps)
    log.info(f"Training one model to step {last} in fp32, and trying its matmuls on {settings.batches} batches")

    def batches() -> Iterator[Any]:
        done = 0
        for number in range(1, settings.batches + 1):
            for step in range(done + 1, last * number // settings.batches + 1):
                exact.engine.step(exact.loader.batch(step), step)
                done = step
            if diverged_at := int(exact.engine.diverged_at()[0]):
                raise UserError(f"The training diverges in fp32 too, at step {diverged_at}. Lower optimizer.lr.")
            load_stored_state_dict(model, select(exact.engine.weights(), 0))
            log.info(f"batch {number} of {settings.batches}")
            yield collated(*select(exact.loader.batch(done + number).member(0), slice(members.settings.micro_batch)))

    return sensitivity(
        model,
        lambda model, batch: exact.task.loss(signature.call(model, batch[0]), batch[1]).total,
        batches(),
        share=settings.share,
        max_batches=settings.batches,
        groups=settings.groups,
        **arguments,
    )


def _override(rules: Sequence[Mapping[str, Any]]) -> str:
    """In Hydra's grammar, where keys take no quotes and a name such as `0` needs them."""

    def entry(rule: Mapping[str, Any]) -> str:
        layers = json.dumps(rule["layers"], ensure_ascii=False)
        return f"{{layers:{layers},precision:{rule['precision']},passes:[{','.join(rule['passes'])}]}}"

    return f"precision.rules=[{','.join(map(entry, rules))}]"


def print_plan(folder: Path) -> None:
    result = json.loads((folder / RESULT).read_bytes())
    layers = result["layers"]
    plan = result["plan"]
    rows = [
        [
            layer["name"],
            f"{layer['flops']:.1%}",
            f"{'≈ ' * layer['grouped']}{_shown(layer['damage'])}",
            *(_shown(value) + ("*" if name in layer["spared"] else " ") for name, value in layer["passes"].items()),
        ]
        for layer in layers[:_MOST_ROWS]
    ]
    print_table(["layer", "FLOPs", "damage", *(name.replace("_", " ") for name in layers[0]["passes"])], rows)
    lines = [
        "Damage is the squared relative error of the gradient. The plan spares the matmuls marked *.",
        f"It keeps {plan['coverage']:.1%} of the FLOPs quantised, and removes {percent(plan['damage_removed'], 0)} "
        "of the damage. That is an estimate, and no measured loss.",
        f"All {len(layers)} layers are in {folder / RESULT}.",
        "To train with the plan, give train or verdict the same model and precision, and add:",
        f'  "$(cat {shlex.quote(str(folder / OVERRIDE))})"',
        f"Report: {folder / PAGE}",
    ]
    if any(layer["grouped"] for layer in layers[:_MOST_ROWS]):
        lines.insert(1, "A layer marked ≈ has its share of the damage of a group.")
    console.print("\n".join(lines), soft_wrap=True)


def _shown(damage: float | None) -> str:
    return "inf" if damage is None else f"{damage:.2e}"
