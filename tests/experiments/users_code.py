"""Models, data, losses and optimizers that differ from Lockstep's own in one ordinary way each."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, TensorDataset


def seeded():
    return torch.Generator().manual_seed(1)


class SkipsBlocks(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.stem = nn.Linear(128, 12)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(12, 12), nn.Tanh()) for _ in range(6))
        self.head = nn.Linear(12, num_classes)

    def forward(self, x):
        x = self.stem(x.flatten(1))
        for block in self.blocks:
            if not self.training or torch.rand(()) > 0.5:
                x = x + block(x)
        return self.head(x)


class SideHead(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.main, self.side = nn.Linear(128, num_classes), nn.Linear(128, num_classes)

    def forward(self, x):
        scores = self.main(x.flatten(1))
        return (scores, self.side(x.flatten(1))) if self.training else scores


class TracksItsInput(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.head = nn.Linear(128, num_classes)
        self.register_buffer("last_mean", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.last_mean = x.mean()
        return self.head(x.flatten(1))


class Lstm(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.rnn, self.head = nn.LSTM(16, 8, batch_first=True), nn.Linear(8, num_classes)

    def forward(self, x):
        return self.head(self.rnn(x.view(-1, 8, 16))[0][:, -1])


class TorchsEncoder(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True), 1)
        self.head = nn.Linear(16, num_classes)

    def forward(self, x):
        return self.head(self.encoder(x.reshape(-1, 8, 16)).mean(1))


class FrozenBackbone(nn.Sequential):
    def __init__(self, num_classes):
        backbone = nn.Sequential(nn.Flatten(), nn.Linear(128, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
        super().__init__(backbone.requires_grad_(False).eval(), nn.BatchNorm1d(8), nn.Linear(8, num_classes))


class FailsInEvaluation(nn.Linear):
    def __init__(self, num_classes, only_on_one=False):
        super().__init__(128, num_classes)
        self.only_on_one = only_on_one

    def forward(self, x):
        scores = super().forward(x.flatten(1))
        return scores.squeeze() if self.only_on_one else scores if self.training else scores.undefined()


class Unsavable(nn.Linear):
    def __init__(self, num_classes):
        super().__init__(128, num_classes)

    def forward(self, x):
        return super().forward(x.flatten(1))

    def get_extra_state(self):
        return object()

    def set_extra_state(self, state):
        pass


class Observing(TracksItsInput):
    """As the observers of quantisation-aware training do, it moves its buffer in evaluation too."""

    def forward(self, x):
        self.last_mean.lerp_(x.detach().abs().mean(), 0.5)
        return self.head(x.flatten(1) / self.last_mean)


class Annealing(nn.Module):
    """Its scores depend on an attribute and on a buffer that are in no `state_dict`."""

    def __init__(self, num_classes):
        super().__init__()
        self.head = nn.Linear(128, num_classes)
        self.temperature = 4.0
        self.register_buffer("shift", torch.zeros(128), persistent=False)

    def forward(self, x):
        if self.training:
            self.temperature *= 0.8
            self.shift.lerp_(x.flatten(1)[0], 0.2)
        return self.head(x.flatten(1) - self.shift) / self.temperature


class HooksItselfLate(nn.Module):
    """As transformers' models do to collect hidden states, it installs a hook in its first pass and notes that."""

    def __init__(self, num_classes):
        super().__init__()
        self.head = nn.Linear(128, num_classes)
        self.hooked = False

    def forward(self, x):
        if not self.hooked:
            self.head.register_forward_hook(lambda _layer, _inputs, output: 2 * output)
            self.hooked = True
        return self.head(x.flatten(1))


class UnfreezesOnce(nn.Sequential):
    def __init__(self, num_classes):
        super().__init__(nn.Flatten(), nn.Linear(128, 6).requires_grad_(False), nn.Linear(6, num_classes))
        self.steps = 0

    def forward(self, x):
        self.steps += self.training
        if self.steps == 2:
            self.requires_grad_(True)
        return super().forward(x)


class Autoencoder(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        return (super().forward(x) - x).square().mean(), self.weight.abs().mean()


class Noisy(Dataset):
    """Without labels."""

    def __len__(self):
        return 20

    def __getitem__(self, n):
        return torch.randn(4)


class RunningCentre(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(()))

    def forward(self, outputs, targets):
        self.centre.lerp_(outputs.detach().mean(), 0.1)
        return F.cross_entropy(outputs * self.centre, targets)


class LargeIds(TensorDataset):
    """The class is the parity of an id that fp16 would round to a multiple of 8."""

    def __init__(self):
        ids = torch.randint(9000, 9016, (400, 1), generator=seeded())
        super().__init__(ids, ids[:, 0] % 2)


class Lookup(nn.Sequential):
    def __init__(self, num_classes):
        super().__init__(nn.Embedding(9016, num_classes), nn.Flatten())


class Sentences(Dataset):
    def __init__(self):
        self.ids = torch.randint(1, 9, (60, 5), generator=seeded())
        self.age = torch.randn(60, generator=seeded())

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, n):
        ids = self.ids[n]
        return {"mask": torch.arange(5) <= n % 5, "label": int(ids[0] > 4), "ids": ids, "age": self.age[n]}


class Pooled(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, num_classes)

    def forward(self, ids, age, mask):
        return {"logits": self.head((self.embed(ids) * mask[..., None]).sum(1) + age[:, None]), "age": age}


class Imbalanced(TensorDataset):
    def __init__(self, labels="whole"):
        x = torch.randn(200, 4, generator=seeded())
        rare = x[:, 0] > 1
        kinds = {
            "whole": rare.long(),
            "floats": rare.float(),
            "ignored": rare.long().where(x[:, 1] > 0, -100),
            "several": (x[:, :3] > 0).float(),
            "counts": x[:, 0].exp().round(),
        }
        super().__init__(x, kinds[labels])


def weighted_mean(outputs, targets):
    return F.cross_entropy(outputs, targets, weight=outputs.new_tensor([1.0, 7.0]))


def weighted_pair(outputs, targets):
    weights = outputs.new_tensor([1.0, 7.0])
    return F.cross_entropy(outputs, targets, weight=weights, reduction="sum"), weights[targets].sum()


def poisson(outputs, targets):
    return F.poisson_nll_loss(outputs[:, 0], targets)


class Contrastive(nn.Linear):
    """Gives its own loss, in which each sample is compared with the others of its batch."""

    def __init__(self):
        super().__init__(40, 4)

    def forward(self, x):
        return F.cross_entropy(super().forward(x) @ super().forward(x.flip(1)).T, torch.arange(len(x)))


def groups_of(model, lr):
    slow = {"params": model.hidden.parameters(), "lr": lr / 10, "momentum": 0.5}
    return torch.optim.SGD([slow, {"params": model.head.parameters(), "weight_decay": 0.1}], lr)


def freezing(model, lr):
    model.hidden.requires_grad_(False)
    return torch.optim.SGD(model.parameters(), lr)


def by_name(named_parameters, lr):
    slow = [weight for name, weight in named_parameters if name.startswith("hidden")]
    fast = [weight for name, weight in named_parameters if name.startswith("head")]
    return torch.optim.RMSprop([{"params": slow, "lr": lr / 10}, {"params": fast}], lr, eps=1e-3)
