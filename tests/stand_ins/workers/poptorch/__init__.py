"""Sixteen IPUs. The device has weights of its own, which the host's model gets only by a copy."""

import itertools
from types import SimpleNamespace

import torch
from torch.func import functional_call

from poptorch import optim
from poptorch.enums import CommGroupType, OutputMode, ReductionType, VariableRetrievalMode
from poptorch.options import Options

__all__ = ["CommGroupType", "Options", "OutputMode", "ReductionType", "VariableRetrievalMode", "optim"]


def ipuHardwareIsAvailable(num_ipus=1):
    return num_ipus in (1, 2, 4, 8, 16)


def identity_loss(x, reduction):
    return {"none": x, "sum": x.sum(), "mean": x.mean()}[reduction]


def trainingModel(model, options=None, optimizer=None):
    return _Executor(model, options or Options(), optimizer)


def _groups(replicas, kind, size):
    """The group of each replica."""
    size = {CommGroupType.All: replicas, CommGroupType.NoGrouping: 1}.get(kind, size)
    return [r % (replicas // size) if kind == CommGroupType.Orthogonal else r // size for r in range(replicas)]


class _Executor:
    def __init__(self, model, options, optimizer):
        self._model, self._options, self._optimizer, self.per_replica_params = model, options, optimizer, {}

    def __getattr__(self, name):
        def replicaGrouping(comm_group_type, shards, variable_retrieval_mode):
            self.per_replica_params[name] = (comm_group_type, shards, variable_retrieval_mode)

        assert isinstance(getattr(self._model, name), torch.nn.Parameter)
        return SimpleNamespace(replicaGrouping=replicaGrouping)

    def compile(self, *args):
        options, names = self._options, {weight: name for name, weight in self._model.named_parameters()}
        assert options.simulated or options.rounds or ipuHardwareIsAvailable(options.replicas), "not a power of two"
        self._shapes, self.shards, self._holds = [arg.shape for arg in args], {}, {}
        for weight, name in names.items():
            assert weight.is_contiguous()
            holds = _groups(options.replicas, *self.per_replica_params.get(name, (CommGroupType.All, 0))[:2])
            rows = self._rows(name, weight)
            assert len(rows) == max(holds) + 1, f"{name} needs a first axis of {max(holds) + 1}"
            self._holds[name] = holds
            self.shards[name] = [row.clone().requires_grad_(weight.requires_grad) for row in rows]
        for group in self._optimizer.param_groups:
            group["params"] = [shard for weight in group["params"] for shard in self.shards[names[weight]]]
        self._optimizer.program = self
        self._optimizer.state_dict()
        self.setOptimizer(self._optimizer)

    def _rows(self, name, weight):
        return weight.detach() if name in self.per_replica_params else weight.detach()[None]

    def isAttachedToDevice(self):
        return True

    def setOptimizer(self, optimizer):
        self._rates = [group["lr"] for group in optimizer.param_groups]

    def copyWeightsToHost(self):
        for name, weight in self._model.named_parameters():
            self._rows(name, weight).copy_(torch.stack(self.shards[name]).detach())

    def load_state_dict(self, state_dict, strict=True):
        self._model.load_state_dict(state_dict, strict)
        for name, weight in self._model.named_parameters():
            for shard, row in zip(self.shards[name], self._rows(name, weight)):
                shard.detach().copy_(row)

    def getAnchoredTensor(self, short_name):
        return torch.cat(self._returned(self._gradients[self._options.anchors[short_name]]))

    def _returned(self, results):
        return {OutputMode.All: results, OutputMode.Final: results[-self._options.replicas :]}[
            self._options.output_mode
        ]

    def __call__(self, *args):
        assert [arg.shape for arg in args] == self._shapes, "the executable was compiled for other shapes"
        options, training = self._options, self._options.Training
        slices = _groups(options.replicas, *options.input_groups)
        batches = [arg.unflatten(0, (options.iterations, training.accumulation, max(slices) + 1, -1)) for arg in args]
        divisor = options.replicas * training.accumulation if training.reduction == ReductionType.Mean else 1
        losses, self._gradients = [], {}
        for iteration in range(options.iterations):
            for micro_batch, replica in itertools.product(range(training.accumulation), range(options.replicas)):
                held = {name: shards[self._holds[name][replica]] for name, shards in self.shards.items()}
                inputs = tuple(batch[iteration, micro_batch, slices[replica]] for batch in batches)
                losses.append(functional_call(self._model, held, inputs))
                trained = {name: shard for name, shard in held.items() if shard.requires_grad}
                for (name, shard), grad in zip(trained.items(), torch.autograd.grad(losses[-1], [*trained.values()])):
                    self._gradients.setdefault(f"Gradient___{name}", []).append(grad)
                    shard.grad = grad / divisor + (0 if shard.grad is None else shard.grad)
            self._update()
        return torch.stack(self._returned(losses)).detach().squeeze()

    def _update(self):
        optimizer = self._optimizer
        for group, rate in zip(optimizer.param_groups, self._rates):
            group["lr"] = rate
        torch.nn.utils.clip_grad_norm_(itertools.chain(*self.shards.values()), optimizer.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
