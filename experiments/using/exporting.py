"""Writing a predictor as a file or a folder that needs none of this project."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from lockstep.core.errors import UserError, first_line
from lockstep.core.files import file_digest, to_json, write_atomically
from lockstep.core.hub import quiet
from lockstep.data.unlabelled import input_name
from lockstep.data.vocabulary import load_tokenizer
from lockstep.experiments.cli import FAILED, Unfinished
from lockstep.experiments.using.predictor import Predictor
from lockstep.experiments.using.stored import StoredRun
from lockstep.runs.folder import TRANSFORMERS

TOLERANCE = 1e-4
_DESCRIBED = ("input_shape", "inputs", "task", "classes", "target", "white", "levels", "columns", "vocabulary")
_SOURCE = ("stack_trace", "from_node")  # in the notes on a node, which quote the model's code and its paths


def export(predictor: Predictor, data_info: Mapping[str, Any], output: Path) -> float:
    """Write the model and its description, unless it differs from `predictor`. Gives the relative error."""
    generator = torch.Generator().manual_seed(0)

    def draw(size: int, described: Mapping[str, Any]) -> Tensor:
        shape = (size, *described["shape"])
        dtype = getattr(torch, described["dtype"])
        if "range" in described:
            low, high = described["range"]
            values = torch.randint(low, high + 1, shape, generator=generator)
            if high - low == 1 and values.ndim > 1:  # a mask that hides everything would give NaN
                values[..., 0], values[..., -1] = high, low
            return values.to(dtype)
        mean, std = (torch.tensor(data_info[key]).view(-1, *[1] * (len(shape) - 2)) for key in ("mean", "std"))
        return (torch.randn(shape, generator=generator) * std + mean).to(dtype)

    def batch(size: int) -> tuple[Tensor, ...]:
        return tuple(draw(size, described) for described in data_info["inputs"])

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    logging.getLogger("torch.fx.experimental.symbolic_shapes").setLevel(logging.ERROR)
    for weight in predictor.parameters():
        weight.data = weight.contiguous()  # torch.export.save takes channels_last for a view of something else
    # A language model takes fewer tokens than it was trained on too, if its own code does.
    axes = {0: Dim.DYNAMIC, 1: Dim.AUTO} if data_info["task"] == "language" else {0: Dim.DYNAMIC}
    program = _traced(predictor, batch(2), axes)
    with _scratch_beside(output) as scratch:
        write = _write_onnx if output.suffix == ".onnx" else _write_pt2
        loaded = write(program, scratch / output.name, list(map(input_name, data_info["inputs"])))
        error = max(_distance(loaded(*inputs), predictor(*inputs)) for inputs in (batch(1), batch(5)))
        if error > TOLERANCE:
            raise Unfinished(
                f"The exported model differs from the original by {error:.1e}, so {output} was not written. "
                "Does the model draw random numbers, or keep a state, outside training?",
                FAILED,
            )
    described = {key: data_info.get(key) for key in _DESCRIBED} | {"sha256": file_digest(output)}
    vocabulary = data_info.get("vocabulary") or {}
    if vocabulary.get("tokenizer"):  # within the run folder, whose path stays private
        described["vocabulary"] = vocabulary | {"tokenizer": TRANSFORMERS}
    write_atomically(description(output), to_json(described, indent=2))
    return error


def description(output: Path) -> Path:
    return output.with_name(f"{output.name}.json")


def _traced(predictor: Predictor, example: tuple[Tensor, ...], axes: dict[int, Any]) -> ExportedProgram:
    """Export by running the model or, if `len(x)` fixes the batch size that way, by tracing its bytecode."""
    causes = []
    shapes = tuple({axis: size for axis, size in axes.items() if axis < tensor.ndim} for tensor in example)
    for strict in (False, True):
        try:
            with redirect_stderr(io.StringIO()):  # where torch prints the graph so far
                return torch.export.export(predictor, example, dynamic_shapes=(shapes,), strict=strict)
        except Exception as error:  # tracing raises whatever the model's own code does
            causes.append(first_line(error))
    raise UserError(
        f"torch.export cannot trace this model for batches of any size: {causes[0]}\n"
        "It must not branch on a tensor's values. predict has no such limit."
    )


def _write_pt2(program: ExportedProgram, path: Path, inputs: Sequence[str]) -> Callable[..., Tensor]:
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            for key in _SOURCE:
                node.meta.pop(key, None)
    torch.export.save(program, path)
    return torch.export.load(path).module()


def _write_onnx(program: ExportedProgram, path: Path, inputs: Sequence[str]) -> Callable[..., Tensor]:
    import onnxruntime
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    names: dict[str, Any] = {"input_names": inputs, "output_names": ["output"]}
    names["dynamic_shapes"] = (({0: "batch"},) * len(inputs),)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            exported = torch.onnx.export(program, verbose=False, **names)
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise UserError(f"ONNX cannot express this model: {cause}\nExport it to a .pt2 file.") from error
    assert exported
    ClearMetadataAndDocStringPass()(exported.model)
    exported.save(path, external_data=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    used = {each.name for each in session.get_inputs()}

    def run(*tensors: Tensor) -> Tensor:
        arrays = {name: tensor.numpy() for name, tensor in zip(inputs, tensors, strict=True) if name in used}
        return torch.from_numpy(session.run(None, arrays)[0])

    return run


def _distance(actual: Tensor, expected: Tensor) -> float:
    return float(((actual.detach() - expected).norm() / expected.norm()).nan_to_num(torch.inf))


def save_pretrained(run: StoredRun, predictor: Predictor, output: Path) -> str:
    """Write a model=hf for transformers, with any tokenizer of the run. Return the name of the model's class."""
    if len(predictor.members) > 1:
        raise UserError("A folder for transformers holds one model, and this run is an ensemble. Add member=K.")
    if predictor.target:
        raise UserError("This model's output is a standardised value, which transformers would not convert. Use .pt2.")
    model: Any = predictor.members[0]
    model.config.use_cache = model.can_generate()
    if model.can_generate():
        model.generation_config.use_cache = True
    with _scratch_beside(output) as scratch, quiet():
        model.save_pretrained(scratch / output.name)
        if tokenizer := (run.data_info["vocabulary"] or {}).get("tokenizer"):
            load_tokenizer(tokenizer).save_pretrained(scratch / output.name)
    return type(model).__name__


@contextmanager
def _scratch_beside(output: Path) -> Iterator[Path]:
    """A folder whose contents move into place if the block succeeds. Past 2 GiB, ONNX writes a second file."""
    try:
        with TemporaryDirectory(dir=output.parent, prefix=".export-") as scratch:
            yield Path(scratch)
            for file in Path(scratch).iterdir():
                file.replace(output.with_name(file.name))
    except OSError as fault:
        raise UserError(f"Cannot write {output}: {fault.strerror}. Choose another output.") from fault
