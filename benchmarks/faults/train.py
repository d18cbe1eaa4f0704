"""python train.py SEED [SWITCH ...]: an ordinary training script, with a switch for each change in cases.py.

It knows nothing of Lockstep. An epoch has three steps, so five steps include a validation and a second epoch.
"""

import os
import sys
from collections import OrderedDict
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, DistributedSampler

SEED, ON = int(sys.argv[1]), set(sys.argv[2:])
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
WIDTH, HEADS, CLASSES, BATCH, EPOCHS = 32, 4, 10, 32, 3
UNLABELLED = -100


class Images(Dataset[tuple[Tensor, Tensor]]):
    """A pattern for each class, under noise."""

    def __init__(self, size: int) -> None:
        self.labels = torch.randint(CLASSES, (size,))
        patterns = torch.rand(CLASSES, 3, 8, 8, generator=torch.Generator().manual_seed(SEED))
        self.images = (patterns[self.labels] + torch.rand(size, 3, 8, 8)) / 2
        if "unlabelled" in ON:
            self.labels[torch.rand(size) < 0.4] = UNLABELLED

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image = (self.images[index] - 0.5) / 0.2
        if "normalized_twice" in ON:
            image = (image - 0.5) / 0.2
        if "augment" in ON:
            image = image + 0.1 * torch.randn_like(image)
        return image, self.labels[index]


def seed_worker(worker: int) -> None:
    torch.manual_seed(SEED if "workers_repeat" in ON else SEED + worker)


def layer_norm() -> nn.Module:
    return nn.LayerNorm(WIDTH, eps=1e-6 if "layer_norm_eps" in ON else 1e-5)


class Stem(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, WIDTH, 3, stride=2, padding=1)
        momentum = 0.9 if "tensorflow_momentum" in ON else 0.1
        self.norm = nn.BatchNorm2d(WIDTH, momentum=momentum) if "batch_norm" in ON else nn.GroupNorm(4, WIDTH)

    def forward(self, images: Tensor) -> Tensor:
        features = F.relu(self.norm(self.conv(images))).flatten(2)
        return features.reshape(len(images), -1, WIDTH) if "reshape_for_transpose" in ON else features.transpose(1, 2)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.scale = (WIDTH if "attention_scale" in ON else WIDTH // HEADS) ** -0.5

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if "manual_attention" in ON:
            mixed = (q @ k.mT * self.scale).softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, scale=self.scale)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.attention, self.norm2 = layer_norm(), Attention(), layer_norm()
        gelu = nn.GELU("tanh" if "tanh_gelu" in ON else "none")
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), gelu, nn.Linear(2 * WIDTH, WIDTH))
        self.dropout = nn.Dropout(0.1 if "dropout" in ON else 0)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.dropout(self.mlp(self.norm2(x)))


class Head(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.mean(1))


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.blocks = Stem(), nn.ModuleList([Block(), Block()])
        self.norm, self.head = layer_norm(), Head(WIDTH, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        x = checkpoint(self.stem, images, use_reentrant=True) if "reentrant" in ON else self.stem(images)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if "checkpoint" in ON else block(x)
        return self.head(self.norm(x))


def make_model() -> Any:
    model: Any = Classifier()
    prefix = "module." if "weights_not_loaded" in ON else ""
    model.load_state_dict({f"{prefix}stem.conv.weight": torch.randn(WIDTH, 3, 3, 3) / 5}, strict=False)
    if "frozen" in ON:
        model.blocks[1].mlp.requires_grad_(False)
    if "renamed" in ON:
        layers = {"patches": model.stem, "encoder": nn.Sequential(*model.blocks), "last_norm": model.norm}
        model = nn.Sequential(OrderedDict(layers | {"classifier": model.head}))
    if "regrouped" in ON:
        model = nn.Sequential(nn.Sequential(model.stem, model.blocks[0]), model.blocks[1], model.norm, model.head)
    if "channels_last" in ON:
        model.to(memory_format=torch.channels_last)
    if "fsdp" in ON:
        from torch.distributed.fsdp import fully_shard

        for module in (*model.blocks, model):
            fully_shard(module, mesh=dist.device_mesh.init_device_mesh("cpu", (RANKS,)))
    if "ddp" in ON:
        model = nn.parallel.DistributedDataParallel(model)
    return torch.compile(model) if "compile" in ON else model


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    decayed: list[Tensor] = []
    spared: list[Tensor] = []
    for name, parameter in model.named_parameters():
        if "head_not_in_optimizer" in ON and name.startswith("head"):
            continue
        is_spared = name.endswith(("bias", "LayerNorm.weight")) if "decayed_norms" in ON else parameter.ndim == 1
        (spared if is_spared else decayed).append(parameter)
    groups: list[dict[str, Any]] = [{"params": decayed, "weight_decay": 0.1}, {"params": spared, "weight_decay": 0.0}]
    if "group_for_each" in ON:
        groups = [group | {"params": [parameter]} for group in reversed(groups) for parameter in group["params"]]
    return torch.optim.AdamW(groups, lr=3e-3, foreach="foreach" in ON, fused="fused" in ON)


def clip(model: nn.Module) -> None:
    if "clip" in ON:
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)


def backward(model: Any, scaler: torch.amp.GradScaler, images: Tensor, labels: Tensor) -> None:
    parts = 2 if "accumulate" in ON else 1
    forward = model.module if "bypassed_ddp" in ON else model
    half = torch.bfloat16 if "bf16" in ON else torch.float16
    if "channels_last" in ON:
        images = images.contiguous(memory_format=torch.channels_last)
    for part, (x, y) in enumerate(zip(images.chunk(parts), labels.chunk(parts), strict=True), 1):
        if "zero_grad_each_part" in ON:
            model.zero_grad()
        with model.no_sync() if "ddp" in ON and part < parts else nullcontext():
            with torch.autocast("cpu", half, enabled=bool({"bf16", "fp16"} & ON)):
                logits = forward(x)
                loss = F.cross_entropy(logits.softmax(-1) if "softmax_twice" in ON else logits, y)
            scaler.scale(loss if "unscaled_accumulation" in ON else loss / parts).backward()
        if "clip_each_part" in ON:
            clip(model)


def update(model: nn.Module, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler) -> None:
    if "clip_before_unscale" not in ON:
        scaler.unscale_(optimizer)
    if "clip_after_step" not in ON:
        clip(model)
    scaler.step(optimizer)
    scaler.update()
    if "clip_after_step" in ON:
        clip(model)
    if "no_zero_grad" not in ON:
        model.zero_grad(set_to_none="zeros_for_none" not in ON)


@torch.no_grad()
def validate(model: nn.Module, data: Images) -> float:
    model.train("validated_in_train_mode" in ON)
    loss = F.cross_entropy(model((data.images - 0.5) / 0.2), data.labels).item()
    model.train("left_in_eval" not in ON)
    return loss


def main() -> None:
    torch.set_num_threads(2 if "threads" in ON else 1)
    torch.manual_seed(SEED)
    if RANKS > 1:
        dist.init_process_group("gloo")
    data, held_out = Images(3 * BATCH), Images(BATCH)
    sampler: DistributedSampler[int] = DistributedSampler(
        data, RANKS, 0 if "ranks_share_data" in ON else RANK, seed=SEED + RANK * ("sampler_seed_by_rank" in ON)
    )
    workers = 2 if "workers" in ON else 0
    loader = DataLoader(data, BATCH // RANKS, sampler=sampler, num_workers=workers, worker_init_fn=seed_worker)
    model = make_model()
    optimizer = make_optimizer(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024, enabled="grad_scaler" in ON)
    for epoch in range(EPOCHS):
        if "no_set_epoch" not in ON:
            sampler.set_epoch(epoch)
        if "new_optimizer_each_epoch" in ON:
            optimizer = make_optimizer(model)
        for images, labels in loader:
            backward(model, scaler, images, labels)
            update(model, optimizer, scaler)
            if "scheduler_each_batch" in ON:
                scheduler.step()
            if "validated_each_step" in ON:
                validate(model, held_out)
        if not {"scheduler_each_batch", "constant_rate"} & ON:
            scheduler.step()
        print(f"epoch {epoch + 1}: val loss {validate(model, held_out):.6f}")


if __name__ == "__main__":
    main()
