"""What cannot be right about metrics and the keys of fine-tuning, as far as the config tells."""

from collections.abc import Iterator

from lockstep.experiments.schema import Config
from lockstep.experiments.schema.data import Outline

PATIENCE_NEEDS_VALIDATION = "train.patience watches the validation split, and there is none. Add data.val_fraction=0.2."


def tuning_conflicts(config: Config, outline: Outline | None) -> Iterator[str]:
    train = config.train
    moments = config.normalize_images
    yield from _metric_conflicts(config)
    if train.patience and not config.data.val_fraction and config.data.name != "folder":  # which may have a val/
        yield PATIENCE_NEEDS_VALIDATION
    if train.class_weights and config.loss.target:
        yield "train.class_weights is for the built-in loss. Give the weights to your own, as in +loss.weight=[1,9]."
    if isinstance(train.class_weights, list) and not any(train.class_weights):
        yield "train.class_weights needs a weight above 0. For no weights, set it to null."
    if outline and not outline[1] and (train.class_weights or config.metric in ("auc", "f1")):
        yield "metric=auc, metric=f1 and train.class_weights need data with classes. Drop them."
    if isinstance(moments, list) and not (len(moments[0]) == len(moments[1]) > 0 and min(moments[1]) > 0):
        yield "normalize_images needs as many means as deviations, which are above 0: [[0.5,0.5,0.5],[0.2,0.2,0.2]]."
    elif isinstance(moments, list) and max(moments[0] + moments[1]) > 1:
        yield "normalize_images is for pixels from 0 to 1. Divide its numbers by 255."
    for group in config.optimizer.groups or ():
        if group.lr_scale is None and group.weight_decay is None:
            yield f"The entry of optimizer.groups for '{group.match}' changes nothing. Add lr_scale or weight_decay."


def _metric_conflicts(config: Config) -> Iterator[str]:
    own = config.custom_metric
    if own.target is None and (config.metric == "custom" or own.file or own.better or own.model_extra):
        yield "A metric of your own needs a function: add custom_metric._target_=my_module.my_metric."
    if own.target and own.better is None:
        yield f"Say which way {own.target} improves: add custom_metric.better=higher or custom_metric.better=lower."
    if own.target and config.metric in ("auc", "f1"):
        yield f"A run has metric={config.metric} or a metric of your own. Drop either."
