"""Settings that a resumed run may change, although they can move its weights.

A sweep reuses a job only if it has trained under the command's, and its tables show those in which its jobs differ.
"""

from typing import Any

from lockstep.experiments.running.resuming import as_begun
from lockstep.experiments.schema import Config
from lockstep.experiments.sweeps.values import spelled
from lockstep.launch.dist_env import dist_env
from lockstep.runs.folder import RunFolder

LENGTH = ("train.epochs", "train.max_steps")  # a job that is shorter than the command's trains on


def conditions_of(folder: RunFolder) -> dict[str, str]:
    """Those under which a job has trained."""
    summary = folder.summary()
    if "device" not in summary or not (frozen := folder.config()):
        return {}
    ranks = 1 if summary["engine"] == "member_parallel" else summary["world_size"]
    return _conditions(frozen, ranks, summary["device"].partition(":")[0])


def would_train_alike(config: Config, folder: RunFolder) -> bool:
    """Whether a new job with this config would train as the one in the folder has."""
    then = conditions_of(folder) if folder.is_trained() else {}
    if not then:
        return True
    ranks = config.launcher.ranks or (own.size if (own := dist_env()) else 1)
    if ranks > 1 and len(config.ensemble.members) > 1 and then["ranks"] == "1":  # which divide the members
        ranks = 1
    device = config.accelerator.name
    is_open = device == "auto" or then["device"].startswith(device)
    now = _conditions(as_begun(config, folder.config()).plain(), ranks, then["device"] if is_open else device)
    return all(now[key] == value for key, value in then.items() if key not in LENGTH)


def _conditions(config: dict[str, Any], ranks: int, device: str) -> dict[str, str]:
    ranks = 1 if config["launcher"]["name"] == "fused" else ranks
    return {key: spelled(config["train"][key.partition(".")[2]]) for key in (*LENGTH, "train.accumulate")} | {
        "train.sync_batchnorm": spelled(ranks == 1 or config["train"]["sync_batchnorm"] is not False),
        "accelerator.tf32": spelled(config["accelerator"].get("tf32", False)),
        "device": device,
        "ranks": str(ranks),
    }
