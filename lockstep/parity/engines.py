"""Parity of a real engine, which is only watched as it trains.

Correct low precision drifts until a fault could hide in the drift. So at every step the reference starts from the
engine's weights, and the reference optimizer is given the engine's gradient: each stage answers for itself.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lockstep.core.batch import Batch
from lockstep.core.world import World
from lockstep.engines.engine import Engine
from lockstep.optim.foreign import Create
from lockstep.parity.findings import Finding, Report, Tolerances, report
from lockstep.parity.reference import Piece, Reference, pieces_by_rank, pieces_by_replica
from lockstep.parity.traces import Trace, differences, under, update_differences
from lockstep.replicas.layout import shards_of

_MOST_SKIPPED = 60  # enough for a loss scale to fall from 2 ** 24 to 1


@dataclass
class EngineCheck:
    engine: Engine
    reference: Reference
    optimizer: Create
    clip_norm: float | None
    micro_batch: int
    tolerances: Tolerances
    world: World
    _optimizers: dict[tuple[int, int], tuple[dict[str, Tensor], torch.optim.Optimizer]] = field(default_factory=dict)

    def run(self, batches: Callable[[int], tuple[Batch, Batch]], steps: int, warm_up: int, notes: list[str]) -> Report:
        """`batches` gives a step's batch as the engine takes it, and whole. `warm_up` updates go unjudged."""
        findings: list[Finding] = []
        updates = skipped = torch.zeros(())
        step = 0
        while updates.min() < warm_up + steps and step < warm_up + steps + _MOST_SKIPPED:
            own, whole = batches(step := step + 1)
            before = self._state()
            seen = {key: value.cpu() for key, value in self.engine.step(own, step, observe=True).items()}
            after, dead = self._state(), self.engine.diverged_at().cpu() > 0
            now_skipped = seen.get("train/skipped_steps", torch.zeros(len(dead)))
            applied, skipped = (now_skipped == skipped) & ~dead, now_skipped
            updates = updates + applied
            for member in range(len(dead)):
                judged = bool(dead[member] or (applied[member] and warm_up < updates[member] <= warm_up + steps))
                seen_by = {key: values[member] for key, values in seen.items()}
                if judged:
                    samples = whole.of(slice(member, member + 1))
                    findings += self._passes(step, seen_by, self._replicas(before, member), samples)
                if applied[member]:
                    found = list(self._updates(step, member, seen_by, before, after))
                    findings += found if judged else []
            if dead.any():
                break
        if updates.min() < warm_up + steps and all(finding.passed for finding in findings):  # the reference fails too
            findings.append(Finding("loss", "loss", step, math.inf, math.inf, self.tolerances.output))
        if skipped.any():
            notes = [*notes, f"The loss scale skipped {int(skipped.max())} steps, which are not compared."]
        if not any(finding.kind == "output" for finding in findings):
            notes = [*notes, "There are no layer outputs to compare."]
        return report((finding for found in self.world.gather(findings) for finding in found), steps, notes)

    def _state(self) -> dict[str, Tensor]:
        return {path: tensor.to("cpu", copy=True) for path, tensor in self.engine.state().items()}

    def _replicas(
        self, state: dict[str, Tensor], member: int, parts: tuple[str, ...] = ("weights/", "buffers/")
    ) -> list[dict[str, Tensor]]:
        """Some parts of the state for each of a member's replicas, by the plain model's names and in its types."""
        tensors = {}
        for part in parts:
            for path, values in under(part, state).items():
                name, _, leaf = path.partition("/")
                if leaf == "data":
                    step = state[f"{part}{name}/step"][member]
                    tensors[name] = values[member].float() * step.view(
                        *step.shape, *[1] * (values.ndim - 1 - step.ndim)
                    )
                elif not leaf:
                    tensors[name] = values[member]
        layout = self.reference.layout
        return [self._of_replica(tensors, replica) for replica in range(layout.replicas if layout else 1)]

    def _of_replica(self, tensors: dict[str, Tensor], replica: int) -> dict[str, Tensor]:
        """Each tensor may have a row for every replica, a row for every shard, or be the same for all."""
        layout, model = self.reference.layout, self.reference.model
        axes = {name: tensor.ndim for name, tensor in (*model.named_parameters(), *model.named_buffers())}
        return {
            name: each
            if layout is None or each.ndim == axes[name]
            else each[replica if len(each) == layout.replicas else shards_of(layout, name)[replica]]
            for name, each in tensors.items()
        }

    def _passes(
        self, step: int, seen: dict[str, Tensor], tensors: list[dict[str, Tensor]], batch: tuple[Tensor, Tensor]
    ) -> Iterator[Finding]:
        inputs, targets = (each[0].cpu() for each in batch)
        layout = self.reference.layout
        pieces: list[Piece] = list(
            pieces_by_replica(len(inputs), layout)
            if layout
            else pieces_by_rank(len(inputs), self.micro_batch, self.world)
        )
        outputs = {
            key if layout else f"{rank}.{key}": output
            for rank, own in enumerate(self.world.gather(under("output/", seen)))
            for key, output in own.items()
        }
        actual = Trace(seen["train/loss"], outputs, under("gradient/", seen))
        given = (tensors, inputs, targets, pieces)
        return differences(
            step,
            actual,
            partial(self.reference.trace, *given),
            partial(self.reference.in_fp64, *given),
            self.tolerances,
        )

    def _updates(
        self, step: int, member: int, seen: dict[str, Tensor], before: dict[str, Tensor], after: dict[str, Tensor]
    ) -> Iterator[Finding]:
        gradients = under("gradient/", seen)
        norm = torch.nn.utils.get_total_norm([grad.double() for grad in gradients.values()]).item()
        factor = min(1.0, self.clip_norm / (norm + 1e-6)) if self.clip_norm else 1.0
        spacing = {name: 2.0**-10 if f"weights/{name}/data" in before else 2.0**-22 for name in gradients}
        # Moments that a storage level has rounded drift as the weights do, so those restart too.
        rounded = {
            key: self._replicas(before, member, (part,))
            for key, part in (("exp_avg", "moments/mean/"), ("exp_avg_sq", "moments/square/"))
            if any(path.endswith("/data") for path in under(part, before))
        }
        ends = self._replicas(after, member)
        for replica, start in enumerate(self._replicas(before, member)):
            if (member, replica) not in self._optimizers:
                fresh: dict[str, Any] = {name: torch.nn.Parameter(start[name].clone()) for name in gradients}
                self._optimizers[member, replica] = fresh, self.optimizer(list(fresh.values()))
            weights, optimizer = self._optimizers[member, replica]
            for name, grad in self._of_replica(gradients, replica).items():
                weights[name].detach().copy_(start[name])
                weights[name].grad = torch.empty_like(weights[name]).copy_(grad * factor)
                for key in rounded.keys() & optimizer.state[weights[name]].keys():
                    optimizer.state[weights[name]][key].copy_(rounded[key][replica][name])
            for group in optimizer.param_groups:
                group["lr"] = seen["train/lr"].item()
            optimizer.step()
            yield from update_differences(step, start, ends[replica], weights, spacing, self.tolerances.update)
