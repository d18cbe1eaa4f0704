"""The CIFAR-10 ViT: what each precision costs, and FP8 against torchao and against timm's ViT in fp32."""

from benchmarks.peers import timm_vit
from benchmarks.timing import Contender, Ratio, ours, per_step, race, through_onednn

# The recipe, on images of CIFAR's shape and number, with a test set that takes no time to score.
RECIPE = (
    "data=synthetic data.shape=[3,32,32] data.size=50000 data.test_size=16 "
    "train.epochs=2 train.batch_size=16 train.clip_norm=1 schedule.warmup_steps=1000 schedule.warmup=log"
)
_STEPS = 100  # one of which logs


def compare(rounds: int) -> list[Ratio]:
    torchao, plain = _timm("torchao", fp8=True), _timm("timm in fp32", fp8=False)
    onednn = {f"{name}, through oneDNN": through_onednn(contender) for name, contender in plain.items()}
    choices = {name: f"model=vit precision={name}" for name in ("fp32", "fp8", "fp16", "bf16")}
    own = {name: ours(f"{choice} {RECIPE}", _STEPS) for name, choice in choices.items()}
    peers = torchao | plain | onednn
    results = race("The CIFAR-10 ViT, milliseconds per step of 16 images", own | peers, rounds, unit=1e3)
    return [
        Ratio.of("The ViT in emulated FP8", results, "fp8", *torchao),
        Ratio.of("The ViT in emulated FP8", results, "fp8", "fp32"),
        Ratio.of("The ViT in emulated FP8", results, "fp8", *plain),
        Ratio.of("The ViT in emulated FP8", results, "fp8", *onednn),
        Ratio.of("The ViT in emulated fp16", results, "fp16", "fp32"),
        Ratio.of("The ViT in bf16", results, "bf16", "fp32"),
    ]


def _timm(name: str, fp8: bool) -> dict[str, Contender]:
    modes = ("eager", "compiled")
    return {f"{name}, {mode}": per_step(timm_vit.stepper(fp8, mode == "compiled"), _STEPS // 3) for mode in modes}
