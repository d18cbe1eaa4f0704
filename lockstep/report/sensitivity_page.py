"""The folder of a sensitivity analysis, and what its page shows."""

import json
import math
import re
from pathlib import Path
from typing import Any

from lockstep.core.errors import UserError
from lockstep.core.files import to_json, write_atomically
from lockstep.report.pages import write_sensitivity_page
from lockstep.runs.folder import FORMAT_VERSION, PAGE
from lockstep.runs.folder import contents as names_in

RESULT, OVERRIDE = "sensitivity.json", "plan.txt"
OF_A_SCRIPT = "script_output"  # the folder that a script gets for its {output_dir}
_DECADES = 3  # of damage, that the map's shades span
_FEWEST_BLOCKS = 3  # for a map


def check_folder(folder: Path) -> None:
    names = set(names_in(folder)) - {OF_A_SCRIPT, "slurm"} if folder.is_dir() else set()
    if folder.is_file() or names - ({RESULT, OVERRIDE, PAGE} if RESULT in names else set()):
        raise UserError(f"{folder} holds something other than a sensitivity analysis. Choose another folder.")


def save_sensitivity(folder: Path, result: dict[str, Any]) -> Path:
    check_folder(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / OVERRIDE).unlink(missing_ok=True)
    write_atomically(folder / RESULT, to_json({"format_version": FORMAT_VERSION} | result, indent=2))
    if override := result["plan"].get("override"):
        write_atomically(folder / OVERRIDE, override + "\n")
    write_sensitivity_page(folder)
    return folder / PAGE


def contents(folder: Path) -> dict[str, Any]:
    result = json.loads((folder / RESULT).read_bytes())
    layers = result["layers"]
    worst = max((layer["damage"] or 0 for layer in layers), default=0) or 1
    for layer in layers:  # JSON has null for a gradient that was not finite
        layer["bar"] = 1 if layer["damage"] is None else layer["damage"] / worst
        layer["shade"] = max(0, 1 + math.log10(layer["bar"] or 1e-30) / _DECADES)
    return {
        "layers": layers,
        "plan": result["plan"],
        "precision": result["plan"].get("precision") or result["config"]["precision"]["name"],
        "spared": sum(len(layer["spared"]) for layer in layers),
        "blocks": _by_block(layers),
    }


def _by_block(layers: list[dict[str, Any]]) -> dict[str, list[dict[str, Any] | None]]:
    """For each layer that the blocks repeat, such as `blocks.*.mlp.fc1`, its entry in each block, by a short name."""
    rows: dict[str, dict[int, dict[str, Any]]] = {}
    for layer in layers:
        if number := re.search(r"(?<![^.])\d{1,3}(?![^.])", name := layer["name"]):
            rows.setdefault(f"{name[: number.start()]}*{name[number.end() :]}", {})[int(number[0])] = layer
    rows = {name: row for name, row in sorted(rows.items()) if len(row) >= _FEWEST_BLOCKS}
    depth = max((max(row) + 1 for row in rows.values()), default=0)
    containers = {name.partition("*")[0] for name in rows}  # such as `base_model.model.layers.`
    shared = re.sub(r"[^.]*\.$", "", containers.pop()) if len(containers) == 1 else ""
    return {name.removeprefix(shared): list(map(row.get, range(depth))) for name, row in rows.items()}
