"""python -m experiments.evaluate: score a trained model, in its own precision or in another.

Usage: python -m experiments.evaluate run=DIR [GROUP=CHOICE ...] [KEY=VALUE ...]

  run=DIR              a run folder, which is only read
  weights=model        or best: those that did best on the validation split
  output=FILE.json     also write the scores there
  allow_custom=false   true lets a model=custom run import the code that its config names
  precision, data, accelerator, their keys, and train.eval_batch_size replace the run's own

Example: python -m experiments.evaluate run=outputs/vit precision=mxfp4
"""

import sys
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from experiments import cli
from experiments.composition import check_choices, compose, resolved, unknown_key
from experiments.schema import Config
from experiments.validation import validate
from lockstep.errors import UserError, nearest
from lockstep.runs.files import to_json, write_atomically
from lockstep.runs.folder import RunFolder

_GROUPS = ("precision", "data", "accelerator")
_OWN = ("run", "weights", "output", "allow_custom")


def command() -> None:
    if {"-h", "--help"} & set(sys.argv):
        print(__doc__)
        return
    check_choices(sys.argv[1:])
    given = {}
    for override in OverridesParser.create().parse_overrides(sys.argv[1:]):
        if override.is_sweep_override() or override.get_key_element() != override.key_or_group:
            raise UserError(f"evaluate takes KEY=VALUE with one value, not {override.input_line}.")
        given[override.key_or_group] = override.value()
    own = {key: given.pop(key) for key in _OWN if key in given}
    if "run" not in own:
        raise UserError("evaluate needs a run folder: add run=DIR.")
    folder, stem = RunFolder(Path(str(own["run"]))), own.get("weights", "model")
    if (frozen := folder.config()) is None:
        raise UserError(f"There is no run in {folder.path}. Give the run folder that training printed.")
    if stem not in ("model", "best"):
        raise UserError(f"weights must be model or best, not {stem!r}.")
    if not (file := folder.path / f"{stem}.safetensors").is_file():
        raise UserError(f"There is no {file}. A run writes it when it finishes; best also needs data.val_fraction.")
    config = _changed(frozen, given)
    if config.model.name == "custom" and own.get("allow_custom") is not True:
        raise UserError(
            f"This run would import and call {frozen['model']['_target_']}. If you trust it, add allow_custom=true."
        )

    from experiments.scoring import score
    from lockstep.report.console import print_messages
    from lockstep.report.tables import print_scores

    print_messages()
    as_trained = stem == "model" and config.precision == _changed(frozen, {}).precision
    scores = score(config, folder, file, as_trained)
    print_scores(scores)
    if "output" in own:
        write_atomically(Path(str(own["output"])), to_json(scores, indent=2))


def _changed(frozen: dict[str, Any], given: dict[str, Any]) -> Config:
    values = {key: dict(value) if isinstance(value, dict) else value for key, value in frozen.items()}
    values["accelerator"], values["search"] = {"name": "auto"}, None  # the run's device may not be here
    for group in _GROUPS:
        if group in given:
            values[group] = resolved(compose([f"{group}={given.pop(group)}"]))[group]
    values["data"] |= {key: frozen["data"][key] for key in ("root", "download")}
    for key, value in given.items():
        section, _, name = key.partition(".")
        if section not in _GROUPS and key != "train.eval_batch_size":
            raise UserError(
                f"evaluate cannot change {key}. Nearest: {nearest(key, [*_OWN, *_GROUPS, 'train.eval_batch_size'])}"
            )
        if name not in values[section]:
            raise UserError(unknown_key(key, values))
        values[section][name] = value
    # The steps that calibrate delayed scales must apply in any precision, and move nothing.
    values["optimizer"] = resolved(compose(["optimizer=adam", "optimizer.lr=0"]))["optimizer"]
    values["train"] |= {"compile": False, "ema": None}
    if "loss_scale" in values["precision"]:
        values["precision"] |= dict.fromkeys(("loss_scale", "initial_scale", "growth_interval", "hysteresis"))
    return validate(values)


if __name__ == "__main__":
    cli.run(command)
