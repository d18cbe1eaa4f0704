"""A pretrained model's own conventions hold: its labels, its special tokens and its auxiliary loss."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch

from lockstep import UserError
from tests import texts
from tests.support import distance, rows, run, weights

pytestmark = pytest.mark.usefixtures("without_pages")

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MOODS = ["Sad", "Calm", "Glad"]
TEXT = "model=hf model.name=model data=text data.context=64 data.path="


def saved_tokenizer(starts=False):
    from tokenizers.processors import TemplateProcessing

    tokenizer = texts.tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>", "pad_token": "<pad>"})
    if starts:
        special = [("<s>", tokenizer.bos_token_id)]
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=special)
    tokenizer.save_pretrained("model")
    return tokenizer


@pytest.mark.parametrize("kept", [MOODS, ["Sad", "Glad"]])
def test_a_classifier_keeps_the_order_of_its_labels(kept, command):
    from transformers import BertConfig, BertForSequenceClassification, pipeline

    tokenizer = saved_tokenizer()
    config = BertConfig(vocab_size=len(tokenizer), id2label=dict(enumerate(MOODS)), initializer_range=1.0, **SIZES)
    BertForSequenceClassification(config).save_pretrained("model")
    sentences = [f"{a} {b}" for a in texts.WORDS[:7] for b in texts.WORDS[:7]]
    answers = [each["label"] for each in pipeline("text-classification", "model", device="cpu")(sentences)]
    frame = pd.DataFrame({"text": sentences, "mood": answers}).query("mood in @kept")
    assert frame.mood.nunique() == len(kept)
    frame.assign(mood=frame.mood.str.lower()).to_csv("t.csv", index=False)

    tuned = "model=hf model.name=model model.max_length=16 data=csv data.path=t.csv data.target=mood train.max_steps=0"
    assert run(tuned)["test"]["accuracy"] == 1
    assert command("evaluate run=run output=scores.json")[0] == 0
    assert json.loads(Path("scores.json").read_text())["test"]["accuracy"] == 1
    assert command("predict run=run input=t.csv output=out.csv")[0] == 0
    assert pd.read_csv("out.csv").prediction.tolist() == frame.mood.str.lower().tolist()


def test_prompts_and_documents_begin_as_the_tokenizer_begins_them(command, capsys):
    tokenizer = saved_tokenizer(starts=True)
    model = texts.llama(len(tokenizer), initializer_range=0.5, eos_token_id=tokenizer.eos_token_id)
    model.save_pretrained("model")
    documents = ["the king sleeps.", "and the queen"]
    pd.DataFrame({"text": documents}).to_json("test.jsonl", orient="records", lines=True)
    scores = run(f"{TEXT}{texts.write()} data.context=32 data.test_path=test.jsonl train.max_steps=0")["test"]
    first, second = map(tokenizer.encode, documents)
    ids = torch.tensor([[*first, tokenizer.eos_token_id, *second]])
    assert first[0] == second[0] == tokenizer.bos_token_id
    assert scores["loss"] == pytest.approx(model(ids, labels=ids).loss.item(), rel=1e-5)

    prompt = tokenizer("queen", return_tensors="pt")["input_ids"]
    greedy = model.generate(prompt, max_new_tokens=8, do_sample=False)[0]
    capsys.readouterr()
    expected = tokenizer.decode(greedy[1:])
    assert command("predict run=run prompt=queen tokens=8 temperature=0") == (0, f"{expected}\n")

    with torch.no_grad():  # which makes the end of the text the likeliest token after the prompt
        model.lm_head.weight[tokenizer.eos_token_id] = 2 * model.lm_head.weight[greedy[prompt.shape[1]]]
    model.save_pretrained("model")
    run(f"{TEXT}text.txt data.context=32 train.max_steps=0", "ends")
    capsys.readouterr()
    assert command("predict run=ends prompt=queen temperature=0") == (0, "queen\n")


def sequences(train):
    ids = torch.randint(30, (6, 9), generator=torch.Generator().manual_seed(int(train)))
    return [{"input_ids": row, "labels": row.where(torch.arange(9) > 2, -100)} for row in ids]


@pytest.mark.parametrize(("keys", "weight"), [("", 3.0), ("model.aux_loss=false", 0.0)])
def test_a_mixture_of_experts_trains_on_the_loss_of_transformers(keys, weight):
    from transformers import MixtralConfig, MixtralForCausalLM

    experts = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": weight}
    model = MixtralForCausalLM(MixtralConfig(vocab_size=30, num_key_value_heads=1, **experts, **SIZES))
    model.save_pretrained("model")
    data = f"data=custom data._target_={__name__}.sequences train.batch_size=6 train.clip_norm=null"
    step = "optimizer=sgd optimizer.lr=1 optimizer.momentum=0 schedule=constant schedule.warmup_steps=0 train.epochs=1"
    run(f"model=hf model.name=model +model.router_aux_loss_coef=3.0 {keys} {data} {step}")

    loss = model(**torch.utils.data.default_collate(sequences(True))).loss
    loss.backward()
    assert rows("run")[-1]["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
    moved = {name: before.detach() - weights("run")[name] for name, before in model.named_parameters()}
    assert distance(moved, {name: before.grad for name, before in model.named_parameters()}) < 1e-4


def test_layers_that_the_checkpoint_lacks_stop():
    texts.llama_folder("model")
    deeper = f"{TEXT}{texts.write()} data.context=8 +model.num_hidden_layers=3 train.max_steps=0"
    with pytest.raises(UserError, match=r"no weights that fit model\.layers\.2\..*model\.allow_random=true"):
        run(deeper)
    assert run(f"{deeper} model.allow_random=true")["status"] == "finished"
