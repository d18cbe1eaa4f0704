"""What a user waits for: help, a mistake in the config, and the default command from a cold start."""

from benchmarks.timing import Ratio, race, whole_process

_TRAIN = ["-m", "experiments.train"]


def compare(rounds: int) -> list[Ratio]:
    contenders = {
        "import torch": whole_process(["-c", "import torch"]),
        "--help": whole_process([*_TRAIN, "--help"]),
        "An unknown key": whole_process([*_TRAIN, "optimizer.lrr=1"], status=2),
        "A bad value": whole_process([*_TRAIN, "optimizer.lr=-1"], status=2),
        "a script that trains the 16 in turn": whole_process(["-m", "benchmarks.peers.in_turn"]),
        "The default command": whole_process(
            [*_TRAIN, "accelerator=cpu", "output_dir={}/run"], TORCHINDUCTOR_CACHE_DIR="{}/cache"
        ),
    }
    results = race("Seconds for the whole process", contenders, rounds)
    return [
        *(Ratio.of(work, results, work, "import torch", target=2) for work in list(contenders)[1:4]),
        Ratio.of(
            "The default command", results, "The default command", "a script that trains the 16 in turn", target=1
        ),
    ]
