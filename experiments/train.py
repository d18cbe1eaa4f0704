"""python -m experiments.train: train a model, an ensemble or, with -m, a sweep."""

from contextlib import suppress
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from lockstep.core.errors import UserError
from lockstep.experiments import cli
from lockstep.experiments.config.composition import CONF, has_a_searching_sweeper, has_our_sweeper, is_swept


@hydra.main(str(CONF), "train", version_base="1.3")
def main(composed: DictConfig) -> float | None:
    """Run one job, and return its metric if it has ended. In a sweep, only Hydra's launchers call this."""
    return cli.call_job(_job, composed)


def _job(values: dict[str, Any]) -> float | None:
    from lockstep.experiments.config.conflicts import NO_VALIDATION
    from lockstep.experiments.config.validation import validate

    config = validate(values)
    if config.search and not is_swept():
        raise UserError(f"search={config.search.name} is a sweep. Add -m, and values such as optimizer.lr=0.1,0.3,1.")
    if config.search and config.search.rungs and not has_our_sweeper(HydraConfig.get()):
        raise UserError(f"search={config.search.name} needs Lockstep's own sweeper. Drop hydra/sweeper.")
    if config.launcher.name == "fused" and is_swept():
        raise UserError(
            "launcher=fused needs Lockstep's own sweeper and launcher. Drop hydra/sweeper and hydra/launcher."
        )

    from lockstep.experiments.executors import Job, Stopped, executor_for
    from lockstep.experiments.running.outcome import Outcome

    job = Job(config)
    with suppress(Stopped):  # the folder tells whether that was before the end
        if not executor_for(config).run([job]):
            return None
    outcome = Outcome.read(job.path)
    outcome.tell()
    if outcome.status == "interrupted":
        advice = f"To {'begin again' if config.script.command else 'resume'}, run the same command with"
        raise cli.Unfinished(f"{advice} output_dir={job.path}", cli.INTERRUPTED)
    if outcome.status == "finished" and config.script.command:
        return outcome.value
    if outcome.status != "finished" or outcome.value is None:
        raise cli.Unfinished(outcome.summary.get("error", f"The {outcome.metric} is not finite."), cli.FAILED)
    if outcome.split == "test" and has_a_searching_sweeper():
        raise UserError(NO_VALIDATION)
    return outcome.value


def command() -> None:
    cli.compose_and_call(main)


if __name__ == "__main__":
    cli.run(command)
