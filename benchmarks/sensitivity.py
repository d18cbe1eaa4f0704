"""`lockstep.sensitivity` on SmolLM2-135M, which has 30 blocks and 211 layers. It runs once.

Before that, on a small Llama, its groups are compared with measuring each matmul alone.
"""

import time

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import lockstep
from benchmarks.timing import Ratio
from lockstep.data.published import shakespeare
from lockstep.experiments.builders.datasets import data_root
from lockstep.parity.sensitivity import Plan
from lockstep.report.console import console

_MODEL = "HuggingFaceTB/SmolLM2-135M"
_BATCHES, _TOKENS = 2, 128
_CHARACTERS = 20_000  # from the start of Tiny Shakespeare


def _loss(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(tokens, labels=tokens).loss


def _ranks(plan: Plan) -> Tensor:
    return torch.tensor([layer.damage for layer in sorted(plan.layers, key=lambda of: of.name)]).argsort().argsort()


def _removed(plan: Plan, exact: Plan) -> float:
    """The share of the damage that lies in what `plan` spares, by the measurements of `exact`."""
    damage = {layer.name: layer.passes for layer in exact.layers}
    spared = sum(damage[layer.name][which] for layer in plan.layers for which in layer.spared)
    return spared / sum(layer.damage for layer in exact.layers)


def agreement(text: str) -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 12}
    model = AutoModelForCausalLM.from_config(LlamaConfig.from_dict({"vocab_size": 256, **sizes}))
    windows = torch.tensor(list(text.encode())).unfold(0, 32, 1)
    *batches, last = windows[torch.randint(len(windows), (101, 4))]
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    for batch in batches:
        optimizer.zero_grad()
        _loss(model, batch).backward()
        optimizer.step()
    cheap, exact = (lockstep.sensitivity(model, _loss, [last], "nvfp4", groups=groups) for groups in (24, 1000))
    correlation = torch.stack([_ranks(cheap), _ranks(exact)]).corrcoef()[0, 1]
    found = {layer.name for layer in cheap.layers[:10]} & {layer.name for layer in exact.layers[:10]}
    console.print(
        f"\nOn a Llama of {len(exact.layers)} layers, the groups' ranking has a correlation of {correlation:.2f} with "
        f"the full one, and {len(found)} of its worst 10. Their plan removes {_removed(cheap, exact):.1%} of the "
        f"damage, and the full one's {exact.damage_removed:.1%}."
    )


def compare(rounds: int) -> list[Ratio]:
    text = shakespeare(data_root(None), download=True).read_text()[:_CHARACTERS]
    agreement(text)
    timed(text)
    return []


def timed(text: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(_MODEL, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(_MODEL)(text, return_tensors="pt").input_ids
    batches = tokens.split(_TOKENS, dim=1)[:_BATCHES]
    start = time.perf_counter()
    plan = lockstep.sensitivity(model, _loss, batches, "nvfp4")
    seconds = time.perf_counter() - start
    console.print(
        f"\nThe sensitivity of {_MODEL} to NVFP4, on {_BATCHES} batches of {_TOKENS} tokens, took {seconds:.0f} s.\n"
        f"The worst of its {len(plan.layers)} layers is {plan.layers[0].name}. The plan keeps {plan.coverage:.1%} of "
        f"the FLOPs quantised, and removes {plan.damage_removed:.0%} of the damage."
    )
