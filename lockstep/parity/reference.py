"""What an engine's step must compute, worked out by plain eager PyTorch: in fp32 on the CPU, and in its recipe."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lockstep.core.batch import Batch, Inputs, all_micro_batches, collated
from lockstep.core.containers import copied, map_tensors
from lockstep.core.containers import moved as on_device
from lockstep.core.torch_private import BatchNormBase
from lockstep.core.trees import select, tree_map, under
from lockstep.core.world import World
from lockstep.engines.engine import DELAYED_SCALES, MODEL_STATE, load_model_state
from lockstep.modules.activations import ActivationRecorder, hooked
from lockstep.modules.calling import Signature
from lockstep.modules.noise import StepSeeds, silence
from lockstep.modules.tensors import fit_buffers, named_tensors, preserved
from lockstep.native.build import REFERENCE
from lockstep.parity.traces import Trace, add_gradients, changed, gradients_in, gradients_of
from lockstep.precision.context import QuantizerInputs
from lockstep.precision.policy import Precision
from lockstep.precision.stochastic import pass_key, rounding_seed
from lockstep.replicas.layout import Layout, is_sharded, micro_batch, shards_of, slices_of
from lockstep.tasks.objective import OwnLoss
from lockstep.tasks.task import Task, reciprocal
from lockstep.training.members import MemberFactory
from lockstep.training.preflight.loss import in_parts

_HOST = torch.device("cpu")


class MicroBatch(NamedTuple):
    """Samples that go through the model together, and so share BatchNorm's statistics."""

    owner: int  # the rank or the replica
    number: int
    samples: slice


class Step(NamedTuple):
    """What a step starts from."""

    number: int
    states: Sequence[Mapping[str, Tensor]]  # of the model, for each rank or replica
    inputs: Inputs
    targets: Tensor
    parts: Sequence[MicroBatch]

    def by_owner(self) -> list[list[MicroBatch]]:
        owners = dict.fromkeys(part.owner for part in self.parts)
        return [[part for part in self.parts if part.owner == owner] for owner in owners]


def micro_batches(total: int, layout: Layout | None, most: int, world: World) -> list[MicroBatch]:
    """Those of a layout's replicas or, without one, those of the ranks, each of at `most` so many samples."""
    if layout is None:
        return [MicroBatch(*place, samples) for place, samples in all_micro_batches(total, most, world.size).items()]
    size = micro_batch(layout, total)
    slices = slices_of(layout)
    parts = []
    for index in range(layout.accumulate):
        for replica, own in enumerate(slices):
            start = (index * (max(slices) + 1) + own) * size
            parts.append(MicroBatch(replica, index, slice(start, start + size)))
    return parts


def _take_state(model: nn.Module, state: Mapping[str, Tensor], device: torch.device) -> None:
    """Give a model the weights, the buffers and the other state that an engine's model has."""
    own = named_tensors(model)
    weights = dict(model.named_parameters())
    resized = {name for name in state.keys() - weights if name not in own or own[name].shape != state[name].shape}
    fit_buffers(model, {name: state[name] for name in resized - {MODEL_STATE}}, device)
    for name, tensor in named_tensors(model).items():
        if name in state and state[name].shape == tensor.shape and not tensor.is_sparse:
            tensor.detach().copy_(state[name])
    load_model_state(model, state, device)


@dataclass(frozen=True)
class Reference:
    """One member as a plain fp32 model on the CPU, in training mode."""

    model: nn.Module  # as one replica has it; every trace replaces its state, and puts it back
    signature: Signature
    task: Task
    seed: int
    layout: Layout | None = None
    quiet: Sequence[str] = ()  # the modules whose noise is off
    scrambles: bool = False  # gives the gradient of each of the model's outputs a random sign
    in_doubles: bool = False

    @property
    def has_batch_statistics(self) -> bool:
        return any(isinstance(layer, BatchNormBase) and layer.training for layer in self.model.modules())

    def trace(self, step: Step, their_outputs: Mapping[str, Tensor] = {}) -> Trace:
        """Run the model on each micro-batch, and the loss on the whole batch."""
        if self.layout:
            return self._by_replica(self.layout, step, their_outputs)
        ranks = step.by_owner()
        outputs: list[list[tuple[Tensor, Tensor]]] = [[] for _ in ranks]  # each with its targets
        # One model plays every rank in turn, so each rank's gradient is taken with the others' outputs held fixed.
        for index, parts in list(enumerate(ranks))[1:]:
            with self._as_owner(step, parts[0].owner):
                outputs[index] = tree_map(
                    Tensor.detach, [self._forward(step, part, their_outputs, {}) for part in parts]
                )
        self.model.zero_grad()
        activations: dict[str, Tensor] = {}
        moved = []
        for index, parts in enumerate(ranks):
            with self._as_owner(step, parts[0].owner):
                outputs[index] = [self._forward(step, part, their_outputs, activations) for part in parts]
                loss, size = self._loss(*zip(*chain(*outputs), strict=True))
                add_gradients(loss)
                outputs[index] = tree_map(Tensor.detach, outputs[index])
                moved.append(changed(step.states[parts[0].owner], named_tensors(self.model)))
        return Trace(loss.detach(), activations, gradients_in(self.model), size, moved=_averaged(step, moved))

    def _loss(self, outputs: Sequence[Tensor], targets: Sequence[Tensor]) -> tuple[Tensor, float]:
        """With the size of its terms, if they may cancel."""
        if not isinstance(self.task, OwnLoss):
            return self.task.loss(torch.cat([*map(torch.atleast_1d, outputs)]), torch.cat([*targets])).mean(), 0.0
        return in_parts(self.task, outputs, targets), in_parts(self.task, [*map(abs, outputs)], targets).item()

    def _by_replica(self, layout: Layout, step: Step, their_outputs: Mapping[str, Tensor]) -> Trace:
        """Each replica has a loss of its own. A sharded weight's gradient has a row for each shard."""
        total = torch.zeros(())
        count = 0.0
        size = 0.0
        activations: dict[str, Tensor] = {}
        gradients: dict[str, Tensor] = {}
        moved = []
        for replica, parts in enumerate(step.by_owner()):
            with self._as_owner(step, replica):
                for part in parts:
                    outputs, labels = self._forward(step, part, their_outputs, activations)
                    loss = self.task.loss(outputs, labels)
                    total = total + loss.total.detach()
                    count += float(loss.counted)
                    if isinstance(self.task, OwnLoss):
                        size += self.task.loss(outputs.abs(), labels).total.item() / len(step.parts)
                    for name, grad in gradients_of(self.model, loss.total).items():
                        gradients[name] = gradients.get(name, 0) + _in_its_row(grad, layout, name, replica)
                moved.append(changed(step.states[replica], named_tensors(self.model)))
        factor = reciprocal(count) * (len(step.parts) if layout.reduction == "sum" else 1)
        gradients = {name: grad * factor for name, grad in gradients.items()}
        return Trace(total * reciprocal(count), activations, gradients, size, moved=_averaged(step, moved))

    @contextmanager
    def _as_owner(self, step: Step, owner: int) -> Iterator[None]:
        """Start as a rank or a replica starts the step, with its state and its random numbers."""
        with preserved(self.model, parameters=True):
            _take_state(self.model, step.states[owner], _HOST)
            silence(self.model, self.quiet)
            StepSeeds(self.seed, _HOST, owner).enter(step.number)
            yield

    def _forward(
        self, step: Step, part: MicroBatch, their_outputs: Mapping[str, Tensor], activations: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The outputs and the targets of a micro-batch. Adds the layers' outputs to `activations`."""
        inputs, targets = on_device(collated(*select((step.inputs, step.targets), part.samples)), _HOST)
        if self.in_doubles:
            inputs, targets = map_tensors(lambda t: t.double() if t.is_floating_point() else t, (inputs, targets))
        prefix = f"{part.owner}.{part.number}/"
        recorder = ActivationRecorder(under(prefix, dict(their_outputs)))
        with hooked(self.model, recorder):
            outputs = self.signature.call(self.model, copied(inputs))
        if self.scrambles and outputs.requires_grad:
            outputs.register_hook(partial(_with_random_signs, seed=part.samples.start or 0))
        activations.update({prefix + name: output for name, output in recorder.take().items()})
        return outputs, targets

    def in_fp64(self, step: Step) -> Trace:
        wide = replace(self, model=copy.deepcopy(self.model).double(), in_doubles=True)
        with preserved(self.model, parameters=True):  # which the copy's hooks may still refer to
            return wide.trace(step)


def _in_its_row(grad: Tensor, layout: Layout, name: str, replica: int) -> Tensor:
    if not is_sharded(layout, name):
        return grad
    shards = torch.tensor(shards_of(layout, name))
    return torch.stack([grad * (shard == shards[replica]) for shard in shards.unique()])


def _averaged(step: Step, moved: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """The ranks or replicas average their floats by their shares of the samples. Other tensors are the first's."""
    sizes = [sum(len(step.targets[part.samples]) for part in parts) for parts in step.by_owner()]
    averages = {}
    for name, first in {name: tensor for own in reversed(moved) for name, tensor in own.items()}.items():
        each = [own.get(name, step.states[0].get(name, first)) for own in moved]
        is_averaged = first.is_floating_point() and len(each) > 1 and all(t.shape == first.shape for t in each)
        terms = (tensor * (size / sum(sizes)) for tensor, size in zip(each, sizes, strict=True))
        averages[name] = torch.stack(list(terms)).sum(0) if is_averaged else each[0]
    return averages


def _with_random_signs(grad: Tensor, seed: int) -> Tensor:
    return grad * (2 * torch.randint(2, grad.shape, generator=torch.Generator().manual_seed(seed)) - 1)


class PlainRecipe:
    """The engine's own recipe run plainly: one eager model, matmuls that are emulated in torch, and `backward()`.

    It rounds as the engine must, so the noise of 8 and 4 bits cancels, and a small fault in the engine shows. Rounding
    is not continuous, though: a difference in the last digit would grow from layer to layer until it is as large as the
    noise. So each layer is handed the engine's values, going forward and coming back.
    """

    def __init__(self, members: MemberFactory, precision: Precision, member: int) -> None:
        plain = replace(precision, emulated=True, kernel=REFERENCE)
        self._network = replace(members, precision=plain).network(members.prepared(member))
        self._settings = members.settings
        self._seed = members.models.seed(member)
        self._member = member

    def trace(self, step: int, state: dict[str, Tensor], batch: Batch, their_outputs: dict[str, Tensor]) -> Trace:
        """Make a step's passes from the member's `state`. Each rank passes its own samples, and gets the sum."""
        network = self._network
        task = self._settings.task
        batch = batch.only(self._member)
        world = batch.shard.world
        assert network.recorder
        extra = {MODEL_STATE: state[MODEL_STATE]} if MODEL_STATE in state else {}
        _take_state(network.model, under("weights/", state) | under("buffers/", state) | extra, network.device)
        StepSeeds(self._seed, network.device, world.rank).enter(step)
        seed = rounding_seed(self._seed, network.device)
        network.zero_grad()
        inputs, targets = batch.member(0)
        scales = state[DELAYED_SCALES].to(network.device)
        loss_scale = state["loss_scale/value"].item()
        total = count = 0.0
        outputs: dict[str, Tensor] = {}
        for number, (samples, share) in enumerate(batch.shard.micro_batches(self._settings.micro_batch)):
            network.recorder.replacing = under(f"{number}/", their_outputs)
            operands = QuantizerInputs(scales, network.probe(0), key=pass_key(seed, step - 1, number, world))
            own_inputs, own_targets = collated(*select((inputs, targets), samples))
            loss = task.loss(network(own_inputs, operands), own_targets)
            outputs |= {f"{number}/{name}": output for name, output in network.activations().items()}
            add_gradients(loss.total * (loss_scale * share))
            total += loss.total.item() * share
            count += float(loss.counted) * share
        own = {name: w.grad.to_dense().cpu() for name, w in network.model.named_parameters() if w.grad is not None}
        totals, counts, grads = zip(*world.gather((total, count, own)), strict=True)
        per_count = reciprocal(sum(counts)) if task.counts else 1.0
        gradients: dict[str, Tensor] = {}
        for name, grad in (entry for of_rank in grads for entry in of_rank.items()):
            gradients[name] = gradients.get(name, 0) + grad * (per_count / loss_scale)
        return Trace(torch.tensor(sum(totals) * per_count), outputs, gradients)
