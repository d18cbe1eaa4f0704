"""LeNet with a per-tensor LAMB in plain PyTorch."""

from collections.abc import Callable, Iterator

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


def loader_batches(images: Tensor, labels: Tensor) -> Batches:
    while True:
        yield from DataLoader(_Images(images, labels), 64, shuffle=True)


def tensor_batches(images: Tensor, labels: Tensor) -> Batches:
    while True:
        for index in torch.randperm(len(labels)).split(64):
            yield (images[index] / 255 - 0.1307) / 0.3081, labels[index]


def stepper(batches: Batches, channels_last: bool) -> Callable[[], None]:
    model = nn.Sequential(
        *(nn.Conv2d(1, 20, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10)),
    )
    if channels_last:
        model.to(memory_format=torch.channels_last)
    moments = {weight: (torch.zeros_like(weight), torch.zeros_like(weight)) for weight in model.parameters()}

    def step() -> None:
        images, labels = next(batches)
        grads = torch.autograd.grad(F.cross_entropy(model(images), labels), list(moments))
        with torch.no_grad():
            for (weight, (mean, square)), grad in zip(moments.items(), grads, strict=True):
                mean.lerp_(grad, 0.1)
                square.mul_(0.999).addcmul_(grad, grad, value=0.001)
                update = (mean / square.sqrt().add_(1e-6)).add_(weight, alpha=0.01)
                weight.add_(update, alpha=-0.0025 * float(weight.norm().clamp(max=10) / update.norm()))

    return step
