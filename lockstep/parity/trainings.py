"""Parity of a whole training, against a reference made of torch's own parts."""

from collections.abc import Sequence
from functools import partial

from lockstep.core.errors import UserError
from lockstep.core.world import ALONE, World
from lockstep.modules.modes import frozen_modules, start_training
from lockstep.optim.lasting import LastingOptimizer, MakeOptimizer
from lockstep.parity.engines import EngineCheck
from lockstep.parity.findings import Report, Tolerances
from lockstep.parity.reference import Reference
from lockstep.training.assembly import Training

_WARM_UP = 4  # updates in which delayed FP8 scales find the sizes of their tensors


def check_training(
    training: Training,
    tolerances: Tolerances,
    steps: int = 5,
    world: World = ALONE,
    optimizer: MakeOptimizer | None = None,
    notes: Sequence[str] = (),
) -> Report:
    """The training is of one job, and was assembled with `capture`. `optimizer` replaces the job's in the reference."""
    members, models = training.members, training.members.models
    all_notes = ["Dropout and stochastic depth are off on both sides.", *notes]
    warm_up = _WARM_UP if members.precision.delayed else 0
    if warm_up:
        all_notes.append(f"The first {warm_up} updates warm the delayed scales, and are not compared.")

    def reference(member: int) -> Reference:
        """Each member has its own, since a constructor may draw constants that no `state_dict` holds."""
        model = members.prepared(member).cpu()
        start_training(model, frozen_modules(model), noise=False)
        return Reference(model, models.signature(model), training.task, models.setup.layout)

    def reference_optimizer(member: int, replica: int) -> LastingOptimizer:
        return LastingOptimizer(models.create(member, replica), optimizer or models.job(member).optimizer)

    if reference_optimizer(0, 0).needs_closure:
        raise UserError("Parity follows one gradient a step, and this optimizer asks for several. Check it with SGD.")
    limits = members.limits(0)
    check = EngineCheck(
        training.engine,
        [reference(member) for member in range(models.setup.size)],
        reference_optimizer,
        partial(members.settings.schedule.host_factor, warmup_steps=limits.warmup_steps),
        limits.clip_norm,
        members.settings.micro_batch,
        tolerances,
        world,
    )
    whole = training.loader.unshared()
    return check.run(lambda step: (training.loader.batch(step), whole.batch(step)), steps, warm_up, all_notes)
