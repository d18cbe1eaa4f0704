"""Runs two scripts, or one beside a record, and writes what their comparison found to diff.json."""

import logging
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lockstep.core.errors import UserError
from lockstep.core.files import to_json, write_atomically
from lockstep.scripts.comparing.comparison import Comparison
from lockstep.scripts.comparing.findings import FAULT, FP32, SIDES, Finding
from lockstep.scripts.comparing.noise import Noise
from lockstep.scripts.record import Options, Record, make_record

log = logging.getLogger(__name__)

RESULT = "diff.json"
LOGS = ("baseline.log", "candidate.log", "noise.log")
Side = Record | Sequence[str]  # a record, or a command's words

_FP32_PERTURBATION = 2.0**-20  # a long sum errs by more than one rounding
_MOST_NOISE_IN_16_BITS = 1.5  # two unrelated gradients of one length differ by 1.4


def diff(baseline: Side, candidate: Side, folder: Path, options: Options) -> dict[str, Any]:
    """Compare two sides, and leave the result and their logs in `folder`."""
    sides = (baseline, candidate)
    _check_records([side for side in sides if isinstance(side, Record)], options)
    with tempfile.TemporaryDirectory(prefix="lockstep-") as temporary:
        comparison = _compare(sides, Path(temporary), folder, options)
        result = _result(comparison, sides)
    write_atomically(folder / RESULT, to_json(result, indent=1))
    return result


def _check_records(records: Sequence[Record], options: Options) -> None:
    for record in records:
        if record.dropout != options.dropout:
            raise UserError(
                f"The record in {record.folder} was made with dropout={str(record.dropout).lower()}. Record it again "
                f"with dropout={str(options.dropout).lower()}."
            )
        if record.stopped and record.steps < options.steps:
            raise UserError(
                f"The record in {record.folder} has {record.steps} steps. Record it again with steps={options.steps}."
            )
    if len({record.kept for record in records}) > 1 and any(record.is_sampled for record in records):
        raise UserError("These records keep different elements. Make both with the same steps= and megabytes=.")


def _compare(sides: Sequence[Side], temporary: Path, folder: Path, options: Options) -> Comparison:
    """The baseline leads, unless only the candidate is a record. Noise is measured only if the result depends on it."""
    commands = {index: side for index, side in enumerate(sides) if not isinstance(side, Record)}
    records = {index: side for index, side in enumerate(sides) if isinstance(side, Record)}
    leader = next(iter(records.values()), None)
    for index, words in commands.items():
        log.info(f"Running the {SIDES[index]}: {shlex.join(words)}")
        records[index] = make_record(words, temporary / SIDES[index], folder / LOGS[index], options, leader)
        if leader is None:  # it goes on for as many steps as its GradScaler skipped
            leader = records[index]
            options = replace(options, steps=max(options.steps, leader.steps))

    def compared(noise: Noise) -> Comparison:
        return Comparison(records[0], records[1], options.steps, noise, restarted=bool(commands))

    comparison = compared(Noise())
    if not commands:
        if comparison.first and _could_be_rounding(comparison, 0):
            why = "Between two records, rounding cannot be ruled out as the cause. Give one side as a command."
            comparison.first = replace(comparison.first, sentence=f"{comparison.first.sentence} {why}", undecided=True)
        return comparison
    side = max(commands, key=lambda index: records[index].roundoff)
    reruns: list[Record] = []
    for sign in (1, -1):  # a ReLU that lies at zero flips under one of the two
        if not _could_be_rounding(comparison, len(reruns)):
            break
        log.info(f"Running the {SIDES[side]} again with a rounding error in its weights, to measure the noise")
        size = sign * max(comparison.pairing.roundoff, _FP32_PERTURBATION)
        reruns.append(make_record(commands[side], temporary / str(sign), folder / LOGS[2], options, leader, size))
        comparison = compared(Noise(side, reruns))
    return comparison


def _could_be_rounding(comparison: Comparison, measurements: int) -> bool:
    """Whether one more measurement of the noise might explain the first difference."""
    if (first := comparison.first) is None:
        return False
    if first.kind in ("input", "output"):  # which mostly count only because a gradient differs
        differing = (own for own in comparison.findings if own.differs and own.step == first.step)
        first = next((own for own in differing if own.kind == "gradient"), first)
    if not first.may_be_noise:
        return False
    if comparison.pairing.roundoff == FP32:
        return first.error < FAULT / 2
    return first.error < (3 * first.tolerance if measurements else _MOST_NOISE_IN_16_BITS)


def _result(comparison: Comparison, sides: Sequence[Side]) -> dict[str, Any]:
    pairing, first = comparison.pairing, comparison.first

    def place(finding: Finding) -> dict[str, Any]:
        name, model = pairing.name(finding.key), pairing.model(finding.key)
        return {
            "step": finding.step,
            "kind": finding.kind,
            "name": name,
            "model": model,
            "error": finding.error,
            "tolerance": finding.tolerance,
        }

    rows: dict[tuple[int, str, str], Finding] = {}
    for finding in comparison.findings:  # of several findings about one tensor, a difference counts
        key = (finding.step, finding.kind, finding.key)
        if key not in rows or (finding.differs and not rows[key].differs):
            rows[key] = finding
    if first is None:
        conclusion, explanation = f"The same training, over {len(pairing.steps)} steps.", _about_agreement(comparison)
    elif first.undecided:
        conclusion, explanation = f"Undecided: the two cannot be compared from step {first.step} on.", first.sentence
    else:
        conclusion = (
            f"Not the same training. The first difference is in step {first.step}: {first.kind}, "
            f"{pairing.label(first.key)}."
        )
        explanation = first.sentence
    return {
        "format": 1,
        "same": True if first is None else None if first.undecided else False,
        "first": place(first) if first else None,
        "conclusion": conclusion,
        "explanation": explanation,
        "notes": list(comparison.notes()),
        "steps": len(pairing.steps),
        **{
            name: {
                "given": str(side.folder) if isinstance(side, Record) else shlex.join(side),
                "torch": record.torch,
                "ranks": record.ranks,
                "roundoff": record.roundoff,
            }
            for name, side, record in zip(SIDES, sides, pairing.records, strict=True)
        },
        "compared": [place(finding) for finding in rows.values()],
    }


def _about_agreement(comparison: Comparison) -> str:
    gradients = [finding for finding in comparison.findings if finding.kind == "gradient"]
    worst = max(gradients, key=lambda finding: finding.error)
    subject = f"The gradients and updates of {len({finding.key for finding in gradients})} parameters"
    if not any(finding.error for finding in comparison.findings):
        return f"{subject} are equal."
    if not worst.error:
        return f"{subject} agree, and the gradients are equal."
    return (
        f"{subject} agree. The largest error in a gradient is {worst.error:.1e}, where rounding explains "
        f"{worst.tolerance:.1e}."
    )
