"""Which replica has which data and which shard, by PopTorch's rules. Nothing here imports torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from lockstep.core.errors import UserError, nearest


@dataclass(frozen=True)
class Group:
    """A division of the replicas into groups, whose members share something.

    Args:
        kind: `all` is one group, and `none` a group for each replica. `consecutive` groups are neighbours, as in
            {0,1} {2,3}. `orthogonal` ones interleave, as in {0,2} {1,3}.
        size: The replicas in a group (not the number of groups), for `consecutive` and `orthogonal`.

    Example:
        >>> pairs = Group("consecutive", size=2)
        >>> layout = Layout(replicas=4, inputs=pairs)  # replicas 0 and 1 see the same samples, and so do 2 and 3
    """

    kind: Literal["all", "consecutive", "orthogonal", "none"]
    size: int | None = None

    def __post_init__(self) -> None:
        _check_choice("A group's kind", self.kind, ("all", "consecutive", "orthogonal", "none"))
        if self.kind in ("consecutive", "orthogonal"):
            _check_count(f"The size of a group of kind {self.kind}", self.size)
        elif self.size is not None:
            raise UserError(f"A group of kind {self.kind} takes no size. Drop it, or use consecutive or orthogonal.")

    def _count(self, replicas: int) -> int:
        return replicas // (self.size or (replicas if self.kind == "all" else 1))

    def _members(self, replicas: int) -> list[int]:
        """The group of each replica."""
        count = self._count(replicas)
        return [r % count if self.kind == "orthogonal" else r // (replicas // count) for r in range(replicas)]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How one model is replicated: which replicas share data, and which share each weight. It prints as a table.

    Args:
        replicas: The number of replicas over all ranks of `torch.distributed`. Each rank vmaps an equal number.
        inputs: The replicas of a group see the same samples.
        weights: By parameter name, the groups that each share one shard. Such a parameter has the shards along its
            first axis, and `forward` sees one. All replicas share the other parameters.
        reduction: Gradients are added within a weight's group and over the micro-batches. `mean` then divides by
            all replicas times `accumulate`, whatever the size of the group.
        accumulate: Micro-batches that a replica takes for an update.
        iterations: Updates in a call.
        outputs: The micro-batches whose outputs a replica gives: `all`, the `final` one, their `sum`, or for a
            number N those of every Nth iteration.
        read_back: Whether weights are read back one per `group`, or for every `replica`.

    Example:
        >>> print(Layout(replicas=4, inputs=Group("consecutive", size=2), weights={"W": Group("orthogonal", size=2)}))
        replica  data slice  shard of W
              0           0           0
              1           0           1
              2           1           0
              3           1           1
    """

    replicas: int = 1
    inputs: Group = field(default_factory=lambda: Group("none"))
    weights: Mapping[str, Group] = field(default_factory=dict)
    reduction: Literal["mean", "sum"] = "mean"
    accumulate: int = 1
    iterations: int = 1
    outputs: Literal["all", "final", "sum"] | int = "final"
    read_back: Literal["group", "replica"] = "group"

    def __post_init__(self) -> None:
        for name in ("replicas", "accumulate", "iterations"):
            _check_count(name, getattr(self, name))
        _check_choice("reduction", self.reduction, ("mean", "sum"))
        _check_choice("read_back", self.read_back, ("group", "replica"))
        if isinstance(self.outputs, str):
            _check_choice("outputs", self.outputs, ("all", "final", "sum"))
        elif self.outputs < 1 or self.iterations % self.outputs:
            raise UserError(f"Outputs every {self.outputs} do not divide {self.iterations} iterations. Change one.")
        for name, group in (("inputs", self.inputs), *self.weights.items()):
            if self.replicas % (group.size or 1):
                sizes = ", ".join(str(size) for size in range(1, self.replicas + 1) if self.replicas % size == 0)
                raise UserError(
                    f"Groups of {group.size} for {name} do not divide {self.replicas} replicas. Use one of {sizes}."
                )

    def __str__(self) -> str:
        header, *rows = table(self)
        return "\n".join("  ".join(map(str.rjust, row, map(len, header))) for row in (header, *rows))


def table(layout: Layout) -> list[list[str]]:
    """A header, then a row for each replica."""
    columns = {"replica": list(range(layout.replicas)), "data slice": slices_of(layout)}
    columns |= {f"shard of {name}": shards_of(layout, name) for name in layout.weights}
    return [list(columns), *(list(map(str, row)) for row in zip(*columns.values(), strict=True))]


def slices_of(layout: Layout) -> list[int]:
    """The slice of the data that each replica gets."""
    return layout.inputs._members(layout.replicas)


def shards_of(layout: Layout, name: str) -> list[int]:
    """The shard of a weight that each replica holds."""
    return layout.weights.get(name, Group("all"))._members(layout.replicas)


def is_sharded(layout: Layout, name: str) -> bool:
    """Whether the parameter has a group axis."""
    return name in layout.weights and layout.weights[name].kind != "all"


def per_rank(layout: Layout, ranks: int) -> int:
    """The number of replicas on each rank."""
    if layout.replicas % ranks:
        raise UserError(f"{layout.replicas} replicas do not divide among {ranks} ranks. Change one of the two.")
    return layout.replicas // ranks


def micro_batch(layout: Layout, samples: int) -> int:
    """The number of samples in one replica's pass, for a call with `samples` in all."""
    slices = max(slices_of(layout)) + 1
    if not samples or samples % (parts := layout.iterations * layout.accumulate * slices):
        raise UserError(
            f"A batch of {samples} does not split into {layout.iterations} iterations x {layout.accumulate} "
            f"micro-batches x {slices} data slices. Make it a multiple of {parts}."
        )
    return samples // parts


def check_shapes(layout: Layout, shapes: Mapping[str, Sequence[int]]) -> None:
    """Refuse a model whose parameters, by these names and shapes, lack the shards that the layout needs."""
    for name in layout.weights:
        if name not in shapes:
            raise UserError(
                f"The layout groups {name}, and the model has no such parameter. Nearest: {nearest(name, shapes)}"
            )
        count = max(shards_of(layout, name)) + 1
        if is_sharded(layout, name) and list(shapes[name][:1]) != [count]:
            raise UserError(
                f"{name} is shaped {list(shapes[name])}, and {layout.replicas} replicas in groups of "
                f"{layout.replicas // count} hold {count} shards. Give it a first axis of {count}."
            )


def _check_count(name: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise UserError(f"{name} must be an integer of at least 1, not {value!r}.")


def _check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise UserError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
