import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support import ROOT

_RUN = """
import sys
from tests import fake_cuda, fake_triton
import pytest

fake_cuda.install()
fake_triton.install()
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.mark.skipif(
    not (torch.version.cuda and torch.__version__ >= "2.14" and shutil.which("cc")) or torch.cuda.is_available(),
    reason="needs a CUDA build of torch 2.14 with no device, and a C compiler",
)
@pytest.mark.slow
def test_the_code_for_cuda_runs_and_compiles_on_fake_tensors():
    cases = [str(Path(__file__).with_name(name)) for name in ("on_fake_cuda.py", "compiled_on_fake_cuda.py")]
    plugins = ["-p", "no:cacheprovider", "-p", "no:logging"]  # whose handler makes the compiler write out every graph
    command = [sys.executable, "-c", _RUN, "-q", "--tb=short", *plugins, *cases]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
