"""The type and the range of every config key. The defaults, and what each key means, are in conf/.

It uses pydantic, since OmegaConf's structured configs have no ranges or literals, and are too slow for 10,000 jobs.
"""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from lockstep.experiments.schema.base import (
    BY_NAME,
    Count,
    Fraction,
    NonNegative,
    Positive,
    Section,
    Seed,
    Target,
    Text,
    Whole,
)
from lockstep.experiments.schema.data import AnyData
from lockstep.experiments.schema.logging import AnyLogger
from lockstep.experiments.schema.machine import AnyAccelerator, AnyLauncher, EngineSection, LayoutSection
from lockstep.experiments.schema.model import AnyModel
from lockstep.experiments.schema.optimizer import AnyOptimizer, Optimizer, ScheduleSection
from lockstep.experiments.schema.precision import AnyPrecision
from lockstep.experiments.schema.script import Script

ByChannel = Annotated[list[float], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]


class Train(Section):
    epochs: Count
    max_steps: Whole | None
    patience: Count | None
    restore_best: Literal["auto"] | bool
    batch_size: Count
    drop_last: bool
    accumulate: Count
    clip_norm: Positive | None
    label_smoothing: Fraction
    class_weights: Literal["balanced"] | list[NonNegative] | None
    ema: Annotated[Fraction, Field(gt=0)] | None
    min_accuracy: Annotated[float, Field(ge=0, le=1)] | None
    eval_batch_size: Count
    eval_every: Literal["auto"] | Count | None
    checkpoint_every: Count
    checkpoint_minutes: Positive | None
    log_every: Literal["auto"] | Count
    compile: Literal["auto"] | bool
    deterministic: bool
    sync_batchnorm: Literal["auto"] | bool
    split_loss: Literal["auto"] | bool
    allow_side_effects: bool
    fp32_weights: Literal["auto"] | bool
    frozen_dropout: Literal["auto"] | bool

    @property
    def restores_best(self) -> bool:
        return bool(self.patience) if self.restore_best == "auto" else self.restore_best


class CustomMetric(Target):
    better: Literal["higher", "lower"] | None


class EnsembleSection(Section):
    size: Count
    sampling: Literal["shared", "shuffle", "bootstrap", "kfold"]
    member: Whole | None

    @property
    def members(self) -> range:
        """Those that this run trains."""
        return range(self.size) if self.member is None else range(self.member, self.member + 1)


class Sweep(Section):
    max_jobs: Count


class Search(Section):
    rungs: Whole
    factor: Annotated[Count, Field(ge=2)]
    share: Annotated[Fraction, Field(gt=0)] | None = None  # of the length, at which a job ends; the search sets it


class HalvingSearch(Search):
    name: Literal["halving"]


class Optuna(Search):
    name: Literal["optuna"]
    trials: Count
    batch: Count
    seed: Whole


class Parity(Section):
    steps: Count
    tolerance: Positive | None
    output_tolerance: Positive | None
    gradient_tolerance: Positive | None
    update_tolerance: Positive | None


class VerdictSettings(Section):
    margin: Annotated[Fraction, Field(gt=0)]
    max_seeds: Annotated[int, Field(ge=3, le=1000)]
    across: Text | None
    tune: Text | None
    tuning_seeds: Annotated[Count, Field(le=1000)]
    rescore: Literal["auto"] | bool
    allow_other_test: bool
    parallel: bool


class SensitivitySettings(Section):
    share: Annotated[float, Field(ge=0, le=1)]
    batches: Count
    groups: Count


class Config(Section):
    seed: Seed
    output_dir: Text
    allow_changed_code: bool
    metric: Literal["auto", "accuracy", "loss", "auc", "f1", "custom"]
    task: Literal["auto", "classification", "binary", "regression", "language", "custom"]
    normalize_images: Literal["auto", "data"] | Annotated[list[ByChannel], Field(min_length=2, max_length=2)]
    model: AnyModel
    data: AnyData
    loss: Target
    objective: Target
    custom_metric: CustomMetric
    optimizer: AnyOptimizer
    schedule: ScheduleSection
    precision: AnyPrecision
    train: Train
    ensemble: EnsembleSection
    layout: LayoutSection
    accelerator: AnyAccelerator
    launcher: AnyLauncher
    engine: EngineSection
    logger: AnyLogger
    sweep: Sweep
    script: Script = Field(default_factory=Script)
    search: Annotated[HalvingSearch | Optuna, BY_NAME] | None = None
    parity: Parity | None = None
    verdict: VerdictSettings | None = Field(None, exclude=True)  # each of its jobs is an ordinary run
    sensitivity: SensitivitySettings | None = None
    typed_keys: list[str] = Field(default_factory=list, exclude=True)  # those on the command line; it is no key itself

    def plain(self) -> dict[str, Any]:
        """As it stands in config.yaml."""
        optional = {"parity": self.parity, "sensitivity": self.sensitivity, "script": self.script.command}
        return self.model_dump(by_alias=True, exclude={name for name, used in optional.items() if not used})

    def for_ranks(self) -> dict[str, Any]:
        """As it is sent to the processes that a launcher starts."""
        return self.plain() | {"typed_keys": self.typed_keys}

    @property
    def length_share(self) -> float:
        """Below 1 if the job is to end at a rung of a search."""
        return (self.search and self.search.share) or 1

    @property
    def uses_apex(self) -> bool:
        return isinstance(self.optimizer, Optimizer) and self.optimizer.backend == "apex"

    @property
    def worker(self) -> str | None:
        """The vendor's stack that takes the steps under an interpreter of its own, if one does."""
        return "PopTorch" if self.accelerator.name == "ipu" else "MS-AMP" if self.precision.backend == "msamp" else None

    @property
    def zero_stage(self) -> int | None:
        """DeepSpeed's, or None if it is not the engine. `auto` takes it under its own launcher, where it can."""
        needs_whole = "custom" in (self.optimizer.name, self.schedule.name) or self.uses_apex
        shardable = len(self.ensemble.members) == 1 and not self.layout.used and not needs_whole
        if self.engine.name == "deepspeed" or (
            self.engine.name == "auto" and self.launcher.name == "deepspeed" and shardable
        ):
            return 2 if self.engine.zero_stage is None else self.engine.zero_stage
        return None
