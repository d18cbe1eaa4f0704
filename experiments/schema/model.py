"""The `model` group."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Discriminator, Field, Tag

from lockstep.experiments.schema.base import Count, Fraction, Pattern, Positive, Section, Target, Text, Whole

Activation = Literal["relu", "gelu", "gelu_tanh", "silu", "tanh"]


class Model(Section):
    freeze: list[Pattern] | Pattern | None
    init_from: Text | None
    allow_random: Literal["auto"] | bool


class Mlp(Model):
    name: Literal["mlp"]
    hidden: list[Count]
    activation: Activation
    batch_norm: bool
    dropout: Fraction


class LeNetSection(Model):
    name: Literal["lenet"]
    channels: Annotated[list[Count], Field(min_length=2, max_length=2)]
    hidden: Count


class Cnn(Model):
    name: Literal["cnn"]
    channels: Annotated[list[Count], Field(min_length=1)]
    stride: Annotated[Count, Field(le=2)]
    activation: Activation
    average_flips: bool
    average_shifts: bool


class ViTSection(Model):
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


class Gpt(Model):
    name: Literal["gpt"]
    width: Count
    depth: Count
    heads: Count
    dropout: Fraction
    token_shift: bool
    experts: Whole
    active_experts: Count
    balancing: Annotated[float, Field(ge=0, allow_inf_nan=False)]


class GemmSection(Model):
    name: Literal["gemm"]
    columns: Count


class Timm(Model):
    model_config = ConfigDict(extra="allow")
    library: Literal["timm"]
    name: Text
    pretrained: bool


class Hf(Model):
    model_config = ConfigDict(extra="allow")
    library: Literal["transformers"]
    name: Text
    pretrained: bool
    max_length: Count
    aux_loss: Literal["auto"] | bool


class CustomModel(Target):
    name: Literal["custom"]
    output: int | Text | None
    allow_random: Literal["auto"] | bool
    # The constructor may have arguments of these names, and of any type.
    freeze: Any
    init_from: Any


def _choice(model: Any) -> Any:
    """With a library, `name` is that of a model in its zoo."""
    values = model if isinstance(model, dict) else vars(model)
    return values["library"] if values.get("library") in ("timm", "transformers") else values.get("name")


AnyModel = Annotated[
    Annotated[Mlp, Tag("mlp")]
    | Annotated[LeNetSection, Tag("lenet")]
    | Annotated[Cnn, Tag("cnn")]
    | Annotated[ViTSection, Tag("vit")]
    | Annotated[Gpt, Tag("gpt")]
    | Annotated[GemmSection, Tag("gemm")]
    | Annotated[Timm, Tag("timm")]
    | Annotated[Hf, Tag("transformers")]
    | Annotated[CustomModel, Tag("custom")],
    Discriminator(_choice),
]
