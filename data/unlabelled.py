"""New inputs for a trained model, prepared as its data.json says that the training data was."""

import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lockstep.core.errors import UserError
from lockstep.data import images
from lockstep.data.dataset import Categorical, Clipping, Numeric
from lockstep.data.text import pieces
from lockstep.data.vocabulary import Sentences


class NamedInputs(NamedTuple):
    names: Sequence[str | int]
    batches: Iterator[Sequence[Tensor]]  # each with a tensor for every input of the model


def read_inputs(path: Path, data_info: Mapping[str, Any], batch_size: int) -> NamedInputs:
    """Read an image, a folder of images, a table, texts or NumPy arrays. They are not yet normalised."""
    inputs = data_info["inputs"]
    if path.suffix.lower() == ".npz" or (path.suffix.lower() == ".npy" and len(inputs) == 1):
        return _arrays(path, inputs, batch_size)
    if data_info["text_columns"]:
        return _texts(path, data_info, batch_size)
    if len(inputs) > 1:
        raise UserError(
            f"This run cannot take {path}. Give it a .npz file with the arrays {', '.join(map(input_name, inputs))}."
        )
    is_image = path.is_dir() or path.name.lower().endswith(images.SUFFIXES)
    if data_info["white"] and is_image:
        return _images(path, data_info, batch_size)
    if data_info["columns"] and not is_image:
        return _table(path, data_info, batch_size)
    kind = "an image, a folder of images or " if data_info["white"] else "a table or " if data_info["columns"] else ""
    raise UserError(
        f"This run cannot take {path}. Give it {kind}a .npy array of inputs shaped {data_info['input_shape']}."
    )


def _images(path: Path, data_info: Mapping[str, Any], batch_size: int) -> NamedInputs:
    shape = data_info["input_shape"]
    folder, files = (path, images.find(path)) if path.is_dir() else (path.parent, [path.name])
    if not files:
        raise UserError(f"{path} holds no images. Their names must end in one of {', '.join(images.SUFFIXES)}.")
    if shape[0] not in (1, 3):
        raise UserError(f"This run takes {shape[0]} channels, and an image gives 1 or 3. Give it a .npy array.")
    decoded = images.decode_all(folder, files, shape, data_info.get("levels") or images.ALL_LEVELS)
    chunks = (torch.from_numpy(chunk) * (data_info["white"] / 255) for chunk in decoded)
    names = [os.fsencode(folder / file).decode(errors="backslashreplace") for file in files]
    return NamedInputs(names, ([batch] for chunk in chunks for batch in chunk.split(batch_size)))


def _table(path: Path, data_info: Mapping[str, Any], batch_size: int) -> NamedInputs:
    from lockstep.data import cells, features
    from lockstep.data.sheet import read_sheet

    columns = [(Categorical if "categories" in column else Numeric)(**column) for column in data_info["columns"]]
    names = [column.name for column in columns]
    sheet = read_sheet(path, names, set(names).__contains__, data_info["header"] or True, keeps_empty=True)
    for column in columns:
        if isinstance(column, Categorical):
            sheet.cells[column.name] = cells.respelled(sheet.cells[column.name], column.categories)
    numeric = [column for column in columns if isinstance(column, Numeric)]
    dates = {column.name: column.dates for column in numeric if column.dates}
    plain = [column.name for column in numeric if not column.dates]
    first_year = next((column.first_year for column in numeric if column.dates), None)
    numbers = cells.numbers(sheet, plain, dates, first_year, "Correct it, or leave the cell empty.")
    if data_info["clipping"]:  # which the predictor applies, so that an exported model does too
        features.warn_of_clipping(columns, sheet, numbers, Clipping(**data_info["clipping"]))
    rows = features.encode(columns, sheet, numbers)
    count = len(sheet.cells)
    return NamedInputs(
        range(1, count + 1), ([rows.index_select(0, of)] for of in torch.arange(count).split(batch_size))
    )


def _texts(path: Path, data_info: Mapping[str, Any], batch_size: int) -> NamedInputs:
    from lockstep.data.sheet import read_sheet

    names = data_info["text_columns"]
    inputs = data_info["inputs"]
    if path.suffix.lower() == ".txt" and len(names) == 1:
        numbered = _numbered_lines(path)
        rows, columns = list(numbered), [list(numbered.values())]
    else:
        sheet = read_sheet(path, names, set(names).__contains__, data_info["header"] or True, keeps_empty=True)
        rows, columns = list(range(1, len(sheet.cells) + 1)), [sheet.cells[name].tolist() for name in names]
    sentences = Sentences(data_info["vocabulary"]["tokenizer"], inputs[0]["shape"][0])
    encoded = sentences.encode(columns)
    sentences.tell_cuts()
    batches = zip(*(encoded[input_name(described)].split(batch_size) for described in inputs), strict=True)
    return NamedInputs(rows, batches)


def lines(path: Path) -> list[str]:
    """Read the lines of a text file that are not blank."""
    return list(_numbered_lines(path).values())


def _numbered_lines(path: Path) -> dict[int, str]:
    if found := {number: line for number, line in enumerate("".join(pieces(path)).split("\n"), 1) if line.strip()}:
        return found
    raise UserError(f"{path} is empty. Give it a text on each line.")


def input_name(described: Mapping[str, Any]) -> str:
    """For an entry of `inputs` in data.json: its keys joined by dots, `input_0` by position, or just `input`."""
    path = described["path"]
    return ".".join(map(str, path)) if path and isinstance(path[0], str) else "_".join(map(str, ["input", *path]))


def _arrays(path: Path, inputs: Sequence[Mapping[str, Any]], batch_size: int) -> NamedInputs:
    names = list(map(input_name, inputs))
    stored: dict[str, np.ndarray]
    try:
        if path.suffix.lower() == ".npy":
            stored = {names[0]: np.lib.format.open_memmap(path, mode="r")}
        else:
            with path.open("rb") as file:
                stored = dict(np.lib.npyio.NpzFile(file))
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is not an array of numbers ({error}). Write it with numpy.save or savez.") from error
    if len(stored) == len(names) == 1:
        stored = dict(zip(names, stored.values(), strict=True))
    if missing := [name for name in names if name not in stored]:
        raise UserError(
            f"{path} has no array {missing[0]}. Write it with numpy.savez, and the names {', '.join(names)}."
        )
    count = len(np.atleast_1d(stored[names[0]]))
    for name, described in zip(names, inputs, strict=True):
        array = stored[name]
        shape = described["shape"]
        where = f"{name} in {path}" if len(names) > 1 else path
        if array.dtype.kind not in "buif" or list(array.shape) != [count, *shape] or not array.size:
            wanted = ", ".join(map(str, ["samples" if name == names[0] else count, *shape]))
            raise UserError(f"{where} is {array.dtype} {list(array.shape)}. Give numbers shaped [{wanted}].")
        if "range" in described and not np.array_equal(array, array.astype(described["dtype"])):
            raise UserError(
                f"{where} has values that are not {described['dtype']}, which the model takes. Correct them."
            )

    def batch(start: int) -> list[Tensor]:
        parts = (
            np.array(stored[name][start : start + batch_size], stored[name].dtype.newbyteorder("=")) for name in names
        )
        return [
            torch.from_numpy(part).to(getattr(torch, each["dtype"])) for part, each in zip(parts, inputs, strict=True)
        ]

    return NamedInputs(range(1, count + 1), map(batch, range(0, count, batch_size)))
