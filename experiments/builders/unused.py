"""Settings that the user has given and that the training would ignore. Each stops it, even if it equals the default."""

from collections.abc import Iterator

from lockstep.core.errors import UserError
from lockstep.core.trees import named_leaves
from lockstep.data.dataset import DataSet
from lockstep.experiments.schema import Config

_DEFAULT_BATCH_SIZE = 64


def check_keys_are_used(config: Config, data: DataSet) -> None:
    if found := [*_without_their_feature(config), *_beside_a_loader(config, data)]:
        raise UserError("\n".join(found))


def _without_their_feature(config: Config) -> Iterator[str]:
    """A command that names the feature's own key may leave it off, as the first job of a sweep over it does."""
    values = named_leaves(config.plain(), ".")
    features = {  # by the key that turns it on: whether it is on, and the keys that tune it
        "data.shrink_until": (config.data.shrink_until, ["data.shrink"]),
        "schedule.warmup_steps": (config.schedule.warmup_steps, ["schedule.warmup"]),
        "model.experts": (values.get("model.experts") != 0, ["model.active_experts", "model.balancing"]),
        "layout.replicas": (config.layout.used, ["layout.reduction", "layout.outputs", "layout.read_back"]),
        "engine=fsdp": (config.engine.name == "fsdp", ["engine.reduce_micro_batches"]),
    }
    for switch, (is_on, keys) in features.items():
        for key in keys:
            if key in config.typed_keys and not is_on and switch not in config.typed_keys:
                yield f"{key} would change nothing without {switch}. Add that, or drop {key}."


def _beside_a_loader(config: Config, data: DataSet) -> Iterator[str]:
    if not data.source:
        return
    train, typed = config.train, config.typed_keys
    loader = data.source.loader
    size = loader.batch_size or max(data.source.batch_sizes)
    is_given = "train.batch_size" in typed or train.batch_size != _DEFAULT_BATCH_SIZE  # the second by a config file
    if is_given and train.batch_size != size:
        yield (
            f"The DataLoader has its own batch size, so train.batch_size={train.batch_size} would change nothing. "
            "Drop it, or let data._target_ require an argument called batch_size."
        )
    scored = data.test.inputs.loader.batch_size or size
    if "train.eval_batch_size" in typed and train.eval_batch_size != scored:
        yield f"The DataLoader gives batches of {scored}, so train.eval_batch_size would change nothing. Drop it."
    if "train.drop_last" in typed and loader.drop_last and not train.drop_last:
        yield "The DataLoader has drop_last=True, so train.drop_last=false would change nothing. Drop either."
    if "train.epochs" in typed and data.is_endless:
        yield "The stream has no epochs, so train.epochs would change nothing. Give only train.max_steps."
