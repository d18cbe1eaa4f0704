"""New inputs for a trained model, prepared as its data.json says that the training data was."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lockstep.core.errors import UserError
from lockstep.data import images
from lockstep.data.dataset import Categorical, Numeric


class Named(NamedTuple):
    names: Sequence[str | int]
    batches: Iterator[Tensor]


def read_inputs(path: Path, data_info: Mapping[str, Any], batch_size: int) -> Named:
    """From an image, a folder of images, a table or a NumPy array. They are not yet normalised."""
    if path.suffix.lower() == ".npy":
        return _array(path, data_info["input_shape"], batch_size)
    is_image = path.is_dir() or path.name.lower().endswith(images.SUFFIXES)
    if data_info["white"] and is_image:
        return _images(path, data_info["input_shape"], data_info["white"], batch_size)
    if data_info["columns"] and not is_image:
        return _table(path, data_info, batch_size)
    kind = "an image, a folder of images or " if data_info["white"] else "a table or " if data_info["columns"] else ""
    raise UserError(
        f"This run cannot take {path}. Give it {kind}a .npy array of inputs shaped {data_info['input_shape']}."
    )


def _images(path: Path, shape: Sequence[int], white: int, batch_size: int) -> Named:
    folder, files = (path, images.find(path)) if path.is_dir() else (path.parent, [path.name])
    if not files:
        raise UserError(f"{path} holds no images. Their names must end in one of {', '.join(images.SUFFIXES)}.")
    if shape[0] not in (1, 3):
        raise UserError(f"This run takes {shape[0]} channels, and an image gives 1 or 3. Give it a .npy array.")
    chunks = (torch.from_numpy(chunk) * (white / 255) for chunk in images.decode_all(folder, files, shape))
    names = [os.fsencode(folder / file).decode(errors="backslashreplace") for file in files]
    return Named(names, (batch for chunk in chunks for batch in chunk.split(batch_size)))


def _table(path: Path, data_info: Mapping[str, Any], batch_size: int) -> Named:
    from lockstep.data import cells, features
    from lockstep.data.sheet import read_sheet

    columns = [(Categorical if "categories" in column else Numeric)(**column) for column in data_info["columns"]]
    names = [column.name for column in columns]
    sheet = read_sheet(path, names, set(names).__contains__)
    numeric = [column.name for column in columns if isinstance(column, Numeric)]
    rows = features.encode(columns, sheet, cells.numbers(sheet, numeric, "Correct it, or leave the cell empty."))
    count = len(sheet.cells)
    return Named(range(1, count + 1), (rows.index_select(0, of) for of in torch.arange(count).split(batch_size)))


def _array(path: Path, shape: Sequence[int], batch_size: int) -> Named:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is not an array of numbers ({error}). Write it with numpy.save.") from error
    if array.dtype.kind not in "buif" or list(array.shape[1:]) != list(shape) or not array.size:
        raise UserError(
            f"{path} is {array.dtype} {list(array.shape)}. Give numbers shaped [samples, {', '.join(map(str, shape))}]."
        )
    batches = (array[start : start + batch_size].astype(np.float32) for start in range(0, len(array), batch_size))
    return Named(range(1, len(array) + 1), map(torch.from_numpy, batches))
