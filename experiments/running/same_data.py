"""A run knows its data by the contents, so that it may move but not change."""

import json
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

from lockstep.core.errors import UserError
from lockstep.core.files import to_json
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.data import Own
from lockstep.experiments.sweeps.roster import sweep_folders
from lockstep.runs.folder import RunFolder

# These follow from the others and from the model.
_AS_THE_MODEL_GETS_IT = ("inputs", "mean", "std")


def check_data(folder: RunFolder, data_info: dict[str, Any], fingerprint: str | None = None) -> None:
    """Refuse data that is not what the run began with. A checkpoint's `fingerprint` outlives a lost data.json."""
    before = (folder.data_info() or {}) | ({"fingerprint": fingerprint} if fingerprint else {})
    now = json.loads(to_json(data_info))
    if changed := [key for key in before if key in now and now[key] != before[key]]:
        raise UserError(
            f"The data has changed since {folder.path} began, in its {changed[0]}. "
            "Restore it, or choose another output_dir."
        )


def read_and_check_data(configs: Iterable[Config]) -> None:
    """Read each data set once, as a start would. Decoded images and tokens come from the cache."""
    known: dict[str, dict[str, Any]] = {}
    for config in configs:
        from lockstep.experiments.builders.datasets import build_data  # which imports torch

        source = source_of(config.plain())
        if source not in known:
            known[source] = _contents(build_data(config).info())
        check_data(RunFolder(Path(config.output_dir)), known[source])


def check_against_sweep(config: Config, data_info: dict[str, Any]) -> None:
    """A job must find the data that its sweep's earlier jobs found in the same place, or their mean is of two."""
    if not isinstance(config.data, Own):
        return
    source = source_of(config.plain())
    for other in map(RunFolder, sweep_folders(Path(config.output_dir))):
        frozen = other.path / "config.yaml"
        is_alike = frozen.is_file() and _stored_source(frozen.absolute(), frozen.stat().st_mtime_ns) == source
        if is_alike and other.is_trained() and other.data_info():
            check_data(other, {"fingerprint": data_info["fingerprint"]})
            return


def is_same_file(first: object, second: object) -> bool:
    """Whether two values of a key are spellings of one path."""
    if not (isinstance(first, str) and isinstance(second, str)):
        return False
    try:
        return Path(first).expanduser().samefile(Path(second).expanduser())
    except (OSError, RuntimeError):  # the second for an unknown ~user
        return False


def _contents(data_info: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in data_info.items() if key not in _AS_THE_MODEL_GETS_IT}


def source_of(config: dict[str, Any]) -> str:
    """All of a config that bears on the data."""
    data = {key: value for key, value in config["data"].items() if key not in ("root", "download")}
    paths = {key: Path(data[key]).expanduser().resolve() for key in ("path", "test_path") if type(data.get(key)) is str}
    start = config["model"].get("init_from")  # whose training samples stay out of the test split
    tokenizes = config["model"].get("library") == "transformers"
    model = [config["model"][key] for key in ("name", "max_length")] if tokenizes else None
    return repr([sorted((data | paths).items()), config["task"], config["loss"]["_target_"] is None, model, start])


@lru_cache(maxsize=2**14)  # each job of a sweep asks about the same neighbours
def _stored_source(frozen: Path, _written_at: int) -> str:
    return source_of(RunFolder(frozen.parent).config() or {})
