"""Models of transformers in a user's own loop, on 8 sequences of 128 tokens."""

from collections.abc import Callable
from typing import Any

import torch
import transformers

from lockstep import quantize

FP32 = "fp32"


def llama(precision: str) -> Callable[[], None]:
    """Its head stays in fp32, and has few FLOPs, since the vocabulary is that of bytes."""
    torch.manual_seed(0)
    sizes: dict[str, Any] = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=256))
    return _stepper(model if precision == FP32 else quantize(model, precision, exclude=["lm_head"]))


def mixtral(precision: str, implementation: str) -> Callable[[], None]:
    """The Llama's sizes, with eight experts in each block. Two of them are as wide as its MLP."""
    torch.manual_seed(0)
    sizes: dict[str, Any] = {"hidden_size": 512, "intermediate_size": 704, "num_attention_heads": 8}
    config = transformers.MixtralConfig(**sizes, num_key_value_heads=8, num_hidden_layers=2, vocab_size=256)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=implementation)
    return _stepper(model if precision == FP32 else quantize(model, precision, exclude=["lm_head"]))


def distilgpt2_with_lora(precision: str) -> Callable[[], None]:
    """The adapters stay in fp32. The head has nearly half of the FLOPs, and is quantised like the other layers."""
    import peft

    torch.manual_seed(0)
    pretrained = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float32)
    model = peft.get_peft_model(pretrained, peft.LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True))
    return _stepper(model if precision == FP32 else quantize(model, precision))


def _stepper(model: Any) -> Callable[[], None]:
    """A step is a forward and a backward pass, in eager mode."""
    tokens = torch.randint(model.config.vocab_size, (8, 128))
    model.train()

    def step() -> None:
        model.zero_grad()
        model(input_ids=tokens, labels=tokens).loss.backward()

    return step
