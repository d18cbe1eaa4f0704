"""Scoring a candidate's weights in the baseline's precision, which tells training in few bits from scoring in them."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lockstep.core.errors import RankFailed, UserError
from lockstep.core.files import to_json, write_atomically
from lockstep.experiments.executors import Job, call_once, executor_for
from lockstep.experiments.running.outcome import Outcome
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.machine import Local, Slurm
from lockstep.experiments.sweeps.verdict.side import Side, has_diverged
from lockstep.experiments.using.stored import json_object

log = logging.getLogger("lockstep.verdict")

_FOLDER, _WANTED, _SCORES = "rescored", "wanted.json", "scores.json"
_UNMOVED = "The script's score is the same without quantising, so it is of another model or of an earlier step."


def wants_rescoring(baseline: Side, candidate: Side) -> bool:
    """A script has to train again for it, so it does only if it is asked to."""
    config = candidate.config
    assert config.verdict
    if config.precision == baseline.config.precision or any(has_diverged(of.summary) for of in candidate.outcomes):
        return False
    if config.script.command:
        return config.verdict.rescore is True and baseline.config.precision.name == "fp32"
    return config.verdict.rescore is not False


def rescore(pairs: Sequence[tuple[Side, Side]], verdict_folder: Path) -> dict[Side, list[float] | str]:
    """For each pair's candidate, its cost on each seed, or else why there is none."""
    log.info("\nScoring the candidates in the baseline's precision")
    folder = verdict_folder / _FOLDER
    summaries = (_by_running_again if pairs[0][1].config.script.command else _from_the_weights)(pairs, folder)
    found: dict[Side, list[float] | str] = {}
    for _, side in pairs:
        own = [summaries[job.number] for job in side.jobs]
        errors = [each.get("error", "It did not finish.") for each in own if "test" not in each]
        costs = list(map(side.cost_in, own))
        is_unmoved = side.config.script.command and costs == side.costs()
        found[side] = errors[0] if errors else _UNMOVED if is_unmoved else costs
    return found


def _from_the_weights(pairs: Sequence[tuple[Side, Side]], folder: Path) -> dict[int, dict[str, Any]]:
    """One call scores all of them, so that a verdict waits in SLURM's queue only once."""
    wanted = {
        str(job.number): {
            "run": str(job.path.absolute()),
            "precision": baseline.config.plain()["precision"],
            "as_trained": outcome.summary["test"]["loss"],  # which tells if the job has trained on since
        }
        for baseline, side in pairs
        for job, outcome in zip(side.jobs, side.outcomes, strict=True)
    }
    known = json_object(folder / _SCORES)
    if _missing(wanted, known):
        config = pairs[0][1].config
        launcher = config.launcher
        if isinstance(launcher, Slurm):
            launcher = launcher.model_copy(update={"nodes": 1, "nproc": 1})
        else:
            launcher = Local(name="local", timeout=launcher.timeout)
        folder.mkdir(exist_ok=True)
        write_atomically(folder / _WANTED, to_json({"wanted": wanted, "known": known}))
        config = config.model_copy(update={"launcher": launcher, "output_dir": str(folder)})
        try:
            call_once(f"{__name__}:score_what_is_wanted", config, folder / _SCORES)
        except (RankFailed, UserError) as error:
            return {int(job): {"error": str(error)} for job in wanted}
        known = json_object(folder / _SCORES)
    return {int(job): known[job] for job in wanted}


def score_what_is_wanted(configs: Sequence[Config]) -> None:
    from lockstep.experiments.using.scoring import score_in_precision  # which imports torch

    (config,) = configs
    folder = Path(config.output_dir)
    order = json_object(folder / _WANTED)
    known = order["known"]
    for job, request in _missing(order["wanted"], known).items():
        known[job] = {"of": request} | score_in_precision(Path(request["run"]), request["precision"], config)
    write_atomically(folder / _SCORES, to_json(known))
    (folder / _WANTED).unlink()


def _missing(wanted: dict[str, Any], known: dict[str, Any]) -> dict[str, Any]:
    scored = {job: each["of"] for job, each in known.items() if "test" in each}
    return {job: request for job, request in wanted.items() if scored.get(job) != request}


def _by_running_again(pairs: Sequence[tuple[Side, Side]], folder: Path) -> dict[int, dict[str, Any]]:
    """Each script trains as it did, up to the step after which it printed its score, and goes on unquantised."""
    summaries = {}
    for job, outcome in (each for _, side in pairs for each in zip(side.jobs, side.outcomes, strict=True)):
        if not (step := outcome.summary["script"].get("scored_after")):
            summaries[job.number] = {"error": "The step after which the script prints its score is not known."}
            continue
        script = job.config.script.model_copy(update={"unquantize_after": step})
        again = Job(job.config.model_copy(update={"script": script, "output_dir": str(folder / str(job.number))}))
        try:
            executor_for(again.config).run([again])
            summaries[job.number] = Outcome.read(again.path).summary
        except UserError as error:  # if it was refused, its folder still has an earlier score
            summaries[job.number] = {"error": str(error)}
    return summaries
