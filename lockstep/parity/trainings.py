"""Parity of a whole training, against a reference made of torch's own parts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from lockstep.core.batch import Batch
from lockstep.core.errors import UserError
from lockstep.modules.modes import frozen_modules, start_training
from lockstep.modules.noise import silence
from lockstep.modules.tensors import preserved
from lockstep.optim.scheduled import MakeOptimizer, ScheduledOptimizer
from lockstep.parity.draws import about_silenced, cannot_share, drawing_alike
from lockstep.parity.engines import EngineCheck
from lockstep.parity.findings import Report, nothing_quantized
from lockstep.parity.matmuls import matmul_findings
from lockstep.parity.recipe import PlainRecipe
from lockstep.parity.reference import Reference
from lockstep.parity.tolerances import Tolerances, tolerances_of
from lockstep.precision.policy import Precision
from lockstep.training.assembly import Training

_WARM_UP = 4  # updates in which delayed FP8 scales find the sizes of their tensors


def check_training(
    training: Training,
    tolerances: Tolerances | None = None,
    steps: int = 5,
    optimizer: MakeOptimizer | None = None,
    notes: Sequence[str] = (),
) -> Report:
    """Check one job that was assembled with `capture`. `optimizer` replaces the job's own in the reference."""
    members = training.members
    models = training.members.models
    all_notes = [*about_silenced(members.quiet), *notes]
    warm_up = _WARM_UP if members.precision.delayed else 0
    network = training.execution.network
    precision = network.precision
    runs_plainly = _runs_plainly(training)
    all_notes += _what_is_left_out(precision, runs_plainly, warm_up)

    def reference(member: int) -> Reference:
        """Each member has its own, since a constructor may draw constants that no `state_dict` holds."""
        model = members.prepared(member).cpu()
        start_training(model, frozen_modules(model))
        signature = models.signature(model)
        return Reference(model, signature, training.task, models.seed(member), models.setup.layout, members.quiet)

    def reference_optimizer(member: int, replica: int) -> ScheduledOptimizer:
        return ScheduledOptimizer(models.create(member, replica), optimizer or models.job(member).optimizer)

    if reference_optimizer(0, 0).needs_closure:
        raise UserError("Parity follows one gradient a step, and this optimizer asks for several. Check it with SGD.")
    references = [reference(member) for member in range(models.setup.size)]
    noisy = members.noisy(references[0].model)
    with preserved(references[0].model, parameters=True):
        silence(references[0].model, noisy)
        in_any_mode = members.noisy(references[0].model) if noisy else []
    if in_any_mode and members.quiet:
        raise cannot_share(in_any_mode, "Check this model on the CPU, without a layout or a vendor's back end.")
    limits = members.limits(0)
    check = EngineCheck(
        training.engine,
        references,
        reference_optimizer,
        partial(members.settings.schedule.at, warmup_steps=limits.warmup_steps),
        limits.clip_norm,
        members.settings.micro_batch,
        tolerances or usual_tolerances(training),
        training.batch_world,
        [PlainRecipe(members, precision, member) for member in range(models.setup.size) if runs_plainly],
        {name: layer.weight_name for name, layer in network.layers.items()},
        None if in_any_mode else noisy,
    )
    whole = training.loader.of_members(range(models.setup.size))
    faults = list(matmul_findings(network)) if network.layers and not precision.vendor else []
    if training.coverage and not training.coverage.share:
        faults.append(nothing_quantized())

    def batches(step: int) -> tuple[Batch, Batch]:
        return training.loader.batch(step), whole.batch(step)

    with drawing_alike():
        report = check.run(batches, steps, warm_up, all_notes, faults)
    return replace(report, coverage=training.coverage)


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
