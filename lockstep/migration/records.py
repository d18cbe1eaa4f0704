"""Reading what an earlier format kept beside its configs and tensors as today's."""

from collections.abc import Collection
from typing import Any

from lockstep.core.files import file_digest

earlier_digest = file_digest  # format 2 knew code by its bytes


def upgrade_data_info(info: dict[str, Any]) -> dict[str, Any]:
    """In format 1 a model got one float32 tensor, and the task followed from the labels."""
    task = "classification" if info["classes"] else "regression" if info["target"] else "unlabelled"
    inputs = [{"path": [], "shape": info["input_shape"], "dtype": "float32"}]
    without_text: dict[str, Any] = {"vocabulary": None, "largest_id": 0, "text_columns": []}
    return {"inputs": inputs, "task": task, "label_shape": [], "clipping": None, "header": [], **without_text} | info


def upgrade_manifest(stored: dict[str, Any]) -> dict[str, Any]:
    """Fill in what sweep.json has gained since format 1."""
    jobs = [{"folder": str(number), "rungs": {}} | job for number, job in enumerate(stored["jobs"])]
    return {"first_format": stored["format_version"]} | stored | {"jobs": jobs}


def upgrade_notes(notes: dict[str, Any]) -> dict[str, Any]:
    """An earlier checkpoint has only the headline of its best scores, and no count of the validations since."""
    if best := notes.get("best"):
        scores = {split: {"vote": best[split], "members": dict.fromkeys(best[split])} for split in ("val", "test")}
        notes = {"best_in_full": {"scores": scores, "faults": {}}} | notes
    return {"since_best": 0} | notes


def upgrade_parity(check: dict[str, Any]) -> dict[str, Any]:
    """An earlier check has no layers, and compared only errors against fp32."""
    return {"layers": [], "precision": None} | check | {"rows": [{"check": "error"} | row for row in check["rows"]]}


def step_of_undated_weights(summary: dict[str, Any]) -> int:
    """Format 1 did not write the step into a file of weights."""
    return summary["steps"] if "test" in summary else 0


def recorded_modules(record: dict[str, Any], config: dict[str, Any], from_files: Collection[str]) -> dict[str, Any]:
    """The modules in own_code.json. Format 2 recorded only the module of each `_target_`, under its group's name."""
    modules = dict(record.get("modules", {}))
    for group in (group for group in config if group in record and group not in from_files):
        if not (target := str(config[group].get("_target_"))).startswith("lockstep."):
            modules[target.rpartition(".")[0]] = {"file": "", "digest": record[group]}
    return modules
