"""Everything that describes a training, in objects and not in config keys, and the task that follows from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import torch
from torch import Tensor, nn

from lockstep.core.batch import IGNORED, Inputs
from lockstep.core.errors import UserError
from lockstep.core.rank_order import on_rank_zero
from lockstep.data.augment import Augmentation
from lockstep.data.dataset import DataSet
from lockstep.engines.sharded.engine import Sharding
from lockstep.modules.calling import Signature
from lockstep.optim.groups import MakeOptimizer
from lockstep.optim.scheduled import MakeScheduler
from lockstep.precision.policy import Precision
from lockstep.replicas.layout import Layout
from lockstep.tasks.classification import BinaryClassification, Classification
from lockstep.tasks.language import Language
from lockstep.tasks.objective import LossOnly, Objective, ObjectiveTask, OwnLoss
from lockstep.tasks.regression import Regression
from lockstep.tasks.task import Metric, Task, UserLoss

TrialResult = TypeVar("TrialResult")


@dataclass(frozen=True)
class Job:
    """What may differ between the jobs that train together."""

    optimizer: MakeOptimizer
    seed: int = 0
    clip_norm: float | None = None
    warmup_steps: int = 0
    label_smoothing: float = 0.0


@dataclass(frozen=True, kw_only=True)
class ModelSetup:
    """The members and how their steps are computed, whoever brings the batches."""

    model: Callable[[], nn.Module]  # called once for each member, after seeding
    jobs: Sequence[Job]
    members: range = range(1)  # of each job's ensemble
    layout: Layout | None = None
    objective: Signature | None = None  # calls the model in place of a task, and gives the loss

    precision: Precision = field(default_factory=Precision)
    backend: str = "auto"
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    shard: Sharding | None = None  # FSDP2 or ZeRO
    compile: bool | Literal["auto"] = False
    functional: bool = False  # keeps one model's tensors outside it, for a vendor's worker to fill

    scheduler: MakeScheduler | None = None  # a user's own, which sets the rates of each member's optimizer
    initialize: Callable[[int, nn.Module], None] | None = None  # may change member k's initial weights
    freeze: Sequence[str] = ()  # patterns of the layers and parameters that do not train
    frozen_dropout: bool = True  # in the frozen parts of a model that comes in evaluation mode
    capture: bool = False  # makes steps show what parity needs

    @property
    def size(self) -> int:
        """The number of members, over all jobs."""
        return len(self.jobs) * len(self.members)

    @property
    def divides_weights(self) -> bool:
        return self.shard is not None and self.shard.divides_weights

    @property
    def whole_model_device(self) -> torch.device:
        """Where a model is built and tried. If the ranks divide the weights, it may fit on no device but the host."""
        return torch.device("cpu") if self.divides_weights else self.device

    def run_trial(self, trial: Callable[[], TrialResult]) -> TrialResult:
        """A trial holds a whole model. So if the ranks divide the weights, rank 0 makes it for all of them."""
        return on_rank_zero(trial) if self.divides_weights else trial()

    def signature(self, model: nn.Module, example: Inputs) -> Signature:
        """How a member's model is called."""
        return self.objective or Signature.of(model, example)


@dataclass(frozen=True, kw_only=True)
class Setup(ModelSetup):
    """A whole training, with its data and its length."""

    data: DataSet
    output: int | str | None = None  # which of the model's outputs counts
    objective: Objective | None = None  # in place of a task's loss and scores
    loss: UserLoss | None = None
    class_weights: Literal["balanced"] | Sequence[float] | None = None
    metric: Metric | None = None
    task_is_chosen: bool = False  # whether the user has said what the labels mean

    batch_size: int
    drop_last: bool = False
    accumulate: int = 1
    epochs: int = 1
    max_steps: int | None = None  # an earlier end, which leaves the schedule as it is
    compiled_share: float = 1  # of the steps, in which compiling must win back its cost
    health_every: int = 1  # steps between the readings of quantised layers, which cost a pass
    eval_batch_size: int = 1000
    augmentation: Augmentation = field(default_factory=Augmentation)
    decay: Literal["constant", "cosine", "linear", "trapezoid"] = "constant"
    schedule_every: Literal["step", "epoch"] = "epoch"  # of the `scheduler`
    cooldown: float | None = None  # of a trapezoid
    warmup: Literal["linear", "log"] = "linear"
    ema: float | None = None

    sampling: Literal["shared", "shuffle", "bootstrap", "kfold"] = "shuffle"
    folds: int | None = None  # for kfold; by default, one for each member
    data_seed: int = 0  # of the folds
    divides_members: bool = False  # among the ranks, if there are enough of them, and not each batch
    stack: bool | Literal["auto"] = True  # whether members that vmap can take are vmapped; auto if that is faster
    sync_batchnorm: bool | Literal["auto"] = "auto"
    allow_side_effects: bool = False  # of the objective
    split_loss: bool = False  # whether to train on parts of a batch although the loss does not add up from them
    trains: bool = True  # false for weights that are only to be scored
    resumes: bool = False

    @property
    def begins(self) -> bool:
        """Whether this is a new training. One that has begun is not refused for what it began with."""
        return self.trains and not self.resumes

    def signature(self, model: nn.Module, example: Inputs) -> Signature:
        usual = "loss" if self.data.task == "unlabelled" else "logits"
        return self.objective or Signature.of(model, example, self.output, usual)


def choose_task(setup: Setup) -> Task:
    if setup.objective:
        return ObjectiveTask(names=setup.objective.names)
    data = setup.data
    loss = setup.loss
    metric = setup.metric
    soft = setup.augmentation.mixup or any(job.label_smoothing for job in setup.jobs)
    if data.has_ignored and (data.binary or setup.augmentation.mixup or (soft and loss)):
        raise UserError(
            "Some labels are -100, and such a label can be neither mixed, nor binary, nor smoothed for a loss of your "
            "own. Drop data.mixup, task=binary or train.label_smoothing, or leave those samples out."
        )
    if data.classes:
        kind = BinaryClassification if data.binary else Classification
        weights = _class_weights(setup.class_weights, data) if setup.class_weights else None
        return kind(data.classes, data.has_ignored, weights=weights, user_loss=loss, metric=metric)
    if data.target:
        return Regression(data.target.std, data.target.mean, user_loss=loss, metric=metric)
    if metric and not data.custom_labels:
        raise UserError(f"{metric.source} needs one answer and one label for each sample. Use metric=loss.")
    if data.task == "language":
        return Language(user_loss=loss)
    if data.custom_labels and not loss:
        raise UserError(
            f"Labels shaped {list(data.train.labels.shape[1:])} have no built-in loss. Name one: for instance, "
            "loss._target_=torch.nn.MSELoss, torch.nn.BCEWithLogitsLoss or torch.nn.CrossEntropyLoss. "
            "If they are tokens to predict, add task=language."
        )
    if loss and not data.custom_labels:
        raise UserError(f"The data has no labels to give to {loss.name}. Let the model return its loss.")
    return LossOnly(user_loss=loss, metric=metric) if loss else OwnLoss()


def _class_weights(given: Literal["balanced"] | Sequence[float], data: DataSet) -> Tensor:
    """Balanced ones are scikit-learn's: each class in the training split then weighs the same in all."""
    labels = data.train.labels
    classes = len(data.classes)
    if given == "balanced":
        counts = labels[labels != IGNORED].bincount(minlength=classes)
        return (counts.sum() / (counts.count_nonzero() * counts)).where(counts > 0, 0)
    if len(given) != classes:
        names = f": {', '.join(data.classes)}" if classes <= 20 else ""
        raise UserError(f"train.class_weights has {len(given)} weights. Give one for each of {classes} classes{names}.")
    return torch.tensor(given, dtype=torch.float32, device=labels.device)
