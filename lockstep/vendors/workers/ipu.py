"""Graphcore's PopTorch, which compiles the forward pass, the backward pass and the update into one program."""

from __future__ import annotations

from typing import Any

import poptorch
from torch import Tensor, nn

from lockstep.core.errors import UserError
from lockstep.core.trees import from_paths, leaves, leaves_by_path
from lockstep.vendors.workers.task import WorkerTask, named_tensors

_OPTIMIZERS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW", "lamb": "LAMB"}
_GROUPS = {"consecutive": "Consecutive", "orthogonal": "Orthogonal", "none": "NoGrouping"}


class IpuTrainer:
    def __init__(self, task: WorkerTask, layout: dict[str, Any], simulator: bool, inputs: Any, targets: Tensor) -> None:
        """`layout` has the fields of a Layout. The program is compiled for batches shaped as this one."""
        if not simulator and not poptorch.ipuHardwareIsAvailable(_rounded_up(layout["replicas"])):
            raise UserError(
                f"PopTorch finds no device of {_rounded_up(layout['replicas'])} IPUs. "
                "Check gc-monitor, lower layout.replicas, or add accelerator.simulator=true."
            )
        self._task = task
        self._model = _with_loss(task, list(leaves_by_path(inputs)))
        self._axes = (layout["iterations"], layout["accumulate"], layout["replicas"])
        clipping = {"max_grad_norm": task.clip_norm} if task.clip_norm else {}
        constructor = getattr(poptorch.optim, _OPTIMIZERS[task.optimizer])
        self._optimizer = constructor(task.groups(self._model), **task.arguments, **clipping)
        self._program = poptorch.trainingModel(self._model, _options(task, layout, simulator), self._optimizer)
        for name, group in layout["weights"].items():
            if group["kind"] != "all":
                # PopTorch calls the second argument `shards`, and means the size of a group.
                getattr(self._program, name).replicaGrouping(
                    _group_type(group["kind"]), group["size"] or 0, poptorch.VariableRetrievalMode.OnePerGroup
                )
        self._program.compile(*leaves(inputs), targets)
        if not self._program.isAttachedToDevice():
            self._program.attachToDevice()

    def step(self, inputs: Any, targets: Tensor, lr: float, **_: Any) -> dict[str, Any]:
        """PopTorch cuts up the batch itself, and has its own random stream."""
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._program.setOptimizer(self._optimizer)
        losses = self._program(*leaves(inputs), targets).reshape(self._axes).mean(1)
        return {"losses": losses, "gradients": {n: self._gradient(n) for n in self._task.captured}}

    def _gradient(self, name: str) -> Tensor:
        """Read the last iteration's gradient. An anchor has each micro-batch's, joined along the first axis."""
        shape = self._task.weights[name].shape[name in self._program.per_replica_params :]
        return self._program.getAnchoredTensor(name).reshape(*self._axes, *shape)[-1].mean(0)

    def read(self) -> dict[str, Any]:
        self._program.copyWeightsToHost()
        return {"tensors": named_tensors(self._model), "scales": {}}

    def memory(self) -> dict[str, Tensor]:
        return self._optimizer.state_dict()["ipu_state"]

    def load(self, weights: dict[str, Tensor], memory: dict[str, Tensor]) -> None:
        self._program.load_state_dict(weights)
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), "ipu_state": memory})
        self._program.setOptimizer(self._optimizer)


def _options(task: WorkerTask, layout: dict[str, Any], simulator: bool) -> Any:
    options = poptorch.Options()
    options.useIpuModel(simulator)
    options.randomSeed(task.seed % 2**31)
    options.autoRoundNumIPUs(True)  # devices come in powers of two, and the IPUs left over stay idle
    options.replicationFactor(layout["replicas"])
    options.deviceIterations(layout["iterations"])
    options.Training.gradientAccumulation(layout["accumulate"])
    reduction = poptorch.ReductionType.Mean if layout["reduction"] == "mean" else poptorch.ReductionType.Sum
    options.Training.accumulationAndReplicationReductionType(reduction)
    inputs = layout["inputs"]
    if inputs["kind"] == "all":  # which it refuses by that name
        options.inputReplicaGrouping(layout["replicas"], _group_type("consecutive"))
    elif inputs["kind"] != "none":
        options.inputReplicaGrouping(inputs["size"], _group_type(inputs["kind"]))
    options.outputMode(poptorch.OutputMode.All)  # any loss may be the one that diverges
    for name in task.captured:
        options.anchorTensor(name, f"Gradient___{name}")
    return options


def _group_type(kind: str) -> Any:
    return getattr(poptorch.CommGroupType, _GROUPS[kind])


def _rounded_up(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _with_loss(task: WorkerTask, paths: list[tuple[str | int, ...]]) -> nn.Module:
    """Put the loss into the model's own `forward`. PopTorch cannot group the nested parameters of a wrapper."""
    model = task.model()
    for weight in model.parameters():
        weight.data = weight.data.contiguous()  # it copies their memory as it lies, and LeNet's is channels-last

    class WithLoss(type(model)):  # type: ignore[misc]
        def forward(self, *tensors: Tensor) -> Tensor:
            inputs = from_paths(paths, tensors[:-1])
            return poptorch.identity_loss(task.loss(super().forward, inputs, tensors[-1]), reduction="none")

    model.__class__ = WithLoss
    return model
