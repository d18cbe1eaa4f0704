"""`lockstep.sensitivity` on SmolLM2-135M, which has 30 blocks and 211 layers, against ten minutes. It runs once."""

import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lockstep
from benchmarks.releases import ROOT
from benchmarks.timing import Ratio
from lockstep.report.console import console

_MODEL = "HuggingFaceTB/SmolLM2-135M"
_BATCHES, _TOKENS = 2, 128
_LIMIT_SECONDS = 600


def compare(rounds: int) -> list[Ratio]:
    model = AutoModelForCausalLM.from_pretrained(_MODEL, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(_MODEL)((ROOT / "README.md").read_text(), return_tensors="pt").input_ids
    batches = tokens.split(_TOKENS, dim=1)[:_BATCHES]
    start = time.perf_counter()
    plan = lockstep.sensitivity(model, lambda model, ids: model(ids, labels=ids).loss, batches, "nvfp4")
    seconds = time.perf_counter() - start
    console.print(
        f"\nThe sensitivity of {_MODEL} to NVFP4, on {_BATCHES} batches of {_TOKENS} tokens, took {seconds:.0f} s.\n"
        f"The worst of its {len(plan.layers)} layers is {plan.layers[0].name}. The plan keeps {plan.coverage:.1%} of "
        f"the FLOPs quantised, and removes {plan.damage_removed:.0%} of the damage."
    )
    return [Ratio("The sensitivity of SmolLM2-135M", "ten minutes", [_LIMIT_SECONDS / seconds], target=1)]
