import shutil
import signal

import pytest

from lockstep.core.errors import RankFailed, UserError
from lockstep.vendors.engine import Worker
from tests.support import MLP, ROOT, advance, cli, training

STEP = "    def __call__(self, *args):\n"


def ipu(python):
    return training(f"{MLP} accelerator=ipu {python}")


@pytest.mark.parametrize(
    ("interpreter", "cause"), [("/no/such/python", "does not start"), (shutil.which("false"), "ended with status 1")]
)
def test_a_wrong_interpreter_is_a_mistake(interpreter, cause):
    with pytest.raises(UserError, match=f"{cause}.*\nIt is not on PyPI"):
        Worker("PopTorch", interpreter, {})


@pytest.mark.slow
def test_a_half_installed_stack_exits_2(python, plant, tmp_path):
    plant("poptorch/enums.py", "from enum", "raise OSError('libpoplar.so: cannot open')\nfrom enum")
    result = cli(f"{MLP} accelerator=ipu {python}", PYTHONPATH=f"{tmp_path / 'planted'}:{ROOT}")
    assert result.returncode == 2
    assert all(words in result.stderr for words in ("libpoplar.so", "enable scripts", "accelerator=cpu"))
    assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_an_error_comes_with_the_workers_traceback(python, plant):
    plant("poptorch/__init__.py", STEP, f"{STEP}        raise MemoryError('out of tile memory')\n")
    with pytest.raises(RankFailed, match=r"(?s)in __call__.*MemoryError: out of tile memory"):
        advance(ipu(python), 1)


def test_a_death_is_told_although_a_child_holds_the_connection(python, plant):
    # The child ends when the connection does.
    dies = "import os, sys; os.fork() or (os.read(int(sys.argv[2]), 1), os._exit(0))"
    dies += "; print('bus error'); os.kill(os.getpid(), 9)"
    plant("poptorch/__init__.py", STEP, f"{STEP}        {dies}\n")
    with pytest.raises(RankFailed, match=r"killed by signal 9\.\nbus error"):
        advance(ipu(python), 1)


@pytest.mark.slow
def test_a_worker_outlives_a_signal_and_not_its_engine(python):
    built = ipu(python)
    process = built.engine._worker._process
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        process.send_signal(number)
    assert advance(built, 1)["train/loss"].isfinite()
    del built
    assert process.poll() == 0
