"""Files as people have them, through the commands."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from lockstep import UserError
from lockstep.runs.folder import RunFolder
from tests.support import run, same_bits, weights

pytestmark = pytest.mark.usefixtures("without_pages")

TABLE = "data=csv data.path=t.csv data.target=y"
UNTRAINED = f"{TABLE} train.max_steps=0"
TEXT = "model=gpt model.width=8 model.depth=1 model.heads=1 data=text data.context=8 train.max_steps=1 data.path="
FOLDER = "data=folder data.path=photos data.shape=[1,4,4]"
SAYINGS = [f'Saying {number}: "naïve"\n\tand so on' for number in range(30)]


def described(folder="run"):
    return json.loads(Path(folder, "data.json").read_text())


def table(**columns):
    frame = pd.DataFrame(columns)
    frame.assign(y=frame.get("y", frame.index % 2)).to_csv("t.csv", index=False)


@pytest.fixture
def predict(command):
    def predicted(content):
        if content:
            Path("new.csv").write_text(content)
        status, said = command(f"predict run=run input={'new.csv' if content else 'photos'} output=out.csv")
        assert status == 0, said
        return pd.read_csv("out.csv")

    return predicted


def write_sayings(name="rows.jsonl"):
    frame = pd.DataFrame({"n": range(31), "body": [*SAYINGS, None]})
    if name.endswith("parquet"):
        frame.to_parquet(name)
    else:
        frame.to_json(name, orient="records", lines=name.endswith("l"), indent=2 * name.endswith("json"))


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json", "rows.parquet"])
def test_rows_give_their_texts(name):
    write_sayings(name)
    Path("plain.txt").write_text("".join(f"{saying}\n" for saying in SAYINGS), encoding="utf-8")
    with pytest.raises(UserError, match=r"row 1 has no text in 'text'.*data\.field: body"):
        run(TEXT + name)
    run(f"{TEXT}{name} data.field=body"), run(f"{TEXT}plain.txt", "plain")
    assert described() == described("plain")


def write_shard(magic=20240520, dtype="<u2"):
    ids = (np.random.default_rng(0).integers(50, size=300) + 1).astype(dtype)
    header = np.pad(np.array([magic, 1, len(ids)], "<i4"), (0, 253))
    Path("shard.bin").write_bytes(header.tobytes() + ids.tobytes())
    return ids


@pytest.mark.parametrize(("magic", "dtype"), [(20240520, "<u2"), (20240801, "<u4")])
def test_the_header_of_a_shard_is_no_text(magic, dtype):
    np.save("ids.npy", write_shard(magic, dtype))
    assert run(f"{TEXT}shard.bin")["test"] == run(f"{TEXT}ids.npy", "bare")["test"]
    Path("shard.bin").write_bytes(Path("shard.bin").read_bytes()[:-8])
    with pytest.raises(UserError, match="its header says 300"):
        run(f"{TEXT}shard.bin", "cut")


@pytest.mark.parametrize("remarks", [['"Go," he said', "fine"], ['"never closed', 'so it is"'], ["a" * 200_000, "b"]])
def test_a_tsv_keeps_every_row_and_its_quotes(remarks):
    Path("t.csv").write_text("y\tremark\n" + "".join(f"{n % 3}\t{remarks[n % 2]}\n" for n in range(30)))
    assert run(UNTRAINED)["test"]["count"] == 6
    assert described()["columns"][0]["categories"] == sorted(remarks)


@pytest.mark.parametrize("form", ["%m/%d/%y", "%d-%b-%y", "%b %d, %y", "%d.%m.%y %H:%M"])
def test_a_year_of_two_digits_is_from_1930_to_2029(form, predict):
    days = pd.Series(pd.date_range("1936-01-20", "2012-01-20", periods=40)).dt.normalize()
    table(day=days)
    run(TABLE, "full")
    table(day=days.dt.strftime(form))
    run(TABLE)
    assert same_bits(weights("run"), weights("full"))
    short, full = predict(f'day\n"{days[0].strftime(form)}"\n1936-01-20\n').p_1
    assert short == full


def test_years_that_may_span_the_turn_stop():
    table(day=[f"12/31/{year}" for year in range(20, 40)])
    with pytest.raises(UserError, match="'12/31/29' may be in 1929 or in 2029"):
        run(UNTRAINED)


@pytest.mark.parametrize("units", [["cm"], ["g", "kg"], [" months"], ["°C"]])
def test_amounts_with_units_stop(units):
    table(amount=[f"{n % 45 + 1}{units[n % len(units)]}" for n in range(100)], other=np.arange(100) % 7)
    with pytest.raises(UserError, match=r"column 'amount'.*not a plain number.*data\.categorical"):
        run(UNTRAINED)


def test_codes_that_begin_with_a_number_are_categories():
    table(seat=[f"{n % 5 + 1}{'ABCDEF'[n % 6]}" for n in range(300)], storage=["64GB", "128GB", "1TB"] * 100)
    run(UNTRAINED)
    assert [len(column["categories"]) for column in described()["columns"]] == [30, 3]


def test_letter_case_makes_no_category_but_in_short_codes(predict):
    table(city=["Lima", "Lima", "LIMA", "Oslo"] * 9, genes=["Aa", "aa", "AA"] * 12, y=["yes", "No", "no", "no"] * 9)
    run(TABLE)
    assert [column["categories"] for column in described()["columns"]] == [["Lima", "Oslo"], ["AA", "Aa", "aa"]]
    assert described()["classes"] == ["no", "yes"]
    assert predict("city,genes\nOslo,aa\noSLO,aa\n").p_yes.nunique() == 1
    run(f"{UNTRAINED} data.categorical=[city]", "apart")
    assert described("apart")["columns"][0]["categories"] == ["LIMA", "Lima", "Oslo"]


@pytest.mark.parametrize(("names", "content"), [("ab", "a,b\n3,4\n,\n\n5,6\n\n"), ("a", "a\n3\n\n5\n\n")])
def test_a_row_of_missing_values_gets_its_answer(names, content, predict):
    table(**dict.fromkeys(names, np.arange(30) % 7))
    run(UNTRAINED)
    rows = predict(content)
    assert rows.equals(predict(content.replace("\n,\n", "\nNA,NA\n").replace("3\n\n", "3\nNA\n")))
    assert rows.input.tolist() == [1, 2, 3]


def write_incomes():
    random = np.random.default_rng(3)
    income = random.lognormal(10, 0.9, 1500).round()
    table(income=income, noise=random.lognormal(0, 1, 1500).round(2), y=0.3 * income)
    return income


def test_a_tail_that_the_target_follows_is_kept_and_a_wild_value_is_not(predict):
    income = write_incomes()
    assert run(TABLE)["test"]["r2"] > 0.97
    assert [position for position, _ in described()["clipping"]["tails"]] == [0]
    large, wild = predict(f"income,noise\n{income.max()},1\n{1000 * income.max()},1000\n").prediction
    assert large == pytest.approx(0.3 * income.max(), rel=0.15)
    assert 0 < wild < 3.5 * large


def test_tails_that_matter_only_together_are_kept():
    costs = np.random.default_rng(0).lognormal(0, 1, (1500, 5))
    table(**dict(zip("abcde", costs.T, strict=True)), y=costs.sum(1))
    assert run(TABLE)["test"]["r2"] > 0.97


def write_photos(folders, dtype="uint8", black=0):
    random = np.random.default_rng(0)
    for top in folders:
        for number in range(20):
            (folder := Path("photos", top, ["ants", "bees"][number % 2])).mkdir(parents=True, exist_ok=True)
            pixels = black + 60 * (number % 2) + random.integers(30, size=(4, 4))
            Image.fromarray(pixels.astype(dtype)).save(folder / f"{number}.png")


@pytest.mark.parametrize(
    "folders", [("Train Set", "Test Set"), ("seg_train/seg_train", "seg_test/seg_test"), ("train", "testData")]
)
def test_splits_are_known_by_a_word_of_their_names(folders):
    write_photos(folders)
    assert run(f"{FOLDER} train.max_steps=0")["test"]["count"] == 20
    assert described()["classes"] == ["ants", "bees"]


def test_a_class_may_have_such_a_word():
    write_photos(["train_station", "harbour"])
    run(f"{FOLDER} train.max_steps=0")
    assert described()["classes"] == ["harbour", "train_station"]


@pytest.mark.parametrize("black", [0, 30_000])
def test_images_that_use_few_of_their_16_bits_keep_their_contrast(black, predict):
    write_photos([""], "uint16", black)
    assert run(f"{FOLDER} train.epochs=20")["test"]["accuracy"] == 1
    assert predict(None).prediction.tolist() == ["ants"] * 10 + ["bees"] * 10


def faint():
    return [(Image.fromarray(np.full((4, 4), 3 * number, "uint16")), number % 2) for number in range(20)]


def test_such_images_from_a_dataset_stop():
    with pytest.raises(UserError, match="16-bit images would be nearly blank"):
        run(f"data=custom data._target_={__name__}.faint")


def write_all_that_changed():
    numbers = np.arange(60) % 30
    columns = {"city": ["Lima", "LIMA", "Oslo"] * 20, "weight": [f"{number}kg" for number in numbers]}
    table(**columns, size=1.3**numbers, third=numbers * 0.7, y=1.3**numbers)
    write_photos(["training_set", "test_set"], "uint16")
    write_sayings()
    write_shard()


@pytest.mark.parametrize(
    ("overrides", "fingerprint"),
    [
        (TABLE, "42e80b80e1234fe6"),
        (FOLDER, "dae1c58f5d638d24"),
        (f"{TEXT}rows.jsonl", "4effffb4f53ca419"),
        (f"{TEXT}shard.bin model.width=2", "0b9b2765564789b0"),
    ],
    ids=["table", "folder", "rows", "shard"],
)
def test_a_run_of_format_2_goes_on_reading_its_files_as_it_did(overrides, fingerprint):
    """The fingerprints are those that the release of that format stored."""
    write_all_that_changed()
    run(f"{overrides} data.preparation=legacy train.max_steps=1")
    folder = RunFolder(Path("run"))
    frozen = folder.config()
    del frozen["data"]["preparation"]
    folder.begin(frozen, folder.summary())
    assert run(f"{overrides} train.max_steps=2")["steps"] == 2
    assert described()["fingerprint"] == fingerprint
