"""Which of the candidate's parameters, buffers and modules are which of the baseline's."""

from collections import defaultdict
from functools import cached_property

from lockstep.scripts.inside.matching import layer_of, match_parameters, name_of
from lockstep.scripts.inside.store import Document
from lockstep.scripts.record import Record


class Pairing:
    """Of one rank of each side, over the steps that both have. Its maps go from the baseline's keys."""

    def __init__(self, baseline: Record, candidate: Record, steps: int, rank: int = 0) -> None:
        self.records = (baseline, candidate)
        self.steps = range(1, steps + 1)
        self.rank = rank
        self._modules = [step["modules"] for step in self.at(1)]
        self.parameters = match_parameters(*(step["parameters"] for step in self.at(1)))
        for number in self.steps:  # some may be made later
            ours, theirs = (step["parameters"] for step in self.at(number))
            taken = set(self.parameters.values())
            self.parameters |= {key: key for key in ours if key not in self.parameters and key in theirs.keys() - taken}

    def at(self, step: int) -> tuple[Document, Document]:
        return self.records[0].step(step, self.rank), self.records[1].step(step, self.rank)

    def draws(self, step: int) -> list[Document]:
        """What each side noted of its random generators as the step began. An early record has nothing."""
        return [side["passes"][0].get("draws", {}) for side in self.at(step)]

    @property
    def roundoff(self) -> float:
        return max(record.roundoff for record in self.records)

    @cached_property
    def buffers(self) -> dict[str, str]:
        ours, theirs = (step["buffers"] for step in self.at(1))
        pairs = {}
        for key, entry in ours.items():
            wanted = {(layer, _attribute(key)) for layer in self.modules.get(layer_of(key), [layer_of(key)])}
            for other in theirs:
                if (layer_of(other), _attribute(other)) in wanted and theirs[other]["size"] == entry["size"]:
                    pairs[key] = other
        return pairs

    @cached_property
    def modules(self) -> dict[str, list[str]]:
        """For each module with parameters, those that hold the same ones, the outermost first."""
        holders = defaultdict(list)
        partners = set(self.parameters.values())
        for key, held in _holdings(self._modules[1]).items():
            holders[frozenset(held & partners)].append(key)
        pairs = {}
        for key, held in _holdings(self._modules[0]).items():
            if paired := frozenset(self.parameters[own] for own in held if own in self.parameters):
                pairs[key] = holders[paired]
        return pairs

    def namesake(self, key: str) -> str | None:
        """The candidate's module of the same class that has the same parameters or, without any, the same name."""
        ours, theirs = self._modules
        options = sorted(self.modules.get(key, [key]), key=lambda other: other != key)
        return next((o for o in options if key in ours and theirs.get(o, {}).get("type") == ours[key]["type"]), None)

    def model(self, key: str, side: int = 0) -> str:
        """The class of the model that a key belongs to."""
        return self._modules[side].get(key.partition("/")[0] + "/", {}).get("type", "")

    def name(self, key: str, side: int = 0) -> str:
        """A whole model goes by its class."""
        return name_of(key) or self.model(key, side)

    def label(self, key: str, side: int = 0) -> str:
        """The name, and whose it is if that is in doubt."""
        parameters = self.at(1)[side]["parameters"]
        models = {own.partition("/")[0] for own, entry in parameters.items() if entry["optimized"]} - {""}
        is_clear = models == {key.partition("/")[0]} or not (name_of(key) and self.model(key, side))
        if is_clear:
            return self.name(key, side)
        kind = self.model(key, side)
        is_copy = key.partition("/")[0] not in models and any(self.model(own, side) == kind for own in models)
        return f"{name_of(key)} in the copy of {kind}" if is_copy else f"{kind}'s {name_of(key)}"


def _attribute(key: str) -> str:
    return name_of(key).rpartition(".")[2]


def _holdings(modules: Document) -> dict[str, set[str]]:
    """The parameters of each module and of all that it contains."""
    held: dict[str, set[str]] = {key: set() for key in modules}
    for key, module in modules.items():
        held[key].update(module["parameters"])
        while name_of(key):
            key = layer_of(key)
            held.setdefault(key, set()).update(module["parameters"])
    return held
