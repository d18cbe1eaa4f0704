"""The commands on text."""

import csv
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from lockstep.core.errors import UserError
from tests import texts
from tests.support import config, distance, run, same_bits, summary, training, weights
from tests.texts import CHARACTERS, TEXT, llama_folder, reviews, write

pytestmark = pytest.mark.usefixtures("without_pages")

DATA = "data=text data.path=text.txt data.context=12"
GPT = f"model=gpt model.width=16 model.depth=1 model.heads=2 {DATA} train.batch_size=16"
LLAMA = f"model=hf model.name=llama {DATA} optimizer.lr=0.01"
REVIEWS = "model=hf model.name=llama model.max_length=8 optimizer.lr=0.01 train.epochs=8"


@pytest.fixture(autouse=True)
def text(isolated):
    write()


@pytest.fixture
def command(command, capsys):
    """Gives only what the command itself prints."""
    return lambda arguments: capsys.readouterr() and command(arguments)


def table(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def plain_gpt(folder):
    model = texts.GPT(depth=1)
    model.load_state_dict(weights(folder))
    return model


def test_a_resumed_run_ends_with_the_same_bits_and_a_changed_text_is_refused():
    options = f"{GPT} model.dropout=0.1 train.epochs=2"
    unbroken = run(options, "unbroken")
    run(f"{options} train.max_steps=5")
    write(TEXT[::-1])
    with pytest.raises(UserError, match="The data has changed"):
        run(options)
    write()
    assert run(options)["sample"] == unbroken["sample"]
    assert same_bits(weights("run"), weights("unbroken"))


@pytest.mark.pages
def test_a_fused_job_equals_its_solo_run(command):
    assert command(f"train -m launcher=fused {GPT} seed=0,1 output_dir=sweep")[0] == 0
    solo = run(f"{GPT} seed=1")
    assert summary("sweep/1")["engine"] == "stacked"
    assert distance(weights("sweep/1"), weights("run")) < 1e-4
    assert summary("sweep/1")["sample"] == solo["sample"] != summary("sweep/0")["sample"]

    page = Path("sweep/1/report.html").read_text()
    assert "Test perplexity" in page
    assert "Generated text" in page
    assert "Confusion" not in page


@pytest.mark.pages
def test_generated_text_stays_text_on_the_page():
    write("<script>" * 200)
    assert "<script>" in run(f"{GPT} train.max_steps=0", page=True)["sample"]["prompt"]
    assert "&lt;script&gt;" in Path("run/report.html").read_text()


def test_evaluate_encodes_another_text_with_the_runs_characters(command):
    trained = run(GPT)
    assert command("evaluate run=run output=same.json")[0] == 0
    assert json.loads(Path("same.json").read_text())["test"] == pytest.approx(trained["test"])

    write("the queen and the king " * 9, "other.txt"), write("the king", "short.txt")
    assert command("evaluate run=run data=text data.path=other.txt data.test_path=short.txt output=other.json")[0] == 0
    ids = torch.tensor([CHARACTERS.index(character) for character in "the king"])
    expected = F.cross_entropy(plain_gpt("run")(ids[None, :-1])[0], ids[1:]).item()
    assert json.loads(Path("other.json").read_text())["test"]["loss"] == pytest.approx(expected, 1e-5)
    write("Zounds! " * 9, "other.txt")
    status, said = command("evaluate run=run data.path=other.txt")
    assert (status, "has no 'Z'" in said) == (2, True)


def test_predict_continues_a_prompt_past_the_context(command):
    run(GPT)
    model, ids = plain_gpt("run"), [CHARACTERS.index(character) for character in "queen"]
    for _ in range(20):
        ids.append(int(model(torch.tensor([ids[-12:]]))[0, -1].argmax()))
    expected = "".join(CHARACTERS[each] for each in ids)
    assert command("predict run=run prompt=queen tokens=20 temperature=0") == (0, f"{expected}\n")

    write("the king\r\n\r\nqueen\r\n", "prompts.txt")
    assert command("predict run=run input=prompts.txt output=out.csv seed=3")[0] == 0
    first, second = table("out.csv")
    assert (first["input"], len(first["prediction"])) == ("the king", 200)
    drawn = [command(f"predict run=run prompt=queen seed={seed}")[1] for seed in (3, 4)]
    assert f"queen{second['prediction']}\n" == drawn[0] != drawn[1]
    for arguments, message in (("prompt=Q", "has no 'Q'"), ("prompt=", "one token"), ("prompt=a tokens=-1", "from 0")):
        status, said = command(f"predict run=run {arguments}")
        assert (status, message in said) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
def test_an_export_gives_log_probabilities_for_any_length(command, suffix):
    run(f"{GPT} train.max_steps=2")
    assert command(f"export run=run output=model.{suffix}")[0] == 0
    assert json.loads(Path(f"model.{suffix}.json").read_text())["vocabulary"]["characters"] == "".join(CHARACTERS)
    for length in (1, 7, 12):
        ids = torch.randint(len(CHARACTERS), (3, length))
        if suffix == "pt2":
            found = torch.export.load("model.pt2").module()(ids)
        else:
            import onnxruntime

            found = torch.from_numpy(onnxruntime.InferenceSession("model.onnx").run(None, {"input": ids.numpy()})[0])
        assert distance(found, plain_gpt("run")(ids).log_softmax(-1)) < 1e-5


@pytest.mark.parametrize(
    ("overrides", "converted"),
    [(GPT, False), (f"{GPT} precision.include=[*]", True), (f"{GPT} data.tokenizer=llama", True), (LLAMA, True)],
    ids=range(4),
)
def test_a_head_is_quantised_where_it_is_much_of_the_arithmetic(overrides, converted):
    llama_folder()
    built = training(f"{overrides} precision=fp8_current")
    assert any(name.endswith("head") for name in built.execution.network.layers) == converted
    assert built.coverage.share > 0.7


def test_a_model_and_a_dataset_of_ones_own_continue_ids(command):
    data = "data=custom data._target_=tests.texts.Padded +data.form=pair"
    assert run(f"model=custom model._target_=tests.texts.Recurrent {data} train.epochs=1")["test"]["perplexity"] > 1
    status, said = command("predict run=run prompt=3 tokens=4 allow_custom=true")
    assert (status, len(list(map(int, said.split())))) == (0, 5)


def test_a_datasets_ids_are_shown_by_the_models_own_tokenizer():
    _, tokenizer = llama_folder()
    sample = run("model=hf model.name=llama data=custom data._target_=tests.texts.Padded train.max_steps=1")["sample"]
    unpadded = [each["input_ids"][each["attention_mask"] == 1] for each in map(texts.Padded().__getitem__, range(30))]
    assert sample["prompt"] in [tokenizer.decode(ids[:-1]) for ids in unpadded]  # the last predicts nothing


def test_a_pretrained_model_is_tuned_and_loads_back_into_transformers(command):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    original, tokenizer = llama_folder()
    run(f"{LLAMA} train.max_steps=0", "start")
    assert same_bits(weights("start"), original.state_dict())
    tuned = run(f"{LLAMA} data.test_fraction=0.01")
    shutil.rmtree("llama")
    Path("run").rename("moved")
    assert command("export run=moved output=tuned")[0] == 0
    model = AutoModelForCausalLM.from_pretrained("tuned")
    assert AutoTokenizer.from_pretrained("tuned").encode(TEXT) == tokenizer.encode(TEXT)

    held_out = torch.tensor([tokenizer.encode(TEXT)[-tuned["test"]["count"] - 1 :]])
    assert tuned["test"]["loss"] == pytest.approx(model(held_out, labels=held_out).loss.item(), 1e-5)
    assert tuned["test"]["loss"] < original(held_out, labels=held_out).loss
    greedy = model.generate(torch.tensor([tokenizer.encode("the")]), max_new_tokens=5, do_sample=False)
    assert command("predict run=moved prompt=the tokens=5 temperature=0")[1] == f"{tokenizer.decode(greedy[0])}\n"
    assert command("evaluate run=moved precision=mxfp8 output=scores.json")[0] == 0
    assert json.loads(Path("scores.json").read_text())["test"]["loss"] == pytest.approx(tuned["test"]["loss"], 0.02)
    assert command("export run=moved output=tuned")[0] == 2


@pytest.mark.parametrize(
    "data", ["data=csv data.path=reviews.csv data.target=who", "data=custom data._target_=tests.texts.reviews"]
)
def test_a_sequence_classifier_reads_texts_with_its_own_tokenizer(command, data):
    from transformers import pipeline

    llama_folder()
    write("text,who\n" + "".join(f"{text},{who}\n" for text, who in reviews()), "reviews.csv")
    assert run(f"{REVIEWS} {data}")["test"]["accuracy"] == 1
    assert "are cut: 16" in Path("run/train.log").read_text()
    write("the queen speaks\nthe king\n", "new.txt")
    assert command("predict run=run input=new.txt output=out.csv")[0] == 0
    assert command("export run=run output=tuned")[0] == 0
    theirs = pipeline("text-classification", "tuned", device="cpu")(["the queen speaks", "the king"])
    assert [row["prediction"] for row in table("out.csv")] == [each["label"] for each in theirs] == ["queen", "king"]
    assert float(table("out.csv")[1]["p_king"]) == pytest.approx(theirs[1]["score"], 1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"{LLAMA} data.context=33", "33 tokens, and llama has 32 positions"),
        (f"{LLAMA} +model.vocab_size=99", "the vocabulary of llama has 99 tokens"),
        (f"{LLAMA} +model.hiden_size=8", r"Nearest: \+model.hidden_size"),
        (f"{LLAMA} model.name=./nowhere", "There is no folder ./nowhere"),
        (f"{LLAMA} model.name=bert", "data.tokenizer=characters"),
        (f"{LLAMA} model.name=bert data.tokenizer=characters", "cannot load bert as a causal language model"),
        (f"{LLAMA} model.name=bert data.tokenizer=characters model.pretrained=false", "sees the token"),
    ],
    ids=range(7),
)
def test_a_model_that_does_not_fit_the_text_is_refused_before_training(overrides, message):
    from transformers import BertConfig

    llama_folder()
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    BertConfig(vocab_size=50, **sizes).save_pretrained("bert")
    with pytest.raises(UserError, match=message):
        training(overrides)


@pytest.mark.parametrize("overrides", [LLAMA, f"{GPT} data.tokenizer=llama"])
def test_a_missing_extra_is_named(overrides, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match=r"pip install 'lockstep-lab\[hf\]'"):
        training(overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=gpt model.heads=3", "Nearest: model.heads=2"),
        ("model=gpt model.width=12", "Nearest: model.heads=3"),
        ("model=gpt data=digits", "model=gpt needs text"),
        ("data=shakespeare", "Add model=gpt"),
        (f"{GPT} data.test_path=a.txt data.test_fraction=0.5", "Remove data.test_fraction"),
    ],
)
def test_a_config_that_cannot_be_right_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        config(overrides)
