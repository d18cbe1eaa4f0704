"""Dividing a sweep's jobs into stacks, each of which is one training. Jobs come as their plain configs."""

import sys
from collections.abc import Sequence
from typing import Any

from lockstep.core.trees import named_leaves

# The keys that may differ within a stack. So may every float under `optimizer`, those in its `groups` too.
PER_MEMBER = (
    "seed",
    "output_dir",
    "train.clip_norm",
    "train.label_smoothing",
    "train.patience",
    "schedule.warmup_steps",
)
_OTHER_FILES = 64  # that a training may have open
_ENOUGH_FILES = 10240  # which is the most that macOS grants


def shared(job: dict[str, Any]) -> str:
    """All that the jobs of a stack must have in common."""

    def may_differ(key: str, value: Any) -> bool:
        numbers = value if isinstance(value, list) and value else [value]
        return key in PER_MEMBER or (key.startswith("optimizer.") and all(type(each) is float for each in numbers))

    groups = {str(number): group for number, group in enumerate(job["optimizer"]["groups"] or ())}
    values = named_leaves(job | {"optimizer": job["optimizer"] | {"groups": groups}}, ".")
    # A user's loss may weigh probabilities otherwise than class numbers, so it gets one kind or the other.
    smooths = bool(job["loss"]["_target_"] and job["train"]["label_smoothing"])
    validates_every_epoch = job["train"]["patience"] is not None
    return repr([smooths, validates_every_epoch, *(item for item in values.items() if not may_differ(*item))])


def plan(jobs: Sequence[dict[str, Any]]) -> list[list[int]]:
    """The indices of the jobs in each stack, in the order of their first jobs."""
    stacks: list[list[int]] = []
    filling: dict[str, list[int]] = {}
    for index, job in enumerate(jobs):
        form = shared(job)
        if form not in filling or len(filling[form]) >= _capacity(job):
            stacks.append([])
            filling[form] = stacks[-1]
        filling[form].append(index)
    return stacks


def obstacle(job: dict[str, Any]) -> str | None:
    """What keeps a job from sharing a stack."""
    if job["precision"]["backend"] in ("te", "msamp") or job["accelerator"]["name"] == "ipu":
        return "a vendor's software trains one model at a time"
    may_use_fp8 = "fp8" in job["precision"]["name"] or job["precision"]["name"] == "custom"
    if job["precision"]["backend"] == "torch" and may_use_fp8:
        return "vmap cannot batch the scaled matmul"
    return None


def _capacity(job: dict[str, Any]) -> int:
    if job["launcher"]["name"] != "fused" or obstacle(job):
        return 1
    files_per_job = 1 if job["logger"]["name"] == "none" else 4  # its lock, and what a logger keeps open
    return max(1, min(job["launcher"]["max_jobs"], (_most_open_files() - _OTHER_FILES) // files_per_job))


def _most_open_files() -> int:
    """The process's limit, once that has been raised as far as the system allows."""
    if sys.platform == "win32":
        return _ENOUGH_FILES
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _ENOUGH_FILES if hard == resource.RLIM_INFINITY else min(hard, _ENOUGH_FILES)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return max(soft, wanted)
