"""The `precision` group."""

from typing import Annotated, Literal

from pydantic import Field

from lockstep.experiments.schema.base import BY_NAME, Count, Positive, Section, Text


class Precision(Section):
    backend: Literal["auto", "emulated", "torch", "te", "msamp"]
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


AnyPrecision = Annotated[Unscaled | Fp16 | Stateless | Delayed, BY_NAME]
