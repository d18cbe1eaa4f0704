"""Train a Hugging Face Llama on bytes in MXFP8. Without the two marked lines, this is a plain fp32 loop.

It starts from a small config, so that nothing is downloaded. A model from `from_pretrained` is converted alike.
"""

import argparse
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from lockstep import quantize  # lockstep

torch.manual_seed(0)
text = torch.tensor(list(Path(argparse.__file__).read_bytes()))  # a text that every Python has

config = LlamaConfig(vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2)
model = LlamaForCausalLM(config)
quantize(model, "mxfp8", exclude=["lm_head"])  # lockstep
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

losses = []
for step in range(1, 41):
    ids = text[torch.randint(len(text) - 32, (8, 1)) + torch.arange(32)]
    optimizer.zero_grad()
    loss = model(ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    if step % 10 == 0:
        print(f"step {step}: the loss is {losses[-1]:.3f}")
