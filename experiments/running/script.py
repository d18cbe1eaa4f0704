"""A user's script as a job. It runs the command, and turns what that printed and did into a run folder."""

import codecs
import inspect
import logging
import math
import shlex
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from lockstep.core.environment import expanded, redacted
from lockstep.core.errors import UserError
from lockstep.experiments.config.script_words import filled, placeholders
from lockstep.experiments.running.fingerprints import keep_read
from lockstep.experiments.running.interruption import deferred_signals
from lockstep.experiments.running.jobs import leave_pages
from lockstep.experiments.running.manifest import sweep_of
from lockstep.experiments.running.script_folder import own_files, script_is_done, stored, take_back
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.precision import Quantized
from lockstep.report.console import print_messages
from lockstep.runs.folder import RunFolder, locked
from lockstep.scripts.inside.reports import NO_MODEL
from lockstep.scripts.job import LOG, ScriptRun
from lockstep.scripts.score import read_score

log = logging.getLogger("lockstep.script")

_OUT_OF_TIME = "SLURM ended the job before the script was done. If that was its time limit, raise launcher.minutes."


def run_script(configs: Sequence[Config]) -> bool:
    """Its folder tells how the script ended, and a failure is raised too. False if a signal has stopped it."""
    (config,) = configs
    print_messages()
    folder = RunFolder(Path(config.output_dir))
    folder.config()  # a stranger's folder does not even get a lock file
    with locked(folder.path), deferred_signals() as interrupted:
        if script_is_done(config):
            log.info(f"{folder.path} has finished; there is nothing to do.")
            return True
        arguments = quantize_arguments(config)
        script = ScriptRun(words_for(config), folder.path)
        queued = {key: value for key, value in folder.summary().items() if key == "slurm_job"}
        facts = {"metric": "loss", "higher_is_better": config.script.higher_is_better, "script": {}, **queued}
        folder.begin(stored(config), {"status": "running", "steps": 0, **facts})
        ours = own_files(folder.path)
        ending: dict[str, Any] = {"status": "interrupted"}
        start = time.monotonic()
        try:
            observer = "lockstep.scripts.quantizing:start" if arguments else ".job:start"
            settings = {"untrained": config.train.max_steps == 0, "unquantize_after": config.script.unquantize_after}
            observe(script, config, observer, settings, arguments, interrupted)
            if not interrupted():
                ending = _result(script, config) | {"train_seconds": time.monotonic() - start}
            elif config.launcher.name == "slurm":  # where a requeued job would begin again, and meet the same limit
                raise UserError(_OUT_OF_TIME)
        except UserError as error:
            ending = {"status": "failed", "error": redacted(str(error))}
            raise UserError(ending["error"]) from None
        finally:
            take_back(folder.path, ours)
            keep_read(folder, config, script.read)
            counts = {name: getattr(script, name) or None for name in ("samples", "tokens", "parameters")}
            folder.summarize({"steps": script.steps, "world_size": script.ranks} | counts | facts | ending)
            leave_pages([config])
    return ending["status"] != "interrupted"


def words_for(config: Config) -> list[str]:
    assert config.script.command
    own = {"seed": config.seed, "output_dir": Path(config.output_dir).absolute()}
    return expanded(filled(config.script.command, (config.script.model_extra or {}) | own))


def quantize_arguments(config: Config) -> dict[str, Any] | None:
    """The recipe, and each of the precision's keys for which `quantize` has an argument of the same name."""
    if not isinstance(config.precision, Quantized):
        return None
    import torch

    from lockstep.experiments.builders.precisions import build_precision
    from lockstep.precision.library import quantize

    keys = config.precision.model_dump(include=set(inspect.signature(quantize).parameters))
    recipe = build_precision(config, torch.device("cpu"), stacked=False).recipe
    return {key: value for key, value in keys.items() if value is not None} | {"precision": recipe}


def observe(
    script: ScriptRun,
    config: Config,
    observer: str,
    settings: Mapping[str, Any],
    arguments: Mapping[str, Any] | None,
    interrupted: Callable[[], bool],
) -> None:
    """Run the script with the job's seed. One that is no part of a sweep prints as it would by itself."""
    is_alone = not (config.verdict or sweep_of(script.folder).jobs)
    echo = _Echo(script.folder / LOG) if is_alone else lambda: None
    if is_alone:
        log.info(redacted(f"Running {shlex.join(script.words)}"))
    shifts_seeds = "seed" not in placeholders(str(config.script.command))
    try:
        script.run(observer, settings, arguments, config.seed, shifts_seeds, lambda: echo() or interrupted())
    finally:
        echo()
        for file in filter(Path.is_file, script.logs) if "${oc.env:" in str(config.script) else ():
            file.write_text(redacted(file.read_text(errors="replace")))


class _Echo:
    """Prints what a log has gained."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._shown = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def __call__(self) -> None:
        if self._file.is_file():
            with self._file.open("rb") as file:
                file.seek(self._shown)
                sys.stdout.write(redacted(self._decoder.decode(file.read())))
                self._shown = file.tell()
            sys.stdout.flush()


def _result(script: ScriptRun, config: Config) -> dict[str, Any]:
    result: dict[str, Any] = {"status": "finished"}
    if isinstance(config.precision, Quantized):
        result["precision"] = {"name": config.precision.name, **_coverage(script, config.script.unquantize_after)}
        if config.precision.accumulator != "fp32":
            result["precision"]["accumulator"] = config.precision.accumulator
    if config.script.score:
        score = read_score(script.logs, config.script.score)
        result["script"] = {"line": score.line, "resolution": score.resolution}
        if "precision" in result and "${oc.env:" not in str(config.script):  # or the log has been rewritten
            result["script"]["scored_after"] = script.steps_before(config.script.score)
        scores = {"test": score}
        if config.script.val_score:
            scores["val"] = read_score(script.logs, config.script.val_score, "script.val_score")
        if lost := [each for each in scores.values() if not math.isfinite(each.value)]:
            result |= {"status": "diverged", "error": f"The score is not finite: {lost[0].line}"}
        else:
            result |= {split: {"loss": each.value} for split, each in scores.items()}
    return result


def _coverage(script: ScriptRun, unquantize_after: int | None) -> dict[str, Any]:
    """Each measurement holds until the next. Of those that several processes took at one step, the lowest counts."""
    events = sorted((of for of in script.events if "precision" in of), key=lambda of: -of["precision"]["coverage"])
    if not (by_step := dict(sorted({event["step"]: event["precision"] for event in events}.items()))):
        raise UserError(NO_MODEL)
    last = max(script.steps, *by_step)
    bounds = [*by_step, min(last, unquantize_after or last) + 1]
    low_steps = sum((end - step) * by_step[step]["coverage"] for step, end in pairwise(bounds))
    measured = [event["precision"] for event in events]
    worst: dict[str, Any] = max(measured, key=lambda of: (of["missed"], of["coverage"]))
    return worst | {
        "coverage": round(low_steps / (last + 1 - bounds[0]), 12),
        "layers": list(dict.fromkeys(layer for each in measured for layer in each["layers"])),
    }
