"""Where a job runs: the `accelerator`, `launcher` and `engine` groups, and the replica layout."""

from typing import Annotated, Literal

from pydantic import Field

from lockstep.core.errors import UserError
from lockstep.experiments.schema.base import BY_NAME, Count, Section, Text, Whole
from lockstep.replicas import layout as layouts

# sbatch reads its script's header by rules of its own, in which no quoting makes these characters safe.
SlurmWord = Annotated[str, Field(pattern=r"^[^\s'\"\\#]+$")]
Silence = Annotated[int, Field(ge=3)]  # seconds; a rank shows that it lives once a second
LocalRanks = Annotated[Count, Field(le=1024)]


class Accelerator(Section):
    name: Literal["auto", "cpu", "mps"]


class Cuda(Section):
    name: Literal["cuda"]
    index: Whole
    tf32: bool
    python: Text | None


class Npu(Section):
    name: Literal["npu"]
    index: Whole


class Ipu(Section):
    name: Literal["ipu"]
    python: Text | None
    simulator: bool


AnyAccelerator = Annotated[Accelerator | Cuda | Npu | Ipu, BY_NAME]


class Launcher(Section):
    timeout: Silence

    @property
    def ranks(self) -> int | None:
        """How many processes it starts for a job. None runs the job where the command runs."""
        return None

    @property
    def stacks(self) -> bool | Literal["auto"]:
        """Whether members share a vmapped step, where vmap can take them."""
        return "auto"


class Local(Launcher):
    name: Literal["local"]


class OnThisMachine(Launcher):
    max_restarts: Whole


class Fused(OnThisMachine):
    name: Literal["fused"]
    nproc: Literal["auto"] | LocalRanks
    stack: Literal["auto"] | bool
    max_jobs: Count

    @property
    def ranks(self) -> int | None:
        return None if self.nproc == "auto" or self.nproc == 1 else self.nproc

    @property
    def stacks(self) -> bool | Literal["auto"]:
        return self.stack


class Tool(OnThisMachine):
    name: Literal["torchrun", "deepspeed"]
    nproc: LocalRanks

    @property
    def ranks(self) -> int:
        return self.nproc


class Slurm(Launcher):
    name: Literal["slurm"]
    nodes: Count
    nproc: Count
    gpus: Whole | None
    cpus: Count | None
    memory: Annotated[str, Field(pattern=r"^\d+[KMGT]$")] | None
    minutes: Count
    grace: Annotated[Count, Field(le=65535)]
    partition: SlurmWord | None
    account: SlurmWord | Whole | None
    qos: SlurmWord | None
    constraint: SlurmWord | None
    setup: list[Text]
    parallel: Count
    wait: bool
    dry_run: bool

    @property
    def ranks(self) -> int:
        return self.nodes * self.nproc


AnyLauncher = Annotated[Local | Fused | Tool | Slurm, BY_NAME]


class EngineSection(Section):
    name: Literal["auto", "ddp", "fsdp", "deepspeed"]
    zero_stage: Annotated[int, Field(ge=0, le=3)] | None
    config: Text | None
    reduce_micro_batches: bool


class GroupSection(Section):
    kind: Literal["all", "consecutive", "orthogonal", "none"]
    size: Count | None = None


class WeightGroup(GroupSection):
    name: Text


class LayoutSection(Section):
    replicas: Annotated[Count, Field(le=65536)]
    inputs: GroupSection
    weights: list[WeightGroup]
    reduction: Literal["mean", "sum"]
    iterations: Count
    outputs: Literal["all", "final", "sum"] | Count
    read_back: Literal["group", "replica"]

    @property
    def used(self) -> bool:
        return self.replicas > 1 or self.iterations > 1 or bool(self.weights)

    def built(self, accumulate: int) -> layouts.Layout:
        weights = {group.name: layouts.Group(group.kind, group.size) for group in self.weights}
        if len(weights) < len(self.weights):
            raise UserError("layout.weights names a weight twice. Give each one group.")
        inputs = layouts.Group(self.inputs.kind, self.inputs.size)
        rest = self.model_dump(exclude={"inputs", "weights"})
        return layouts.Layout(inputs=inputs, weights=weights, accumulate=accumulate, **rest)
