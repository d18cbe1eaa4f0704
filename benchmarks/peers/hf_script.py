"""python hf_script.py: five steps of fine-tuning all of distilgpt2, as a script that knows nothing of Lockstep."""

import torch
from transformers import AutoModelForCausalLM

torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
model.train()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
for tokens in torch.randint(model.config.vocab_size, (5, 2, 64)):
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
