"""Sweeps of real models, whole process: `launcher=fused` against `launcher=local`, which has all the threads.

Each is as long as a first look at the learning rate takes, and is scored once, at its end:

- 8 LeNets on MNIST, for 300 steps of 64 images;
- 32 ViTs on the digits, for 8 epochs, which is 96 steps of 128 images;
- 16 GPTs of width 32 on Tiny Shakespeare, for 400 steps of 8 windows of 32 characters.
"""

from benchmarks.timing import Ratio, race, whole_process

_SWEEP = "-m experiments.train -m accelerator=cpu train.eval_every=null output_dir={}"
_LENETS = "model=lenet train.max_steps=300 optimizer.lr=0.002,0.005,0.01,0.02 seed=0,1"
_VITS = (
    "model=vit data=digits train.epochs=8 schedule.warmup_steps=10 optimizer.lr=0.001,0.002,0.005,0.01 seed=range(8)"
)
_GPTS = (
    "model=gpt model.width=32 model.heads=2 data.context=32 train.batch_size=8 data.train_tokens=102400 "
    "optimizer.lr=0.002,0.005,0.01,0.02 seed=range(4)"
)
_WORK = {"8 LeNets": _LENETS, "32 ViTs": _VITS, "16 GPTs": _GPTS}
_FUSED, _LOCAL = "launcher=fused", "launcher=local"


def compare(rounds: int) -> list[Ratio]:
    ratios = []
    for work, overrides in _WORK.items():
        contenders = {name: whole_process(f"{_SWEEP} {name} {overrides}".split()) for name in (_LOCAL, _FUSED)}
        results = race(f"A sweep of {work}, seconds for the whole process", contenders, rounds)
        ratios.append(Ratio.of(f"A fused sweep of {work}", results, _FUSED, _LOCAL))
    return ratios
