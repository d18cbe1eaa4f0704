"""What the sections are made of."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from lockstep.core.environment import expanded

Count = Annotated[int, Field(ge=1, lt=2**31)]
Whole = Annotated[int, Field(ge=0, lt=2**31)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Positive = Annotated[float, Field(gt=0, lt=1e38)]  # they become fp32 tensors
NonNegative = Annotated[float, Field(ge=0, lt=1e38)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
# For the names of layers. Those in an nn.Sequential are numbers, which Hydra reads as integers.
Pattern = Annotated[Text, BeforeValidator(lambda value: str(value) if type(value) is int else value)]
BY_NAME = Field(discriminator="name")


class Section(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @property
    def arguments(self) -> dict[str, Any]:
        """The further keys of a section that takes any, with the values of the environment variables in them."""
        return expanded(self.model_extra or {})


class Target(Section):
    """A user's own class or function. Further keys are its arguments."""

    model_config = ConfigDict(extra="allow")
    target: Annotated[Text | None, Field(alias="_target_")]
    file: Text | None
