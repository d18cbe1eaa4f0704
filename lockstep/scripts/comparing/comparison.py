"""Whether two records are of the same training, and if not, what differs first in the order of cause."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lockstep.core.errors import some
from lockstep.scripts.comparing import state
from lockstep.scripts.comparing.activations import Activations
from lockstep.scripts.comparing.findings import FAULT, SIDES, Finding
from lockstep.scripts.comparing.gradients import Gradients
from lockstep.scripts.comparing.noise import Noise
from lockstep.scripts.comparing.pairing import Pairing
from lockstep.scripts.record import Record


class Comparison:
    """Of the first `steps` steps. `restarted` says that one side took each step from the other's weights."""

    def __init__(self, baseline: Record, candidate: Record, steps: int, noise: Noise, restarted: bool) -> None:
        self._wanted, self._noise, self._restarted = steps, noise, restarted
        self.pairing = Pairing(baseline, candidate, min(steps, baseline.steps, candidate.steps))
        self._activations = Activations(self.pairing, noise, restarted)
        # Ranks that hold different parts of a model, or train apart on both sides, are compared one by one.
        pairings = [self.pairing]
        if baseline.ranks == candidate.ranks and any(
            state.apart(baseline, step, "updates", "after") for step in self.pairing.steps
        ):
            pairings += [
                Pairing(baseline, candidate, len(self.pairing.steps), rank) for rank in range(1, baseline.ranks)
            ]
        with np.errstate(all="ignore"):  # a value that is not finite is a finding
            self.findings = [finding for pairing in pairings for finding in self._find(pairing)]
        self.findings.sort(key=lambda finding: finding.step)
        self.findings += [*state.schedules(self.pairing), *self._unseen()]
        differences = [finding for finding in self.findings if finding.differs]
        if differences and differences[0].undecided:  # some differences hold whatever the gradients are
            certain = [own for own in differences if own.kind in ("hyperparameter", "ranks") and not own.undecided]
            differences = certain or differences
        self.first = next(iter(differences), None)

    def notes(self) -> Iterator[str]:
        """What was not compared, or was compared in another way."""
        pairing = self.pairing
        baseline, candidate = pairing.records
        if not baseline.dropout:
            yield "Dropout was switched off on both sides."
        if baseline.steps == candidate.steps < self._wanted:
            yield f"Both scripts ended after step {baseline.steps}."
        if given := [step for step in pairing.steps if any(own.get("given") for own in pairing.draws(step))]:
            yield (
                f"One side drew more random numbers before step {given[0]}, as a further evaluation does. Both got "
                "the same dropout masks here, which they would not by themselves."
            )
        if baseline.compiled or candidate.compiled:
            yield "Inside compiled code, layers are compared by their gradients and not by their outputs."
        if baseline.is_sampled:
            yield (
                f"Gradients are compared whole, and updates in {baseline.kept:,} elements of each larger tensor. Only "
                "those move from step to step, so the scripts' own losses fall more slowly. megabytes= keeps more."
            )
        blurred = {own.key: None for own in self.findings if own.kind == "gradient" and own.tolerance > FAULT}
        if blurred and not self.first:
            yield (
                f"Rounding explains an error of over {FAULT:.0%} in the gradient of "
                f"{some(map(pairing.label, blurred), 2)}, so a smaller fault there shows only if it changes the "
                "gradient's length. A comparison in fp32 is sharper."
            )
        for side, record in enumerate(pairing.records):
            if skipped := [str(step) for step in pairing.steps if record.step(step)["overflowed"]]:
                yield (
                    f"The {SIDES[side]}'s GradScaler overflowed, so there is no gradient to compare, in step "
                    f"{some(skipped)}."
                )
            for kind, pairs in (("parameters", pairing.parameters), ("buffers", pairing.buffers)):
                alone = state.changing(record, kind, pairing.steps) - set(pairs.values() if side else pairs)
                if alone:
                    names = some((pairing.label(key, side) for key in sorted(alone)), 3)
                    yield (
                        f"These {kind} change in the {SIDES[side]}, and have no counterpart to be compared with: "
                        f"{names}."
                    )

    def _find(self, pairing: Pairing) -> Iterator[Finding]:
        gradients = Gradients(pairing, self._noise, self._restarted)
        yield from state.initial_weights(pairing)
        yield from state.ranks(pairing, 1, "weights")
        for step in pairing.steps:
            of_gradients = gradients.findings(step)
            differ = any(finding.differs for finding in of_gradients)
            if pairing is self.pairing:
                yield from self._activations.findings(step, differ)
            yield from state.ranks(pairing, step, "gradient")
            yield from (self._in_context(own) if own.differs and own.may_be_noise else own for own in of_gradients)
            yield from state.hyperparameters(pairing, step)
            yield from state.updates(pairing, step, gradients.error)
            yield from state.buffers(pairing, step, self._noise)
            yield from state.ranks(pairing, step, "update")
            yield from state.changes_after(pairing, step)

    def _in_context(self, gradient: Finding) -> Finding:
        if sentence := self._activations.other_masks(gradient.step):
            return replace(gradient, sentence=sentence, undecided=True)
        has_passes = [any(own["sites"] for own in side["passes"]) for side in self.pairing.at(gradient.step)]
        if has_passes[0] != has_passes[1]:
            where = f"The {SIDES[has_passes[0]]} has called no model since its last step."
            return replace(gradient, sentence=f"{gradient.sentence} {where}")
        if gradient.sentence.startswith("The gradient of") and self._activations.outputs_agree(gradient.step):
            where = (
                "The outputs agree, so look at the labels, the loss, the backward pass, and what is done to the "
                "gradients."
            )
            return replace(gradient, sentence=f"{gradient.sentence} {where}")
        return gradient

    def _unseen(self) -> Iterator[Finding]:
        """Reasons for which the absence of a difference would not mean that the two are the same."""
        pairing = self.pairing
        last = pairing.steps[-1]
        counts = [min(record.steps, self._wanted) for record in pairing.records]
        compared = [finding for finding in self.findings if finding.kind == "gradient"]
        any_key = next(iter(pairing.at(1)[0]["updates"]), "/")
        if counts[0] != counts[1]:
            side = counts.index(last)
            yield Finding(
                last + 1,
                "update",
                any_key,
                f"The {SIDES[side]} ended after step {last}, and the {SIDES[1 - side]} went on.",
            )
        if not any(pairing.at(own.step)[0]["updates"].get(own.key, {}).get("norm") for own in compared):
            sentence = (
                "No step had a finite gradient other than zero on both sides, so nothing was compared. Raise steps=."
            )
            yield Finding(last, "gradient", any_key, sentence, undecided=True)
        if all(record.stopped or record.steps > last for record in pairing.records):
            yield from state.idle_schedulers(pairing)
            yield from state.idle_clipping(pairing)
        for side, record in enumerate(pairing.records):
            stepped = {key for step in pairing.steps for key in record.step(step)["updates"]}
            entries = record.step(last)["parameters"]
            waiting = [
                key for key, own in entries.items() if own["optimized"] and not (own["frozen"] or key in stepped)
            ]
            if waiting and (record.stopped or record.steps > last):
                sentence = (
                    f"All else agrees, but the optimizer of {some((pairing.label(key, side) for key in waiting), 2)} "
                    f"has not stepped by step {last}. Raise steps= until it has."
                )
                yield Finding(last, "update", waiting[0], sentence, undecided=True)
