"""A config's sensitivity analysis: its ranking and its plan, in a folder and on the terminal."""

import glob
import json
import logging
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lockstep.core.errors import UserError
from lockstep.core.files import to_json, write_atomically
from lockstep.experiments.schema import Config
from lockstep.report.console import console, print_messages
from lockstep.report.tables import print_table
from lockstep.runs.folder import FORMAT_VERSION, contents, locked

log = logging.getLogger("lockstep.sensitivity")

_RESULT, _PLAN = "sensitivity.json", "plan.txt"
_MOST_ROWS = 20


def plan_into_folder(config: Config, folder: Path) -> None:
    others = set(contents(folder)) - {_RESULT, _PLAN} if folder.is_dir() else None
    if others or folder.is_file():
        raise UserError(f"{folder} holds something other than a sensitivity analysis. Choose another output_dir.")
    print_messages()
    with locked(folder):
        result = _analyse(config)
        write_atomically(folder / _RESULT, to_json(result, indent=2))
        write_atomically(folder / _PLAN, result["plan"]["override"] + "\n")
    _print(result, folder)


def _analyse(config: Config) -> dict[str, Any]:
    from lockstep.core.matmul import fast_fp32_matmuls
    from lockstep.experiments.builders import build, introduce
    from lockstep.parity.sensitivity import damage_in_training, spared
    from lockstep.precision.layer_names import CONVOLUTIONS
    from lockstep.precision.recipes import PASSES

    assert config.sensitivity
    share = config.sensitivity.share
    batches = config.sensitivity.batches
    one_member = config.ensemble.model_copy(update={"member": config.ensemble.members[0]})
    config = config.model_copy(update={"ensemble": one_member})
    training = build([config])
    facts = introduce(config, training)["precision"]
    network = training.execution.network
    coverage = training.coverage
    assert coverage
    if coverage.share < share:
        raise UserError(
            f"Only {coverage.share:.1%} of the FLOPs are converted, and sensitivity.share={share} asks for more. "
            "Lower it, or convert more: see precision.include and precision.convolutions."
        )
    last = training.steps if config.train.max_steps is None else min(training.steps, config.train.max_steps)
    log.info(f"Training one model to step {last} in fp32, and trying each matmul on {batches} batches on the way")
    with fast_fp32_matmuls():
        damages = damage_in_training(training, last, batches, lambda done: log.info(f"batch {done} of {batches}"))
    chosen, left = spared(damages, coverage, share)

    layers: list[dict[str, Any]] = [
        {
            "name": name,
            "damage": sum(damages[name, each] for each in PASSES),
            "passes": {each: damages[name, each] for each in PASSES},
            "flops": coverage.layers.get(name, 0.0),
            "spared": [each for each in PASSES if (name, each) in chosen],
        }
        for name in network.layers
    ]
    high = "bf16" if facts["around"].startswith("bf16") else "fp32"
    rules = [
        {"layers": glob.escape(layer["name"]), "precision": high, "passes": layer["spared"]}
        for layer in layers
        if layer["spared"]
    ]
    # `quantize` knows nothing of the layers that the command's patterns and defaults leave out, such as a head.
    left_out = [{"layers": glob.escape(name), "precision": high, "passes": [*PASSES]} for name in network.unconverted]
    convolutions = any(isinstance(layer.module, CONVOLUTIONS) for layer in network.layers.values())
    removed = sum(damages[matmul] for matmul in chosen) / (sum(damages.values()) or 1)
    return {
        "format_version": FORMAT_VERSION,
        "layers": sorted(layers, key=lambda layer: -layer["damage"]),
        "plan": {
            "rules": rules + left_out,
            "convolutions": convolutions,
            "coverage": left,
            "damage_removed": removed,
            "override": _override(rules),
        },
        "config": config.plain() | {"sensitivity": {"share": share, "batches": batches}},
    }


def _override(rules: Sequence[Mapping[str, Any]]) -> str:
    """In Hydra's grammar, where keys take no quotes and a name such as `0` needs them."""

    def entry(rule: Mapping[str, Any]) -> str:
        layers = json.dumps(rule["layers"], ensure_ascii=False)
        return f"{{layers:{layers},precision:{rule['precision']},passes:[{','.join(rule['passes'])}]}}"

    return f"precision.rules=[{','.join(map(entry, rules))}]"


def _print(result: dict[str, Any], folder: Path) -> None:
    layers = result["layers"]
    plan = result["plan"]
    rows = [
        [
            layer["name"],
            f"{layer['flops']:.1%}",
            f"{layer['damage']:.2e}",
            *(f"{value:.2e}{'*' if name in layer['spared'] else ' '}" for name, value in layer["passes"].items()),
        ]
        for layer in layers[:_MOST_ROWS]
    ]
    print_table(["layer", "FLOPs", "damage", *(name.replace("_", " ") for name in layers[0]["passes"])], rows)
    lines = [
        "Damage is the squared relative error of the gradient. The plan spares the matmuls marked *.",
        f"It keeps {plan['coverage']:.1%} of the FLOPs quantised, and removes {plan['damage_removed']:.0%} of the "
        "damage. That is an estimate, and no measured loss.",
        f"All {len(layers)} layers are in {folder / _RESULT}. To train with the plan, add to the same overrides:",
        f'  "$(cat {shlex.quote(str(folder / _PLAN))})"',
    ]
    console.print("\n".join(lines), soft_wrap=True)
