"""An ordinary training script, which knows nothing of Lockstep. The manual runs Lockstep's commands on it.

Its `--accumulate` has a common fault, left in on purpose for `lockstep diff` to find.
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.003)
parser.add_argument("--accumulate", type=int, default=1, help="micro-batches in a step")
args = parser.parse_args()

torch.manual_seed(0)
digits = load_digits()
inputs, targets = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
loader = DataLoader(TensorDataset(inputs[:1500], targets[:1500]), batch_size=64, shuffle=True, drop_last=True)
model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 10))
optimizer = torch.optim.AdamW(model.parameters(), args.lr)

for _ in range(5):
    for images, labels in loader:
        for x, y in zip(images.chunk(args.accumulate), labels.chunk(args.accumulate), strict=True):
            F.cross_entropy(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 2.0)
        optimizer.step()
        optimizer.zero_grad()
print(f"val loss {F.cross_entropy(model(inputs[1500:]), targets[1500:]):.6f}")
