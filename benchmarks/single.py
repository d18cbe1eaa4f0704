"""One model in fp32: a small MLP against a bare loop, and the ViT against timm's."""

from benchmarks.peers import spirals, timm_vit
from benchmarks.timing import Ratio, on_one_thread, ours, per_step, race
from benchmarks.vit import RECIPE


def compare(rounds: int) -> list[Ratio]:
    """The contenders are close, so they take shorter turns and three times as many."""
    small = {
        "a bare PyTorch loop": on_one_thread(per_step(spirals.stepper(seed=0, lr=0.2), 2000)),
        "ours": on_one_thread(ours("ensemble.size=1", 2000)),
    }
    mlp = race("One spirals MLP, microseconds per step", small, 3 * rounds, unit=1e6)
    timm = {
        f"timm, {mode}": per_step(timm_vit.stepper(False, mode == "compiled"), 30) for mode in ("eager", "compiled")
    }
    own = {"ours": ours(f"model=vit {RECIPE} train.log_every=50", 50)}
    vit = race("The CIFAR-10 ViT, milliseconds per step of 16 images", timm | own, 3 * rounds, unit=1e3)
    return [
        Ratio.of("One small model", mlp, "ours", "a bare PyTorch loop"),
        Ratio.of("The ViT in fp32", vit, "ours", *timm),
    ]
