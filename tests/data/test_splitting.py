"""The columns by which copies are told from chance, of a data set that is read a chunk at a time."""

import subprocess

import numpy as np
import pytest
import torch

from lockstep.data import splitting
from lockstep.data.splitting import Contents
from tests.support import ROOT
from tests.warm import warm_python

READS_A_GIBIBYTE = """
import psutil, torch
from lockstep.data.splitting import Contents
from lockstep.engines.memory import keep_freed_memory

class Unstored:
    shape = (2**30 // 4800, 4800)

    def index_select(self, dim, index):
        return torch.ones(len(index), 4800, dtype=torch.uint8)

keep_freed_memory()
before = psutil.Process().memory_info().rss
columns = Contents.of_tensors(Unstored(), hashes=[]).columns()
next(columns)
print((psutil.Process().memory_info().rss - before) / 2**30)
"""


def test_the_columns_of_several_inputs_are_joined_from_uneven_chunks(monkeypatch):
    monkeypatch.setattr(splitting, "_CHUNK_VALUES", 20)
    inputs = torch.randint(256, (11, 3), dtype=torch.uint8), torch.randint(2**40, (11, 2))
    columns = [column.tolist() for column in Contents.of_tensors(inputs).columns()]
    assert columns == np.hstack(inputs).T.tolist()


@pytest.mark.slow
def test_reading_the_columns_takes_far_less_memory_than_the_data():
    assert float(subprocess.check_output([warm_python(), "-c", READS_A_GIBIBYTE], cwd=ROOT)) < 0.2
