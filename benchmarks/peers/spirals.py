"""One spirals MLP in plain PyTorch, and as a Hydra app."""

from collections.abc import Callable

import hydra
import torch
import torch.nn.functional as F
from omegaconf import DictConfig
from torch import nn

from lockstep.data.offline import spirals

POINTS, LABELS = spirals(seed=0, size=100, test_size=1, rotations=1, noise=0.05).train.take(torch.arange(100))


def stepper(seed: int, lr: float) -> Callable[[], None]:
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr)

    def step() -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(POINTS), LABELS).backward()
        optimizer.step()

    return step


@hydra.main(version_base="1.3")
def main(config: DictConfig) -> None:
    """It trains, and neither scores nor saves."""
    torch.set_num_threads(1)  # a second thread only slows a model this small
    step = stepper(config.seed, config.lr)
    for _ in range(2000):
        step()


if __name__ == "__main__":
    main()
