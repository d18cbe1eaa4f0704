"""Building the members of a training: each one's model, network and optimizer."""

from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from lockstep.core.batch import Inputs
from lockstep.core.containers import copied, moved
from lockstep.core.errors import UserError
from lockstep.core.randomness import member_seed
from lockstep.engines.engine import Limits, StepSettings
from lockstep.engines.functional import FunctionalModel, InitialState, hyperparameters_of
from lockstep.engines.memory import Footprint, release_memory, within_memory
from lockstep.engines.stack.kernels import use_rewrites, use_stack_kernels
from lockstep.engines.stack.vmapping import CannotVmap
from lockstep.modules.attributes import fingerprints, first_difference, hook_count
from lockstep.modules.calling import Signature
from lockstep.modules.info import ModelInfo
from lockstep.modules.modes import freeze, frozen_modules, start_training
from lockstep.modules.noise import all_but_norms, noisy_modules
from lockstep.modules.spec import seed_host
from lockstep.modules.tensors import device_of, is_lazy, materialize, named_tensors
from lockstep.optim.groups import ParamGroup, common_groups
from lockstep.optim.scheduled import ScheduledOptimizer
from lockstep.precision.context import Clock
from lockstep.precision.policy import Precision
from lockstep.precision.wrapper import PrecisionWrapper
from lockstep.replicas.engine import as_one_replica
from lockstep.training.setup import Job, ModelSetup


@dataclass(frozen=True)
class ModelFactory:
    """Makes the plain model of any member, wherever its constructor puts it."""

    setup: ModelSetup
    example: Inputs  # for the dry run of a lazy model, which stays lazy if this is None
    dry_run: bool = False  # for a model that creates layers in its first pass without saying so
    parameters: int = 0  # of one model, once a trial has counted them

    def job(self, member: int) -> Job:
        return self.setup.jobs[member // len(self.setup.members)]

    def seed(self, member: int) -> int:
        return member_seed(self.job(member).seed, self.setup.members[member % len(self.setup.members)])

    def signature(self, model: nn.Module) -> Signature:
        return self.setup.signature(model, self.example)

    def outputs(self, model: nn.Module, inputs: Inputs = None) -> Any:
        """Make a plain pass, wherever the model is, on a copy of these inputs or else of the example."""
        inputs = moved(self.example if inputs is None else inputs, device_of(model))
        return self.signature(model).outputs(model, copied(inputs))

    def call(self, model: nn.Module, inputs: Inputs = None) -> Tensor:
        """Of the outputs of such a pass, the one that counts."""
        return self.signature(model).pick(self.outputs(model, inputs))

    def create(self, member: int, replica: int = 0) -> nn.Module:
        release_memory(self.parameters)
        seed_host(self.seed(member))
        with nullcontext() if self.parameters else within_memory():
            model = self.setup.model()
        if self.example is not None and (self.dry_run or is_lazy(model)):
            materialize(model, lambda: self.outputs(model))
        if self.setup.initialize:
            self.setup.initialize(member, model)
        if not self.setup.frozen_dropout:
            start_training(model, frozen_modules(model, whole=True))
        if self.setup.freeze:
            freeze(model, self.setup.freeze)
        return as_one_replica(model, self.setup.layout, replica) if self.setup.layout else model

    def for_trial(self) -> nn.Module:
        """The first member's model. If the ranks divide the weights, it drops each gradient as soon as it has it."""
        model = self.create(0).to(self.setup.whole_model_device)
        for weight in model.parameters() if self.setup.divides_weights else ():
            if weight.requires_grad:
                weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
        return model

    def to_trial(self, inputs: Inputs) -> Inputs:
        """Put the inputs where that model is."""
        return moved(inputs, self.setup.whole_model_device)


@dataclass(frozen=True)
class MemberFactory:
    models: ModelFactory
    info: ModelInfo
    settings: StepSettings
    precision: Precision
    clock: Clock = field(default_factory=Clock)  # of the precision's rules
    stack_kernels: bool = False  # whether a vmapped pass uses those of `engines/stack/kernels.py`
    rewrites: bool = False  # and whether it needs those for the calls that vmap cannot take

    @property
    def setup(self) -> ModelSetup:
        return self.models.setup

    def limits(self, member: int) -> Limits:
        job = self.models.job(member)
        layout = self.setup.layout
        return Limits(job.clip_norm, job.warmup_steps * (layout.iterations if layout else 1))

    def optimizer(self, member: int, model: nn.Module) -> ScheduledOptimizer:
        return ScheduledOptimizer(model, self.models.job(member).optimizer, self.setup.scheduler)

    def spare_optimizer(self, member: int) -> ScheduledOptimizer:
        return self.optimizer(member, self.models.create(member).to(self.setup.device))

    def prepared(self, member: int, replica: int = 0) -> nn.Module:
        """Build the model and its optimizer, which may freeze parameters."""
        model = self.models.create(member, replica).to(self.setup.device)
        self.optimizer(member, model)
        return model

    def noisy(self, model: nn.Module) -> list[str]:
        """The modules that draw random numbers in a member's model, which is on the CPU."""
        return noisy_modules(model, lambda: self.models.outputs(model))

    @cached_property
    def quiet(self) -> list[str]:
        """The modules whose noise parity turns off, since a plain model on the CPU could not draw the same."""
        setup = self.setup
        if not (setup.capture and (setup.device.type != "cpu" or setup.layout or self.precision.vendor)):
            return []
        model = self.models.create(0).cpu()
        start_training(model, self.info.frozen)
        return self.noisy(model)

    def network(self, model: nn.Module, without_dropout: bool = False) -> PrecisionWrapper:
        setup = self.setup
        signature = self.models.signature(model)
        quiet = all_but_norms(model) if without_dropout else self.quiet
        network = PrecisionWrapper(
            model, signature, self.precision, setup.device, self.info.calls, setup.capture, self.clock, quiet
        )
        if self.stack_kernels:
            use_stack_kernels(network, self.info.draws)
        if self.rewrites:
            use_rewrites(network)
        return network

    def trial_network(self, model: nn.Module) -> PrecisionWrapper:
        """Wrap a spare model, without a vendor's takeover and with its weights left in the model."""
        setup = self.setup
        device = setup.whole_model_device
        precision = self.precision if device == setup.device else self.precision.on(device)
        precision = replace(precision, stays_wide=True, takeover=None)
        return PrecisionWrapper(
            model, self.models.signature(model), precision, device, self.info.calls, setup.capture, self.clock
        )

    def functional(self, prepared: nn.Module, groups: list[ParamGroup] | None) -> FunctionalModel:
        clips = any(job.clip_norm for job in self.setup.jobs)
        return FunctionalModel(self.network(prepared), self.settings, groups, clips)

    def groups(self, members: range) -> list[ParamGroup] | None:
        """Find parameter groups whose update rules serve the optimizers of all these members, if any do."""
        model = self.models.create(members[0])
        return common_groups([self.optimizer(member, model).groups for member in members])

    def footprint(self, data: int) -> Footprint:
        """Estimate the memory of one member, whose batches take `data` bytes."""
        setup = self.setup
        groups = self.groups(range(1)) if setup.size > 1 or setup.layout else None
        moments = max(len(group.rule.moments) for group in groups) if groups else 2
        state = 4 * self.info.parameters * (1 + moments + bool(self.settings.ema))
        return Footprint(state, self.info.activation_bytes * self.settings.micro_batch, data)

    def start(
        self, functional: FunctionalModel, member: int, replica: int = 0, like: dict[str, Any] | None = None
    ) -> InitialState:
        """A member for a functional engine. In a stack its plain attributes must be `like` those of the first."""
        model = self.models.create(member, replica).to(functional.network.device)
        hooks = hook_count(model) if functional.groups is None else 0
        optimizer = self.optimizer(member, model)
        if like is not None and (differing := first_difference(like, fingerprints(model))):
            raise CannotVmap(f"the members differ in their attribute {differing}")
        if [name for name, weight in model.named_parameters() if weight.requires_grad] != list(
            functional.network.shapes
        ):
            raise CannotVmap("the members train different parameters")
        if functional.groups is not None:
            if common_groups([functional.groups, optimizer.groups]) != functional.groups:
                raise CannotVmap("the members' optimizers have different parameter groups")
        elif optimizer.needs_closure or hook_count(model) != hooks:
            reason = f"{type(optimizer.optimizer).__name__} needs a closure, or hooks into the model"
            if like is not None:
                raise CannotVmap(reason)
            raise UserError(f"{reason}. Train it without a layout or a precision.level.")
        numbers = hyperparameters_of(optimizer, self.limits(member), by_rule=functional.groups is not None)
        state = functional.start(named_tensors(model), self.models.seed(member), replica)
        return InitialState(state, numbers, optimizer if functional.groups is None else None)
