"""`normalize_images`: a pretrained model gets its images as it got them in its own training."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from lockstep.core.errors import UserError
from lockstep.data.dataset import DataSet
from lockstep.experiments.builders.modules import init_from
from lockstep.experiments.builders.starting_weights import source_run
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.model import Timm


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
