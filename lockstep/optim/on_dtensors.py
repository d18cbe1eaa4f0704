"""A torch optimizer on FSDP2's DTensors. It sees whole tensors, and each rank keeps its own piece of their state."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lockstep.core.errors import UserError
from lockstep.core.pieces import full_tensor, is_dtensor, slice_of
from lockstep.core.serialization import deserialize, serialize
from lockstep.core.trees import tree_map
from lockstep.optim.rules import SgdRule
from lockstep.optim.scheduled import OPTIMIZER_STATE, MakeOptimizer, MakeScheduler, ScheduledOptimizer


class _CompleteReductions(TorchFunctionMode):
    """A DTensor's norm or sum is at first only this rank's term, and `item()` would give that without a word."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__ and is_dtensor(args[0]):  # type: ignore[attr-defined]
            raise TypeError("it assigns to `.data`, which FSDP2 would not notice.")
        result = func(*args, **kwargs or {})
        return type(result)(map(_completed, result)) if type(result) in (list, tuple) else _completed(result)


def _completed(value: Any) -> Any:
    from torch.distributed.tensor import Replicate

    is_partial = is_dtensor(value) and any(placement.is_partial() for placement in value.placements)
    return value.redistribute(placements=[Replicate()]) if is_partial else value


class DTensorOptimizer(ScheduledOptimizer):
    def __init__(
        self, model: nn.Module, make: MakeOptimizer, scheduler: MakeScheduler | None, starts: Mapping[str, int]
    ) -> None:
        """`starts` says where in each flattened parameter this rank's piece begins. DTensors have no fused SGD."""
        super().__init__(model, make, scheduler)
        self._starts = starts
        self.work_in_place(fuses=not any(isinstance(group.rule, SgdRule) for group in self.groups or ()))

    def step(self, *arguments: Any) -> None:
        kind = type(self.optimizer).__name__
        try:
            with self._as_whole_tensors():
                super().step(*arguments)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, AssertionError, TypeError) as error:
            raise UserError(f"{kind} fails on FSDP2's DTensors: {error}\nUse engine=ddp.") from error

    @contextmanager
    def _as_whole_tensors(self) -> Iterator[None]:
        """Make an unknown optimizer's reductions span all ranks. Those with rules need no help."""
        from torch.distributed.tensor.experimental import implicit_replication

        with implicit_replication(), _CompleteReductions() if self.groups is None else nullcontext():
            yield

    @torch.no_grad()
    def evaluation_weights(self) -> dict[str, Tensor]:
        """This rank's shards of the weights to score and save."""
        if not self._has_modes:
            return {}
        pieces = {name: _piece(weight) for name, weight in self.parameters.items() if weight.requires_grad}
        trained = tree_map(torch.clone, pieces)
        with self._as_whole_tensors():
            self.optimizer.eval()
            scored = tree_map(torch.clone, pieces)
            self.optimizer.train()
        tree_map(Tensor.copy_, pieces, trained)
        return scored

    def state(self) -> dict[str, Tensor]:
        """Each entry under `moments/` is this rank's flat piece. All others are whole."""
        if self.groups is not None:
            return {name: _piece(tensor) if is_dtensor(tensor) else tensor for name, tensor in super().state().items()}
        moments: dict[str, Tensor] = {}
        stored = self._state_dict()
        rest = stored["state_dict"]["state"] = dict(stored["state_dict"]["state"])
        for number, name in self._numbered(stored).items():
            own = rest.get(number, {})
            divided = [key for key, value in own.items() if _is_cut_like(value, self.parameters[name])]
            moments |= {f"moments/{key}/{name}": _piece(own[key]) for key in divided}
            if divided:
                rest[number] = {key: value for key, value in own.items() if key not in divided}
        return moments | {OPTIMIZER_STATE: serialize(tree_map(full_tensor, stored))}

    def load(self, state: Mapping[str, Tensor]) -> None:
        """Each entry under `moments/` is this rank's piece."""
        moments = {path: tensor for path, tensor in state.items() if path.startswith("moments/")}
        own = {**state, **{path: self._placed(piece, path.split("/", 2)[2]) for path, piece in moments.items()}}
        if self.groups is not None:
            super().load(own)
            return
        stored = deserialize(own[OPTIMIZER_STATE])
        for number, name in self._numbered(stored).items():
            entries = stored["state_dict"]["state"].get(number, {})
            entries.update({key: self._as_dtensors(value, name) for key, value in entries.items()})
        self._load_state_dict(self._with_moments(stored, own))

    def _as_dtensors(self, entry: Any, name: str) -> Any:
        """Of a weight's serialized state, cut what has the weight's shape, and replicate all else but numbers."""
        from torch.distributed.tensor import DTensor

        weight: Any = self.parameters[name]

        def convert(value: Any) -> Any:
            if not (isinstance(value, Tensor) and value.ndim):
                return value
            if value.shape == weight.shape:
                return self._placed(slice_of(value, self._starts[name], _piece(weight).numel()), name)
            return DTensor.from_local(value.to(weight.device), weight.device_mesh)

        return tree_map(convert, entry)

    def _placed(self, piece: Tensor, name: str) -> Tensor:
        moment = torch.empty_like(self.parameters[name], dtype=piece.dtype)
        _piece(moment).copy_(piece)
        return moment


def _piece(tensor: Any) -> Tensor:
    return tensor.detach().to_local().view(-1)


def _is_cut_like(value: Any, weight: Any) -> bool:
    return is_dtensor(value) and value.shape == weight.shape and value.placements == weight.placements
