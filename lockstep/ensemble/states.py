"""Reading an engine's state, which has a row for each member, without the engine."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lockstep.core.errors import UserError
from lockstep.core.trees import under
from lockstep.engines.engine import MODEL_STATE, load_model_state
from lockstep.modules.attributes import first_difference
from lockstep.modules.tensors import fit_buffers, named_tensors
from lockstep.optim.scheduled import OPTIMIZER_STATE, ScheduledOptimizer


@torch.no_grad()
def fill_model(
    model: nn.Module, optimizer: ScheduledOptimizer | None, row: dict[str, Tensor], device: torch.device
) -> None:
    """Give a member's new model its row of the state. Its optimizer may know better weights to score."""
    stored = under("weights/", row) | under("buffers/", row)
    for name, tensor in named_tensors(model).items():
        if isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer):
            tensor.materialize(stored[name].shape)
    fit_buffers(model, under("buffers/", row), device)
    tensors = named_tensors(model)
    for name in stored.keys() - tensors.keys():
        raise UserError(f"The model creates {name} in its first pass, so it has no members before the first step.")
    for name, tensor in tensors.items():
        if tensor.layout == torch.strided:
            tensor.copy_(stored[name])
    for name, parameter in model.named_parameters():  # `make_optimizer` may have frozen some
        parameter.requires_grad_(f"weights/{name}" in row)
    load_model_state(model, row, device)
    if optimizer and OPTIMIZER_STATE in row:
        optimizer.load(row)
        for name, weight in optimizer.evaluation_weights().items():
            tensors[name].copy_(weight)


def check_fits_model(stored: dict[str, Tensor], model: nn.Module) -> None:
    """All that can be checked before there is an engine."""
    rows = under("weights/", stored) | under("buffers/", stored)
    for name, weight in model.named_parameters():
        if name not in rows or not (nn.parameter.is_lazy(weight) or rows[name].shape[1:] == weight.shape):
            raise UserError(f"This state is of another model: it has no {name} of the shape that make_model gives.")


def check_fits_engine(stored: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> None:
    if name := first_difference(_outline(own), _outline(stored)):
        raise UserError(
            f"This state is of an ensemble with another model, optimizer or precision: they differ in {name}. "
            "Build the ensemble as the one that was saved."
        )


def _outline(state: Mapping[str, Tensor]) -> dict[str, torch.Size | None]:
    """What training cannot change. It can create buffers, and moments for a weight that it unfreezes."""
    outline: dict[str, torch.Size | None] = {}
    for name, tensor in state.items():
        if name.startswith(("moments/", OPTIMIZER_STATE)):
            outline["/".join(name.split("/")[:2])] = None
        elif not name.startswith(("buffers/", "parameter_steps/", MODEL_STATE)):
            outline[name] = tensor.shape
    return outline
