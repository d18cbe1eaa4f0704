"""Real FP8 against its emulation and against bf16, by the ViT's width."""

from benchmarks.timing import Ratio, ours, race

_WIDTHS = (32, 256, 1024, 2048, 4096)
_VIT = "model=vit model.depth=2 data=synthetic data.shape=[3,32,32] data.size=4096 data.test_size=64 train.compile=true"
_PRECISIONS = {
    "bf16": "precision=bf16",
    "fp8": "precision=fp8 precision.backend=torch",
    "emulated fp8": "precision=fp8 precision.backend=emulated",
}


def compare(rounds: int, accelerator: str = "cuda", widths: tuple[int, ...] = _WIDTHS, steps: int = 200) -> list[Ratio]:
    ratios = []
    for width in widths:
        sizes = f"{_VIT} model.width={width} model.heads={max(2, width // 64)} optimizer.lr=1e-5"
        contenders = {name: ours(f"{sizes} {choice}", steps, accelerator) for name, choice in _PRECISIONS.items()}
        results = race(f"A ViT of width {width}, milliseconds per step of 64 images", contenders, rounds, unit=1e3)
        ratios += [Ratio.of(f"FP8 at width {width}", results, "fp8", peer) for peer in ("bf16", "emulated fp8")]
    return ratios
