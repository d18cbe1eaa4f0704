"""The training is the one that was asked for, and its score is its own, or the command stops."""

import json
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lockstep import UserError
from tests.support import MLP, ROOT, TINY_DATA, distance, run, same_bits, weights

pytestmark = pytest.mark.usefixtures("without_pages")

HERE = "tests.experiments.test_as_asked"
PAIRS = f"data=custom data._target_={HERE}.pairs train.batch_size=6"
TEXT = "data=text data.path=text.txt data.context=6 train.batch_size=4 train.max_steps=1"


def own(name, data=TINY_DATA):
    return f"{data} model=custom model._target_={HERE}.{name}"


def evaluated(command, arguments=""):
    Path("scores.json").unlink(missing_ok=True)
    status, said = command(f"evaluate run=run allow_custom=true output=scores.json {arguments}")
    assert status == 0, said
    return json.loads(Path("scores.json").read_text())["test"]


def pairs(train):
    return list(torch.randn(24 if train else 18, 2, 5, generator=torch.Generator().manual_seed(int(train))))


class Matching(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)

    def forward(self, x):
        first, second = super().forward(x).unbind(1)
        return F.cross_entropy(first @ second.T, torch.arange(len(x)))


def test_a_loss_that_compares_samples_is_scored_on_batches_like_those_of_training():
    scores = [
        run(f"{own('Matching', PAIRS)} train.eval_batch_size={size}", size)["test"]["loss"] for size in ("2", "99")
    ]
    model = Matching()
    model.load_state_dict(weights("2"))
    expected = np.mean([model(batch).item() for batch in torch.stack(pairs(False)).split(6)])
    assert scores == pytest.approx([expected] * 2)


def rounded(num_classes, wide=False):
    model = nn.Sequential(nn.Flatten(), nn.Linear(128, 6), nn.BatchNorm1d(6), nn.Linear(6, num_classes)).bfloat16()
    model[1].register_forward_pre_hook(lambda layer, inputs: inputs[0].to(layer.weight.dtype))
    return model.float() if wide else model


def test_a_model_that_is_built_in_16_bits_trains_and_predicts_in_fp32(command):
    base = f"{own('rounded')} optimizer.lr=1e-4 train.epochs=1"
    assert run(base)["test"] == run(f"{base} +model.wide=true", "wide")["test"] == evaluated(command)
    assert same_bits(weights("run"), weights("wide"))
    np.save("new.npy", np.ones((2, 2, 8, 8), np.float32))
    for folder in ("run", "wide"):
        assert command(f"predict run={folder} input=new.npy output={folder}.csv allow_custom=true")[0] == 0
    assert Path("run.csv").read_text() == Path("wide.csv").read_text()
    run(f"{base} train.fp32_weights=false", "kept")
    assert weights("kept")["1.weight"].dtype == torch.bfloat16


class Adapted(nn.Module):
    """It records the modes of its frozen parts in training."""

    def __init__(self, num_classes):
        super().__init__()
        self.base = nn.Sequential(nn.Linear(128, 6), nn.BatchNorm1d(6), nn.Dropout()).requires_grad_(False)
        self.head = nn.Linear(6, num_classes)
        self.modes = nn.Buffer(torch.zeros(2, dtype=torch.bool))

    def forward(self, x):
        self.modes.copy_(torch.tensor([layer.training for layer in self.base[1:]]))
        return self.head(self.base(x.flatten(1)))


def pretrained(num_classes, wrapped=False):
    model = Adapted(num_classes).eval()
    return nn.Sequential(model) if wrapped else model


@pytest.mark.parametrize(
    ("options", "dropout"), [("", True), ("+model.wrapped=true", True), ("train.frozen_dropout=false", False)]
)
def test_a_model_that_comes_in_evaluation_mode_has_its_dropout_and_keeps_its_frozen_statistics(options, dropout):
    run(f"{own('pretrained')} train.max_steps=2 {options}")
    assert [modes.tolist() for name, modes in weights("run").items() if "modes" in name] == [[False, dropout]]


class Restless(nn.Module):
    """Every pass, in evaluation too, moves a state that is not a buffer."""

    def __init__(self, num_classes):
        super().__init__()
        self.head, self.teacher = nn.Linear(128, num_classes), nn.Linear(128, num_classes).requires_grad_(False)
        self.generator = torch.Generator().manual_seed(3)
        self.helper = SimpleNamespace(random=np.random.default_rng(3), passes={"all": [0]})
        self.clock = torch.zeros(())

    def forward(self, x):
        self.clock += 1
        self.helper.passes["all"][0] += 1
        if self.training:
            self.teacher.weight.lerp_(self.head.weight.detach(), 0.3)
        x = x.flatten(1) + torch.randn(128, generator=self.generator) * self.helper.random.uniform()
        x = x + torch.randn_like(x)
        return (self.head(x) + self.teacher(x)) / (self.clock + self.helper.passes["all"][0]).sqrt()


@pytest.mark.slow
def test_watching_and_resuming_change_neither_the_weights_nor_the_score(command):
    base = f"{own('Restless')} precision=fp8_current train.epochs=2"
    quiet = run(f"{base} train.log_every=100 train.eval_every=100", "quiet")
    run(f"{base} train.log_every=1 train.eval_every=1 train.max_steps=4")
    assert run(f"{base} train.log_every=1 train.eval_every=1")["test"] == quiet["test"] == evaluated(command)
    assert same_bits(weights("run"), weights("quiet"))


@pytest.mark.parametrize("options", ["precision=fp8", "layout.replicas=2"])
def test_the_best_and_the_last_weights_score_as_in_training_without_checkpoints(options, command):
    model = f"{TINY_DATA} model=custom model._target_=tests.experiments.users_code.Annealing"
    overrides = f"{model} data.val_fraction=0.2 train.eval_every=1 train.epochs=3 {options}"
    result = run(overrides)
    assert result["best"]["step"] < result["steps"]
    Path("run/best.state.safetensors").unlink()
    assert command("evaluate run=run weights=best allow_custom=true")[0] == 2
    run(overrides)
    shutil.rmtree("run/checkpoints")
    assert evaluated(command) == result["test"]
    assert evaluated(command, "weights=best")["loss"] == result["best"]["test"]["loss"]


def test_a_run_of_format_2_keeps_its_types_its_dropout_its_muon_and_its_last_weights(command):
    shutil.copytree(ROOT / "tests/fixtures/format-2/conventions", ".", dirs_exist_ok=True)
    start = weights("run")
    status, said = command(
        "train data=synthetic data.size=20 data.test_size=8 data.shape=[1,4,4] data.classes=3 data.val_fraction=0.2 "
        "train.batch_size=8 train.epochs=4 train.patience=9 model=custom model._target_=pretrained.Experts "
        "optimizer=muon optimizer.eps=1e-4 accelerator=cpu output_dir=run"
    )
    assert (status, "Resuming after step 4" in said) == (0, True), said
    ours, theirs = weights("run"), weights(".", "end")
    assert ours["gain"].dtype == torch.bfloat16
    assert distance(*({name: t - start[name] for name, t in end.items()} for end in (ours, theirs))) < 1e-4
    best = json.loads(Path("run/summary.json").read_text())["best"]
    assert evaluated(command, "weights=best")["loss"] == pytest.approx(best["test"]["loss"], rel=1e-5)


def summed(outputs, targets):
    return F.cross_entropy(outputs, targets, reduction="sum")


def ending(num_classes, last):
    layers = {"softmax": nn.Softmax(1), "sigmoid": nn.Sigmoid(), "small": nn.Hardtanh(0.1, 0.9)}
    return nn.Sequential(nn.Flatten(), nn.Linear(128, num_classes), layers[last], nn.Flatten())


class Recurrent(nn.Module):
    def __init__(self, num_classes, batch_first=False, transposes=False):
        super().__init__()
        self.rnn, self.head = nn.LSTM(16, 5, batch_first=batch_first), nn.Linear(5, num_classes)
        self.transposes = transposes

    def forward(self, x):
        x = x.reshape(-1, 8, 16)
        return self.head(self.rnn(x.transpose(0, 1))[0][-1] if self.transposes else self.rnn(x)[0][:, -1])


class Averaging(nn.Module):
    def __init__(self, vocab_size, axis):
        super().__init__()
        self.table, self.axis = nn.Embedding(vocab_size, vocab_size), axis

    def forward(self, ids):
        return self.table(ids).cumsum(self.axis)


def doubles(num_classes):
    return Doubles(128, num_classes).double()


class Doubles(nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1).double())


def fixed_rate(parameters):
    return torch.optim.SGD(parameters, 0.05)


def swallows_the_rate(parameters, **_):
    return fixed_rate(parameters)


BINARY = f"{own('ending')} data.classes=2 task=binary"
OPTIMIZER = f"{MLP} optimizer=custom optimizer._target_={HERE}"


@pytest.mark.parametrize(
    ("overrides", "wrong", "right", "message"),
    [
        (f"{MLP} loss._target_={HERE}.summed train.accumulate=4", "", "train.split_loss=true", "cannot be split"),
        (own("ending"), "+model.last=softmax", "+model.last=small", "apply softmax again"),
        (BINARY, "+model.last=sigmoid", "+model.last=small", "apply sigmoid again"),
        (own("Recurrent"), "", "+model.batch_first=true", "rnn takes .time, batch."),
        (own("Recurrent"), "", "+model.transposes=true", "batch_first=True"),
        (own("Averaging", TEXT), "+model.axis=0", "+model.axis=1", "not its own text"),
        (own("doubles"), "precision=bf16", "precision=fp32", "nothing would run in 16 bits"),
        (f"{OPTIMIZER}.fixed_rate", "optimizer.lr=0.2", "", "optimizer.lr=0.2 would change nothing"),
        (f"{OPTIMIZER}.swallows_the_rate", "optimizer.lr=0.2", "", "drop optimizer.lr"),
        (MLP, "train.restore_best=true", "train.restore_best=true data.val_fraction=0.2", "data.val_fraction"),
    ],
)
def test_what_would_be_another_training_stops_and_its_sound_twin_trains(overrides, wrong, right, message):
    Path("text.txt").write_text("A stitch in time saves nine, and a watched pot never boils. " * 8)
    with pytest.raises(UserError, match=message):
        run(f"{overrides} {wrong} train.max_steps=1")
    assert run(f"{overrides} {right} train.max_steps=1")["status"] == "finished"


def endless():
    return nn.Sequential(*(nn.Linear(256, 256) for _ in range(10**9)))


@pytest.mark.parametrize(
    "overrides",
    [
        f"{TINY_DATA} model=vit model.patch=4 model.depth=2000000000",
        f"{TINY_DATA} model=vit model.patch=4 model.width=1000000000",
        f"{MLP} model.hidden=[4000,4000]",
        f"{MLP} model.hidden=[2000,2000] optimizer=adam",  # whose weights fit, and their moments do not
        own("endless"),
    ],
)
def test_a_model_that_cannot_fit_is_refused_at_once(overrides, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=40 * 2**20))
    start = time.process_time()
    with pytest.raises(UserError, match=r"not enough memory: the model needs .* cpu has 0.0 GiB free"):
        run(overrides)
    assert time.process_time() - start < 5
