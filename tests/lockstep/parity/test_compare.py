"""`compare`, as a user's own test would call it."""

import copy
import dataclasses
from collections import UserDict

import pytest
import torch
from torch import nn

from lockstep import UserError, compare
from lockstep.core.tf32 import without_tf32
from lockstep.parity import Input, generate
from tests.custom_models import Attending, Awkward, Demo
from tests.support import same_bits

TEXT = [Input("token", [7], limit=30), Input("length", limit=7), Input("mask", [7])]


def pair():
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))
    return model, copy.deepcopy(model), [(torch.randn(16, 6),) for _ in range(2)]


def test_graphcores_demo_against_another_arithmetic():
    model = Demo()
    report = compare(
        model, copy.deepcopy(model).double(), [generate([Input("feature", [3])], 2)], tolerance=1e-5, loss_scale=64
    )
    assert report.passed, report
    assert max(finding.relative for finding in report.findings) > 0
    assert {finding.kind for finding in report.findings} == {"output", "loss", "gradient", "update"}


def test_attention_with_tokens_lengths_masks_and_dropout():
    model, batches = Attending(), [generate(TEXT, 5, seed) for seed in range(5)]
    report = compare(model, copy.deepcopy(model).double(), batches, loss=lambda out: out["scores"], tolerance=1e-5)
    assert report.passed, report


def test_masks_follow_the_lengths_and_the_seed_fixes_all():
    tokens, lengths, mask = generate(TEXT, 200)
    assert (tokens.min(), tokens.max(), lengths.min(), lengths.max()) == (0, 29, 1, 7)
    assert torch.equal(mask.long().cumprod(1).sum(1), lengths) and torch.equal(mask.sum(1), lengths)  # noqa: PT018
    assert torch.equal(generate(TEXT, 200)[0], tokens)
    assert not torch.equal(generate(TEXT, 200, seed=1)[0], tokens)


@pytest.mark.parametrize(
    "create",
    [lambda: Awkward([6], 3), lambda: nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))],
    ids=["frozen-tied-unused", "zero-in-theory"],
)
def test_correct_models_pass_and_are_left_as_they_were(create):
    model = create()
    candidate, before = copy.deepcopy(model).double(), copy.deepcopy(model.state_dict())
    report = compare(model, candidate, [(torch.randn(16, 6),)], loss=torch.square, optimizer=torch.optim.Adam)
    assert report.passed, report
    assert same_bits(model.state_dict(), before)
    assert all(layer.training for layer in candidate.modules())


def last_sample(_layer, _inputs, output):
    return torch.cat([output[:-1], output[-1:] * 1.01])


FAULTS = {
    "one percent": (lambda m: m[2].weight.register_hook(lambda g: g * 1.01), "gradient", "2.weight"),
    "transposed": (lambda m: setattr(m[2].weight, "data", m[2].weight.data.T.clone()), "output", "2"),
    "last sample": (lambda m: m[1].register_forward_hook(last_sample), "output", "1"),
    "nan": (lambda m: m[0].bias.register_hook(lambda g: g * torch.nan), "gradient", "0.bias"),
    "frozen": (lambda m: m[0].bias.requires_grad_(False), "gradient", "0.bias"),
    "backward": (lambda m: m[3].register_full_backward_hook(lambda _, g, __: (g[0] * 2,)), "gradient", "2.weight"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named(fault):
    (plant, kind, name), (reference, candidate, batches) = FAULTS[fault], pair()
    plant(candidate)
    report = compare(reference, candidate, batches)
    assert (report.passed, report.first.kind, report.first.name, report.first.step) == (False, kind, name, 1)
    assert f"the {kind} of {name}" in str(report)


def test_a_rounding_that_flips_a_relu_is_no_fault():
    reference = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 1))
    reference[0].weight.data, reference[0].bias.data = torch.eye(2), torch.zeros(2)
    candidate = copy.deepcopy(reference)
    candidate[0].bias.data -= 2e-7
    report = compare(reference, candidate, [(torch.tensor([[1e-7, 1.0], [1.0, 1.0]]),)], steps=1)
    assert report.passed, report


def test_a_tiny_true_gradient_does_not_match_a_zero():
    reference, candidate, batches = pair()
    for model in (reference, candidate):
        model[2].weight.data *= 1e-9
    candidate[0].weight.register_hook(torch.zeros_like)
    assert compare(reference, candidate, batches).first.name == "0.weight"


def test_nothing_to_compare_and_other_parameters_are_errors():
    reference, candidate, batches = pair()
    with pytest.raises(UserError, match="nothing to compare"):
        compare(reference, candidate, [])
    with pytest.raises(UserError, match="Only one of the modules"):
        compare(reference, Demo(), batches)


@dataclasses.dataclass
class Masked:
    x: torch.Tensor
    mask: torch.Tensor


class ByName(nn.Linear):
    def forward(self, x, mask=None, note=""):
        return {"logits": super().forward(x) * mask, "note": note}


class Whole(nn.Linear):
    def forward(self, batch):
        x, mask = batch if isinstance(batch, list) else (batch.x, batch.mask)
        return super().forward(x) * mask


class Tokenized(UserDict):
    def __getattr__(self, name):
        if name not in ("x", "mask"):
            raise AttributeError(name)
        return self[name]


@pytest.mark.parametrize(
    ("kind", "wrap"),
    [
        (ByName, lambda x, mask: {"mask": mask, "x": x, "note": "text"}),
        (ByName, lambda x, mask: Tokenized(x=x, mask=mask)),
        (Whole, lambda x, mask: Tokenized(x=x, mask=mask)),
        (Whole, Masked),
        (Whole, lambda x, mask: [x, mask]),
    ],
)
def test_any_batch_reaches_both_modules_in_their_own_types(kind, wrap):
    reference, batches = kind(6, 3), [wrap(torch.randn(16, 6), torch.rand(16, 1) < 0.5)]
    candidate = copy.deepcopy(reference).double()
    assert compare(reference, candidate, batches).passed
    candidate.bias.register_hook(lambda grad: grad * 1.01)
    assert compare(reference, candidate, batches).first.name == "bias"


def tf32_settings():
    backends, found = torch.backends, []
    for read in (torch.get_float32_matmul_precision, lambda: backends.cudnn.allow_tf32):
        try:
            found.append(read())
        except RuntimeError:
            found.append("mixed")
    return found + [of.fp32_precision for of in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)]


@pytest.mark.parametrize(
    "choose",
    [
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.cudnn, "allow_tf32", True),
        lambda: torch.set_float32_matmul_precision("medium"),
    ],
)
def test_tf32_is_off_during_a_comparison_and_as_it_was_after(choose):
    (reference, candidate, batches), during = pair(), []
    candidate.register_forward_hook(lambda *_: during.append(tf32_settings()))
    with without_tf32():  # which keeps this choice from other tests
        choose()
        before = tf32_settings()
        assert compare(reference, candidate, batches, steps=1).passed
        assert tf32_settings() == before
    assert set(map(tuple, during)) == {("highest", False, "ieee", "ieee", "ieee")}


def test_a_report_prints_where_only_equal_values_may_pass():
    model = torch.nn.Linear(4, 2)
    batches = [torch.randn(8, 4)]
    assert "Parity holds" in str(compare(model, copy.deepcopy(model), batches, tolerance=0))
    assert "Parity is broken" in str(compare(model, copy.deepcopy(model).double(), batches, tolerance=0))


class Finished(nn.Linear):
    """Its last operations are in no layer."""

    def __init__(self, finish, start=torch.clone):
        torch.manual_seed(0)
        super().__init__(6, 6)
        self.start, self.finish = start, finish

    def forward(self, x):
        return self.finish(super().forward(self.start(x)))


def wrong_backward(y):
    return 1.1 * y - 0.1 * y.detach()


@pytest.mark.parametrize(
    ("right", "wrong", "kind", "name"),
    [
        ([torch.clone], [lambda y: y.view(6, 16).T], "output", "the model"),
        ([lambda y: (y, y)], [lambda y: (5 * y, y)], "output", "the model[0]"),
        ([lambda y: {"loss": y.sum(), "boxes": y}], [lambda y: {"loss": y.sum(), "boxes": -y}], "output", "boxes"),
        ([lambda y: (y, y.detach())], [lambda y: (wrong_backward(y), y.detach())], "gradient", "weight"),
        ([lambda y: y - y.mean(0)], [lambda y: wrong_backward(y) - wrong_backward(y).mean(0)], "gradient", "weight"),
        ([torch.clone], [torch.clone, wrong_backward], "gradient", "input 0"),
    ],
)
def test_all_that_a_module_returns_and_passes_back_is_compared(right, wrong, kind, name):
    batches = [torch.randn(16, 6)]
    assert compare(Finished(*right), Finished(*right).double(), batches).passed
    first = compare(Finished(*right), Finished(*wrong), batches).first
    assert (first.kind, name in first.name) == (kind, True), first


def test_modules_without_parameters_with_masked_logits_or_with_numpy_are_compared():
    batches = [torch.randn(16, 6)]
    assert compare(nn.ReLU(), nn.ReLU(inplace=True), batches).passed
    assert compare(nn.ReLU(), nn.GELU(), batches).first.kind == "output"
    parts = lambda y: y.masked_fill(torch.arange(6) == 0, -torch.inf), lambda x: torch.from_numpy(x.numpy())
    assert compare(Finished(*parts), Finished(*parts).double(), batches).passed
