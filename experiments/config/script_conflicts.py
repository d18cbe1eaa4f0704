"""Settings that cannot be right for a user's script."""

from collections.abc import Iterator

from lockstep.experiments.config.script_words import placeholders
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.machine import Slurm
from lockstep.experiments.schema.precision import Quantized
from lockstep.experiments.schema.script import Script
from lockstep.launch.dist_env import dist_env

_OF_THE_JOB = {"seed", "output_dir"}
# These belong to a training loop, or `quantize` has no argument for them. Each must keep its default.
ONLY_FOR_THE_TRAINER = {
    **dict.fromkeys(("backend", "around", "loss_scale"), "auto"),
    **dict.fromkeys(("level", "initial_scale", "growth_interval", "hysteresis")),
    **{"linear_only": False, "named_only": False, "margin": 0, "history": 1024, "amax": "max"},
}


def script_conflicts(config: Config) -> Iterator[str]:
    script = config.script
    if not script.command:
        if script != Script():
            yield "The keys under script are for a command of your own. Give it after --, as in -- python train.py."
        return
    given, used = set(script.model_extra or ()), placeholders(script.command)
    for name in sorted(given & _OF_THE_JOB):
        yield f"{{{name}}} is the job's own. Write {name}=VALUE in place of +script.{name}."
    for name in sorted(given - used - _OF_THE_JOB):
        yield f"script.{name} would change nothing, since the command has no {{{name}}}. Put that in, or drop the key."
    for name in sorted(used - given - _OF_THE_JOB):
        yield f"Nothing fills {{{name}}} in the command. Add +script.{name}=VALUE or, for braces, write {{{{{name}}}}}."
    if config.verdict and not script.score:
        yield "A verdict needs a score. Give the text that your script prints before it: 'script.score=val loss'."
    if script.val_score and not script.score:
        yield "script.val_score stands beside a score. Give that as script.score."
    if script.unquantize_after is not None and not isinstance(config.precision, Quantized):
        yield "script.unquantize_after would change nothing without an 8- or 4-bit precision. Drop it."
    if config.search or config.parity:
        instead = "Sweep over a grid with -m" if config.search else "Use lockstep diff"
        yield f"A {'search' if config.search else 'parity check'} cannot run a script. {instead}."
    launcher = config.launcher
    is_one_process = launcher.name == "local" or (isinstance(launcher, Slurm) and launcher.ranks == 1)
    if not is_one_process or dist_env():
        yield (
            "A script starts its own ranks. Use launcher=local, or launcher=slurm with one node and launcher.nproc=1, "
            "and put torchrun after --."
        )
    yield from _precision_conflicts(config)


def _precision_conflicts(config: Config) -> Iterator[str]:
    precision = config.precision
    if precision.name != "fp32" and not isinstance(precision, Quantized):
        yield (
            f"precision={precision.name} needs a change to the training loop, which is your script's. "
            "Pass it a switch of its own, as in +script.dtype=float32,bfloat16 with --dtype {dtype}."
        )
    for key, value in ONLY_FOR_THE_TRAINER.items():
        if getattr(precision, key, value) != value:
            yield f"precision.{key} is only for Lockstep's own trainer. Drop it."
