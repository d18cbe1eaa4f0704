"""The `engine` group."""

from lockstep.core.world import World
from lockstep.engines.sharded.shards import Sharding
from lockstep.experiments.config.zero_settings import zero_settings
from lockstep.experiments.schema import Config
from lockstep.launch.group import ensure_group


def can_compile(config: Config) -> bool:
    """Under ZeRO-3 only single layers can be compiled, which may not pay, so `train.compile=auto` does not try."""
    return config.zero_stage != 3 or config.train.compile is True


def build_sharding(config: Config, world: World) -> Sharding | None:
    """The library that divides the model among the ranks, if one does. A vendor's worker brings its own."""
    settings = zero_settings(config, world.size)
    if config.worker or not (settings or config.engine.name == "fsdp"):
        return None
    ensure_group()
    if settings:
        from lockstep.engines.sharded.zero import Zero

        return Zero(settings)
    from lockstep.engines.sharded.fsdp import Fsdp

    return Fsdp(config.engine.reduce_micro_batches)
