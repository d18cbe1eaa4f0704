"""Each command has Hydra read and merge the same files, at least twice, which would be a quarter of the quick suite.

So this process keeps what came of each choice of groups. Overrides of keys are applied anew, and nothing is kept where
a test brings configs of its own. A command in a process of its own has Hydra as it is.
"""

import dataclasses
import pickle
from contextlib import contextmanager
from functools import cache
from unittest import mock

from hydra._internal import config_loader_impl, defaults_list
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from omegaconf import grammar_parser

from lockstep.experiments.config.composition import CONF

_FIXED_SOURCES = {"pkg://hydra.conf", f"file://{CONF}", "structured://"}
_load, _merge = ConfigRepository.load_config, ConfigLoaderImpl._compose_config_from_defaults_list
_interpolation_map = defaults_list._create_interpolation_map
_kept = {}


@contextmanager
def quick_hydra():
    with (
        mock.patch.object(ConfigRepository, "load_config", _load_once),
        mock.patch.object(config_loader_impl, "create_defaults_list", _list_once),
        mock.patch.object(ConfigLoaderImpl, "_compose_config_from_defaults_list", _merge_once),
        mock.patch.object(defaults_list, "_create_interpolation_map", _map_if_needed),
        mock.patch("omegaconf.base.parse", cache(grammar_parser.parse)),
    ):
        yield


def _once(repo, key, make):
    sources = tuple(source.full_path() for source in repo.get_sources())
    if not _FIXED_SOURCES.issuperset(sources):
        return make()
    if (sources, key) not in _kept:
        _kept[sources, key] = pickle.dumps(make())
    return pickle.loads(_kept[sources, key])


def _load_once(repo, config_path):
    return _once(repo, config_path, lambda: _load(repo, config_path))


def _list_once(repo, overrides_list, **options):
    of_keys = defaults_list.Overrides(repo, overrides_list).config_overrides
    of_groups = [each for each in overrides_list if each not in of_keys and not each.is_sweep_override()]
    key = (*options.items(), *(each.input_line for each in of_groups))
    listed = _once(repo, key, lambda: defaults_list.create_defaults_list(repo, overrides_list=of_groups, **options))
    return dataclasses.replace(listed, config_overrides=of_keys)


def _merge_once(loader, defaults, repo):
    key = tuple((default.config_path, default.package, default.primary) for default in defaults)
    return _once(repo, key, lambda: _merge(loader, defaults, repo))


def _map_if_needed(overrides, defaults, self_added):
    is_needed = any(default.is_interpolation() for default in defaults)
    return _interpolation_map(overrides, defaults, self_added) if is_needed else None
