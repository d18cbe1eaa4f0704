"""Parity of a real engine, which is only observed as it trains, against a reference made of torch's own parts.

Correct low precision drifts until a fault could hide in the drift. So at every step the reference starts from the
engine's weights, and the reference optimizer is given the engine's gradient: each stage answers for itself.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.core.batch import Batch
from lockstep.core.errors import UserError
from lockstep.core.trees import select, under
from lockstep.engines.engine import ABSENT, MODEL_STATE
from lockstep.modules.modes import frozen_modules, start_training
from lockstep.modules.noise import silence
from lockstep.modules.tensors import named_tensors, preserved
from lockstep.optim.groups import MakeOptimizer
from lockstep.optim.scheduled import ScheduledOptimizer
from lockstep.parity.draws import about_silenced, cannot_share, drawing_alike
from lockstep.parity.findings import Finding, Report, Tolerances, nothing_quantized, report, tolerances_of
from lockstep.parity.matmuls import matmul_findings
from lockstep.parity.reference import MicroBatch, PlainRecipe, Reference, Step, micro_batches
from lockstep.parity.traces import (
    RoundingNoise,
    Trace,
    buffer_differences,
    changed,
    differences,
    gradient_differences,
    output_differences,
    uncut_differences,
    update_differences,
    zero_in_theory,
)
from lockstep.precision.policy import Precision
from lockstep.replicas.layout import Layout, is_sharded, shards_of
from lockstep.training.assembly import Training

_WARM_UP = 4  # updates in which delayed FP8 scales find the sizes of their tensors
_MOST_SKIPPED = 60  # enough for a loss scale to fall from 2 ** 24 to 1


def check_training(
    training: Training,
    tolerances: Tolerances | None = None,
    steps: int = 5,
    optimizer: MakeOptimizer | None = None,
    notes: Sequence[str] = (),
) -> Report:
    """Check one job that was assembled with `capture`. `optimizer` replaces the job's own in the reference.

    The passes that warm delayed scales may be far from fp32's, and are compared only with the plain recipe.
    """
    members = training.members
    network = training.execution.network
    tolerances = tolerances or usual_tolerances(training)
    warm_up = _WARM_UP if members.precision.delayed else 0
    notes = [
        *about_silenced(members.quiet),
        *notes,
        *_what_is_left_out(network.precision, _runs_plainly(training), warm_up),
    ]
    checks = [_MemberCheck(training, member, tolerances, optimizer) for member in range(members.setup.size)]
    findings = list(matmul_findings(network)) if network.layers and not network.precision.vendor else []
    if training.coverage and not training.coverage.share:
        findings.append(nothing_quantized())

    def state() -> dict[str, Tensor]:
        return {path: tensor.to("cpu", copy=True) for path, tensor in training.engine.state().items()}

    whole_batches = training.loader.of_members(range(len(checks)))
    updates = skipped = torch.zeros(len(checks))
    step = 0
    with drawing_alike():
        while updates.min() < warm_up + steps and step < warm_up + steps + _MOST_SKIPPED:
            step += 1
            own, whole = training.loader.batch(step), whole_batches.batch(step)
            before = state()
            metrics = {key: value.cpu() for key, value in training.engine.step(own, step, observe=True).items()}
            after = state()
            dead = training.engine.diverged_at().cpu() > 0
            skipped_before, skipped = skipped, metrics.get("train/skipped_steps", skipped)
            applied = (skipped == skipped_before) & ~dead
            updates = updates + applied
            for member in (dead | (applied & (updates <= warm_up + steps))).nonzero().flatten().tolist():
                absent = {key for key, flags in under(ABSENT, metrics).items() if flags[member]}
                own_metrics = {key: values[member] for key, values in metrics.items() if key not in absent}
                seen = _Seen(step, own_metrics, select(before, member), select(after, member))
                is_warm = bool(dead[member] or updates[member] > warm_up)
                found, moved = checks[member].passes(seen, own, whole, is_warm)
                findings += found
                if applied[member]:
                    findings += checks[member].buffers(seen, moved) if is_warm else []
                    findings += checks[member].updates(seen, moved, done=int(updates[member]) - 1)
            if dead.any():
                break

    if updates.min() < warm_up + steps and all(finding.passed for finding in findings):  # the reference fails too
        findings.append(Finding("loss", "loss", step, math.inf, math.inf, tolerances.output))
    if skipped.any():
        notes.append(f"The loss scale skipped {int(skipped.max())} steps, which are not compared.")
    if any(check.cuts_batch_statistics for check in checks):
        notes.append("BatchNorm sees a micro-batch at a time on both sides, so this is not the uncut training.")
    if not any(finding.kind == "output" for finding in findings):
        notes.append("There are no layer outputs to compare.")
    for check in checks:
        findings += check.noise.scale_findings(tolerances)
    result = report((finding for found in training.batch_world.gather(findings) for finding in found), steps, notes)
    layers = checks[0].noise.by_layer({name: layer.weight_name for name, layer in network.layers.items()})
    return replace(result, layers=tuple(layers), coverage=training.coverage)


def usual_tolerances(training: Training) -> Tolerances:
    """Triple the gradients' tolerance, whose noise has a long tail, where the plain recipe is the sharp check."""
    tolerances = tolerances_of(training.members.precision)
    return tolerances._replace(gradient=3 * tolerances.gradient) if _runs_plainly(training) else tolerances


def _runs_plainly(training: Training) -> bool:
    precision = training.members.precision
    return bool(precision.recipe) and not (precision.level or precision.vendor or training.members.setup.layout)


def _what_is_left_out(precision: Precision, runs_plainly: bool, warm_up: int) -> list[str]:
    notes = []
    if precision.recipe and not runs_plainly:
        notes.append(
            "A storage level, a layout or a vendor's back end is compared only with fp32, and not with the same recipe "
            "run plainly, so a fault that is smaller than the rounding noise can hide."
        )
    if warm_up:
        compared = "are compared only with the same recipe run plainly" if runs_plainly else "are not compared"
        notes.append(f"The passes of the first {warm_up} updates warm the delayed scales, and {compared}.")
    return notes


class _Seen(NamedTuple):
    """One member's rows of what the engine has shown of a step, and of its state on either side of it."""

    step: int
    metrics: dict[str, Tensor]
    before: dict[str, Tensor]
    after: dict[str, Tensor]


class _MemberCheck:
    """Each member has its own reference, since a constructor may draw constants that no `state_dict` holds."""

    def __init__(
        self, training: Training, member: int, tolerances: Tolerances, optimizer: MakeOptimizer | None
    ) -> None:
        self._members = members = training.members
        self._member = member
        self._tolerances = tolerances
        self._world = training.batch_world
        self._layout = layout = members.setup.layout
        models = members.models
        make = optimizer or models.job(member).optimizer
        self._optimizers = [
            ScheduledOptimizer(models.create(member, r), make) for r in range(layout.replicas if layout else 1)
        ]
        if self._optimizers[0].needs_closure:
            raise UserError(
                "Parity follows one gradient a step, and this optimizer asks for several. Check it with SGD."
            )

        model = members.prepared(member).cpu()
        start_training(model, frozen_modules(model))
        self._reference = Reference(
            model, models.signature(model), training.task, models.seed(member), layout, members.quiet
        )
        self._noisy = members.noisy(model)
        with preserved(model, parameters=True):
            silence(model, self._noisy)
            self._always_noisy = members.noisy(model) if self._noisy else []
        if self._always_noisy and members.quiet:
            raise cannot_share(
                self._always_noisy, "Check this model on the CPU, without a layout or a vendor's back end."
            )
        precision = training.execution.network.precision
        self._recipe = PlainRecipe(members, precision, member) if _runs_plainly(training) else None
        self.noise = RoundingNoise()
        self.cuts_batch_statistics = False

    def _replicas(
        self, state: dict[str, Tensor], parts: Sequence[str] = ("weights/", "buffers/")
    ) -> list[dict[str, Tensor]]:
        """Some parts of the state for each replica, by the plain model's names and in its types."""
        tensors = {}
        for part in parts:
            for path, values in under(part, state).items():
                name, _, leaf = path.partition("/")
                if leaf == "data":
                    inverse_scale = state[f"{part}{name}/step"]
                    trailing = [1] * (values.ndim - inverse_scale.ndim)
                    tensors[name] = values.float() * inverse_scale.view(*inverse_scale.shape, *trailing)
                elif not leaf:
                    tensors[name] = values
        return [self._of_replica(tensors, replica) for replica in range(len(self._optimizers))]

    def _of_replica(self, tensors: dict[str, Tensor], replica: int) -> dict[str, Tensor]:
        """Take one replica's view of tensors that have a row for each replica, a row for each shard, or neither."""
        layout = self._layout
        axes = {name: tensor.ndim for name, tensor in named_tensors(self._reference.model).items()}

        def row(name: str, tensor: Tensor) -> Tensor:
            if layout is None or tensor.ndim == axes.get(name, tensor.ndim):
                return tensor
            return tensor[replica if len(tensor) == layout.replicas else shards_of(layout, name)[replica]]

        return {name: row(name, tensor) for name, tensor in tensors.items()}

    def _starts(self, state: dict[str, Tensor]) -> list[dict[str, Tensor]]:
        """The model's whole state on each replica or rank."""
        tensors = self._replicas(state)
        extras = (
            list(state.get(MODEL_STATE, [None] * len(tensors)))
            if self._layout
            else self._world.gather(state.get(MODEL_STATE))
        )
        return [own if extra is None else own | {MODEL_STATE: extra} for own, extra in zip(cycle(tensors), extras)]

    def passes(
        self, seen: _Seen, own: Batch, whole: Batch, is_warm: bool
    ) -> tuple[list[Finding], Mapping[str, Tensor]]:
        """Compare the passes on this rank's `own` part of a `whole` batch. Also return what the reference's moved."""
        step, metrics, state, _ = seen
        reference, layout, tolerances = self._reference, self._layout, self._tolerances
        inputs, targets = whole.member(self._member)
        parts = micro_batches(len(targets), layout, self._members.settings.micro_batch, self._world)
        self.cuts_batch_statistics |= len(parts) > 1 and reference.has_batch_statistics

        outputs = {
            key if layout else f"{rank}.{key}": output
            for rank, of_rank in enumerate(self._world.gather(under("output/", metrics)))
            for key, output in of_rank.items()
        }
        actual = Trace(metrics["train/loss"], outputs, under("gradient/", metrics))
        given = Step(step, self._starts(state), inputs, targets, parts)
        guided = expected = reference.trace(given)
        vanishing = zero_in_theory(expected, partial(reference.in_fp64, given))
        findings: list[Finding] = []
        if is_warm:
            guided = reference.trace(given, outputs) if outputs else expected
            if tolerances.roundoff:
                guided = guided._replace(scrambled=replace(reference, scrambles=True).trace(given).gradients)
            findings += differences(step, actual, expected, guided, vanishing, tolerances)
            self.noise.add(step, actual, guided, vanishing)
        if self._recipe:
            on_this_rank = actual._replace(outputs=under("output/", metrics))
            plain = self._recipe.trace(step, state, own, on_this_rank.outputs)
            findings += output_differences(step, on_this_rank, plain, tolerances.recipe_output, "recipe")
            findings += gradient_differences(step, actual, plain, vanishing, tolerances.recipe_gradient, "recipe")

        is_only_cut = not reference.has_batch_statistics and (not layout or _only_splits_the_batch(layout))
        if len(parts) > 1 and is_only_cut and not self._always_noisy:
            quiet = replace(reference, quiet=self._noisy)  # since the parts of a batch draw other noise than the whole
            cut = expected if quiet.quiet == reference.quiet else quiet.trace(given)
            uncut = replace(quiet, layout=None).trace(given._replace(parts=[MicroBatch(0, 0, slice(None))]))
            findings += uncut_differences(step, cut, uncut, tolerances)
        return findings, guided.moved

    def buffers(self, seen: _Seen, moved: Mapping[str, Tensor]) -> Iterator[Finding]:
        """Compare what the passes have changed on either side, beside the weights that are trained."""
        start, end = (self._replicas(state, ["buffers/"])[0] for state in (seen.before, seen.after))
        trained = under("gradient/", seen.metrics) | self._replicas(seen.before, ["weights/"])[0]
        names = [name for name in dict(moved) | changed(start, end) if name not in trained]
        if self._world.rank:  # the ranks average only their floats
            names = [name for name in names if name not in end or end[name].is_floating_point()]
        return buffer_differences(seen.step, names, start, end, start | dict(moved), self._tolerances.output)

    def updates(self, seen: _Seen, moved: Mapping[str, Tensor], done: int) -> Iterator[Finding]:
        """Compare the update that follows `done` others with a plain optimizer's, from the engine's gradients."""
        step, metrics, before, after = seen
        clip_norm, warmup_steps = self._members.limits(self._member)
        gradients = under("gradient/", metrics)
        norm = torch.nn.utils.get_total_norm([grad.abs().double() for grad in gradients.values()]).item()
        factor = min(1.0, clip_norm / (norm + 1e-6)) if clip_norm else 1.0
        names = list(self._replicas(before, ["weights/"])[0])
        spacing = {name: 2.0**-10 if f"weights/{name}/data" in before else 2.0**-22 for name in names}
        # Moments that a storage level has rounded drift as the weights do, so those restart too.
        rounded = {
            key: self._replicas(before, [f"moments/{key}/"])
            for key in ("exp_avg", "exp_avg_sq")
            if any(path.endswith("/data") for path in under(f"moments/{key}/", before))
        }
        starts, ends = self._replicas(before), self._replicas(after)

        for replica, scheduled in enumerate(self._optimizers):
            start = starts[replica] | dict(moved)  # a forward pass may constrain its weights
            weights = {name: scheduled.parameters[name] for name in names}
            grads = self._of_replica(gradients, replica)
            for name, weight in weights.items():
                weight.detach().copy_(start[name])
                weight.grad = torch.empty_like(weight).copy_(grads[name] * factor) if name in grads else None
                for key in rounded.keys() & scheduled.optimizer.state.get(weight, {}).keys():
                    scheduled.optimizer.state[weight][key].copy_(rounded[key][replica][name])
            for group in scheduled.optimizer.param_groups:
                own_rate = group.setdefault("own_lr", group.get("lr"))
                group["lr"] = own_rate and own_rate * self._members.settings.schedule.at(done, warmup_steps)
            scheduled.optimizer.step()
            yield from update_differences(step, start, ends[replica], weights, spacing, self._tolerances.update)


def _only_splits_the_batch(layout: Layout) -> bool:
    return layout.reduction == "mean" and not any(is_sharded(layout, name) for name in layout.weights)
