"""The Shakespeare GPT: what a step costs in emulated four bits and FP8."""

from benchmarks.timing import Ratio, ours, race

_STEPS = 100  # one of which logs


def compare(rounds: int) -> list[Ratio]:
    choices = {
        "fp32, eager": "train.compile=false",
        "fp32, compiled": "train.compile=true",
        "nvfp4": "precision=nvfp4 train.compile=true",
        "nvfp4, eager": "precision=nvfp4 train.compile=false",
        "nvfp4_4over6, eager": "precision=nvfp4_4over6 train.compile=false",
        "quartet2, eager": "precision=quartet2 train.compile=false",
        "fp8_current": "precision=fp8_current train.compile=true",
    }
    contenders = {name: ours(f"model=gpt {choice}", _STEPS) for name, choice in choices.items()}
    results = race("The GPT, milliseconds per step", contenders, rounds, unit=1e3)
    return [
        Ratio.of("The GPT in emulated NVFP4", results, "nvfp4", "fp32, eager", "fp32, compiled"),
        Ratio.of("The GPT with four-over-six", results, "nvfp4_4over6, eager", "nvfp4, eager"),
        Ratio.of("The GPT in Quartet II", results, "quartet2, eager", "nvfp4, eager"),
        Ratio.of("The GPT in emulated FP8", results, "fp8_current", "fp32, eager", "fp32, compiled"),
    ]
