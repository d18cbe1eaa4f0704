"""One model in fp32: a small MLP against a bare loop, a user's optimizer against ours, and the ViT against timm's."""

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
    spirals_with = "ensemble.size=1 train.epochs=2000 optimizer="
    adamw = {
        "the built-in AdamW": on_one_thread(ours(f"{spirals_with}adamw", 2000)),
        "as optimizer=custom": on_one_thread(ours(f"{spirals_with}custom optimizer._target_=torch.optim.AdamW", 2000)),
    }
    custom = race("One spirals MLP with AdamW, microseconds per step", adamw, 3 * rounds, unit=1e6)
    return [
        Ratio.of(
            "torch.optim.AdamW as optimizer=custom", custom, "as optimizer=custom", "the built-in AdamW", target=1 / 1.1
        ),
        Ratio.of("One small model", mlp, "ours", "a bare PyTorch loop", target=1),
        Ratio.of("The ViT in fp32", vit, "ours", *timm, target=1.2),
    ]
