"""A user's script as a job. The scripts without torch start at once, and show all that needs no model."""

import inspect
import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lockstep
from lockstep.experiments.config.script_conflicts import ONLY_FOR_THE_TRAINER
from lockstep.experiments.schema.precision import Quantized
from lockstep.scripts.score import read_score
from tests.support import summary
from tests.warm import warm_python

slow = pytest.mark.slow
PYTHON = sys.executable
NOISY = """
import json, pathlib, random, sys, time
random.seed(1337)
start, factor = time.time(), float(sys.argv[1])
time.sleep(float(sys.argv[2]) if sys.argv[2:] else 0)
with open("calls", "a") as calls:
    print(json.dumps([start, time.time(), *sys.argv[3:]]), file=calls)
print("score: 9.0")
print("score:", factor * (1 + random.random() / 100))
"""
TRAINING = """
import copy, sys, torch, torch.nn.functional as F
from torch import nn

def setup():
    torch.manual_seed(1337)
    model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 4))
    return model, torch.randn(64, 32), torch.randint(4, (64,))

def objective(model, batch):
    losses = torch.zeros(2)
    losses[0] = F.cross_entropy(model(batch[0]) / 2, batch[1])
    return losses.sum()

def train(prepare=lambda model: model, wrap=lambda step: step):
    model, *batch = setup()
    teacher = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    teacher(batch[0]) if prepare(model) else None
    step = wrap(lambda: objective(model, batch))
    for _ in range(4):
        optimizer.zero_grad()
        step().backward()
        optimizer.step()
    return objective(model, batch).item() + teacher(batch[0]).square().mean().item()
"""
MAIN = "import training\nopen('rate.txt').read()\nprint('score', training.train())\n"


@pytest.fixture(autouse=True)
def scripts(without_pages, monkeypatch):
    Path("noisy.py").write_text(NOISY)
    Path("training.py").write_text(TRAINING)
    Path("main.py").write_text(MAIN)
    Path("rate.txt").write_text("1")
    monkeypatch.syspath_prepend(Path.cwd())


@pytest.fixture
def python():
    """For a script that imports torch."""
    return warm_python()


def calls():
    return [json.loads(line) for line in Path("calls").read_text().splitlines()]


def candidates(folder):
    return json.loads(Path(folder, "verdict.json").read_text())["candidates"]


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("loss 3.0\nstep 5: loss 1.25, lr 0.1", 1.25),
        ("{'eval_loss': '-2.5e-01', 'epoch': 3}", -0.25),
        ("│ test_loss │ \x1b[35m0.5\x1b[0m │", 0.5),
        ("loss=9\rloss=tensor(0.75)", 0.75),
        ("loss: 9900/10000 (99.0%)", 9900),
        ("loss 1.0\nloss inf", math.inf),
        ("loss 1.0\nloss at step 7 is 0.5", "No number follows"),
        ("loss: information", "No number follows"),
        ("loss 100: 2.3", "looks like a step"),
        ("loss@5 = 2", "looks like a step"),
        ("loss [100/200] 2.3", "looks like a step"),
        ("done", "never printed"),
    ],
)
def test_the_score_follows_the_last_occurrence_or_is_refused(output, expected):
    Path("log").write_text(output)
    if isinstance(expected, str):
        with pytest.raises(lockstep.UserError, match=expected):
            read_score([Path("log")], "loss")
    else:
        assert read_score([Path("log")], "loss").value == expected


def test_words_reach_the_script_as_they_are_and_a_secret_is_not_stored(command, monkeypatch):
    monkeypatch.setenv("KEY", "open-sesame-123")
    words = ["-m", "$(id);'\"", "\\${HOME}\\", "{{seed}}", '{"a":1}']
    filled = "{seed} {sizes} {flag} {output_dir}/x ${oc.env:KEY}"
    Path("noisy.py").write_text(NOISY + "print(sys.argv)\npathlib.Path('run/config.yaml').write_text('its own')")
    keys = "seed=3 +script.sizes=[1,2] +script.flag='' script.score=score output_dir=run"
    status, said = command(f"train {keys} -- {PYTHON} noisy.py 1 0 {' '.join(words)} {filled}")
    assert status == 0, said
    words[3] = "{seed}"
    assert calls()[0][2:] == [*words, "3", "1", "2", f"{Path.cwd()}/run/x", "open-sesame-123"]
    assert not any("sesame" in text for text in [said, *(file.read_text() for file in Path("run").iterdir())])
    assert Path("run/script.config.yaml").read_text() == "its own"
    assert "script" in command("evaluate run=run")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train optimizer.lr=0.1 -- true", "+script.lr=VALUE"),
        ("train +script.lr=0.1 -- true", "would change nothing"),
        ("train -- true {lr}", "Nothing fills {lr}"),
        ("train -- true --api-key abc", "looks like a secret"),
        ("train precision=bf16 launcher=torchrun -- true", "starts its own ranks"),
        ("train script.score=loss", "after --"),
        ("verdict precision=fp32,fp8 -- true", "needs a score"),
        (f"train precision=fp8 -- {PYTHON} noisy.py 1", "no model to quantise"),
        (f"verdict +script.x=a,1 script.score=score -- {PYTHON} noisy.py {{x}}", "could not convert string"),
    ],
)
def test_mistakes_get_a_short_error(command, arguments, message):
    status, said = command(arguments)
    assert (status, message in said, len(said.splitlines()) < 12) == (2, True, True), said


@pytest.mark.slow
def test_a_verdict_pairs_seeds_that_differ_and_reuses_jobs_only_while_the_script_is_the_same(command):
    verdict = "verdict +script.x=1,1.0001,0.9,nan script.score=score script.higher_is_better=true output_dir=v"
    status, said = command(f"{verdict} -- {PYTHON} noisy.py {{x}}")
    assert (status, [each["outcome"] for each in candidates("v")]) == (1, ["same", "worse", "worse"]), said
    assert candidates("v")[1]["gap"] == pytest.approx(0.1)
    assert len(set(candidates("v")[0]["losses"])) == 5
    plain = subprocess.run([PYTHON, "noisy.py", "1"], capture_output=True, text=True, check=True).stdout
    assert summary("v/0")["test"]["loss"] == float(plain.split()[-1])

    verdict = verdict.replace(",nan", "")
    count = len(calls())
    assert (command(f"{verdict} -- {PYTHON} noisy.py {{x}}")[0], len(calls())) == (1, count)
    assert "script.command" in command(f"{verdict} -- {PYTHON} noisy.py {{x}} 0")[1]
    Path("noisy.py").write_text(NOISY.replace("100", "200"))
    assert "noisy.py has changed" in command(f"{verdict} -- {PYTHON} noisy.py {{x}}")[1]


@pytest.mark.slow
def test_a_verdict_that_was_killed_runs_only_the_jobs_that_had_not_finished(command):
    stop = "if len(open('calls').readlines()) == 4:\n    import os\n    os.kill(os.getppid(), 15)\n    time.sleep(60)"
    Path("noisy.py").write_text(NOISY + stop)
    verdict = f"verdict +script.x=1,2 script.score=score output_dir=v -- {PYTHON} noisy.py {{x}}"
    assert command(verdict)[0] == 75
    assert (command(verdict)[0], candidates("v")[0]["outcome"], len(calls())) == (1, "worse", 6 + 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "words", "reason"),
    [("", "0 {seed}", "Every seed gives the same"), ("print(f'score {1 + random.random():.1f}')", "", "digits")],
)
def test_a_score_that_cannot_show_a_gap_is_never_the_same(command, edit, words, reason):
    Path("noisy.py").write_text(NOISY + edit)
    command(f"verdict +script.x=1,1.001 script.score=score output_dir=v -- {PYTHON} noisy.py {{x}} {words}")
    (candidate,) = candidates("v")
    assert (candidate["outcome"], reason in candidate["reason"]) == ("undecided", True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "word", "at_once"), [("", "", 1), ("", "{output_dir}", 2), ("script.parallel=2", "", 2)]
)
def test_scripts_run_together_only_in_their_own_folders_or_if_asked(command, monkeypatch, key, word, at_once):
    monkeypatch.setattr("lockstep.launch.processes.usable_cores", lambda: 2)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("lockstep.experiments.executors.scripts._MEMORY_FOR_EACH", 0)
    if at_once > 1:  # the last two end only once both have begun
        meet = "pathlib.Path(f'at{sys.argv[3]}').touch()\nwhile sys.argv[3] > '0' and len(glob('at[12]')) < 2:"
        wait = "    assert time.time() < start + 60\n    time.sleep(0.01)"
        Path("noisy.py").write_text(f"{NOISY}from glob import glob\n{meet}\n{wait}")
    assert command(f"train -m seed=0,1,2 {key} -- {PYTHON} noisy.py 1 0.2 {{seed}} {word}")[0] == 0
    times = [time for call in calls() for time in call[:2]]
    assert at_once > 1 or times == sorted(times)
    script = command(f"train -m launcher=slurm launcher.dry_run=true seed=0,1 {key} -- true {word}")[1]
    assert f"--array=0-1%{at_once}" in script


def test_each_key_of_a_precision_reaches_the_script_or_is_refused():
    passed_on = inspect.signature(lockstep.quantize).parameters.keys()
    assert Quantized.model_fields.keys() - passed_on - ONLY_FOR_THE_TRAINER.keys() == {"name"}


def test_a_precision_does_to_a_script_what_quantize_would_and_an_edit_of_what_it_read_is_noticed(command, python):
    import training

    train = f"train precision=nvfp4 precision.exclude=[2] script.score=score output_dir=run -- {python} main.py"
    status, said = command(train)
    assert status == 0, said
    expected = training.train(lambda model: lockstep.quantize(model, "nvfp4", exclude=["2"]))
    assert summary("run")["test"]["loss"] == pytest.approx(expected, rel=1e-6) != training.train()
    assert summary("run")["precision"]["coverage"] == pytest.approx(2 * 32 / (2 * 32 + 3 * 4))
    assert "nothing to do" in command(train)[1]
    Path("training.py").write_text(TRAINING + "x = 1")
    assert "training.py has changed" in command(train)[1]
    Path("training.py").write_text(TRAINING + "# a comment")
    Path("rate.txt").write_text("2")
    assert "rate.txt has changed" in command(train)[1]


@slow
def test_a_script_is_tuned_and_compared_across_a_key(command):
    """Its test score would choose another rate than its validation score does."""
    Path("bowl.py").write_text(
        "import random, sys\n"
        "side, size, rate = map(float, sys.argv[1:])\n"
        "print('val', (rate - 2 - side) ** 2)\n"
        "print('test', rate + side * size + random.random() / 1000)\n"
    )
    keys = "+script.side=0,1 +script.size=1,2 +script.rate=1,2,3,4 verdict.across=script.size verdict.tune=script.rate"
    words = f"script.score=test script.val_score=val verdict.tuning_seeds=1 output_dir=v -- {PYTHON} bowl.py"
    status, said = command(f"verdict {keys} {words} {{side}} {{size}} {{rate}}")
    found = [(each["at"], each["tuned"], each["gap"]) for each in candidates("v")]
    assert (status, found) == (1, [(1, 3, pytest.approx(1, rel=1e-3)), (2, 3, pytest.approx(1.5, rel=1e-3))]), said
    assert json.loads(Path("v/verdict.json").read_text())["trends"][0]["outcome"] == "grows"


@slow
def test_a_script_is_scored_unquantised_at_the_step_where_it_scores_itself(command, python, monkeypatch):
    """As nanoGPT does, it takes one more step after its last score."""
    Path("late.py").write_text(
        "import torch\n"
        "def train(prepare=lambda model: model, finish=lambda model: model):\n"
        "    torch.manual_seed(0)\n"
        "    model = prepare(torch.nn.Sequential(torch.nn.Embedding(9, 32), torch.nn.Linear(32, 32)))\n"
        "    optimizer, ids = torch.optim.SGD(model.parameters(), 1), torch.randint(9, (4, 8))\n"
        "    for step in range(4):\n"
        "        with torch.no_grad():\n"
        "            print('score', score := (finish(model) if step == 3 else model)(ids).square().mean().item())\n"
        "        model(ids).square().mean().backward()\n"
        "        optimizer.step()\n"
        "    return score\n"
        "if __name__ == '__main__': train()\n"
    )
    import late

    monkeypatch.setattr("lockstep.experiments.sweeps.verdict.procedure.FIRST_LOOK", 1)
    monkeypatch.setattr("lockstep.experiments.sweeps.verdict.procedure._open", lambda *_: [])
    monkeypatch.setattr("lockstep.experiments.sweeps.verdict.evidence._doubt_about_seeds", lambda *_: None)
    keys = "precision=fp32,mxfp4 script.score=score verdict.rescore=true output_dir=v"
    said = command(f"verdict {keys} -- {python} late.py {{output_dir}}")[1]
    plain = late.train(lambda model: lockstep.quantize(model, "mxfp4"), lockstep.precision.unquantize)
    (found,) = candidates("v")
    assert found["gap"] != found["gap_unquantized"] == pytest.approx(plain / late.train() - 1, rel=1e-4), said
    assert found["tokens_per_parameter"] == 4 * 32 / (9 * 32 + 33 * 32)
    assert (found["coverage"], summary("v/rescored/1")["precision"]["coverage"]) == (1, 3 / 4)


@slow
def test_a_compiled_step_is_quantised_and_a_rule_counts_from_its_step(command, python):
    import training

    wrap = "wrap=lambda step: training.torch.compile(step, backend='aot_eager')"
    Path("main.py").write_text(MAIN.replace("train()", f"train({wrap})"))
    rules = "precision.rules=[{precision:fp32,from_step:4}]"
    status, said = command(f"train precision=mxfp8 {rules} script.score=score output_dir=run -- {python} main.py")
    assert status == 0, said
    rules = [{"precision": "fp32", "from_step": 4}]
    expected = training.train(lambda model: lockstep.quantize(model, "mxfp8", rules=rules))
    assert summary("run")["test"]["loss"] == pytest.approx(expected, rel=1e-6) != training.train()
    assert summary("run")["precision"]["coverage"] == 0.75


@slow
def test_compiled_ranks_are_quantised_and_the_score_is_that_of_the_first(command, python):
    import training

    Path("ranks.py").write_text(
        "import os, time, torch, training\n"
        "torch.distributed.init_process_group('gloo', 'file://' + os.path.abspath('store'), rank=int(os.environ['R']),"
        " world_size=2)\n"
        "model, *batch = training.setup()\n"
        "model = torch.compile(torch.nn.parallel.DistributedDataParallel(model), backend='eager')\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
        "for _ in range(2):\n"
        "    optimizer.zero_grad()\n"
        "    (loss := training.objective(model, batch)).backward()\n"
        "    optimizer.step()\n"
        "rank = torch.distributed.get_rank()\n"
        "rank or print('score', loss.item())\n"
        "torch.distributed.barrier()\n"
        "rank and print('score', 2.5)\n"
        "torch.distributed.destroy_process_group()\n"
    )
    Path("both.sh").write_text(f"export GLOO_SOCKET_IFNAME=lo; R=1 {python} ranks.py & R=0 {python} ranks.py; wait")
    status, said = command("train precision=mxfp8 script.score=score output_dir=run -- sh both.sh")
    assert status == 0, said
    found = summary("run")
    assert (found["world_size"], found["precision"]["coverage"], found["precision"]["layers"]) == (2, 1, ["0", "2"])
    model, *batch = training.setup()
    training.objective(lockstep.quantize(model, "mxfp8"), batch).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert found["test"]["loss"] == pytest.approx(training.objective(model, batch).item(), rel=1e-6)
    assert found["test"]["loss"] != pytest.approx(
        training.objective(lockstep.precision.unquantize(model), batch).item()
    )


@slow
def test_the_coverage_of_models_that_take_turns_has_the_passes_of_each(command, python):
    Path("turns.py").write_text(
        "import torch\n"
        "first, second = torch.nn.Linear(32, 32), torch.nn.Sequential(torch.nn.Linear(32, 96))\n"
        "for model, optimizer in [(each, torch.optim.SGD(each.parameters(), 0.1)) for each in (first, second)]:\n"
        "    model(torch.randn(8, 32)).sum().backward()\n"
        "    optimizer.step()\n"
    )
    status, said = command(f"train precision=int8 precision.exclude=[Sequential.0] output_dir=run -- {python} turns.py")
    assert (status, summary("run").get("precision", {}).get("coverage")) == (0, 32 / (32 + 96)), said


@slow
def test_a_score_that_training_does_not_move_is_never_the_same(command, python):
    Path("main.py").write_text(MAIN.replace("training.train()", "1000 + training.train()"))
    keys = "+script.x=1,2 script.score=score verdict.max_seeds=3 output_dir=v"
    command(f"verdict {keys} -- {python} main.py {{x}}")
    assert "The untrained model would be the same" in candidates("v")[0]["reason"]
    assert summary("v/untrained/0")["test"]["loss"] > summary("v/0")["test"]["loss"]
    assert len(set(candidates("v")[0]["losses"])) == 3
    assert Path("v/untrained/0/output.log").stat().st_mtime < Path("v/5/output.log").stat().st_mtime


@slow
def test_the_sensitivity_of_a_script_is_that_of_its_model_and_loss(command, python):
    import training

    Path("main.py").write_text(MAIN + "open('saved', 'w')")
    status, said = command(f"sensitivity precision=mxfp8 sensitivity.batches=1 output_dir=found -- {python} main.py")
    assert (status, Path("saved").exists()) == (0, False), said
    model, *batch = training.setup()
    plan = lockstep.sensitivity(model, training.objective, [batch], "mxfp8")
    layers = json.loads(Path("found/sensitivity.json").read_text())["layers"]
    torch.testing.assert_close([layer["passes"] for layer in layers], [layer.passes for layer in plan.layers])
    override = Path("found/plan.txt").read_text()
    assert command(f"train precision=mxfp8 {override} output_dir=run -- {python} main.py")[0] == 0
    assert summary("run")["precision"]["coverage"] == pytest.approx(plan.coverage)


@slow
def test_a_sweep_and_a_verdict_of_scripts_under_slurm(cluster, command):
    keys = "launcher=slurm launcher.wait=true +script.x=2,a script.score=score output_dir=sweep"
    status, said = command(f"train -m {keys} -- {PYTHON} noisy.py {{x}}")
    assert (status, summary("sweep/0")["test"]["loss"]) == (1, pytest.approx(2, rel=0.01)), said
    assert re.search(r"job 1 .* failed: .*\n(.*\n)*.*could not convert", said), said
    keys = "launcher=slurm launcher.wait=true +script.x=1,2 script.score=score script.parallel=6 output_dir=v"
    status, said = command(f"verdict {keys} -- {PYTHON} noisy.py {{x}}")
    assert (status, candidates("v")[0]["outcome"], candidates("v")[0]["gap"]) == (1, "worse", pytest.approx(1)), said


@slow
def test_quantising_a_script_needs_none_of_the_commands_packages():
    absent = dict.fromkeys(("psutil", "hydra", "omegaconf", "pydantic", "rich", "scipy", "yaml"))
    code = f"import sys; sys.modules.update({absent}); import lockstep.scripts.quantizing, lockstep.precision.library"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
