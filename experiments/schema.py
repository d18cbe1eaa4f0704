"""The type and the range of every config key. The defaults, and what each key means, are in conf/."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

Count = Annotated[int, Field(ge=1, lt=2**31)]
Whole = Annotated[int, Field(ge=0, lt=2**31)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Positive = Annotated[float, Field(gt=0, lt=1e38)]  # they become fp32 tensors
NonNegative = Annotated[float, Field(ge=0, lt=1e38)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
Activation = Literal["relu", "gelu", "gelu_tanh", "silu", "tanh"]
_BY_NAME = Field(discriminator="name")


class Section(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class Mlp(Section):
    name: Literal["mlp"]
    hidden: list[Count]
    activation: Activation
    batch_norm: bool
    dropout: Fraction


class LeNet(Section):
    name: Literal["lenet"]
    channels: Annotated[list[Count], Field(min_length=2, max_length=2)]
    hidden: Count


class ViT(Section):
    name: Literal["vit"]
    patch: Count
    width: Count
    depth: Count
    heads: Count
    mlp_ratio: Positive
    qkv_bias: bool
    attention_scale: Positive | None
    dropout: Fraction
    attention_dropout: Fraction
    drop_path: Fraction
    activation: Activation
    norm: Literal["layer", "rms"]
    backbone: list[Count]
    checkpointing: bool
    head: bool


class CustomModel(Section):
    model_config = ConfigDict(extra="allow")
    name: Literal["custom"]
    target: Annotated[Text | None, Field(alias="_target_")]
    file: Text | None


class Data(Section):
    root: Text | None
    download: bool
    seed: Seed
    val_fraction: Fraction
    crop: Whole
    flip: bool
    mixup: NonNegative


class Spirals(Data):
    name: Literal["spirals"]
    size: Count
    test_size: Count
    rotations: Positive
    noise: NonNegative
    shape: ClassVar = [2]
    classes: ClassVar = 2


class Synthetic(Data):
    name: Literal["synthetic"]
    size: Count
    test_size: Count
    shape: Annotated[list[Count], Field(min_length=3, max_length=3)]
    classes: Annotated[Count, Field(ge=2)]


class Images(Data):
    name: Literal["digits", "mnist", "fashion_mnist", "cifar10", "cifar100"]

    @property
    def shape(self) -> list[int]:
        return {"digits": [1, 8, 8], "mnist": [1, 28, 28], "fashion_mnist": [1, 28, 28]}.get(self.name, [3, 32, 32])

    @property
    def classes(self) -> int:
        return 100 if self.name == "cifar100" else 10


class Optimizer(Section):
    lr: NonNegative
    weight_decay: NonNegative
    exclude_bias_and_norm: bool


class Sgd(Optimizer):
    name: Literal["sgd"]
    momentum: Fraction
    nesterov: bool


class Moments(Optimizer):
    beta1: Fraction
    beta2: Fraction
    eps: Positive


class Adam(Moments):
    name: Literal["adam", "adamw"]


class Lamb(Moments):
    name: Literal["lamb"]
    bias_correction: bool
    max_weight_norm: Positive | None
    pin_ratio: bool


class Schedule(Section):
    name: Literal["constant", "cosine", "linear"]
    warmup_steps: Whole
    warmup: Literal["linear", "log"]


class Precision(Section):
    backend: Literal["auto", "emulated", "torch"]
    level: Literal["O1", "O2", "O3"] | None


class Unscaled(Precision):
    name: Literal["fp32", "bf16"]


class LossScaled(Precision):
    loss_scale: Literal["auto", "dynamic"] | Positive | None
    initial_scale: Annotated[Positive, Field(ge=1)] | None
    growth_interval: Count | None
    hysteresis: Count | None

    @property
    def dynamic(self) -> bool:
        return self.loss_scale in ("auto", "dynamic")


class Fp16(LossScaled):
    name: Literal["fp16", "fp16_o2"]


class Quantized(LossScaled):
    format: Literal["hybrid", "e4m3", "e2m1"]
    around: Literal["auto", "fp32", "bf16", "fp16", "fp16_o2"]
    include: list[Text] | None
    exclude: list[Text]
    stochastic_rounding: bool

    @property
    def dynamic(self) -> bool:
        return self.loss_scale == "dynamic" or (self.loss_scale == "auto" and self.around.startswith("fp16"))


class Stateless(Quantized):
    name: Literal["fp8_current", "fp8_rowwise", "mxfp8", "mxfp4"]


class Delayed(Quantized):
    name: Literal["fp8"]
    margin: Annotated[int, Field(ge=0, le=16)]
    history: Annotated[Count, Field(le=65536)]
    amax: Literal["max", "most_recent"]


class Accelerator(Section):
    name: Literal["auto", "cpu"]


class Cuda(Section):
    name: Literal["cuda"]
    index: Whole


class Local(Section):
    name: Literal["local"]


class Fused(Section):
    name: Literal["fused"]
    max_jobs: Count


class Train(Section):
    epochs: Count
    max_steps: Whole | None
    batch_size: Count
    accumulate: Count
    clip_norm: Positive | None
    label_smoothing: Fraction
    ema: Annotated[Fraction, Field(gt=0)] | None
    min_accuracy: Annotated[float, Field(ge=0, le=1)] | None
    eval_batch_size: Count
    eval_every: Count | None
    checkpoint_every: Count
    log_every: Count
    compile: Literal["auto"] | bool


class Ensemble(Section):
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
    name: Literal["optuna"]
    trials: Count
    batch: Count
    seed: Whole


class Config(Section):
    seed: Seed
    output_dir: Text
    metric: Literal["accuracy", "loss"]
    model: Annotated[Mlp | LeNet | ViT | CustomModel, _BY_NAME]
    data: Annotated[Spirals | Synthetic | Images, _BY_NAME]
    optimizer: Annotated[Sgd | Adam | Lamb, _BY_NAME]
    schedule: Schedule
    precision: Annotated[Unscaled | Fp16 | Stateless | Delayed, _BY_NAME]
    train: Train
    ensemble: Ensemble
    accelerator: Annotated[Accelerator | Cuda, _BY_NAME]
    launcher: Annotated[Local | Fused, _BY_NAME]
    sweep: Sweep
    search: Search | None = None

    def plain(self) -> dict[str, Any]:
        """As it stands in config.yaml."""
        return self.model_dump(by_alias=True)
