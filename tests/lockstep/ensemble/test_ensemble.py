"""`Ensemble` against plain PyTorch loops, which take nothing from Lockstep."""

import copy
import dataclasses
import doctest
import random
import re
import subprocess
import sys
from collections import ChainMap, UserDict, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

from lockstep import Ensemble, UserError
from lockstep.core.trees import select
from lockstep.optim import Lamb
from tests.conformance.plain import PlainLoop
from tests.conformance.test_conformance import ZOO, update_errors
from tests.support import ROOT, distance, same_bits

slow = pytest.mark.slow
SEEDS = [3, 11, 4]


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


def normed():
    return nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"])


def reading(model, batch):
    loss = cross_entropy(model, batch)
    return loss * 2 if loss.item() > 1.1 else loss


def sgd(model, k):
    return torch.optim.SGD(model.parameters(), lr=0.1 * (k + 1), momentum=0.3 * k, weight_decay=0.01)


def adamw(model, k):
    groups = [{"params": model[0].parameters(), "lr": 0.03}, {"params": model[1:].parameters()}]
    return torch.optim.AdamW(groups, lr=0.01 * (k + 1), betas=(0.9 - 0.1 * k, 0.99), eps=1e-4)


def adafactor(model, k):
    return torch.optim.Adafactor(model.parameters(), lr=0.01 * (k + 1))


def batches(count=4, *shape):
    generator = torch.Generator().manual_seed(0)
    shape = shape or (16,)
    return [
        {"x": torch.randn(*shape, 6, generator=generator), "y": torch.randint(3, shape, generator=generator)}
        for _ in range(count)
    ]


def plain_loop(make_model, loss, make_optimizer, k, data, schedule=None, clip_norm=None):
    """The weights before and after, and the losses."""
    torch.manual_seed(SEEDS[k])
    model = make_model()
    optimizer = make_optimizer(model, k)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule or (lambda _: 1))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    losses = []
    for batch in data:

        def closure(batch=batch):
            model.zero_grad()
            value = loss(model, batch)
            value.backward()
            if clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
            return value.detach()

        losses.append(optimizer.step(closure))
        scheduler.step()
    return before, model.state_dict(), torch.stack(losses)


def error_of_updates(model, before, after):
    ours = model.state_dict()
    return distance(*({name: of[name] - before[name] for name in before} for of in (ours, after)))


def assert_equals_plain_loops(
    make_model=mlp, loss=cross_entropy, make_optimizer=sgd, data=None, per_member=False, compile=False, **options
):
    data = data or batches()
    ensemble = Ensemble(make_model, loss, make_optimizer, SEEDS, compile=compile, **options)
    losses = torch.stack([ensemble.step(batch, per_member=per_member) for batch in data])
    for k in range(len(SEEDS)):
        own = select(data, k) if per_member else data
        before, after, expected = plain_loop(make_model, loss, make_optimizer, k, own, **options)
        torch.testing.assert_close(losses[:, k], expected, rtol=1e-5, atol=1e-6)
        assert error_of_updates(ensemble.member(k), before, after) < 2e-5
    return ensemble


OPTIMIZERS = {
    "sgd": (sgd, None),
    "adamw": (adamw, None),
    "lamb": (lambda model, k: Lamb(model.parameters(), lr=0.02 * (k + 1)), None),
    "only the head": (lambda model, k: torch.optim.SGD(model[-1].parameters(), lr=0.5), None),
    "adafactor": (adafactor, "optimizers take turns"),
    "one of each": (lambda model, k: (sgd, adamw, adafactor)[k](model, k), "optimizers take turns"),
    "lbfgs": (lambda model, k: torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2), "LBFGS needs a closure"),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_with_a_schedule_and_clipping(name, caplog):
    make_optimizer, warning = OPTIMIZERS[name]
    assert_equals_plain_loops(normed, make_optimizer=make_optimizer, schedule=lambda done: 0.7**done, clip_norm=0.3)
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize("loss", [cross_entropy, reading])
def test_a_batch_for_each_member(loss):
    assert_equals_plain_loops(loss=loss, data=batches(3, len(SEEDS), 16), per_member=True)


def test_a_loss_that_vmap_cannot_take_is_named(caplog):
    ensemble = assert_equals_plain_loops(loss=reading, schedule=lambda done: 0.7**done, clip_norm=0.3)
    assert "loss.item() > 1.1" in ensemble.in_turn
    assert f"The members take turns: {ensemble.in_turn}." in caplog.text


def test_a_loss_may_use_the_weights_and_call_the_model_twice():
    def loss(model, batch):
        agreement = (model(batch["x"]) - model[2](model[:2](batch["x"].flip(0)))).square().mean()
        return agreement + 0.01 * sum(weight.square().sum() for weight in model.parameters())

    assert assert_equals_plain_loops(loss=loss).in_turn is None


def wide():
    return nn.Sequential(nn.Linear(6, 128), nn.Tanh(), nn.Linear(128, 3))


def test_large_members_take_turns_without_a_warning_and_resume_as_they_began(caplog):
    large, small = batches(2, 4096), batches(2)
    assert "vmap would be slower" in assert_equals_plain_loops(wide, data=large).in_turn
    for first, later in [(large, small), (small, large)]:
        whole, resumed, other = (Ensemble(wide, cross_entropy, adamw, SEEDS) for _ in range(3))
        whole.step(first[0])
        state = whole.state_dict()
        resumed.load_state_dict(state)
        other.load_state_dict({name: rows for name, rows in state.items() if name != "turns_for_speed"})
        before = whole.member(1).state_dict()
        for each in (whole, resumed, other):
            each.step(later[1])
        assert same_bits(resumed.state_dict(), whole.state_dict())
        assert [bool(each.in_turn) for each in (whole, other)] == [first is large, later is large]
        assert error_of_updates(other.member(1), before, whole.member(1).state_dict()) < 2e-5
    assert not caplog.text


class Translator(nn.Module):
    """With a padded embedding, a mask that it caches, and one from the batch."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(3, 6, padding_idx=0)
        self.transformer = nn.Transformer(6, 2, 1, 1, 8, dropout=0.0, batch_first=True)
        self.masks = {}

    def forward(self, batch):
        length = batch["y"].shape[1]
        if length not in self.masks:
            self.masks[length] = torch.ones(length, length).triu(1).bool()
        masks = {"src_mask": self.masks[length], "tgt_mask": batch["mask"]}
        return self.transformer(batch["x"], self.embedding(batch["y"]), **masks)[..., :3]


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=slow)])
def test_a_transformer_with_padding_and_a_cached_mask_is_vmapped(compile, monkeypatch):
    """The mask is a matter of tracing, so no C++ is built. test_kernels.py has Inductor compile a stack's attention."""
    monkeypatch.setattr("lockstep.engines.stack.engine.compiled", lambda f, **_: torch.compile(f, backend="aot_eager"))

    def loss(model, batch):
        return F.cross_entropy(model(batch).mT, batch["y"])

    data = [
        batch | {"mask": nn.Transformer.generate_square_subsequent_mask(length)}
        for length in ((4, 4) if compile else (5, 4, 5))  # each length is traced anew
        for batch in batches(1, 2, length)
    ]
    ensemble = assert_equals_plain_loops(Translator, loss, data=data, compile=compile)
    assert ensemble.in_turn is None
    torch.testing.assert_close(ensemble.evaluate(loss, data[1])[2], loss(ensemble.member(2), data[1]))


def test_members_that_differ_beyond_their_weights_take_turns():
    def by_seed():
        return nn.Sequential(nn.Linear(6, 3), nn.Sigmoid() if torch.initial_seed() == SEEDS[2] else nn.Tanh())

    def by_member(model, k):
        model[1].negative_slope = 0.5 if k == 2 else 0.01
        return sgd(model, k)

    assert "1.__class__" in assert_equals_plain_loops(by_seed).in_turn
    leaky = assert_equals_plain_loops(lambda: nn.Sequential(nn.Linear(6, 3), nn.LeakyReLU()), make_optimizer=by_member)
    assert "negative_slope" in leaky.in_turn
    assert leaky.member(2)[1].negative_slope == 0.5


@dataclasses.dataclass(frozen=True)
class Graph:
    nodes: torch.Tensor
    edges: torch.Tensor  # [2, edges]
    weight: torch.Tensor  # one number
    name: str = "a graph"


Pair = namedtuple("Pair", "x y")
FORMS = {
    "tensor": (lambda b: b["x"], lambda model, x: model(x).square().mean()),
    "named tuple": (lambda b: Pair(**b), lambda model, b: F.cross_entropy(model(b.x), b.y)),
    "mapping": (lambda b: UserDict(b, path="a.png", mask=None), cross_entropy),
    "nested": (lambda b: [SimpleNamespace(b=b), 0.5], lambda model, b: b[1] * cross_entropy(model, b[0].b)),
    "numpy": (lambda b: b["x"].numpy(), lambda model, x: model(torch.from_numpy(x)).square().mean()),
    "other mapping": (lambda b: ChainMap(b), cross_entropy),
    "none": (lambda b: None, lambda model, _: model(torch.ones(2, 6)).square().mean()),
    "no axis of samples": (
        lambda b: Graph(b["x"], b["y"].view(2, 8), b["x"].std()),
        lambda model, g: g.weight * model(g.nodes)[g.edges].prod(0).mean(),
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_batch(form):
    wrap, loss = FORMS[form]
    data = [wrap(batch) for batch in batches(2) + batches(1, 16)]
    assert assert_equals_plain_loops(loss=loss, data=data).in_turn is None


def test_a_sparse_tensor_and_a_packed_sequence_in_the_batch():
    def loss(model, batch):
        adjacency, packed = batch
        return model(adjacency @ packed.data).square().mean()

    data = [(torch.eye(16).roll(1, 0).to_sparse(), nn.utils.rnn.pack_sequence(b["x"].split(8))) for b in batches(2)]
    assert_equals_plain_loops(loss=loss, data=data)


def test_a_loss_that_keeps_a_state_stops_and_one_with_a_cache_or_a_log_does_not():
    cache, history, centre, calls = {}, [], torch.zeros(3), SimpleNamespace(count=0)

    def caching(model, batch):
        loss = (model(batch["x"]) - cache.setdefault("target", torch.ones(3))).square().mean()
        cache["last"] = loss.detach()
        history.append(len(batch["x"]))
        return loss

    def centring(model, batch):
        outputs = model(batch["x"])
        return (outputs - centre.lerp_(outputs.detach().mean(0), 0.1)).square().mean()

    def counting(model, batch):
        calls.count += 1
        return cross_entropy(model, batch) * (1 + (calls.count > 1000))

    assert_equals_plain_loops(loss=caching)
    for loss in (centring, counting):
        with pytest.raises(UserError, match=r"changes something outside the model.*allow_side_effects=True"):
            Ensemble(mlp, loss, sgd, SEEDS).step(*batches(1))
    assert Ensemble(mlp, counting, sgd, SEEDS, allow_side_effects=True).step(*batches(1)).isfinite().all()


@pytest.mark.parametrize(
    ("loss", "make_optimizer", "schedule"),
    [
        (cross_entropy, sgd, None),
        (cross_entropy, adamw, lambda done: 0.9**done),
        (cross_entropy, adafactor, lambda done: 0.9**done),
        (reading, sgd, lambda done: 0.9**done),
    ],
    ids=["sgd", "adamw", "own optimizers", "in turn"],
)
def test_a_rate_that_a_scheduler_or_the_user_sets_holds_and_resumes(loss, make_optimizer, schedule):
    data, plateaus = batches(6), {}

    def make(model, k):
        plateaus[k] = torch.optim.lr_scheduler.ReduceLROnPlateau(make_optimizer(model, k), factor=0.3, patience=1)
        return plateaus[k].optimizer

    def retune(k, step):
        if step < 3:
            plateaus[k].step(1.0)
        if step == 1:
            plateaus[k].optimizer.param_groups[0]["weight_decay"] *= 2 + k

    ensemble, resumed = (Ensemble(mlp, loss, make, SEEDS, schedule=schedule) for _ in range(2))
    for step, batch in enumerate(data[:4]):
        ensemble.step(batch)
        for k in range(len(SEEDS)):
            ensemble.member(k)  # as a validation would
            retune(k, step)
    resumed.load_state_dict(ensemble.state_dict())
    for each in (ensemble, resumed):
        for batch in data[4:]:
            each.step(batch)
    assert same_bits(resumed.state_dict(), ensemble.state_dict())

    for k, seed in enumerate(SEEDS):
        torch.manual_seed(seed)
        model = mlp()
        before, optimizer = copy.deepcopy(model.state_dict()), make(model, k)
        for step, batch in enumerate(data):
            optimizer.zero_grad()
            loss(model, batch).backward()
            rates = [group["lr"] for group in optimizer.param_groups]
            for group in optimizer.param_groups:
                group["lr"] *= schedule(step) if schedule else 1
            optimizer.step()
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate
            retune(k, step)
        assert error_of_updates(ensemble.member(k), before, model.state_dict()) < 2e-5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda made: made[0][1].param_groups[0].update(lr=0.5), "only served a trial"),
        (lambda made: made[-1][1].param_groups[0].update(nesterov=True), "keeps its form"),
        (lambda made: setattr(made[-1][0][1], "negative_slope", 0.5), "changed 1.negative_slope"),
    ],
)
def test_a_change_that_a_stack_cannot_follow_stops(change, message):
    made = []

    def make(model, k):
        made.append((model, sgd(model, k)))
        return made[-1][1]

    ensemble = Ensemble(lambda: nn.Sequential(nn.Linear(6, 3), nn.LeakyReLU()), cross_entropy, make, SEEDS)
    ensemble.step(*batches(1))
    change(made)
    with pytest.raises(UserError, match=message):
        ensemble.step(*batches(1))


def test_dropout_that_starts_late_is_that_of_each_members_solo_run():
    def loss(model, batch):
        return F.cross_entropy(model[2](F.dropout(model[:2](batch["x"]), batch["p"])), batch["y"])

    together = Ensemble(mlp, loss, sgd, SEEDS)
    alone = Ensemble(mlp, loss, lambda model, _: sgd(model, 2), SEEDS[2:])
    before = alone.member(0).state_dict()
    for batch, p in zip(batches(), (0.0, 0.0, 0.4, 0.2), strict=True):
        together.step(batch | {"p": p})
        alone.step(batch | {"p": p})
    assert together.in_turn is None
    assert error_of_updates(together.member(2), before, alone.member(0).state_dict()) < 2e-5


def test_a_model_that_is_built_in_16_bits_trains_in_fp32():
    narrow = Ensemble(lambda: mlp().bfloat16(), cross_entropy, sgd, SEEDS)
    data = [batch | {"x": batch["x"].bfloat16()} for batch in batches()]
    for batch in data:
        narrow.step(batch)
    wide = [batch | {"x": batch["x"].float()} for batch in data]
    before, after, _ = plain_loop(lambda: mlp().bfloat16().float(), cross_entropy, sgd, 1, wide)
    assert error_of_updates(narrow.member(1), before, after) < 2e-5


@slow
def test_a_hugging_face_model_with_its_own_batch_and_loss():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 20, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, bos_token_id=0, eos_token_id=0)
    data = [transformers.BatchEncoding({"input_ids": ids, "labels": ids}) for ids in torch.randint(20, (2, 4, 8))]
    arguments = (lambda: transformers.GPT2LMHeadModel(config), lambda model, batch: model(**batch).loss, sgd)
    exact = assert_equals_plain_loops(*arguments, data=data).step(data[0])
    narrow = Ensemble(*arguments, SEEDS, precision="bf16")
    losses = [narrow.step(batch) for batch in (*data, data[0])]
    torch.testing.assert_close(losses[-1], exact, rtol=0.01, atol=0)


@slow
@pytest.mark.parametrize("name", [name for name, case in ZOO.items() if not case.slow])
def test_the_models_of_the_conformance_suite(name):
    """Where a model draws random numbers, the plain loop must be given the same."""
    case = ZOO[name]
    data = [torch.utils.data.default_collate([(case.sample(), k % 3) for k in range(7)]) for _ in range(case.steps)]
    data = [(tuple(inputs) if isinstance(inputs, list) else inputs, labels) for inputs, labels in data]
    ensemble = Ensemble(
        case.model,
        lambda model, batch: F.cross_entropy(case.logits(model, batch[0]), batch[1]),
        lambda model, _: case.optimizer(model),
        SEEDS[:2],
    )
    for batch in data:
        ensemble.step(batch)
    assert bool(ensemble.in_turn) == bool(case.in_turn)
    for k, seed in enumerate(SEEDS[:2]):
        loop = PlainLoop(case, seed, data[0][0])
        before = loop.weights()
        for step, batch in enumerate(data, 1):
            loop.step(*batch, step)
        ours = {key: t.to_dense() if torch.is_tensor(t) else t for key, t in ensemble.member(k).state_dict().items()}
        assert max(update_errors(ours, loop.weights(), before, loop.buffer_names()).values()) < 2e-5


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp16_o2", "fp8", "nvfp4"])
def test_a_precision_moves_the_update_a_little_and_members_equal_their_solo_runs(precision):
    def loss(model, batch):
        outputs = model(batch["x"])
        assert outputs.dtype == torch.float32
        return F.cross_entropy(outputs, batch["y"])

    def mlp():  # on 16-bit hardware, vmap rounds a matmul before it adds the bias, and one model after
        return nn.Sequential(nn.Linear(6, 8, bias=False), nn.Tanh(), nn.Linear(8, 3, bias=False))

    together = Ensemble(mlp, loss, sgd, SEEDS, precision=precision)
    alone = Ensemble(mlp, loss, lambda model, _: sgd(model, 1), SEEDS[1:2], precision=precision)
    for batch in batches():
        together.step(batch)
        alone.step(batch)
    before, after, _ = plain_loop(mlp, loss, sgd, 1, batches())
    rounding = error_of_updates(together.member(1), before, after)
    assert together.in_turn is None
    assert 1e-5 < rounding < 0.5
    assert error_of_updates(together.member(1), before, alone.member(0).state_dict()) < rounding / 4


def test_a_precision_that_converts_little_is_warned_of(caplog):
    def convolutional():
        return nn.Sequential(nn.Unflatten(1, (6, 1)), nn.ConvTranspose1d(6, 8, 1), nn.Flatten(), nn.Linear(8, 3))

    Ensemble(convolutional, cross_entropy, sgd, SEEDS, precision="fp8").step(*batches(1))
    assert "missed 57.1% of" in caplog.text


def dropping():
    return nn.Sequential(nn.LazyLinear(8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))


def schedule_free(model, k):
    return pytest.importorskip("schedulefree").AdamWScheduleFree(model.parameters(), lr=0.03)


@pytest.mark.parametrize(
    ("loss", "make_optimizer", "precision"),
    [(cross_entropy, adamw, "fp8"), (cross_entropy, schedule_free, "fp32"), (reading, sgd, "fp16")],
)
def test_resuming_gives_the_same_bits(loss, make_optimizer, precision):
    def new():
        return Ensemble(dropping, loss, make_optimizer, SEEDS, precision=precision, schedule=lambda done: 0.8**done)

    def finish(ensemble):
        for batch in batches()[2:]:
            ensemble.step(batch)
        return ensemble.state_dict()

    whole, resumed = new(), new()
    for batch in batches()[:2]:
        whole.step(batch)
    halfway, member = whole.state_dict(), whole.member(1)
    end = finish(whole)
    resumed.load_state_dict(safetensors.torch.load(safetensors.torch.save(halfway)))
    assert same_bits(resumed.member(1).state_dict(), member.state_dict())
    assert same_bits(finish(resumed), end)
    whole.load_state_dict(halfway)
    assert same_bits(finish(whole), end)
    assert not same_bits(halfway, end)


def scores(model, batch):
    logits = model(batch["x"].mul_(2))
    return {"logits": logits, "hits": (logits.argmax(1) == batch["y"], len(logits)), "y": batch["y"]}


def read_loss(model, batch):
    return cross_entropy(model, batch).item()


@pytest.mark.parametrize(("loss", "make_optimizer"), [(cross_entropy, sgd), (reading, schedule_free)])
def test_evaluating_gives_each_members_result_and_changes_nothing(loss, make_optimizer):
    evaluated, undisturbed = (Ensemble(dropping, loss, make_optimizer, SEEDS) for _ in range(2))
    (held_out,) = batches(1, 40)
    for step, batch in enumerate(batches(3)):
        generator = torch.get_rng_state()
        results = [evaluated.evaluate(function, held_out) for function in (scores, read_loss)]
        assert torch.get_rng_state().equal(generator)
        for k, seed in enumerate(SEEDS):
            torch.manual_seed(seed)
            model = (undisturbed.member(k) if step else dropping()).eval()
            logits, y = model(held_out["x"] * 2), held_out["y"]
            expected = {"logits": logits, "hits": (logits.argmax(1) == y, torch.tensor(40)), "y": y}
            torch.testing.assert_close(select(results, k), [expected, cross_entropy(model, held_out)])
        evaluated.step(batch)
        undisturbed.step(batch)
    assert same_bits(evaluated.state_dict(), undisturbed.state_dict())
    assert same_bits(held_out, *batches(1, 40))
    with pytest.raises(UserError, match="cannot be stacked"):
        evaluated.evaluate(lambda model, batch: model(batch["x"]).relu().nonzero(), held_out)


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_evaluating_gives_the_loss_of_the_next_step_also_in_a_loaded_ensemble(precision):
    trained, loaded = (Ensemble(mlp, cross_entropy, sgd, SEEDS, precision=precision) for _ in range(2))
    for batch in batches(3):
        loaded.load_state_dict(trained.state_dict())
        results = [each.evaluate(cross_entropy, batch) for each in (trained, loaded)]
        in_fp32 = torch.stack([cross_entropy(trained.member(k), batch) for k in range(len(SEEDS))])
        losses = trained.step(batch)
        # On 16-bit hardware, vmap rounds a matmul before it adds the bias, and one model after.
        torch.testing.assert_close(results, [losses, losses], rtol=0, atol=2e-3 if precision == "bf16" else 1e-6)
        assert all((each - in_fp32).abs().max() > 1e-5 for each in results)


def test_a_member_has_the_weights_that_a_schedule_free_optimizer_scores():
    ensemble = Ensemble(mlp, cross_entropy, schedule_free, SEEDS)
    torch.manual_seed(SEEDS[1])
    model = mlp()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    optimizer = schedule_free(model, 1)
    optimizer.train()
    for batch in batches():
        ensemble.step(batch)
        optimizer.zero_grad()
        cross_entropy(model, batch).backward()
        optimizer.step()
    optimizer.eval()
    assert error_of_updates(ensemble.member(1), before, model.state_dict()) < 2e-5


def test_the_state_of_another_ensemble_is_refused():
    saved = Ensemble(mlp, cross_entropy, adamw, SEEDS)
    saved.step(*batches(1))
    for arguments, options, message in [
        ((mlp, cross_entropy, adamw, [1, 2, 3]), {}, "other seeds"),
        ((normed, cross_entropy, adamw, SEEDS), {}, "another model"),
        ((mlp, cross_entropy, sgd, SEEDS), {}, "differ in moments/"),
        ((mlp, cross_entropy, adamw, SEEDS), {"precision": "fp8"}, "another model, optimizer or precision"),
    ]:
        other = Ensemble(*arguments, **options)
        with pytest.raises(UserError, match=message):  # noqa: PT012
            other.load_state_dict(saved.state_dict())
            other.step(*batches(1))


@pytest.mark.parametrize("loss", [cross_entropy, reading])
def test_a_diverged_member_shows_and_leaves_the_others_alone(loss, caplog):
    data = batches(4, len(SEEDS), 16)
    sound, hit = (Ensemble(mlp, loss, sgd, SEEDS) for _ in range(2))
    expected = torch.stack([sound.step(batch, per_member=True) for batch in data])
    data[1]["x"][2, 0, 0] = torch.nan  # its later batches would give it a finite loss
    expected[1:, 2] = torch.nan
    losses = torch.stack([hit.step(batch, per_member=True) for batch in data])
    torch.testing.assert_close(losses, expected, rtol=0, atol=0, equal_nan=True)
    assert (hit.diverged, sound.diverged) == ({2: 2}, {})
    assert caplog.text.count("member 2 at step 2") == 1
    loaded = Ensemble(mlp, loss, sgd, SEEDS)
    loaded.load_state_dict(hit.state_dict())
    loaded.member(2)
    assert "Member 2 diverged at step 2" in caplog.text


def test_the_users_generators_batch_and_grad_mode_do_not_matter():
    def draws():
        return torch.rand(()).item(), random.random(), np.random.rand()

    def seed():
        torch.manual_seed(5)
        random.seed(5)
        np.random.seed(5)

    def doubling(model, batch):
        return model(batch["x"].mul_(2)).square().mean()

    (batch,) = batches(1)
    seed()
    expected = draws()
    seed()
    ensemble = Ensemble(dropping, doubling, sgd, SEEDS[:1])
    with torch.no_grad():
        ensemble.step(batch)
    first = ensemble.member(0)
    ensemble.step(batch)
    assert draws() == expected
    assert same_bits(batch, *batches(1))
    assert not first[0].weight.equal(ensemble.member(0)[0].weight)


@slow
def test_the_compiled_step_follows_a_schedule_and_notices_what_it_was_not_compiled_for(caplog):
    options = SimpleNamespace(weight=1.0)
    temperature = [1.0]

    class Tempered(nn.Sequential):
        def forward(self, x):
            return super().forward(x) / temperature[0]

    def loss(model, batch):
        return batch["scale"] * options.weight * cross_entropy(model, batch)

    class Changing(list):
        def __iter__(self):
            for step, batch in enumerate(super().__iter__()):
                options.weight = 3.0 if step == 5 else 1.0
                temperature[0] = 2.0 if step == 2 else 1.0
                yield batch

    data = Changing(batch | {"scale": 1.0} for batch in batches(3) + batches(1, 5) + batches(3))
    data[4]["scale"] = 2.0
    ensemble = assert_equals_plain_loops(
        lambda: Tempered(*mlp()), loss, data=data, schedule=lambda done: 0.8**done, compile=True
    )
    assert ensemble._execution.engine._compiled
    assert re.findall(r"Step \d runs eagerly", caplog.text) == ["Step 3 runs eagerly"]
    options.weight = 1.0
    with pytest.raises(RuntimeError, match="label is outside 0 to 2"):
        ensemble.step(data[0] | {"y": data[0]["y"] + 1})


SHARED = mlp()
MISTAKES = {
    "function that builds a new model": {"make_model": SHARED},
    "must give a torch.nn.Module": {"make_model": lambda: None},
    "has none": {"make_model": nn.ReLU},
    "very same 0.weight": {"make_model": lambda: SHARED},
    "two different": {"make_model": lambda: nn.Linear(6, 3).apply(unseeded)},
    "differ in the shape": {"make_model": lambda: nn.Linear(6, 3 + torch.initial_seed() % 2)},
    "tensor of one number": {"loss": lambda model, batch: model(batch["x"])},
    "depends on no parameter": {"loss": lambda model, batch: cross_entropy(model, batch).detach()},
    "function such as `lambda model, k": {"make_optimizer": torch.optim.Adam},
    "no parameter of the model": {"make_optimizer": lambda model, k: sgd(SHARED, k)},
    "one torch.optim.Optimizer": {"make_optimizer": lambda model, k: None},
    r"seeds=range\(64\)": {"seeds": 64},
    "for each member": {"seeds": []},
    "fp8": {"precision": "fp88"},
    "as LambdaLR takes": {"schedule": "cosine"},
    "factor of 0 or more": {"schedule": lambda _: -1},
    "above 0": {"clip_norm": 0},
}


def unseeded(layer):
    layer.bias.data += np.random.default_rng().normal()


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_gets_a_short_error(message):
    arguments = {"make_model": mlp, "loss": cross_entropy, "make_optimizer": sgd, "seeds": SEEDS} | MISTAKES[message]
    with pytest.raises(UserError, match=message):
        Ensemble(**arguments).step(*batches(1))


def test_a_batch_without_a_row_for_each_member_and_a_member_too_many_are_mistakes():
    ensemble = Ensemble(mlp, cross_entropy, sgd, SEEDS)
    with pytest.raises(UserError, match="first axis of 3"):
        ensemble.step(*batches(1), per_member=True)
    with pytest.raises(UserError, match="its ndarray"):
        ensemble.step(np.zeros((3, 16, 6)), per_member=True)
    with pytest.raises(UserError, match="no member 3"):
        ensemble.member(3)


def test_the_docstrings_example_runs():
    runner = doctest.DocTestRunner()
    names = {"Ensemble": Ensemble, "F": F, "nn": nn, "torch": torch}
    results = runner.run(doctest.DocTestParser().get_doctest(Ensemble.__doc__, names, "Ensemble", None, 0))
    assert (results.failed, results.attempted) == (0, 3)


@pytest.mark.slow
def test_the_example_is_a_plain_loop_but_for_three_lines():
    """With plain PyTorch in place of its marked lines, it trains what the first of its 64 members does."""
    example = (ROOT / "examples/many_seeds.py").read_text()
    plain_lines = iter(
        [
            "torch.manual_seed(0)",
            "model = make_model(); optimizer = make_optimizer(model)",
            "optimizer.zero_grad(); loss = loss_of(model, batch); loss.backward(); optimizer.step()",
        ]
    )
    plain, marked = re.subn(r"\S.*  # lockstep$", lambda _: next(plain_lines), example, flags=re.MULTILINE)
    assert marked == 3
    assert not re.search("lockstep|ensemble", plain, re.IGNORECASE)
    ours, theirs = {}, {}
    exec(example, ours)
    exec(plain, theirs)
    assert ours["loss"].unique().shape == (64,)
    assert ours["loss"].max() < 0.7
    assert distance(ours["ensemble"].member(0).state_dict(), theirs["model"].state_dict()) < 1e-4


@slow
def test_it_needs_no_hydra():
    program = "import sys, runpy; runpy.run_path(sys.argv[1]); assert not {'hydra', 'omegaconf'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", program, ROOT / "examples/many_seeds.py"], cwd=ROOT, check=True)


PROCESS = """
import ctypes, gc, torch, lockstep

def refuse(*_):
    raise SystemExit("the process was changed")

class Libc(ctypes.CDLL):
    mallopt = refuse

ctypes.CDLL = Libc
torch.distributed.is_initialized, torch.distributed.get_rank = lambda: True, lambda *_: 0
torch.distributed.get_world_size = lambda *_: 2
x = torch.ones(2, 2048)
arguments = (lambda model, x: model(x).mean(), lambda model, _: torch.optim.SGD(model.parameters()))
lockstep.Ensemble(lambda: torch.nn.Linear(2048, 2048), *arguments, [0, 1]).step(x)
torch.distributed.is_initialized = lambda: False

lockstep.Ensemble(lambda: torch.nn.Linear(2048, 1), *arguments, [0, 1], compile=True).step(x)
assert gc.isenabled()
torch.compile(torch.sin, backend=lambda graph, _: graph if gc.isenabled() else refuse())(x)
"""


@slow
def test_it_leaves_the_allocator_and_the_garbage_collector_alone():
    """Even with a large model in a distributed script, and once it has compiled."""
    subprocess.run([sys.executable, "-c", PROCESS], cwd=ROOT, check=True)
