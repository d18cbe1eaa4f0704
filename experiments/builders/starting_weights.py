"""`model.init_from`: the weights of another run, or of a safetensors file, as a model's initial ones.

With them go the normalisation that their images had, and the samples that they have met.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors import numpy as with_arrays
from safetensors.torch import load_file
from torch import Tensor, nn

from lockstep.core.errors import UserError, some
from lockstep.core.files import write_atomically
from lockstep.core.trees import select
from lockstep.data.dataset import DataSet
from lockstep.data.splitting import ANYWAY, Hashes
from lockstep.experiments.builders.modules import init_from, output_count
from lockstep.experiments.config.overrides import spelled
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.data import Corpus, Own
from lockstep.experiments.schema.model import Timm
from lockstep.modules.tensors import load_stored_state_dict, stored_state_dict
from lockstep.runs.folder import RunFolder, is_intact

_FILE = "hashes.safetensors"
_INHERITED = "init_from."  # before the names of the splits that the starting weights had
_GENERATED_FROM = ("seed", "size", "shape", "classes", "inputs", "rotations", "noise")
_PLACES = ("path", "test_path", "_target_", "context")


def source_run(path: Path) -> RunFolder | None:
    """Find the run that `path` belongs to, if it is a run folder or that folder's final or best weights."""
    folder = path.parent if path.name in ("model.safetensors", "best.safetensors") else path
    return RunFolder(folder) if (folder / "summary.json").is_file() and (folder / "config.yaml").is_file() else None


class StartingWeights:
    def __init__(self, path: Path, members: range, data_info: dict[str, Any], allow_random: bool = False) -> None:
        """For jobs with these `members`, on the data that `data_info` describes."""
        self._file = path / "model.safetensors" if path.is_dir() else path
        self._members = members
        self._allow_random = allow_random
        self._outputs = output_count(data_info)
        self._weights = _read(self._file)
        self._by_member = False
        self._has_other_classes = False
        if run := source_run(path):
            ensemble = (run.config() or {})["ensemble"]
            self._by_member = ensemble["size"] > 1 and ensemble["member"] is None
            if self._by_member:
                self._check_members(ensemble["size"], run.summary())
            theirs = run.data_info() or data_info
            _check_inputs(run, theirs, data_info)
            self._has_other_classes = theirs["classes"] != data_info["classes"]
        self.notes: list[str] = []  # for the user, once a model has been loaded

    def _check_members(self, size: int, summary: dict[str, Any]) -> None:
        if self._members.stop > size:
            raise UserError(
                f"{self._file} has {size} members, and member k starts from its member k. "
                f"Use an ensemble.size of at most {size}."
            )
        for k, member in enumerate(summary.get("members", [])):
            if k in self._members and member["status"] == "diverged":
                raise UserError(
                    f"Member {k} of {self._file} diverged. Choose another with ensemble.size={size} ensemble.member=K."
                )

    @torch.no_grad()
    def load(self, member: int, model: nn.Module) -> None:
        """Load one member. A head for another number of classes stays as it is."""
        k = self._members[member % len(self._members)]
        given = select(self._weights, k) if self._by_member else self._weights
        own = stored_state_dict(model)
        parameters = dict(model.named_parameters(remove_duplicate=False))
        numbers = [key for key in own if key in given and own[key].dtype != torch.uint8]  # the rest is serialized state
        resized = [key for key in numbers if given[key].shape != own[key].shape]
        for key in resized:
            if not self._is_head(own[key], given[key]):
                raise UserError(
                    f"{key} is shaped {list(given[key].shape)} in {self._file}, and {list(own[key].shape)} in this "
                    "model. Only the number of classes may differ: give the model the keys that it had there."
                )
        taken = {key: given[key] for key in own if key in given and key not in resized}
        if not taken.keys() & parameters.keys():
            names = f"It has {some(given, 3)}, and the model has {some(own, 3)}."
            raise UserError(f"No weight of {self._file} fits this model. {_wrapped(given, own) or names}")
        # A file may hold a tied weight under only one of its names, and the other name must not undo it.
        tied = {parameters[key]: tensor for key, tensor in taken.items() if key in parameters}
        taken |= {key: tied[weight] for key, weight in parameters.items() if weight in tied and key in own}
        filled = {*taken, *resized}
        missing = [key for key in own if key not in filled and not key.endswith("num_batches_tracked")]
        unused = sorted(given.keys() - own)
        if missing and not self._allow_random:
            instead = f", and has {some(unused)} instead" if unused else ""
            raise UserError(
                f"{self._file} lacks {some(missing)}{instead}. Give the model the keys that it had there or, to let "
                "these keep their initial values, add model.allow_random=true."
            )
        load_stored_state_dict(model, own | taken)
        self._describe(resized + missing, unused)

    def _is_head(self, own: Tensor, given: Tensor) -> bool:
        differing = [ours for ours, theirs in zip(own.shape, given.shape, strict=False) if ours != theirs]
        return own.ndim == given.ndim and differing == [self._outputs]

    def _describe(self, new: list[str], unused: list[str]) -> None:
        source = str(self._file)
        if self._by_member:
            source = f"{'the members' if len(self._members) > 1 else f'member {self._members[0]}'} of {source}"
        head = f", with a new {some(new)}" if new else ""
        if self._has_other_classes and not new:
            head = ", whose head was for other classes and is kept"
        self.notes = [f"It starts from {source}{head}."]
        if unused:
            self.notes.append(f"The model has no place for {some(unused)}.")


def about_timm_weights(model: Timm) -> list[str]:
    """A note on where the initial weights come from. It stops if `model.pretrained` seems to be forgotten."""
    if model.pretrained:
        return ["It starts from timm's weights, with a new head."]
    if "checkpoint_path" in (model.model_extra or {}):
        return []
    if (model.freeze or "." in model.name) and model.allow_random is not True:
        cause = "model.freeze would keep random weights" if model.freeze else f"{model.name} would start at random"
        raise UserError(f"{cause}. Add model.pretrained=true for timm's weights, or else model.allow_random=true.")
    return ["It starts from random weights."]


def _wrapped(given: dict[str, Tensor], own: dict[str, Tensor]) -> str:
    """Say so if the names would fit but for a prefix, such as those that DDP and `torch.compile` add."""
    first = next(iter(own), "")
    prefix = min((key.removesuffix(first) for key in given if key.endswith(f".{first}")), key=len, default="")
    return prefix and f"Its names begin with {prefix!r}. Save it with key.removeprefix({prefix!r}) for each key."


def _check_inputs(run: RunFolder, theirs: dict[str, Any], ours: dict[str, Any]) -> None:
    """Refuse weights whose tokens or table features meant something else, even if their shapes fit."""
    before, now = ((info.get("vocabulary") or {}).get("characters") for info in (theirs, ours))
    if before != now:
        raise UserError(
            f"{run.path} numbers the characters of another text, so its tokens are not this text's. "
            "Train both with the same data.tokenizer, such as gpt2."
        )
    before, now = (
        [(c["name"], c.get("categories"), c.get("flag_missing")) for c in i["columns"]] for i in (theirs, ours)
    )
    if before and now and before != now:
        name = next((new or old)[0] for old, new in zip_longest(before, now) if old != new)
        raise UserError(
            f"This table gives other features than that of {run.path}, from the column {name} on. "
            "Give it the same columns in the same order, with the same categories and missing values."
        )


def _read(file: Path) -> dict[str, Tensor]:
    if not file.is_file():
        raise UserError(
            f"There is no {file}. Give model.init_from the folder of a finished run, or a safetensors file."
        )
    try:
        weights = load_file(file)
    except (SafetensorError, OSError) as error:
        if file.suffix == ".safetensors":
            raise UserError(f"Cannot read {file} as safetensors: {error}. Restore it, or save it again.") from error
        converted = str(file.with_suffix(".safetensors"))
        raise UserError(
            f"Cannot read {file} as safetensors. If torch.save wrote a state_dict there, convert it in Python:\n"
            "  import torch, safetensors.torch\n"
            f"  state = torch.load({str(file)!r}, map_location='cpu', weights_only=True)\n"
            f"  safetensors.torch.save_file({{k: v.contiguous().clone() for k, v in state.items()}}, {converted!r})"
        ) from error
    if not is_intact(file):
        raise UserError(f"{file} is damaged. Run the command that trained it again, which rewrites it.")
    return weights


def with_normalization(config: Config, data: DataSet) -> Config:
    """Replace `normalize_images=auto` by the pretrained weights' means and deviations, if there are any.

    A run stores that one, so that it needs neither timm's tables nor the run that it started from again.
    """
    if config.normalize_images != "auto" or not _has_pixels(data) or not (moments := _of_the_weights(config)):
        return config
    fitted = [list(each) if len(each) in (1, data.input_shape[0]) else [fmean(each)] for each in moments]
    return config.model_copy(update={"normalize_images": fitted})


def normalized(config: Config, data: DataSet) -> DataSet:
    moments = with_normalization(config, data).normalize_images
    if isinstance(moments, str):
        return data
    if not _has_pixels(data):
        raise UserError(f"normalize_images is for pixels, and data={config.data.name} gives none. Set it to auto.")
    if len(moments[0]) not in (1, data.input_shape[0]):
        raise UserError(
            f"normalize_images has {len(moments[0])} means, and the images have {data.input_shape[0]} channels. "
            "Give a mean and a deviation for each channel, or one for all."
        )
    mean, std = (tuple(value * (data.white or 255) for value in each) for each in moments)
    return replace(data, mean=mean, std=std)


def about_unknown_normalization(config: Config, data: DataSet) -> list[str]:
    """A note for starting weights that do not say how their images were normalised."""
    if not _has_pixels(data) or with_normalization(config, data).normalize_images != "auto":
        return []
    return ["Images are normalised by this data. If those weights expect other numbers, set normalize_images."]


def _has_pixels(data: DataSet) -> bool:
    """Whether the inputs are images that we normalise. A Dataset that gives floats has done so itself."""
    return len(data.input_shape) == 3 and not data.keeps_dtypes and (data.mean, data.std) != ((0.0,), (1.0,))


def _of_the_weights(config: Config) -> Sequence[Sequence[float]] | None:
    """The means and the deviations that the starting weights were trained with, for pixels from 0 to 1."""
    model = config.model
    path = init_from(config)
    if path and (run := source_run(path)):
        info = run.data_info()
        if info and len(info["input_shape"]) == 3 and (info["mean"], info["std"]) != ([0.0], [1.0]):
            return [[value / (info["white"] or 255) for value in info[key]] for key in ("mean", "std")]
    elif isinstance(model, Timm) and (model.pretrained or path):
        import timm

        given = (model.model_extra or {}).get("pretrained_cfg_overlay") or {}
        own = timm.models.get_pretrained_cfg(model.name.removeprefix("timm/"))
        return own and [given.get("mean", own.mean), given.get("std", own.std)]
    return None


def keep_hashes(folder: RunFolder, data: DataSet) -> None:
    """Store the hashes of each split, so that a run which starts from these weights scores on other samples.

    Those of `train` are of all that the weights have ever been trained on.
    """
    own, inherited = data.lineage.hashes, data.lineage.inherited
    if not own:
        (folder.path / _FILE).unlink(missing_ok=True)
        return
    hashes = {**own, "train": np.concatenate([of["train"] for of in (own, inherited) if of])}
    hashes |= {_INHERITED + name: of for name, of in inherited.items()}
    write_atomically(folder.path / _FILE, with_arrays.save({name: np.unique(of) for name, of in hashes.items()}))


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
        return with_arrays.load_file(folder.path / _FILE)
    except (OSError, SafetensorError):
        return {}
