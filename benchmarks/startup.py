"""What a user waits for: the default command from a cold start."""

from benchmarks.timing import Ratio, race, whole_process

_OURS, _PEER = "The default command", "a script that trains the 16 in turn"
_TRAIN = ["-m", "experiments.train", "accelerator=cpu", "output_dir={}/run"]


def compare(rounds: int) -> list[Ratio]:
    contenders = {
        _PEER: whole_process(["-m", "benchmarks.peers.in_turn"]),
        _OURS: whole_process(_TRAIN, TORCHINDUCTOR_CACHE_DIR="{}/cache"),
    }
    return [Ratio.of(_OURS, race("Seconds for the whole process", contenders, rounds), _OURS, _PEER)]
