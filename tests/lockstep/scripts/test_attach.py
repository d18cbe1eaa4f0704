import sys
from pathlib import Path

import psutil
import pytest

from lockstep.core.errors import UserError
from lockstep.scripts.attach import run_attached

LOG = Path("output.log")


@pytest.fixture
def light_torch():
    """Attaching needs only a module of that name, and the real one takes seconds to import."""
    Path("torch.py").write_text("def manual_seed(seed): print('torch seed', seed)")
    Path("observer.py").write_text("def start(settings): print('observing', settings)")


def run(script, words=(sys.executable, "train.py"), **options):
    Path("train.py").write_text(script)
    run_attached(words, "observer:start", {"steps": 3}, LOG, **options)
    return LOG.read_text()


@pytest.mark.usefixtures("light_torch")
class TestAttaching:
    def test_the_observer_starts_when_torch_is_imported_under_a_shell_script(self):
        Path("go.sh").write_text(f"{sys.executable} -c 'print(1)'\n{sys.executable} train.py\n")
        assert run("print(2); import torch; print(3)", ["sh", "go.sh"]) == "1\n2\nobserving {'steps': 3}\n3\n"

    def test_the_path_and_a_sitecustomize_are_the_scripts_own(self):
        Path("site").mkdir()
        Path("site/sitecustomize.py").write_text("MINE = True")
        script = "import sys, sitecustomize; print(sitecustomize.MINE, sys.path[1], 'lockstep' in sys.modules)"
        assert run(script, ["PYTHONPATH=site", sys.executable, "train.py"]) == f"True {Path('site').absolute()} False\n"

    def test_a_script_without_a_seed_gets_one_and_its_own_wins(self):
        script = (
            "import random; own = random.Random(7).random(); a = random.random(); random.seed(7)\n"
            "import numpy as np, torch\n"
            "print(own == random.random(), a, np.random.rand(), np.random.default_rng().random(), hash('a'))"
        )
        first, again, other = (run(script, seed=seed).split() for seed in (1, 1, 2))
        assert first == again
        assert first[-5] == "True"
        assert all(ours != theirs for ours, theirs in zip(first[-4:-1], other[-4:-1], strict=True))

    def test_a_failure_shows_the_last_lines(self):
        with pytest.raises(UserError, match=r"(?s)train.py failed with status 1.*ZeroDivisionError"):
            run("1 / 0")
        with pytest.raises(UserError, match="Cannot run no-such-program"):
            run("", ["no-such-program"])

    def test_a_stopped_script_saves_nothing_and_leaves_no_process(self):
        script = (
            "import atexit, os, pathlib, signal, subprocess, time\n"
            "save = lambda *_: pathlib.Path('checkpoint').touch()\n"
            "atexit.register(save); signal.signal(signal.SIGTERM, save)\n"
            "child = subprocess.Popen(['sleep', '60'], start_new_session=True)\n"
            "try: print(os.getpid(), child.pid); time.sleep(60)\n"
            "finally: save()"
        )
        Path("go.sh").write_text(f"{sys.executable} train.py\ntouch checkpoint\n")
        output = run(script, ["sh", "go.sh"], until=lambda: LOG.read_text().endswith("\n"))
        assert not Path("checkpoint").exists()
        for pid in map(int, output.split()):
            assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
