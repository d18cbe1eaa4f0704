"""Dividing a sweep's jobs into stacks, each of which is one training. Jobs come as their plain configs."""

from collections.abc import Sequence
from typing import Any

from lockstep.core.trees import named_leaves

# The keys whose values can be a tensor with an entry for each member.
PER_MEMBER = (
    *("seed", "optimizer.lr", "optimizer.weight_decay", "optimizer.momentum", "optimizer.beta1", "optimizer.beta2"),
    *("train.clip_norm", "train.label_smoothing", "schedule.warmup_steps"),
)


def plan(jobs: Sequence[dict[str, Any]]) -> list[list[int]]:
    """The indices of the jobs in each stack, in the order of their first jobs."""
    stacks: list[list[int]] = []
    filling: dict[str, list[int]] = {}
    for index, job in enumerate(jobs):
        form = repr([item for item in named_leaves(job, ".").items() if item[0] not in (*PER_MEMBER, "output_dir")])
        if form not in filling or len(filling[form]) >= _capacity(job):
            stacks.append([])
            filling[form] = stacks[-1]
        filling[form].append(index)
    return stacks


def obstacle(job: dict[str, Any]) -> str | None:
    """What keeps a job from sharing a stack."""
    if job["model"]["name"] == "vit" and job["model"]["checkpointing"]:
        return "vmap cannot recompute activations"
    if job["optimizer"]["name"] == "custom":
        return "an optimizer of your own takes no rates by member"
    if job["optimizer"]["backend"] == "apex":
        return "apex takes no rates by member"
    if job["precision"]["backend"] in ("te", "msamp") or job["accelerator"]["name"] == "ipu":
        return "a vendor's stack trains one model at a time"
    if job["precision"]["backend"] == "torch" and "fp8" in job["precision"]["name"]:
        return "vmap cannot batch the scaled matmul"
    return None


def _capacity(job: dict[str, Any]) -> int:
    return job["launcher"]["max_jobs"] if job["launcher"]["name"] == "fused" and not obstacle(job) else 1
