"""A sweep of 256 spirals models, whole process: fused, against a plain script under Hydra's default launcher."""

from benchmarks.timing import Ratio, race, whole_process

_RATES = "0.05,0.1,0.2,0.4"
_FUSED = f"-m experiments.train -m launcher=fused accelerator=cpu ensemble.size=1 optimizer.lr={_RATES} seed=range(64)"
_PLAIN = f"-m benchmarks.peers.spirals -m +lr={_RATES} +seed=range(64) hydra.sweep.dir={{}}"


def compare(rounds: int) -> list[Ratio]:
    """One round, since the peer takes minutes."""
    compiled = whole_process(f"{_FUSED} train.compile=true output_dir={{}}".split())
    compiled()  # warms the compile cache
    contenders = {
        "a plain script under Hydra": whole_process(_PLAIN.split()),
        "compiled": compiled,
        "eager": whole_process(f"{_FUSED} train.compile=false output_dir={{}}".split()),
    }
    results = race("A sweep of 256 spirals models, seconds for the whole process", contenders, rounds=1)
    return [
        Ratio.of(f"A fused sweep of 256, {mode}", results, mode, "a plain script under Hydra")
        for mode in ("compiled", "eager")
    ]
