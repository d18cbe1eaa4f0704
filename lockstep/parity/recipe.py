"""The engine's own recipe run plainly: one eager model, matmuls that are emulated in torch, and `backward()`.

It rounds as the engine must, so the noise of 8 and 4 bits cancels, and a small fault in the engine shows. Rounding is
not continuous, though: a difference in the last digit would grow from layer to layer until it is as large as the noise.
So each layer is handed the engine's values, going forward and coming back.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from lockstep.core.batch import Batch, collated
from lockstep.core.trees import select, under
from lockstep.engines.engine import DELAYED_SCALES, MODEL_STATE
from lockstep.engines.seeding import StepSeeds
from lockstep.native.build import REFERENCE
from lockstep.parity.findings import Finding
from lockstep.parity.reference import take_state
from lockstep.parity.tolerances import Tolerances
from lockstep.parity.traces import Trace, add_gradients, gradient_differences, output_differences
from lockstep.precision.context import QuantizerInputs
from lockstep.precision.policy import Precision
from lockstep.precision.stochastic import pass_key, rounding_seed
from lockstep.tasks.loss import reciprocal
from lockstep.training.members import MemberFactory


class PlainRecipe:
    def __init__(self, members: MemberFactory, precision: Precision, member: int) -> None:
        plain = replace(precision, emulated=True, kernel=REFERENCE)
        self._network = members.in_precision(plain).network(members.prepared(member))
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
        take_state(network.model, under("weights/", state) | under("buffers/", state) | extra, network.device)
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


def recipe_differences(
    step: int, actual: Trace, plain: Trace, vanishing: set[str], tolerances: Tolerances
) -> Iterator[Finding]:
    yield from output_differences(step, actual, plain, tolerances.recipe_output, "recipe")
    yield from gradient_differences(step, actual, plain, vanishing, tolerances.recipe_gradient, "recipe")
