"""Pixels that stand in a page as they are: test images, and a confusion matrix too large for a table."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from lockstep.report.canvas import Array

_HIT, _MISS = np.array([47, 111, 222]), np.array([214, 64, 78])
_LARGEST = 500  # pixels a side of the matrix; beyond that, neighbouring classes share one


def gallery(exhibits: Mapping[str, Array], name: str, data_info: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The images of `sample` or `worst`, with their normalisation undone and stretched from black to white."""
    if f"{name}/inputs" not in exhibits or (inputs := exhibits[f"{name}/inputs"]).ndim != 4 or not len(inputs):
        return []
    mean, std = (np.array(data_info[key])[: inputs.shape[1]] for key in ("mean", "std"))
    images = np.nan_to_num(np.moveaxis(inputs, 1, -1)) * std + mean
    images = 255 * (images - images.min()) / (np.ptp(images) or 1)
    verdicts = (exhibits[f"{name}/{key}"].tolist() for key in ("label", "prediction", "confidence"))
    return [
        {
            "url": _url(image),
            "true": data_info["classes"][true],
            "predicted": data_info["classes"][predicted],
            "confidence": p,
        }
        for image, true, predicted, p in zip(images, *verdicts, strict=True)
    ]


def heat_map(confusion: Array, classes: int) -> str:
    side = min(classes, _LARGEST)
    counts = np.zeros((side, side))
    np.add.at(counts, tuple(confusion[:, :2].T * side // classes), confusion[:, 2])
    shades = np.sqrt(counts / counts.sum(1, keepdims=True).clip(min=1))[..., None]
    return _url(255 + shades * (np.where(np.eye(side)[..., None], _HIT, _MISS) - 255))


def _url(pixels: Array) -> str:
    """`pixels` are shaped [height, width, 1 or 3], from 0 to 255."""
    levels = pixels.round().astype(np.uint8)
    png = io.BytesIO()
    Image.fromarray(levels if levels.shape[-1] == 3 else levels[..., 0]).save(png, "png")
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
