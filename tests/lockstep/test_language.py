"""Language models, held to a plain loop and to transformers' own loss."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from lockstep.core.errors import UserError
from lockstep.core.randomness import member_seed
from lockstep.core.trees import select
from lockstep.models import gpt
from lockstep.parity.trainings import check_training
from lockstep.tasks.task import UserLoss
from lockstep.training.evaluation import evaluate
from tests.library import ADAMW, PLAIN_SGD, seeded, trained
from tests.ranks import on_each
from tests.support import distance, updates
from tests.texts import CONTEXT, GPT, VOCABULARY, Padded, Recurrent, corpus, llama, own, whole


def scores(built, split="test"):
    members = built.members.setup.size
    batches, voting = built.loader.splits(1000)[split], torch.ones(members, dtype=torch.bool)
    return evaluate(built.engine.predictor(), built.task, batches, [slice(0, members)], voting)[0]


def plain_updates(model, optimizer, losses):
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    for loss in losses:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return {name: weight - before[name] for name, weight in model.state_dict().items()}


@pytest.mark.parametrize("make", [GPT, llama], ids=["gpt", "llama"])
@pytest.mark.parametrize(("members", "accumulate"), [(1, 1), (1, 4), (2, 2)])
def test_a_model_on_text_makes_the_update_of_a_plain_loop(make, members, accumulate):
    built = trained(make, ADAMW, members, data=corpus(), accumulate=accumulate)
    assert built.execution.in_turn is None
    model = seeded(make, member_seed(0, members - 1))

    def loss(step):
        ids, labels = built.loader.batch(step).member(members - 1)
        outputs = model(ids)
        return F.cross_entropy(getattr(outputs, "logits", outputs).transpose(1, 2), labels)

    optimizer = torch.optim.AdamW(model.parameters(), 0.002, weight_decay=0.01)
    expected = plain_updates(model, optimizer, map(loss, range(1, 4)))
    assert distance(select(updates(built, 3), -1), expected) < 1e-4


def padded_update(world, form, **options):
    return select(
        updates(trained(llama, PLAIN_SGD, world=world, data=own(Padded(form)), batch_size=30, **options), 2), 0
    )


@pytest.mark.parametrize(
    ("form", "ranks", "options"),
    [
        ("dict", 1, {}),
        ("left", 1, {"accumulate": 5}),
        ("dict", 1, {"accumulate": 3, "members": 2}),
        ("dict", 1, {"accumulate": 3, "loss": UserLoss(torch.nn.CrossEntropyLoss())}),
        pytest.param("dict", 2, {"accumulate": 3}, marks=pytest.mark.slow),
    ],
)
def test_padded_dicts_train_on_transformers_own_loss_however_the_batch_is_cut(form, ranks, options):
    batch = torch.utils.data.default_collate([Padded(form)[index] for index in range(30)])
    model = seeded(llama)
    expected = plain_updates(model, torch.optim.SGD(model.parameters(), 0.1), (model(**batch).loss for _ in range(2)))
    for actual in on_each(ranks, partial(padded_update, form=form, **options)):
        assert distance(actual, expected) < 1e-4


def test_the_test_loss_is_transformers_own():
    batch = torch.utils.data.default_collate([Padded()[index] for index in range(30)])
    wide = partial(llama, initializer_range=0.5)  # so that it matters which label a position gets
    loss = seeded(wide)(**batch).loss.item()
    expected = {"count": int(batch["attention_mask"].sum()) - 30, "loss": loss, "perplexity": math.exp(loss)}
    assert scores(trained(wide, data=own(Padded()))).vote == pytest.approx(expected, 1e-5)


def test_members_vote_by_their_mean_probability_and_no_pass_is_larger_than_a_batch():
    sizes = []

    def watched():
        model = GPT()
        model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
        return model

    built = trained(watched, members=3, data=corpus(), batch_size=4)
    ids, labels = whole(built.data.test)
    each = torch.stack([seeded(GPT, seed)(ids).softmax(-1).transpose(1, 2) for seed in built.seeds[0]])
    found = scores(built)
    assert found.vote["loss"] == pytest.approx(F.nll_loss(each.mean(0).log(), labels).item(), 1e-5)
    assert found.members["loss"] == pytest.approx([F.nll_loss(own.log(), labels).item() for own in each], 1e-5)
    assert max(sizes) == 4 < len(ids)
    assert built.task.for_metrics(built.engine.predictor()(ids), labels).shape == (3, *labels.shape)


def test_each_training_token_is_scored_by_the_fold_that_never_saw_it():
    built = trained(GPT, members=3, data=corpus(), sampling="kfold")
    assert scores(built, "out_of_fold").vote["count"] == (whole(built.data.train)[1] != -100).sum()


@pytest.mark.parametrize(
    ("name", "members"), [("fp32", 1), ("fp16_o2", 1), ("nvfp4", 1), pytest.param("fp8", 2, marks=pytest.mark.slow)]
)
def test_the_gpt_keeps_parity(name, members):
    built = trained(partial(GPT, width=32), ADAMW, members, data=corpus(), precision=name, capture=True)
    assert built.execution.in_turn is None
    report = check_training(built, steps=2)
    assert report.passed, str(report)


def test_rotary_positions_are_those_of_llama():
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    x = torch.randn(3, 2, CONTEXT, 8)
    expected, _ = apply_rotary_pos_emb(x, x, *llama().model.rotary_emb(x, torch.arange(CONTEXT)[None]))
    torch.testing.assert_close(gpt.rotate(x.transpose(1, 2)).transpose(1, 2), expected)


def test_the_gpt_does_not_see_padding():
    model, ids = GPT(), torch.randint(VOCABULARY, (2, CONTEXT))
    mask = (torch.arange(CONTEXT) >= 5).expand(2, -1)
    torch.testing.assert_close(model(ids, mask)[:, 5:], model(ids[:, 5:]))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (partial(Recurrent, bidirectional=True), "sees the token that it is to predict"),
        (partial(Recurrent, VOCABULARY - 1), f"the id {VOCABULARY - 1}, and the model's vocabulary has"),
        (partial(torch.nn.EmbeddingBag, VOCABULARY, VOCABULARY), "logits for every position"),
    ],
)
def test_what_is_no_language_model_for_the_data_is_refused(model, message):
    with pytest.raises(UserError, match=message):
        trained(model, data=corpus())
