import time

import torch

from lockstep.training.peak_memory import peak_memory

CPU, SIZE = torch.device("cpu"), 2**27


def test_the_peak_outlasts_a_tensor_and_is_each_blocks_own():
    with peak_memory(CPU) as peak:
        before = peak()
        tensor = torch.ones(SIZE, dtype=torch.uint8)
        for _ in range(600):
            if peak() > before + SIZE / 2:
                break
            time.sleep(0.05)
        del tensor
        assert peak() > before + SIZE / 2
    with peak_memory(CPU) as later:
        assert later() < before + SIZE / 2
