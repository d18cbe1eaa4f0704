"""The `precision` group."""

from typing import Annotated, Literal, get_args

from pydantic import Field

from lockstep.experiments.schema.base import BY_NAME, Count, Pattern, Positive, Section, Target, Whole


class PrecisionSection(Section):
    name: str
    backend: Literal["auto", "emulated", "torch", "te", "msamp"]
    level: Literal["O1", "O2", "O3"] | None


class Unscaled(PrecisionSection):
    name: Literal["fp32", "bf16", "bf16_o2"]


class LossScaled(PrecisionSection):
    loss_scale: Literal["auto", "dynamic"] | Positive | None
    initial_scale: Annotated[Positive, Field(ge=1)] | None
    growth_interval: Count | None
    hysteresis: Count | None

    @property
    def dynamic(self) -> bool:
        return self.loss_scale in ("auto", "dynamic")


class Fp16(LossScaled):
    name: Literal["fp16", "fp16_o2"]


Fp8Name = Literal["fp8", "fp8_current", "fp8_rowwise", "fp8_blockwise", "mxfp8"]
OtherName = Literal["mxfp4", "nvfp4", "nvfp4_4over6", "quartet2", "int8", "int4_weights"]
_ONLY_FORMAT = dict.fromkeys(get_args(OtherName), "e2m1") | {"int8": "int8", "int4_weights": "int4"}
Pass = Literal["forward", "input_gradient", "weight_gradient"]


class RuleSection(Section):
    layers: Pattern = "*"
    precision: Literal["fp32", "bf16", Fp8Name, OtherName]
    passes: Annotated[list[Pass], Field(min_length=1)] = Field(default_factory=lambda: list(get_args(Pass)))
    from_step: Whole = 0


class Quantized(LossScaled):
    """Any precision that quantises matmuls."""

    around: Literal["auto", "fp32", "bf16", "bf16_o2", "fp16", "fp16_o2"]
    include: list[Pattern] | None
    exclude: list[Pattern]
    convolutions: bool | Literal["auto"]
    attention: bool
    accumulator: Literal["fp32", "h100", "h100_fast", "ada"]
    grouped_kernel: bool
    linear_only: bool
    named_only: bool
    rules: list[RuleSection]

    @property
    def dynamic(self) -> bool:
        return self.loss_scale == "dynamic" or (self.loss_scale == "auto" and self.around.startswith("fp16"))


class CustomPrecision(Quantized, Target):
    name: Literal["custom"]


class Preset(Quantized):
    format: Literal["hybrid", "e4m3", "e2m1", "int8", "int4"]
    stochastic_rounding: bool

    @property
    def formats(self) -> tuple[str, ...]:
        """Those that fit its name."""
        return (_ONLY_FORMAT[self.name],) if self.name in _ONLY_FORMAT else ("e4m3", "hybrid")


class Stateless(Preset):
    name: Literal["fp8_current", "fp8_rowwise", "nvfp4", "nvfp4_4over6", "int8"]


class Quartet(Preset):
    name: Literal["quartet2"]
    stochastic_rounding: Literal[False]


class WeightOnly(Preset):
    name: Literal["int4_weights"]
    stochastic_rounding: Literal[False]
    group_size: Count


class Blockwise(Preset):
    name: Literal["fp8_blockwise"]
    scale_rule: Literal["power_of_two", "exact"]


class Microscaled(Preset):
    name: Literal["mxfp8", "mxfp4"]
    scale_rule: Literal["mx_ceil", "mx_floor"]


class Delayed(Preset):
    name: Literal["fp8"]
    margin: Annotated[int, Field(ge=0, le=16)]
    history: Annotated[Count, Field(le=65536)]
    amax: Literal["max", "most_recent"]


AnyPrecision = Annotated[
    Unscaled | Fp16 | Stateless | Quartet | WeightOnly | Blockwise | Microscaled | Delayed | CustomPrecision, BY_NAME
]
