"""What a verdict asks, which seeds it trains next, and which value it tunes to. It sees only numbers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from lockstep.core.equivalence import FIRST_LOOK, MOST_SEEDS, Verdict, decide
from lockstep.core.trend import Trend, are_numbers, positions_of, trend

_SEEDS_FOR_SAME = 5  # three that agree would pass, half of the time, a candidate that fails on one seed in five
_Finding = TypeVar("_Finding", Verdict, Trend)


@dataclass(frozen=True)
class Axis:
    """A swept key. Its values are spelled as in an override, and lead to what they mean."""

    key: str = ""
    values: Mapping[str, Any] = field(default_factory=lambda: {"": None})  # a verdict that lacks the axis has one

    def at(self, value: str) -> dict[str, str]:
        return {self.key: value} if self.key else {}

    @property
    def is_numeric(self) -> bool:
        return are_numbers(self.values.values())

    @property
    def in_order(self) -> list[str]:
        """Numbers rise, and other values stay as they were given."""
        return sorted(self.values, key=self.values.__getitem__) if self.is_numeric else list(self.values)

    @property
    def positions(self) -> list[float]:
        return positions_of([self.values[value] for value in self.in_order])


class Cell(NamedTuple):
    """The baseline or a candidate, at one value of `verdict.across`."""

    value: str
    at: str = ""


@dataclass(frozen=True)
class Question:
    compared: Axis  # whose first value is the baseline
    margin: float
    seeds: range
    across: Axis = field(default_factory=Axis)
    tuned: Axis = field(default_factory=Axis)
    seeds_to_tune: int = 0

    @property
    def candidates(self) -> list[str]:
        return list(self.compared.values)[1:]

    @property
    def cells(self) -> list[Cell]:
        return [Cell(value, at) for at in self.across.in_order for value in self.compared.values]

    @property
    def most_jobs(self) -> int:
        cells = len(self.compared.values) * len(self.across.values)
        return cells * (len(self.seeds) + len(self.tuned.values) * self.seeds_to_tune)

    def row(self, value: str) -> list[Cell]:
        return [Cell(value, at) for at in self.across.in_order]

    def baseline_of(self, cell: Cell) -> Cell:
        return cell._replace(value=next(iter(self.compared.values)))

    @property
    def tuning_seeds(self) -> range:
        """Beyond any that the verdict could reach. The luck that makes a value win must not count for it again."""
        return range(self.seeds.start + MOST_SEEDS, self.seeds.start + MOST_SEEDS + self.seeds_to_tune)


class Round(NamedTuple):
    verdicts: dict[Cell, Verdict]
    trends: dict[str, Trend]  # by candidate


# Trains these cells on the first so many seeds, and gives the losses of those that can be compared.
TrainSeeds = Callable[[Sequence[Cell], int], Mapping[Cell, Sequence[float]]]


def add_seeds(question: Question, cells: Sequence[Cell], train: TrainSeeds) -> Iterator[Round]:
    """What each round finds for these candidates. One gets more seeds while its own verdict or its trend is open."""
    margin, max_seeds = question.margin, len(question.seeds)
    enough = min(_SEEDS_FOR_SAME, max_seeds)
    seeds = FIRST_LOOK
    while cells:
        wanted = {*cells, *map(question.baseline_of, cells)}
        losses = train([cell for cell in question.cells if cell in wanted], seeds)
        pairs = {
            cell: (losses[baseline], losses[cell])
            for cell in cells
            if cell in losses and (baseline := question.baseline_of(cell)) in losses
        }
        verdicts = {cell: decide(*pair, margin, max_seeds=max_seeds) for cell, pair in pairs.items()}
        trends = {
            value: trend(question.across.positions, [pairs[cell] for cell in question.row(value)], margin, max_seeds)
            for value in question.candidates
            if question.across.key and all(cell in pairs for cell in question.row(value))
        }
        is_only_early = not _open(question, Round(verdicts, trends))
        if seeds < enough:
            verdicts = {cell: _not_yet(found, more_seeds=enough - seeds) for cell, found in verdicts.items()}
            trends = {value: _not_yet(found) for value, found in trends.items()}
        yield (found := Round(verdicts, trends))
        cells = _open(question, found) if seeds < max_seeds else []
        seeds = enough if is_only_early else min(seeds + seeds // 3, max_seeds)


def _not_yet(found: _Finding, **further: Any) -> _Finding:
    return replace(found, outcome="undecided", **further) if found.outcome in ("same", "flat") else found


def _open(question: Question, found: Round) -> list[Cell]:
    moving = [value for value, own in found.trends.items() if own.outcome == "undecided" and not own.reason]
    return [cell for cell, own in found.verdicts.items() if own.outcome == "undecided" or cell.value in moving]


class Choice(NamedTuple):
    value: str
    widen: str | None = None  # "lower" or "higher", if the best value may lie beyond the grid


def best_value(grid: Axis, costs: Mapping[str, tuple[float, ...]]) -> Choice:
    """The value that costs least. A tie goes to the inside of the grid, and nothing lies below 0."""
    lowest, *_, highest = grid.in_order
    edges = {lowest: "lower", highest: "higher"} if grid.is_numeric else {}
    if grid.values[lowest] == 0:
        edges.pop(lowest, None)
    best = min(grid.in_order, key=lambda value: (costs[value], value in edges))
    return Choice(best, edges.get(best))
