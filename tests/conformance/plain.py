"""The oracle: a plain PyTorch loop, which takes only its batches and its seeds from Lockstep."""

import copy
import random

import numpy as np
import torch
import torch.nn.functional as F

from lockstep.modules.noise import StepSeeds


class PlainLoop:
    """With several ranks, each has its own copy of the model and its own part of a batch."""

    def __init__(self, case, seed, example, ranks=1):
        self.case = case
        self.seeds = [StepSeeds(seed, torch.device("cpu"), rank) for rank in range(ranks)]
        self.models = [self._create(seed, example) for _ in range(ranks)]
        self.optimizers = [case.optimizer(model) for model in self.models]

    def _create(self, seed, example):
        torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        model = self.case.model()
        if self.case.dry_run:
            self._predict(model, example)
        return model

    def step(self, inputs, labels, step):
        parts = torch.arange(len(labels)).tensor_split(len(self.models))
        shares = [len(rows) / len(labels) for rows in parts]
        for model, seeds, rows, share in zip(self.models, self.seeds, parts, shares, strict=True):
            model.train()
            if self.case.kept_in_eval:
                model.get_submodule(self.case.kept_in_eval).eval()
            model.zero_grad()
            seeds.enter(step)
            loss = F.cross_entropy(self.case.logits(model, _take(inputs, rows)), labels[rows])
            (share * loss).backward()
        if len(self.models) > 1:
            self._sum_gradients()
            self._average_buffers(shares)
        for optimizer in self.optimizers:
            optimizer.step()

    def _sum_gradients(self):
        for copies in zip(*(model.parameters() for model in self.models), strict=True):
            if grads := [weight.grad for weight in copies if weight.grad is not None]:
                total = sum(grads[1:], grads[0])
                for weight in copies:
                    weight.grad = total.clone()

    @torch.no_grad()
    def _average_buffers(self, shares):
        for copies in zip(*(model.buffers() for model in self.models), strict=True):
            if copies[0].is_floating_point() and not all(buffer.equal(copies[0]) for buffer in copies):
                mean = sum(share * buffer for share, buffer in zip(shares, copies, strict=True))
                for buffer in copies:
                    buffer.copy_(mean)

    def predict(self, inputs):
        """Every rank evaluates, in case that changes a model."""
        outputs = [self._predict(model, inputs) for model in self.models]
        return outputs[0]

    @torch.no_grad()
    def _predict(self, model, inputs):
        model.eval()
        return self.case.logits(model, copy.deepcopy(inputs))

    def weights(self):
        return copy.deepcopy(self.models[0].state_dict())

    def buffer_names(self):
        return {name for name, _ in self.models[0].named_buffers(remove_duplicate=False)}


def _take(inputs, rows):
    if isinstance(inputs, dict):
        return {name: values[rows] for name, values in inputs.items()}
    return tuple(values[rows] for values in inputs) if isinstance(inputs, tuple) else inputs[rows]
