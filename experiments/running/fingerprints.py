"""A run knows its data, its starting weights and its code by their contents, and notices if they change.

Its code is each module of the user's project that it has imported. The project is whatever is not installed, with the
package of a `_target_` if that was installed from a folder or a repository. Of Lockstep, only `models/` can belong to
it: a file there that differs from the released one. The files and the environment variables that the code's arguments
name count as code too. A script's code is the files that it was seen to read.
"""

import ast
import hashlib
import json
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from importlib.metadata import Distribution
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any
from uuid import uuid4
from weakref import WeakKeyDictionary

import lockstep
from lockstep.core.environment import REFERENCE, expanded
from lockstep.core.errors import UserError
from lockstep.core.files import file_digest, to_json
from lockstep.core.trees import leaves, named_leaves
from lockstep.experiments.config.secrets import SECRET_NAME
from lockstep.experiments.running.manifest import sweep_of
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.base import Section, Target
from lockstep.experiments.schema.data import Own
from lockstep.experiments.schema.model import Hf
from lockstep.migration.configs import earlier_digest, recorded_modules
from lockstep.runs.folder import RunFolder

RELEASED = Path(lockstep.__file__).parent / "models/released.json"  # the digest of each file there
_CODE, _START = "own_code", "init_from"  # the stems of the records in a run's folder
_FROM_A_FILE = "_lockstep_custom_"  # in the name of a module that a `file` key has named
_OURS = ("lockstep", "hydra_plugins", "__main__", "__mp_main__")
_LARGEST_HASHED = 2**28  # bytes; a larger file that a script reads is known by its size and its time

_as_imported: WeakKeyDictionary[ModuleType, str] = WeakKeyDictionary()


def check_data(folder: RunFolder, data_info: dict[str, Any], fingerprint: str | None = None) -> None:
    """Refuse data that is not what the run began with. A checkpoint's `fingerprint` outlives a lost data.json."""
    before = (folder.data_info() or {}) | ({"fingerprint": fingerprint} if fingerprint else {})
    now = json.loads(to_json(data_info))
    if changed := [key for key in before if key in now and now[key] != before[key]]:
        raise UserError(
            f"The data has changed since {folder.path} began, in its {changed[0]}. "
            "Restore it, or choose another output_dir."
        )


def check_against_sweep(config: Config, data_info: dict[str, Any]) -> None:
    """A job must find the data that its sweep's earlier jobs found in the same place, or their mean is of two."""
    if not isinstance(config.data, Own):
        return
    source = source_of(config.plain())
    for other in map(RunFolder, sweep_of(Path(config.output_dir)).run_folders()):
        frozen = other.path / "config.yaml"
        is_alike = frozen.is_file() and _stored_source(frozen.absolute(), frozen.stat().st_mtime_ns) == source
        if is_alike and other.is_trained() and other.data_info():
            check_data(other, {"fingerprint": data_info["fingerprint"]})
            return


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


def keep_start(folder: RunFolder, config: Config) -> None:
    """Record a hash of the starting weights in the folder of a run that begins."""
    (folder.path / f"{_START}.json").unlink(missing_ok=True)
    if digest := _start_digest(config):
        folder.keep(_START, {"sha256": digest})


def check_start(folder: RunFolder, config: Config) -> None:
    """Refuse to reuse a finished run if the file that it started from has changed since."""
    if digest := _start_digest(config):
        with suppress(FileNotFoundError, ValueError):
            if json.loads((folder.path / f"{_START}.json").read_bytes()) != {"sha256": digest}:
                raise UserError(
                    f"The weights of {config.model.init_from} have changed since {folder.path} started from them. "
                    "Restore them, or choose another output_dir."
                )


def _start_digest(config: Config) -> str | None:
    if not isinstance(config.model.init_from, str):
        return None
    path = Path(config.model.init_from).expanduser()
    file = RunFolder(path).weights() if path.is_dir() else path
    return file_digest(file) if file.is_file() else None


def keep_code(folder: RunFolder, config: Config, modules: dict[str, Any], afresh: bool = False) -> None:
    """Add to what the run has recorded, so that an edit which was allowed once still shows later."""
    before = {} if afresh else _record(folder, config)
    named = {group: _digest_in_use(file, _module_at(file)) for group, file in _named_files(config).items()}
    read = {"variables": _variables(config), "files": _files(config)}
    now = named | read | before | {"modules": modules | before.get("modules", {})}
    if now != before:
        folder.keep(_CODE, now)


def keep_read(folder: RunFolder, config: Config, read: Mapping[Path, bool]) -> None:
    """Record the files that a script has read. Of those that are no longer as they were then, the version is lost."""
    files = {os.path.relpath(file): _version(file) if is_same else uuid4().hex for file, is_same in read.items()}
    folder.keep(_CODE, {"variables": _variables(config), "files": files})


def _version(file: Path) -> str:
    if not file.is_file():
        return "missing"
    status = file.stat()
    if status.st_size > _LARGEST_HASHED:
        return f"{status.st_size} bytes at {status.st_mtime_ns}"
    return code_digest(file.read_bytes()) if file.suffix == ".py" else file_digest(file)


def project_modules(config: Config) -> dict[str, Any]:
    """The file and the digest of each that this process has imported."""
    targeted = {str(section.target).partition(".")[0] for _, section in config if isinstance(section, Target)}
    modules = sys.modules.copy()
    libraries = {name for name in modules if "." not in name and _file_of(modules[name]).startswith(_installed())}
    libraries -= {*targeted, *_OURS}
    found = {}
    for name, module in modules.items():
        if (package := name.partition(".")[0]) in libraries:  # as thousands are
            continue
        file = _file_of(module)
        if not file.endswith(".py") or _FROM_A_FILE in name or name == "experiments.train":
            continue
        if package in _OURS:
            is_own = name.startswith("lockstep.models.") or (name == "__main__" and name in targeted)
        elif file.startswith(_installed()) or _file_of(sys.modules.get(package)).startswith(_installed()):
            is_own = package in targeted and package in _installed_from_source()
        else:
            is_own = True
        if is_own and Path(file).is_file():
            found[name] = {"file": os.path.relpath(file), "digest": _digest_in_use(Path(file), module)}
    return found


def versions_in_use(config: Config) -> dict[str, str]:
    """The digest of all that this process has read of the user's, apart from the data, under the words for it."""
    found = {f"the module {name}": module["digest"] for name, module in project_modules(config).items()}
    found |= {str(file): _digest_in_use(file, _module_at(file)) for file in _named_files(config).values()}
    found |= {f"the environment variable of {key}": digest for key, digest in _variables(config).items()}
    start = _start_digest(config)
    return found | _files(config) | ({f"the weights of {config.model.init_from}": start} if start else {})


def check_code(folder: RunFolder, config: Config, only_imported: bool = False) -> None:
    if not config.allow_changed_code and (changed := next(code_changes(folder, config, only_imported), None)):
        raise UserError(
            f"{changed} has changed since {folder.path} began. Restore it, or train anew in another output_dir. "
            "If the change does not matter, add allow_changed_code=true."
        )


def code_changes(folder: RunFolder, config: Config, only_imported: bool = False) -> Iterator[str]:
    """The files and environment variables that are not as the run recorded them."""
    record = _record(folder, config)
    for file, module, before in _recorded_files(record, config):
        is_used = module or not only_imported
        if file and is_used and before != _digest_in_use(file, module) and before != earlier_digest(file):
            yield os.path.relpath(file)
    for key, now in _variables(config).items():
        if record.get("variables", {}).get(key, now) != now:
            yield f"The environment variable of {key}"
    if config.script.command:
        files = {name: _version(Path(name)) for name in record.get("files", {})}
    else:
        files = _files(config, with_pretrained=not only_imported)
    for name, now in files.items():
        if record.get("files", {}).get(name, now) != now:
            yield name


def code_conflict(folders: Iterable[Path]) -> str | None:
    """Say so if two of these runs have trained with different versions of a module or a file."""
    first: dict[str, tuple[Path, str]] = {}
    for folder in folders:
        with suppress(FileNotFoundError, ValueError):
            record = json.loads((folder / f"{_CODE}.json").read_bytes())
            modules = {f"the module {name}": module["digest"] for name, module in record.get("modules", {}).items()}
            for name, own in (modules | record.get("files", {})).items():
                other, digest = first.setdefault(name, (folder, own))
                if digest != own:
                    return f"{other} and {folder} have trained with different versions of {name}."
    return None


def code_digest(source: bytes) -> str:
    """Of what the code does, without its comments, docstrings and layout, and the same under every Python."""

    def essence(node: object) -> object:
        if isinstance(node, list):
            is_text = (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant) for each in node)
            return [essence(each) for each, skipped in zip(node, is_text, strict=True) if not skipped]
        if isinstance(node, ast.AST):
            fields = ((name, essence(value)) for name, value in ast.iter_fields(node) if name != "type_ignores")
            return type(node).__name__, [(name, value) for name, value in fields if value not in (None, [])]
        return node

    try:
        return _sha256(ascii(essence(ast.parse(source))).encode())
    except (SyntaxError, ValueError, RecursionError):
        return _sha256(source)


def _record(folder: RunFolder, config: Config) -> dict[str, Any]:
    file = folder.path / f"{_CODE}.json"
    try:
        return json.loads(file.read_bytes()) if file.exists() else {}
    except ValueError as error:
        if config.allow_changed_code:
            return {}
        raise UserError(f"{file} is damaged. Restore it, or add allow_changed_code=true.") from error


def _recorded_files(record: dict[str, Any], config: Config) -> Iterator[tuple[Path | None, ModuleType | None, str]]:
    """Where each is now, its module if this process has imported it, and its digest then."""
    named = _named_files(config)
    for group, file in named.items():
        if group in record:
            yield file, _module_at(file), record[group]
    roots: list[str | Path] = [*sys.path, *(parent for file in named.values() for parent in file.resolve().parents)]
    for name, then in recorded_modules(record, config.plain(), named).items():
        module = sys.modules.get(name)
        places = [Path(_file_of(module))] if module else [*_places(name, roots), Path(then["file"])]
        yield next(filter(Path.is_file, places), None), module, then["digest"]


def _places(name: str, roots: Iterable[str | Path]) -> list[Path]:
    """Where a module may be, found without importing it or its package."""
    spec = None
    with suppress(ImportError, ValueError):
        spec = find_spec(name.partition(".")[0])  # which knows of editable installs
    homes = [Path(place).parent for place in spec.submodule_search_locations or [spec.origin or ""]] if spec else []
    stem = name.replace(".", "/")
    return [Path(root, file) for root in (*homes, *roots) for file in (f"{stem}/__init__.py", f"{stem}.py")]


def _named_files(config: Config) -> dict[str, Path]:
    named = {group: section.file for group, section in config if isinstance(section, Target) and section.file}
    if not named:
        return {}
    from lockstep.modules.spec import COPIES  # which imports torch

    return {group: file for group, given in named.items() if (file := Path(COPIES.get(given, given))).is_file()}


def _module_at(file: Path) -> ModuleType | None:
    loaded = (module for name, module in list(sys.modules.items()) if _FROM_A_FILE in name)
    return next((module for module in loaded if _file_of(module) == str(file.resolve())), None)


def _file_of(module: object) -> str:
    """Without `getattr`, on which a lazy module may load."""
    return str(object.__getattribute__(module, "__dict__").get("__file__")) if isinstance(module, ModuleType) else ""


def _digest_in_use(file: Path, module: ModuleType | None) -> str:
    """An edit does not reach a module that is imported already."""
    if module and module in _as_imported:
        return _as_imported[module]
    found = _digest_of(file.absolute(), file.stat().st_ctime_ns, file.stat().st_size)
    return _as_imported.setdefault(module, found) if module else found


@lru_cache(maxsize=2**12)
def _digest_of(file: Path, *_version: int) -> str:
    found = code_digest(file.read_bytes())
    return "released" if found == json.loads(RELEASED.read_bytes()).get(file.name) else found


def _arguments(config: Config) -> dict[str, Any]:
    """Those of the user's code. The data's are left out, since its contents are compared."""
    sections = {group: own.model_extra for group, own in config if isinstance(own, Section) and group != "data"}
    return {key: value for key, value in named_leaves(sections, ".").items() if not SECRET_NAME.search(key)}


def _files(config: Config, with_pretrained: bool = True) -> dict[str, str]:
    """The digest of each file that an argument names, and of the files of a folder that transformers has saved."""
    names = leaves(_arguments(config))
    if with_pretrained and isinstance(config.model, Hf):  # of which a trained run has its own copy
        names.append(config.model.name)
    found: dict[str, str] = {}
    for name in (name for name in names if name and isinstance(name, str)):
        with suppress(OSError, RuntimeError, ValueError):  # it is no path
            path = Path(name).expanduser()
            saved = path.iterdir() if (path / "config.json").is_file() else ()
            files = [file for file in saved if file.suffix in (".json", ".safetensors", ".bin")] or [path]
            found |= {str(name / file.relative_to(path)): file_digest(file) for file in files if file.is_file()}
    return found


def _variables(config: Config) -> dict[str, str]:
    """The digests are too short to give a value away."""
    found = {}
    for key, value in _arguments(config).items():
        if REFERENCE.search(str(value)):
            with suppress(UserError):  # a command that needs the variable says so
                found[key] = _sha256(ascii(expanded(value)).encode())[:4]
    return found


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@cache
def _installed() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    folders += [entry for entry in sys.path if Path(entry).name in ("site-packages", "dist-packages")]
    return tuple(f"{folder}{os.sep}" for folder in folders)


@cache
def _installed_from_source() -> set[str]:
    marks = (mark for folder in _installed() for mark in Path(folder).glob("*.dist-info/direct_url.json"))
    return {file.parts[0].removesuffix(".py") for mark in marks for file in Distribution.at(mark.parent).files or ()}
