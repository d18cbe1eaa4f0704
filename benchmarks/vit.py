"""The CIFAR-10 ViT: against timm and torchao, and what each emulated precision costs."""

from benchmarks.peers import timm_vit
from benchmarks.timing import ours, per_step, race

# Images of CIFAR's shape and number, with a test set that takes no time to score.
_DATA = "data=synthetic data.shape=[3,32,32] data.size=50000 data.test_size=16"
_RECIPE = "train.epochs=2 train.batch_size=16 train.clip_norm=1 schedule.warmup_steps=1000 schedule.warmup=log"
_STEPS = 100  # one of which logs


def compare(rounds: int) -> None:
    peers = {
        f"{name} {'compiled' if compile else 'eager'}": per_step(timm_vit.stepper(fp8, compile), _STEPS // 2)
        for name, fp8 in (("timm", False), ("torchao", True))
        for compile in (False, True)
    }
    choices = {name: f"model=vit precision={name}" for name in ("fp32", "fp8", "fp16", "bf16")}
    choices["cifar_fp8_vit"] = "experiment=cifar_fp8_vit"
    contenders = {name: ours(f"{choice} {_DATA} {_RECIPE}", _STEPS) for name, choice in choices.items()}
    ratios = [
        *((peer, "fp32" if peer.startswith("timm") else "fp8") for peer in peers),
        *((name, "fp32") for name in contenders if name != "fp32"),
    ]
    race("The CIFAR-10 ViT, milliseconds per step of 16 images", peers | contenders, ratios, rounds, unit=1e3)
