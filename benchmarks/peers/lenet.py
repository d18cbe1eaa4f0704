"""LeNet with a per-tensor LAMB in plain PyTorch."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

Batches = Iterator[tuple[Tensor, Tensor]]


class _Images(Dataset[tuple[Tensor, int]]):
    """Does for each image what torchvision's MNIST does."""

    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self.images, self.labels = images, labels
        self.transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.1307, 0.3081)])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.images[index, 0].numpy())), int(self.labels[index])


def loader(images: Tensor, labels: Tensor, workers: int) -> DataLoader[tuple[Tensor, int]]:
    return DataLoader(_Images(images, labels), 64, shuffle=True, num_workers=workers)


def endless(batches: Iterable[Any]) -> Batches:
    while True:
        yield from batches


def tensor_batches(images: Tensor, labels: Tensor) -> Batches:
    while True:
        for index in torch.randperm(len(labels)).split(64):
            yield (images[index] / 255 - 0.1307) / 0.3081, labels[index]


def model() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 20, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10)),
    )


class Lamb(torch.optim.Optimizer):
    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__(weights, {"lr": 0.0025})

    def step(self, closure: Any = None) -> Any:
        loss = closure and closure()
        with torch.no_grad():
            for weight in self.param_groups[0]["params"]:
                if weight not in self.state:
                    self.state[weight] = {"mean": torch.zeros_like(weight), "square": torch.zeros_like(weight)}
                mean, square = self.state[weight].values()
                mean.lerp_(weight.grad, 0.1)
                square.mul_(0.999).addcmul_(weight.grad, weight.grad, value=0.001)
                update = (mean / square.sqrt().add_(1e-6)).add_(weight, alpha=0.01)
                weight.add_(update, alpha=-0.0025 * float(weight.norm().clamp(max=10) / update.norm()))
        return loss


def stepper(batches: Batches, channels_last: bool) -> Callable[[], None]:
    network = model().to(memory_format=torch.channels_last) if channels_last else model()
    optimizer = Lamb(network.parameters())

    def step() -> None:
        images, labels = next(batches)
        optimizer.zero_grad()
        F.cross_entropy(network(images), labels).backward()
        optimizer.step()

    return step
