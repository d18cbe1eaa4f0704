import mmap
import time

import torch

from lockstep.training.recorder import peak_memory

CPU, SIZE = torch.device("cpu"), 2**27


def test_the_peak_outlasts_the_memory_and_is_each_blocks_own():
    with peak_memory(CPU) as peak:
        before = peak()
        pages = mmap.mmap(-1, SIZE)  # the allocator may hold freed memory, from which a tensor would add nothing
        torch.frombuffer(pages, dtype=torch.uint8).fill_(1)
        for _ in range(600):
            if peak() > before + SIZE / 2:
                break
            time.sleep(0.05)
        pages.close()
        assert peak() > before + SIZE / 2
    with peak_memory(CPU) as later:
        assert later() < before + SIZE / 2
