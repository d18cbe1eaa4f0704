"""Which samples the weights of a run have met, so that a run which starts from them scores on others."""

from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from lockstep.core.errors import UserError
from lockstep.core.files import write_atomically
from lockstep.data.dataset import DataSet
from lockstep.data.splitting import ANYWAY, Hashes
from lockstep.experiments.builders.modules import init_from
from lockstep.experiments.builders.starting_weights import source_run
from lockstep.experiments.config.overrides import spelled
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.data import Corpus, Own
from lockstep.runs.folder import RunFolder

_FILE = "hashes.safetensors"
_INHERITED = "init_from."  # before the names of the splits that the starting weights had
_GENERATED_FROM = ("seed", "size", "shape", "classes", "inputs", "rotations", "noise")
_PLACES = ("path", "test_path", "_target_", "context")


def keep_hashes(folder: RunFolder, data: DataSet) -> None:
    """Store the hashes of each split. Those of `train` are of all that the weights have ever been trained on."""
    own, inherited = data.lineage.hashes, data.lineage.inherited
    if not own:
        (folder.path / _FILE).unlink(missing_ok=True)
        return
    hashes = {**own, "train": np.concatenate([of["train"] for of in (own, inherited) if of])}
    hashes |= {_INHERITED + name: of for name, of in inherited.items()}
    write_atomically(folder.path / _FILE, save({name: np.unique(of) for name, of in hashes.items()}))


def inherited_hashes(config: Config) -> Hashes:
    """Those of the run in `model.init_from`. A run that has begun has its own copy."""
    if not (path := init_from(config)):
        return {}
    own = RunFolder(Path(config.output_dir))
    if own.is_trained() and (kept := _stored(own)):
        return {name.removeprefix(_INHERITED): of for name, of in kept.items() if name.startswith(_INHERITED)}
    run = source_run(path)
    return {name: of for name, of in _stored(run).items() if not name.startswith(_INHERITED)} if run else {}


def check_unhashed_start(config: Config, data_info: dict[str, Any]) -> None:
    """Where no hashes tell, refuse to start from a run that split the same data in another way."""
    run = (path := init_from(config)) and source_run(path)
    if not run or _stored(run) or config.data.duplicates == "ignore":
        return
    frozen, before = run.config(), run.data_info()
    if not (frozen and before) or frozen["data"]["name"] != config.data.name:
        return
    is_same = before["fingerprint"] == data_info["fingerprint"]
    if isinstance(config.data, Own) and not isinstance(config.data, Corpus):
        if not is_same and all(before[key] == data_info[key] for key in ("input_shape", "classes")):
            raise UserError(f"{run.path} has no {_FILE}, and may have been trained on these test samples. {ANYWAY}")
    elif key := _other_split(config, frozen, is_same):
        group, name = key.split(".")
        raise UserError(
            f"{run.path} had {key}={spelled(frozen[group][name])}, and so was "
            f"trained on samples that this run would score. Give both runs the same. {ANYWAY}"
        )


def check_unseen(config: Config, data: DataSet, run: RunFolder) -> None:
    """Refuse to score a run's weights on samples that they were trained on."""
    frozen, before = run.config(), run.data_info()
    if not (frozen and before) or frozen["data"]["name"] != config.data.name or config.data.duplicates == "ignore":
        return
    is_same = before["fingerprint"] == data.info()["fingerprint"]
    ours, theirs = config.plain()["data"], frozen["data"]
    if (stored := _stored(run)) and (contents := data.lineage.contents):
        scored, then = (
            np.concatenate([of[name] for name in of.keys() & {"val", "test"}]) for of in (data.lineage.samples, stored)
        )
        trained = np.setdiff1d(stored["train"], then)
        equal = np.isin(contents.hashes, trained) & np.isin(np.arange(len(contents.hashes)), scored)
        if seen := (contents.copies(equal) | contents.named_in(trained))[scored].sum():
            raise UserError(f"{run.path} was trained on {seen:,} of the samples that would be scored. {ANYWAY}")
    elif isinstance(config.data, Own) and not is_same and all(ours.get(key) == theirs.get(key) for key in _PLACES):
        raise UserError(f"The data or its split is not that of {run.path}, which may have trained on these. {ANYWAY}")
    elif key := _other_split(config, frozen, is_same):
        value = spelled(theirs[key.partition(".")[2]])
        raise UserError(f"{run.path} had {key}={value}, and so was trained on samples that would be scored. {ANYWAY}")


def _other_split(config: Config, frozen: dict[str, Any], is_same: bool) -> str | None:
    """The key, if any, by which a text or a built-in data set now holds out what the frozen run trained on."""
    ours, theirs = config.plain()["data"], frozen["data"]
    is_text = isinstance(config.data, Corpus)
    is_generated = "size" in ours
    if (is_text and not is_same) or (is_generated and any(ours.get(k) != theirs.get(k) for k in _GENERATED_FROM)):
        return None
    is_reseeded = ours["seed"] != theirs["seed"] and not is_text
    folds = config.plain()["ensemble"]
    differs = {
        "data.seed": is_reseeded and (ours["name"] == "digits" or ours["val_fraction"]),
        "data.test_fraction": (ours.get("test_fraction") or 0.1) > (theirs.get("test_fraction") or 0.1),
        "data.val_fraction": ours["val_fraction"] and ours["val_fraction"] != theirs["val_fraction"],
        "ensemble.sampling": folds["sampling"] in ("bootstrap", "kfold") and folds != frozen["ensemble"],
    }
    return next(filter(differs.get, differs), None)


def _stored(folder: RunFolder) -> Hashes:
    try:
        return load_file(folder.path / _FILE)
    except (OSError, SafetensorError):
        return {}
