"""Train 64 seeds of a classifier at once. The three marked lines are all that differs from a loop for one seed."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lockstep import Ensemble  # lockstep

pixels, digits = load_digits(return_X_y=True)
data = TensorDataset(torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits))
loader = DataLoader(data, batch_size=128, shuffle=True, generator=torch.Generator().manual_seed(0))


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def loss_of(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    images, labels = batch
    return F.cross_entropy(model(images), labels)


def make_optimizer(model: nn.Module, member: int = 0) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=0.01)


ensemble = Ensemble(make_model, loss_of, make_optimizer, seeds=range(64))  # lockstep
for epoch in range(1, 6):
    for batch in loader:
        loss = ensemble.step(batch)  # lockstep
    print(f"epoch {epoch}: the loss is {loss.mean():.3f}, from {loss.min():.3f} to {loss.max():.3f}")
