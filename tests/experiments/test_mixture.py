"""The GPT with experts, and with quantised attention, in the commands."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lockstep import quantize, sensitivity
from lockstep.core.errors import UserError
from lockstep.core.world import ALONE
from lockstep.models.gpt import GPT, Mixture
from lockstep.precision import health
from tests.support import (
    PLAIN_SGD,
    TINY_DATA,
    advance,
    config,
    distance,
    parity,
    run,
    same_bits,
    training,
    updates,
    weights,
)

TEXT = Path(__file__).parents[1] / "fixtures/format-2/text.txt"
MIXTURE = (
    f"model=gpt model.width=32 model.depth=2 model.heads=2 model.experts=4 data=text data.path={TEXT} data.context=16 "
    "train.batch_size=8"
)


def test_a_mixture_is_its_chosen_experts_weighted_and_its_loss_is_least_when_they_are_even():
    torch.manual_seed(0)
    mixture, x = Mixture(16, 5, 2), torch.randn(3, 7, 16)
    y, imbalance = mixture(x)
    probabilities = mixture.router(x).softmax(-1)
    is_chosen = probabilities >= probabilities.sort().values[..., -2, None]
    every = torch.einsum("eoh,bteh->bteo", mixture.fc2, torch.einsum("ehi,bti->bteh", mixture.fc1, x).relu().square())
    torch.testing.assert_close(y, (every * (probabilities * is_chosen)[..., None]).sum(2))
    by_sequence = [
        (5 / (2 * 7) * own.sum(0) * p.mean(0)).sum() for own, p in zip(is_chosen, probabilities, strict=True)
    ]
    torch.testing.assert_close(imbalance, torch.stack(by_sequence))
    assert mixture(x[:, :1].expand(3, 7, 16))[1].mean() > imbalance.mean()


def test_an_exported_mixture_takes_any_batch():
    torch.manual_seed(0)
    mixture, x = Mixture(16, 5, 2), torch.randn(5, 7, 16)
    exported = torch.export.export(mixture, (x[:2],), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    torch.testing.assert_close(exported.module()(x), mixture(x))


def test_the_balancing_loss_reaches_the_update_and_adds_up_over_micro_batches():
    whole, split, without = (
        updates(training(f"{MIXTURE} {PLAIN_SGD} model.balancing={more}"), 2)
        for more in ("1", "1 train.accumulate=2", "0")
    )
    assert distance(split, whole) < 1e-5
    assert distance(without, whole) > 0.01


def test_the_plain_pass_that_shows_rerouting_has_the_steps_own_dropout():
    def share(precision):
        built = training(f"{MIXTURE} model.dropout=0.5 train.log_every=1 train.max_steps=1 precision={precision}")
        return advance(built, 1)["rerouted/blocks.1.mlp.router"].item()

    assert share("nvfp4") > 0.01
    assert share("nvfp4 precision.rules=[{precision:fp32,passes:[forward]}]") == 0


@pytest.mark.slow
def test_a_run_spares_the_routers_reports_their_choices_and_resumes():
    overrides = f"{MIXTURE} precision=fp8 precision.attention=true model.dropout=0.1 train.log_every=2"
    facts = run(f"{overrides} train.max_steps=4", page=True)["precision"]
    parts = ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2", "attn.sdpa_qk", "attn.sdpa_pv")
    assert set(facts["layers"]) - {"head"} == {f"blocks.{k}.{part}" for k in range(2) for part in parts}
    assert (facts["missed"], facts["coverage"] > 0.85, 0.05 < facts["attention_share"] < 0.1) == (0, True, True)
    assert "Rerouted tokens" in Path("run/report.html").read_text()

    for steps in (1, 4):
        run(f"{overrides} train.max_steps={steps} train.log_every=100", "resumed")
    assert same_bits(weights("resumed"), weights("run"))


@pytest.mark.parametrize("precision", ["bf16", "nvfp4", "fp8 precision.attention=true"])
def test_parity_passes(precision):
    assert parity(ALONE, f"{MIXTURE} precision={precision} parity.steps=2")


class Dense(nn.Module):
    """Every expert takes every sample, which vmap can follow."""

    def __init__(self):
        super().__init__()
        self.embed, self.gate = nn.Linear(128, 16), nn.Linear(16, 6)
        self.experts = nn.Parameter(torch.randn(6, 16, 4) / 4)

    def forward(self, images):
        x = F.dropout(self.embed(images.flatten(1)), 0.3, self.training)
        scores = self.gate(x).softmax(-1)
        shares = torch.zeros_like(scores).scatter(-1, scores.topk(2).indices, 1.0) * scores
        return (shares[..., None] * torch.einsum("bi,eio->beo", x, self.experts)).sum(1)


def test_a_member_of_a_stack_is_rerouted_as_it_is_alone():
    dense = f"{TINY_DATA} train.batch_size=40 model=custom model._target_={__name__}.Dense precision=mxfp4"
    dense += " train.log_every=1 train.max_steps=1"
    stack = training(f"{dense} ensemble.size=2")
    alone = advance(training(f"{dense} ensemble.size=2 ensemble.member=1"), 1)["rerouted/gate"]
    assert (stack.execution.in_turn or None, advance(stack, 1)["rerouted/gate"][1]) == (None, alone[0])
    assert 0 < alone < 0.4


def test_a_plan_covers_experts_and_attention():
    torch.manual_seed(0)
    model, tokens = GPT(32, 32, 1, 2, experts=4), torch.randint(32, (4, 16))

    def objective(model, tokens):
        return F.cross_entropy(model(tokens)[:, :15].mT, tokens[:, 1:])

    plan = sensitivity(model, objective, [tokens], "nvfp4", attention=True)
    passes = {layer.name.removeprefix("blocks.0."): min(layer.passes.values()) for layer in plan.layers}
    assert passes.keys() == {"attn.qkv", "attn.proj", "attn.sdpa_qk", "attn.sdpa_pv", "mlp.fc1", "mlp.fc2", "head"}
    assert min(passes.values()) > 0
    with health(quantize(model, **plan.arguments)) as found:
        objective(model, tokens).backward()
    assert found.coverage == pytest.approx(plan.coverage)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [("model.active_experts=5", "leaves no choice"), ("model.width=20", "Nearest: model.width=16")],
)
def test_sizes_that_cannot_work_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        config(f"{MIXTURE} {overrides}")
