"""Parity of a real engine, which is only observed as it trains.

Correct low precision drifts until a fault could hide in the drift. So at every step the reference starts from the
engine's weights, and the reference optimizer is given the engine's gradient: each stage answers for itself.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from lockstep.core.batch import Batch
from lockstep.core.trees import select, under
from lockstep.core.world import World
from lockstep.engines.engine import MODEL_STATE, Engine
from lockstep.engines.members import ABSENT
from lockstep.optim.scheduled import ScheduledOptimizer
from lockstep.parity.findings import Finding, Report, report
from lockstep.parity.noise import RoundingNoise
from lockstep.parity.recipe import PlainRecipe, recipe_differences
from lockstep.parity.reference import MicroBatch, Reference, Step, micro_batches_by_rank, micro_batches_by_replica
from lockstep.parity.tolerances import Tolerances
from lockstep.parity.traces import (
    Trace,
    buffer_differences,
    changed,
    differences,
    uncut_differences,
    update_differences,
    zero_in_theory,
)
from lockstep.replicas.layout import Layout, is_sharded, shards_of

_MOST_SKIPPED = 60  # enough for a loss scale to fall from 2 ** 24 to 1


@dataclass
class EngineCheck:
    """Steps an engine, and compares each step's outputs, gradients, buffers and update with the references'."""

    engine: Engine
    references: Sequence[Reference]  # for each member
    optimizer: Callable[[int, int], ScheduledOptimizer]  # a new one, on a new model, for a member and a replica
    rate_factor: Callable[[int], float]  # the schedule, by the number of updates before
    clip_norm: float | None
    micro_batch: int
    tolerances: Tolerances
    world: World
    recipes: Sequence[PlainRecipe] = ()  # for each member, if the engine's recipe can be run plainly
    converted: Mapping[str, str] = field(default_factory=dict)  # the weight of each converted layer
    noisy: Sequence[str] | None = ()  # the modules that draw random numbers; None if they cannot be silenced
    _noise: dict[int, RoundingNoise] = field(default_factory=lambda: defaultdict(RoundingNoise))
    _optimizers: dict[tuple[int, int], ScheduledOptimizer] = field(default_factory=dict)
    _cuts_batch_statistics: bool = False

    def run(
        self,
        batches: Callable[[int], tuple[Batch, Batch]],
        steps: int,
        warm_up: int,
        notes: list[str],
        earlier: Iterable[Finding] = (),
    ) -> Report:
        """`batches` gives a step's batch as the engine takes it, and whole.

        The passes of the first `warm_up` updates may be far from fp32's, and are compared only with the plain recipe.
        `earlier` findings go into the report too.
        """
        findings = list(earlier)
        updates = skipped = torch.zeros(())
        step = 0
        while updates.min() < warm_up + steps and step < warm_up + steps + _MOST_SKIPPED:
            step += 1
            own, whole = batches(step)
            before = self._state()
            metrics = {key: value.cpu() for key, value in self.engine.step(own, step, observe=True).items()}
            after = self._state()
            dead = self.engine.diverged_at().cpu() > 0
            now_skipped = metrics.get("train/skipped_steps", torch.zeros(len(dead)))
            applied = (now_skipped == skipped) & ~dead
            skipped = now_skipped
            updates = updates + applied
            for member in range(len(dead)):
                judged = bool(dead[member] or (applied[member] and updates[member] <= warm_up + steps))
                absent = {key for key, flags in under(ABSENT, metrics).items() if flags[member]}
                own_metrics = {key: values[member] for key, values in metrics.items() if key not in absent}
                if not judged:
                    continue
                is_warm = bool(dead[member] or updates[member] > warm_up)
                found, moved = self._passes(step, member, own_metrics, before, own, whole, is_warm)
                findings += found
                if applied[member]:
                    findings += self._buffers(step, member, own_metrics, before, after, moved) if is_warm else []
                    findings += self._updates(step, int(updates[member]) - 1, member, own_metrics, before, after, moved)
            if dead.any():
                break
        if updates.min() < warm_up + steps and all(finding.passed for finding in findings):  # the reference fails too
            findings.append(Finding("loss", "loss", step, math.inf, math.inf, self.tolerances.output))
        if skipped.any():
            notes = [*notes, f"The loss scale skipped {int(skipped.max())} steps, which are not compared."]
        if self._cuts_batch_statistics:
            notes = [*notes, "BatchNorm sees a micro-batch at a time on both sides, so this is not the uncut training."]
        if not any(finding.kind == "output" for finding in findings):
            notes = [*notes, "There are no layer outputs to compare."]
        for noise in self._noise.values():
            findings += noise.scale_findings(self.tolerances)
        result = report((finding for found in self.world.gather(findings) for finding in found), steps, notes)
        return replace(result, layers=tuple(self._noise[0].by_layer(self.converted)))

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
                    inverse_scale = state[f"{part}{name}/step"][member]
                    trailing = [1] * (values.ndim - 1 - inverse_scale.ndim)
                    tensors[name] = values[member].float() * inverse_scale.view(*inverse_scale.shape, *trailing)
                elif not leaf:
                    tensors[name] = values[member]
        layout = self.references[0].layout
        return [self._of_replica(tensors, replica) for replica in range(layout.replicas if layout else 1)]

    def _of_replica(self, tensors: dict[str, Tensor], replica: int) -> dict[str, Tensor]:
        """Take one replica's view of tensors that have a row for each replica, a row for each shard, or neither."""
        layout = self.references[0].layout
        model = self.references[0].model
        axes = {name: tensor.ndim for name, tensor in (*model.named_parameters(), *model.named_buffers())}

        def row(name: str, tensor: Tensor) -> Tensor:
            if layout is None or tensor.ndim == axes.get(name, tensor.ndim):
                return tensor
            return tensor[replica if len(tensor) == layout.replicas else shards_of(layout, name)[replica]]

        return {name: row(name, tensor) for name, tensor in tensors.items()}

    def _passes(
        self,
        step: int,
        member: int,
        metrics: dict[str, Tensor],
        state: dict[str, Tensor],
        own_batch: Batch,
        whole_batch: Batch,
        is_warm: bool,
    ) -> tuple[list[Finding], Mapping[str, Tensor]]:
        """Compare one member's passes with the reference's, from the same state. Also return what those moved."""
        reference = self.references[member]
        inputs, targets = whole_batch.member(member)
        layout = reference.layout
        parts: list[MicroBatch] = list(
            micro_batches_by_replica(len(targets), layout)
            if layout
            else micro_batches_by_rank(len(targets), self.micro_batch, self.world)
        )
        self._cuts_batch_statistics |= len(parts) > 1 and reference.has_batch_statistics
        outputs = {
            key if layout else f"{rank}.{key}": output
            for rank, own in enumerate(self.world.gather(under("output/", metrics)))
            for key, output in own.items()
        }
        actual = Trace(metrics["train/loss"], outputs, under("gradient/", metrics))
        given = Step(step, self._starts(state, member), inputs, targets, parts)
        guided = expected = reference.trace(given)
        vanishing = zero_in_theory(expected, partial(reference.in_fp64, given))
        findings: list[Finding] = []
        if is_warm:
            guided = reference.trace(given, outputs) if outputs else expected
            if self.tolerances.roundoff:
                guided = guided._replace(scrambled=replace(reference, scrambles=True).trace(given).gradients)
            findings += differences(step, actual, expected, guided, vanishing, self.tolerances)
            self._noise[member].add(step, actual, guided, vanishing)
        if self.recipes:
            on_this_rank = actual._replace(outputs=under("output/", metrics))
            plain = self.recipes[member].trace(step, select(state, member), own_batch, on_this_rank.outputs)
            findings += recipe_differences(step, on_this_rank, plain, vanishing, self.tolerances)
        is_only_cut = not reference.has_batch_statistics and (not layout or _only_splits_the_batch(layout))
        if len(parts) > 1 and is_only_cut and self.noisy is not None:
            quiet = replace(reference, quiet=self.noisy)  # since the parts of a batch draw other noise than the whole
            cut = expected if quiet.quiet == reference.quiet else quiet.trace(given)
            uncut = replace(quiet, layout=None).trace(given._replace(parts=[MicroBatch(0, 0, slice(None))]))
            findings += uncut_differences(step, cut, uncut, self.tolerances)
        return findings, guided.moved

    def _starts(self, state: dict[str, Tensor], member: int) -> list[dict[str, Tensor]]:
        """The model's whole state on each replica or rank."""
        tensors = self._replicas(state, member)
        extra = state[MODEL_STATE][member] if MODEL_STATE in state else None
        if self.references[member].layout:
            extras = [None] * len(tensors) if extra is None else list(extra)
        else:
            extras = self.world.gather(extra)
        return [own if extra is None else own | {MODEL_STATE: extra} for own, extra in zip(cycle(tensors), extras)]

    def _buffers(
        self,
        step: int,
        member: int,
        metrics: dict[str, Tensor],
        before: dict[str, Tensor],
        after: dict[str, Tensor],
        moved: Mapping[str, Tensor],
    ) -> Iterator[Finding]:
        """Compare what the passes have changed on either side, beside the weights that are trained."""
        start, end = (self._replicas(state, member, ("buffers/",))[0] for state in (before, after))
        trained = under("gradient/", metrics) | self._replicas(before, member, ("weights/",))[0]
        names = [name for name in dict(moved) | changed(start, end) if name not in trained]
        if self.world.rank:  # the ranks average only their floats
            names = [name for name in names if name not in end or end[name].is_floating_point()]
        return buffer_differences(step, names, start, end, start | dict(moved), self.tolerances.output)

    def _updates(
        self,
        step: int,
        done: int,
        member: int,
        metrics: dict[str, Tensor],
        before: dict[str, Tensor],
        after: dict[str, Tensor],
        moved: Mapping[str, Tensor],
    ) -> Iterator[Finding]:
        """Compare one member's update with that of a plain optimizer, which is given the engine's gradients."""
        gradients = under("gradient/", metrics)
        norm = torch.nn.utils.get_total_norm([grad.abs().double() for grad in gradients.values()]).item()
        factor = min(1.0, self.clip_norm / (norm + 1e-6)) if self.clip_norm else 1.0
        names = list(self._replicas(before, member, ("weights/",))[0])
        spacing = {name: 2.0**-10 if f"weights/{name}/data" in before else 2.0**-22 for name in names}
        # Moments that a storage level has rounded drift as the weights do, so those restart too.
        rounded = {
            key: self._replicas(before, member, (f"moments/{key}/",))
            for key in ("exp_avg", "exp_avg_sq")
            if any(path.endswith("/data") for path in under(f"moments/{key}/", before))
        }
        ends = self._replicas(after, member)
        for replica, tensors in enumerate(self._replicas(before, member)):
            start = tensors | dict(moved)  # a forward pass may constrain its weights
            if (member, replica) not in self._optimizers:
                self._optimizers[member, replica] = self.optimizer(member, replica)
            scheduled = self._optimizers[member, replica]
            weights = {name: scheduled.parameters[name] for name in names}
            grads = self._of_replica(gradients, replica)
            for name, weight in weights.items():
                weight.detach().copy_(start[name])
                weight.grad = torch.empty_like(weight).copy_(grads[name] * factor) if name in grads else None
                for key in rounded.keys() & scheduled.optimizer.state.get(weight, {}).keys():
                    scheduled.optimizer.state[weight][key].copy_(rounded[key][replica][name])
            for group in scheduled.optimizer.param_groups:
                own_rate = group.setdefault("own_lr", group.get("lr"))
                group["lr"] = own_rate and own_rate * self.rate_factor(done)
            scheduled.optimizer.step()
            yield from update_differences(step, start, ends[replica], weights, spacing, self.tolerances.update)


def _only_splits_the_batch(layout: Layout) -> bool:
    return layout.reduction == "mean" and not any(is_sharded(layout, name) for name in layout.weights)
