import pytest

from lockstep.launch.stacks import plan
from tests.support import config


@pytest.mark.parametrize(
    ("shared", "own", "expected"),
    [
        (
            "",
            ["seed=1", "optimizer.lr=1", "optimizer.momentum=0.5", "train.clip_norm=1", "train.label_smoothing=0.1"],
            [[0, 1, 2, 3, 4]],
        ),
        (
            "optimizer=lamb",
            ["optimizer.beta1=0.5", "optimizer.beta2=0.5", "optimizer.weight_decay=0", "schedule.warmup_steps=5"],
            [[0, 1, 2, 3]],
        ),
        ("", ["seed=1", "data.seed=1", "seed=2", "train.batch_size=5", "precision=fp8"], [[0, 2], [1], [3], [4]]),
        ("launcher.max_jobs=2", ["seed=1", "seed=2", "seed=3"], [[0, 1], [2]]),
        ("launcher=local", ["seed=1", "seed=2"], [[0], [1]]),
        ("model=vit model.checkpointing=true", ["seed=1", "seed=2"], [[0, 1]]),
        (
            "optimizer=custom optimizer._target_=torch.optim.NAdam",
            ["+optimizer.betas=[0.5,0.9]", "+optimizer.betas=[0.8,0.9] optimizer.lr=1", "+optimizer.foreach=true"],
            [[0, 1], [2]],
        ),
        (
            "loss._target_=torch.nn.CrossEntropyLoss",
            [f"train.label_smoothing={x}" for x in (0, 0.1, 0.2)],
            [[0], [1, 2]],
        ),
        ("model=vit precision=fp8 precision.backend=torch", ["seed=1", "seed=2"], [[0], [1]]),
    ],
)
def test_plan(shared, own, expected):
    assert plan([config(f"launcher=fused {shared} {each}").plain() for each in own]) == expected
