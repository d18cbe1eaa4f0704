"""The Shakespeare GPT in FP8: what it costs to add as a GPU does, and not in fp32."""

from benchmarks.timing import Ratio, ours, race

_STEPS = 30
_CHIPS = ("h100", "h100_fast", "ada")
_IDEAL, _PLAIN = "FP8, added in fp32", "no FP8"


def compare(rounds: int) -> list[Ratio]:
    choices = {_PLAIN: "precision=fp32", _IDEAL: "precision=fp8_current"}
    choices |= {chip: f"precision=fp8_current precision.accumulator={chip}" for chip in _CHIPS}
    contenders = {name: ours(f"model=gpt train.compile=false {choice}", _STEPS) for name, choice in choices.items()}
    results = race("The GPT, milliseconds per eager step", contenders, rounds, unit=1e3)
    return [
        *(Ratio.of(f"The GPT with accumulator={chip}", results, chip, _IDEAL) for chip in _CHIPS),
        Ratio.of("The GPT with accumulator=h100", results, "h100", _PLAIN),
    ]
