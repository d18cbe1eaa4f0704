"""Train a timm ViT on digits in FP8. Without the two marked lines, this is a plain fp32 loop."""

import timm
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

from lockstep import quantize  # lockstep

torch.manual_seed(0)
digits = load_digits()
data = TensorDataset(torch.tensor(digits.images[:, None] / 8 - 1, dtype=torch.float32), torch.tensor(digits.target))

sizes = {"img_size": 8, "patch_size": 4, "in_chans": 1, "embed_dim": 48, "depth": 2}
model = timm.create_model("vit_tiny_patch16_224", num_classes=10, **sizes)
quantize(model, "fp8")  # lockstep
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

losses = []
for epoch in range(1, 4):
    for images, labels in DataLoader(data, batch_size=64, shuffle=True):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"epoch {epoch}: the loss is {losses[-1]:.3f}")
