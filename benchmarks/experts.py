"""`quantize` on a mixture of experts against fp32: transformers' Mixtral of width 512, with 2 of 8 experts a token."""

from benchmarks.peers import hf_models
from benchmarks.peers.hf_models import FP32
from benchmarks.timing import Ratio, per_step, race

_STEPS = 2


def compare(rounds: int) -> list[Ratio]:
    peers = {f"fp32, {way}": per_step(hf_models.mixtral(FP32, way), _STEPS) for way in ("grouped_mm", "eager")}
    own = {"mxfp8": per_step(hf_models.mixtral("mxfp8", "grouped_mm"), _STEPS)}
    results = race("The Mixtral, milliseconds for both passes", peers | own, rounds, unit=1e3)
    return [Ratio.of("The Mixtral in mxfp8", results, "mxfp8", *peers)]
