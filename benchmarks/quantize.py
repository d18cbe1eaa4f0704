"""`quantize` in a user's own loop against fp32: a Llama of width 512, and distilgpt2 with LoRA."""

from collections.abc import Callable, Sequence

from benchmarks.peers import hf_models
from benchmarks.peers.hf_models import FP32
from benchmarks.timing import Ratio, per_step, race, through_onednn

Stepper = Callable[[str], Callable[[], None]]  # from a precision to a model's step


def compare(rounds: int) -> list[Ratio]:
    return [
        *_against_fp32("The Llama", hf_models.llama, ("fp8_current", "mxfp8", "nvfp4"), 5, rounds),
        *_against_fp32("distilgpt2 with LoRA", hf_models.distilgpt2_with_lora, ("mxfp8",), 2, rounds),
    ]


def _against_fp32(model: str, stepper: Stepper, precisions: Sequence[str], steps: int, rounds: int) -> list[Ratio]:
    plain = per_step(stepper(FP32), steps)
    peers = {"plain fp32": plain, "fp32 through oneDNN": through_onednn(plain)}
    own = {name: per_step(stepper(name), steps) for name in precisions}
    results = race(f"{model}, milliseconds for both passes", peers | own, rounds, unit=1e3)
    return [Ratio.of(f"{model} in {name}", results, name, peer) for name in own for peer in peers]
