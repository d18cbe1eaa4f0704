"""docs/architecture.md: its files and commands, run from an empty folder, and the code that it points to."""

import importlib
import json
import re
import sys
from pathlib import Path

import ml_dtypes
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import jaccard_score

from lockstep import UserError
from lockstep.launch.stacks import obstacle
from tests.support import MLP, ROOT, config, distance, plain_model, summary, training, weights

PAGE = (ROOT / "docs/architecture.md").read_text()
DIGITS = "model=mlp data=digits"
STEPS = 6


@pytest.fixture
def shown(monkeypatch):
    """Writes one of the page's files, and gives the overrides of the command that follows it."""
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr("lockstep.experiments.running.jobs.write_run_page", lambda _: None)  # which takes seconds

    def write(name):
        pattern = rf"```python\n(# {name}\.py\n.*?)```\s*```bash\nlockstep train (.*?)```"
        source, overrides = re.search(pattern, PAGE, re.DOTALL).groups()
        Path(f"{name}.py").write_text(source)
        monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        return " ".join(overrides.replace("\\", "").split())

    return write


def succeeds(command, arguments):
    status, output = command(arguments)
    assert status == 0, output


def batches(overrides):
    loader = training(overrides).loader
    return [loader.batch(step).member(0) for step in range(1, STEPS + 1)]


def change(after, before):
    return {name: after[name] - tensor for name, tensor in before.items()}


def train_with_sgd(model, loss_of, batches):
    """At the config's defaults."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for inputs, targets in batches:
        optimizer.zero_grad()
        loss_of(inputs, targets).backward()
        optimizer.step()
    return model.state_dict()


def in_mxfp6(matrix, block):
    """Each run of `block` values in a row gets the least power of two that brings it within E3M2's largest, 28."""
    runs = F.pad(matrix.detach(), (0, -matrix.shape[1] % block)).unflatten(1, (-1, block)).double()
    scales = 2 ** (runs.abs().amax(2, keepdim=True).clamp(min=1e-30) / 28).log2().ceil()
    rounded = (runs / scales).numpy().astype(ml_dtypes.float6_e3m2fn).astype(float)
    return (torch.from_numpy(rounded) * scales).flatten(1)[:, : matrix.shape[1]].float()


class Mxfp6Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, block):
        ctx.save_for_backward(x, w)
        ctx.matmul = lambda left, right: in_mxfp6(left, block) @ in_mxfp6(right, block).T
        return ctx.matmul(x, w)

    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        return ctx.matmul(g, w.T), ctx.matmul(g.T, x.T), None


def mlp_in_mxfp6(model, images, block=32):
    hidden, head = model.hidden[0].linear, model.head
    features = (Mxfp6Matmul.apply(images.flatten(1), hidden.weight, block) + hidden.bias).relu()
    return Mxfp6Matmul.apply(features, head.weight, block) + head.bias


def test_a_number_format_trains_as_a_loop_on_ml_dtypes_does_and_is_imported_only_with_permission(shown, command):
    succeeds(command, f"train {shown('mxfp6')} +precision.block=16 train.max_steps={STEPS} output_dir=run")
    before, model = plain_model(DIGITS).state_dict(), plain_model(DIGITS)
    after = train_with_sgd(model, lambda x, y: F.cross_entropy(mlp_in_mxfp6(model, x, 16), y), batches(DIGITS))
    assert distance(change(weights("run"), before), change(after, before)) < 1e-5
    assert summary("run")["precision"]["coverage"] == 1

    status, output = command("evaluate run=run")
    assert (status, "allow_custom=true" in output) == (2, True)
    succeeds(command, "evaluate run=run allow_custom=true output=own.json")
    assert json.loads(Path("own.json").read_text())["test"]["loss"] == summary("run")["test"]["loss"]


@pytest.mark.slow
def test_a_number_format_goes_through_parity_sensitivity_a_verdict_and_evaluate(shown, command):
    overrides = f"{shown('mxfp6')} train.max_steps=3"
    succeeds(command, f"parity {overrides} parity.steps=1")
    succeeds(command, f"sensitivity {overrides} sensitivity.batches=1")
    both = overrides.replace("precision=custom", "precision=fp32,custom")
    both += " optimizer.lr=0.1 train.max_steps=20"
    succeeds(command, f"verdict {both} verdict.margin=0.1 launcher=fused output_dir=verdict")
    (candidate,) = json.loads(Path("verdict/verdict.json").read_text())["candidates"]
    assert all(0 < abs(gap) < 0.1 for gap in candidate["gaps"])
    succeeds(command, "evaluate run=verdict/0 precision=custom precision._target_=mxfp6.recipe output=rounded.json")
    rounded = json.loads(Path("rounded.json").read_text())["test"]["loss"]
    assert 0 < abs(rounded / summary("verdict/0")["test"]["loss"] - 1) < 0.1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("", "needs a function that returns a Recipe"),
        ("precision._target_=collections.Counter", "gave a Counter"),
        ("precision._target_=lockstep.precision.Recipe", "quantises no matmul"),
    ],
)
def test_a_number_format_that_is_none_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        training(f"precision=custom {overrides}")


@pytest.mark.parametrize("members", [1, 2])
def test_an_optimizer_follows_its_papers_formula_across_a_resume(shown, command, members):
    overrides = f"{shown('lion')} ensemble.size={members} output_dir=run"
    for steps in (STEPS // 2, STEPS):
        succeeds(command, f"train {overrides} train.max_steps={steps}")

    before, model = plain_model(DIGITS).state_dict(), plain_model(DIGITS)
    momenta = [0] * len(before)
    for inputs, targets in batches(DIGITS):
        grads = torch.autograd.grad(F.cross_entropy(model(inputs), targets), list(model.parameters()))
        for weight, momentum, grad in zip(model.parameters(), momenta, grads, strict=True):
            weight.data -= 0.001 * (0.9 * momentum + 0.1 * grad).sign()
        momenta = [0.99 * momentum + 0.01 * grad for momentum, grad in zip(momenta, grads, strict=True)]
    first_member = {name: tensor[0] if members > 1 else tensor for name, tensor in weights("run").items()}
    assert distance(change(first_member, before), change(model.state_dict(), before)) < 1e-5


def test_a_task_trains_as_a_plain_loop_does_and_is_scored_by_its_own_loss_and_metric(shown, command):
    overrides = shown("discs")
    succeeds(command, f"train {overrides} train.accumulate=2 train.max_steps={STEPS} output_dir=run")
    discs = importlib.import_module("discs")
    torch.manual_seed(0)
    model = discs.model()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    after = train_with_sgd(model, lambda x, y: F.binary_cross_entropy_with_logits(model(x), y), batches(overrides))
    assert distance(change(weights("run"), before), change(after, before)) < 1e-5

    succeeds(command, f"train {overrides} train.eval_batch_size=50 output_dir=whole")
    model.load_state_dict(weights("whole"))
    images, masks = discs.data(train=False).tensors
    logits, scores = model(images).detach(), summary("whole")["test"]
    assert scores["loss"] == pytest.approx(F.binary_cross_entropy_with_logits(logits, masks).item(), rel=1e-5)
    assert scores["custom"] == pytest.approx(jaccard_score(masks.flatten() > 0, logits.flatten() > 0))
    assert scores["custom"] > 0.8


def test_a_number_format_on_the_scaled_matmul_shares_no_stack():
    custom = f"{MLP} precision=custom precision._target_=mxfp6.recipe"
    assert obstacle(config(custom).plain()) is None
    assert "scaled matmul" in obstacle(config(f"{custom} precision.backend=torch").plain())


def test_the_page_points_to_code_that_exists():
    links = re.findall(r"\[`([\w.]+)`\]\(\.\./([\w/]+\.py)\)", PAGE)
    missing = [
        f"{name} in {file}"
        for name, file in links
        if not all(re.search(rf"(def|class) {part}\b", (ROOT / file).read_text()) for part in name.split("."))
    ]
    files = re.findall(r"`(\w+/\w+\.py)`", PAGE)
    missing += [
        file for file in files if not any((ROOT / top / file).is_file() for top in ("", "lockstep", "experiments"))
    ]
    assert links
    assert missing == []
