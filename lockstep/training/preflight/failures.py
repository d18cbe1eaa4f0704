"""What a model raises in a trial, told as a mistake of the user's, with the inputs that it was given."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from lockstep.core.batch import Inputs
from lockstep.core.errors import UserError, is_out_of_memory, some
from lockstep.core.trees import leaves_by_path


class ModelFails(UserError):
    pass


@contextmanager
def as_a_mistake(what: str, inputs: Inputs) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the model's own code may raise anything
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        if "more than 1 value per channel" in str(error):
            raise UserError(
                "BatchNorm cannot normalise one sample, and the data leaves a micro-batch of one. "
                "Add train.drop_last=true, or change train.batch_size or train.accumulate; in evaluation, "
                "train.eval_batch_size."
            ) from error
        in_16_bits = "precision" not in what and ("BFloat16" in str(error) or "Half" in str(error))
        hint = "\nIf it needs its own 16-bit weights, add train.fp32_weights=false." if in_16_bits else ""
        raise ModelFails(f"{what} on {_described(inputs)}: {error}{hint}") from error


def _described(inputs: Inputs) -> str:
    parts = []
    for path, values in leaves_by_path(inputs).items():
        if isinstance(values, Tensor):
            name = ".".join(map(str, path)) or "inputs"
            parts.append(f"{name} of {str(values.dtype).removeprefix('torch.')} shaped {list(values.shape)}")
    return some(parts) or f"a {type(inputs).__name__}"
