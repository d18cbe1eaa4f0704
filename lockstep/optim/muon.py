"""Muon as an ordinary `torch.optim.Optimizer`, which leaves to AdamW the tensors that Muon does not suit."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from lockstep.core.pieces import full_tensor, placed_like
from lockstep.modules.modes import matching
from lockstep.optim.adam import adamw_step, with_gradients
from lockstep.optim.rules import RATE_ADJUSTMENTS, muon_direction, muon_directions, sides

_MOST_IN_A_BATCH = 2**20  # values, of the matrices that a CPU orthogonalises together
_LONGEST_KERNEL = 7  # that a tensor of three axes is taken for, where no layer says what it is


class Muon(torch.optim.Optimizer):
    """Orthogonalised momentum (Jordan et al., 2024) for the hidden matrices, and AdamW for everything else.

    A convolution's kernel counts as a matrix with a row for each output channel. Any other tensor of three axes is a
    stack of matrices, such as experts, each of which is orthogonalised. The defaults are those of `torch.optim.Muon`
    and `torch.optim.AdamW`.

    Args:
        model: A module, whose embeddings, head and vectors get AdamW. Or parameters or parameter groups, which cannot
            be told apart: then only the vectors get AdamW, and the groups that have `"use_muon": False`.
        lr: Muon's learning rate.
        weight_decay: Muon's decoupled weight decay.
        momentum: The decay of the gradient's mean.
        nesterov: Use Nesterov's form of momentum.
        adjust_lr_fn: "original" multiplies `lr` by sqrt(max(1, rows / columns)). "match_rms_adamw" multiplies it by
            0.2 sqrt(max(rows, columns)), so that a rate that was tuned for AdamW fits.
        bf16: Whether to orthogonalise in bfloat16 or in fp32. None is bfloat16 on a GPU that is built for it.
        flatten: Whether a tensor of three axes is a kernel, and not a stack. None goes by its layer or, for bare
            parameters, takes it for a kernel if its last axis is shorter than 8.
        head: Patterns for the layers or parameters that get AdamW as the head. None is the model's last matrix.
        adamw_lr: AdamW's learning rate.
        embedding_lr: AdamW's rate for the embeddings that are not tied to the head. None is `adamw_lr`.
        adamw_weight_decay: AdamW's weight decay.
        betas: AdamW's decays of the gradient's mean and of its mean square.
        eps: What is added to the root of AdamW's mean square.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
        >>> optimizer = Muon(model, lr=0.02, adamw_lr=0.002)
        >>> model(torch.randn(8, 4)).square().mean().backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        model: nn.Module | ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        *,
        adjust_lr_fn: Literal["original", "match_rms_adamw"] = "original",
        bf16: bool | None = None,
        flatten: bool | None = None,
        head: Sequence[str] | None = None,
        adamw_lr: float = 1e-3,
        embedding_lr: float | None = None,
        adamw_weight_decay: float = 0.01,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        rates = {"lr": lr, "adamw_lr": adamw_lr, "embedding_lr": embedding_lr or 0.0}
        others = {"weight_decay": weight_decay, "adamw_weight_decay": adamw_weight_decay, "eps": eps}
        for name, value in (rates | others).items():
            if not value >= 0:
                raise ValueError(f"{name} must be at least 0, not {value}")
        if not all(0 <= decay < 1 for decay in (momentum, *betas)):
            raise ValueError(f"momentum and betas must lie in [0, 1), not {momentum} and {betas}")
        if adjust_lr_fn not in RATE_ADJUSTMENTS:
            raise ValueError(f"adjust_lr_fn must be {' or '.join(RATE_ADJUSTMENTS)}, not {adjust_lr_fn!r}")
        if not isinstance(model, nn.Module) and (head is not None or embedding_lr is not None):
            raise ValueError("head and embedding_lr need the model itself, in place of its parameters")
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "adjust_lr_fn": adjust_lr_fn,
            "bf16": bf16,
            "flatten": flatten,
            "adamw": {"lr": adamw_lr, "weight_decay": adamw_weight_decay, "betas": betas, "eps": eps},
        }
        groups = _groups_of(model, head, embedding_lr, flatten) if isinstance(model, nn.Module) else model
        super().__init__(groups, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group.setdefault("flatten", True)  # which a stored state_dict may lack

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group each for its matrices, its stacks and the rest. What the group sets itself holds for all."""
        given = dict(param_group)
        super().add_param_group(param_group)  # which checks it, and fills in Muon's defaults
        whole = self.param_groups.pop()
        adamw = whole.pop("adamw")
        kinds = [_kind(weight, whole) for weight in whole["params"]]
        for kind, settings in {"matrix": whole, "stack": whole, "other": adamw | given}.items():
            members = {
                key: [each for each, own in zip(whole[key], kinds, strict=True) if own == kind]
                for key in ("params", "param_names")
                if key in whole
            }
            if members["params"]:
                self.param_groups.append(settings | members | {"use_muon": kind != "other", "flatten": kind != "stack"})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        skip = getattr(self, "found_inf", None)
        for group in self.param_groups:
            weights = with_gradients(self, group)
            if not weights:
                continue
            if not group["use_muon"]:
                adamw_step(self, weights, weights, group)
                continue
            rate = group["lr"] if skip is None else group["lr"] * (1 - skip)
            if group["weight_decay"]:
                torch._foreach_mul_(weights, 1 - rate * group["weight_decay"])
            for batch in _batches(weights):
                updates = [full_tensor(_momentum(weight, self.state[weight], group, skip)) for weight in batch]
                form = group["adjust_lr_fn"], group["bf16"]
                if group["flatten"]:
                    directions = muon_directions(updates, *form)
                else:
                    directions = [muon_direction(update, *form, flatten=False) for update in updates]
                for weight, direction in zip(batch, directions, strict=True):
                    _descend(weight, placed_like(direction, weight), rate)
        return loss


def _batches(weights: list[Tensor]) -> Iterator[list[Tensor]]:
    """On a CPU, small matrices of one size go together: each alone costs more in calls than in arithmetic."""
    alike = defaultdict(list)
    for weight in weights:
        alike[sides(weight), weight.dtype, weight.device].append(weight)
    for same in alike.values():
        size = max(1, _MOST_IN_A_BATCH // same[0].numel()) if same[0].is_cpu else 1
        yield from (same[start : start + size] for start in range(0, len(same), size))


def _momentum(weight: Any, state: dict[str, Any], group: dict[str, Any], skip: Tensor | None) -> Tensor:
    """Move the gradient's mean, and return what is to be orthogonalised."""
    if not state:
        state["momentum_buffer"] = torch.zeros_like(weight)
    grad = weight.grad
    if skip is not None:  # a step towards the mean leaves it where it is
        grad = torch.where(skip.bool(), state["momentum_buffer"], grad)
    mean = state["momentum_buffer"].lerp_(grad, 1 - group["momentum"])
    return grad.lerp(mean, group["momentum"]) if group["nesterov"] else mean


def _descend(weight: Tensor, direction: Tensor, rate: Tensor | float) -> None:
    if isinstance(rate, Tensor):
        weight.addcmul_(direction, rate, value=-1)
    else:
        weight.add_(direction, alpha=-rate)


def _is_matrix(weight: Tensor) -> bool:
    """A vector with further axes of length 1 is none, and neither is a ViT's class token or table of positions."""
    return weight.ndim > 1 and 1 < len(weight) < weight.numel() and not weight.is_complex()


def _has_three_axes(weight: Tensor) -> bool:
    return weight.ndim == 3 and min(weight.shape) > 1


def _kind(weight: Tensor, group: dict[str, Any]) -> Literal["matrix", "stack", "other"]:
    if not (group.get("use_muon", True) and _is_matrix(weight)):
        return "other"
    flatten = weight.shape[-1] <= _LONGEST_KERNEL if group["flatten"] is None else group["flatten"]
    return "stack" if _has_three_axes(weight) and not flatten else "matrix"


def _groups_of(
    model: nn.Module, head: Sequence[str] | None, embedding_lr: float | None, flatten: bool | None
) -> list[dict[str, Any]]:
    def owned_by(*kinds: type[nn.Module]) -> set[Tensor]:
        return {weight for layer in model.modules() if isinstance(layer, kinds) for weight in layer.parameters()}

    embeddings = owned_by(nn.Embedding, nn.EmbeddingBag)
    norms = owned_by(nn.LayerNorm, nn.RMSNorm)  # whose gains may have several axes
    heads = _last_matrix(model, norms) if head is None else _matching(model, [head] if isinstance(head, str) else head)
    rate = {} if embedding_lr is None else {"lr": embedding_lr}
    kernels = owned_by(nn.Conv1d, nn.ConvTranspose1d)
    hidden: dict[str, Any] = {"params": [], "flatten": True}
    stacks: dict[str, Any] = {"params": [], "flatten": False}
    tables: dict[str, Any] = {"params": [], "use_muon": False, **rate}
    rest: dict[str, Any] = {"params": [], "use_muon": False}
    for weight in model.parameters():
        if weight in heads or weight in norms or not (weight in embeddings or _is_matrix(weight)):
            rest["params"].append(weight)
        elif _has_three_axes(weight) and not (weight in kernels if flatten is None else flatten):
            stacks["params"].append(weight)
        else:
            (tables if weight in embeddings else hidden)["params"].append(weight)
    return [group for group in (hidden, stacks, tables, rest) if group["params"]]


def _last_matrix(model: nn.Module, norms: set[Tensor]) -> set[Tensor]:
    """In the order in which the layers were defined. A head with one output counts, although it is a single row."""
    tensors = [
        weight
        for _, layer in model.named_modules(remove_duplicate=False)
        if not isinstance(layer, nn.Embedding | nn.EmbeddingBag)
        for weight in layer.parameters(recurse=False)
        if weight.ndim > 1 and weight not in norms
    ]
    return set(tensors[-1:])


def _matching(model: nn.Module, patterns: Sequence[str]) -> set[Tensor]:
    return matching(dict(model.named_parameters(remove_duplicate=False)), patterns, "Muon's head")
