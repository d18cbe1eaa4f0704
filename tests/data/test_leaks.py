"""No sample is scored by a model that trained on it or on its copy. Labels are coin flips, which only a leak tells."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file
from sklearn.datasets import load_iris
from torch.utils.data import TensorDataset

from lockstep import UserError
from lockstep.data.loader import Sampler
from tests.support import MLP, run, same_bits, weights

pytestmark = pytest.mark.usefixtures("without_pages")

BY_HEART = "model=mlp model.hidden=[64] optimizer=adam optimizer.lr=0.02 train.batch_size=1000 train.epochs=30"
TABLE = f"{BY_HEART} data=csv data.target=won data.path="
OWN = f"{BY_HEART} data=custom data._target_={__name__}."
TEXT = "model=gpt model.width=8 model.depth=1 model.heads=1 data=text data.context=8 train.max_steps=0 data.path="
CHANCE = pytest.approx(0.5, abs=0.22)


def coins(rows, seed=0):
    random = np.random.default_rng(seed)
    return (
        pd.DataFrame(random.normal(size=(rows, 16)).round(3)).add_prefix("f").assign(won=random.integers(2, size=rows))
    )


def save(name, *frames):
    pd.concat(frames).to_csv(name, index=False)
    return name


def visits(name="customer_id"):
    """Four rows that are nearly the same for each of 120 customers."""
    frame = pd.concat([coins(120).assign(**{name: np.arange(120) * 7 + 1000})] * 4)
    frame.iloc[:, :16] += 0.02 * np.random.default_rng(1).normal(size=(480, 16))
    return frame


def tensors(frame):
    return TensorDataset(torch.tensor(frame.iloc[:, :16].to_numpy()).float(), torch.tensor(frame.won.to_numpy()))


def thrice():
    return tensors(pd.concat([coins(150)] * 3))


def forgets_to_split(train):
    return tensors(coins(100))


def write_photos():
    random = np.random.default_rng(0)
    for number in range(150):
        image = Image.fromarray(random.integers(256, size=(4, 4), dtype="uint8"))
        (folder := Path("photos", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        for name in (f"{number}.png", f"{number} (1).png", f"copy of {number}.bmp"):
            image.save(folder / name)
    return f"{BY_HEART} data=folder data.path=photos data.shape=[1,4,4]"


@pytest.mark.parametrize(
    "overrides",
    [
        lambda: TABLE + save("t.csv", pd.concat([coins(150)] * 3).assign(id=range(450))),
        lambda: f"{OWN}thrice",
        write_photos,
    ],
    ids=["table", "dataset", "folder"],
)
def test_copies_stay_in_one_split_and_one_fold(overrides):
    folds = f"{overrides()} data.val_fraction=0.25 ensemble.size=3 ensemble.sampling=kfold"
    honest, leaky = run(folds), run(f"{folds} data.duplicates=ignore", "leaky")
    for split in ("test", "val", "out_of_fold"):
        assert honest[split]["accuracy"] == CHANCE
        assert leaky[split]["accuracy"] > 0.75
    assert [honest[split]["count"] for split in ("test", "val", "out_of_fold")] == [90, 90, 270]


def test_copies_with_other_labels_stay_together_too():
    frame = coins(150)
    assert run(TABLE + save("t.csv", frame, frame.assign(won=1 - frame.won)))["test"]["accuracy"] == 0.5


def one_hot(rows, seed):
    random = np.random.default_rng(seed)
    categories = pd.DataFrame(random.integers(6, size=(rows, 3))).astype("category")
    return pd.get_dummies(categories, dtype=int).assign(won=random.integers(2, size=rows))


def survey(rows, seed):
    return pd.DataFrame(np.random.default_rng(seed).integers(4, size=(rows, 5)), columns=[*"abcd", "won"])


def irises(rows, seed):
    iris = load_iris(as_frame=True)
    return iris.data.assign(won=iris.target)[seed::2] if rows < 300 else iris.data.assign(won=iris.target)


@pytest.mark.parametrize("table", [one_hot, survey, irises])
def test_rows_that_repeat_by_chance_are_split_and_scored_like_any_others(table):
    whole = f"{TABLE}{save('t.csv', table(300, 0))} train.max_steps=1"
    given = f"{TABLE}{save('a.csv', table(200, 0))} data.test_path={save('b.csv', table(100, 1))} train.max_steps=1"
    for name, overrides in {"whole": whole, "given": given}.items():
        assert run(overrides, name)["test"] == run(f"{overrides} data.duplicates=ignore", f"{name}-ignored")["test"]


def patients(rows, seed=0):
    """With about 100,000 possible rows, a few of which repeat by chance."""
    random = np.random.default_rng(seed)
    columns = {f"f{at}": random.integers(values, size=rows) for at, values in enumerate([60, 2, 5, 2, 4, 5, 4])}
    return pd.DataFrame(columns).assign(won=random.integers(2, size=rows))


def test_copies_are_found_among_rows_of_small_categories():
    frame = patients(1000)
    oversampled = save("over.csv", frame, *[frame[:100]] * 5)
    run(f"{TABLE}{oversampled} train.max_steps=0")
    hashes = load_file("run/hashes.safetensors")
    assert len(np.intersect1d(hashes["train"], hashes["test"])) < 5

    numbered = survey(600, 0).assign(row_id=range(600))
    for train, test in ((frame, frame[::5]), (numbered, numbered[::2]), (survey(300, 0), survey(300, 0))):
        with pytest.raises(UserError, match="test samples are also in the train split"):
            run(f"{TABLE}{save('t.csv', train)} data.test_path={save('u.csv', test)}", "refused")


def test_columns_that_depend_on_each_other_make_no_copies():
    def related(rows, seed):
        frame = patients(rows, seed)
        return frame.assign(decade=frame.f0 // 10, twin=frame.f2)

    given = f"{TABLE}{save('t.csv', related(3000, 0))} data.test_path={save('u.csv', related(1000, 1))}"
    assert run(f"{given} train.max_steps=0")["test"]["count"] == 1000


def test_evaluate_tells_chance_from_another_split_of_the_same_table(command):
    run(f"{TABLE}{save('t.csv', survey(300, 0))} train.max_steps=0")
    assert "was trained on" in command("evaluate run=run data.seed=1")[1]
    run(f"{TABLE}t.csv data.test_path={save('u.csv', survey(100, 1))} train.max_steps=0", "given")
    assert command(f"evaluate run=given data.test_path={save('v.csv', survey(100, 2))}")[0] == 0


def test_starting_weights_keep_their_split_at_another_resolution_and_by_group():
    Path("pooled.py").write_text(
        "from torch import nn\ndef net(): return nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(16, 2))"
    )
    pooled = "model=custom model.file=pooled.py model._target_=net train.max_steps=0"
    photos = f"{write_photos().removeprefix(BY_HEART)} {pooled}"
    grouped = f"{BY_HEART} data=csv data.target=won data.group=customer_id train.max_steps=0 data.path="
    for name, (first, second) in {
        "larger": (photos, f"{photos} data.shape=[1,8,8] data.seed=1"),
        "later": (grouped + save("2023.csv", visits()[:240]), grouped + save("2024.csv", visits()[:239:-1])),
    }.items():
        run(first, f"{name}-start"), run(f"{second} model.init_from={name}-start", name)
        then, now = (load_file(f"{folder}/hashes.safetensors") for folder in (f"{name}-start", name))
        assert len(np.intersect1d(then["train"], now["test"])) == 0 < len(np.intersect1d(then["test"], now["test"]))


def test_a_given_test_set_loses_a_few_copies_and_is_refused_for_many():
    train = f"{TABLE}{save('t.csv', coins(100))} train.max_steps=1"
    assert run(f"{train} data.test_path={save('few.csv', coins(100)[:9], coins(40, 1))}")["test"]["count"] == 40
    write_photos()
    shutil.copytree("photos", "split/train"), shutil.copytree("photos", "split/test")
    for overrides in (f"{train} data.test_path=t.csv", f"{OWN}forgets_to_split", "data=folder data.path=split"):
        with pytest.raises(UserError, match=r"test samples are also in the train split.*data\.duplicates=ignore"):
            run(overrides, "refused")
    assert run(f"{train} data.test_path=t.csv data.duplicates=ignore", "asked")["test"]["count"] == 100


@pytest.mark.parametrize("name", ["customer_id", "Subject"])
def test_an_id_that_gives_the_label_away_stops(name, command):
    status, said = command(f"train {TABLE}{save('t.csv', visits(name))}")
    assert (status, f"data.group={name}" in said, "data.ids=keep" in said) == (2, True, True), said
    assert run(f"{TABLE}t.csv data.ids=keep")["test"]["accuracy"] > 0.9


def test_an_id_that_recurs_without_telling_the_label_is_a_feature():
    run(f"{TABLE}{save('t.csv', coins(300).assign(shop_id=np.arange(300) % 30))} train.max_steps=0")
    assert json.loads(Path("run/data.json").read_text())["columns"][-1]["name"] == "shop_id"


@pytest.mark.parametrize(("sampling", "split"), [("kfold", "out_of_fold"), ("bootstrap", "out_of_bag")])
def test_folds_and_resamples_take_whole_groups(sampling, split):
    grouped = f"{TABLE}{save('t.csv', visits())} data.group=customer_id"
    scores = run(f"{grouped} ensemble.size=4 ensemble.sampling={sampling}")[split]
    assert (scores["accuracy"], scores["count"] > 250) == (CHANCE, True)


def test_a_test_file_cannot_have_the_groups_of_the_training_file():
    overrides = f"{TABLE}{save('t.csv', visits()[:360])} data.test_path={save('u.csv', visits()[360:])}"
    with pytest.raises(UserError, match="120 of the 120 test samples"):
        run(f"{overrides} data.group=customer_id")
    save("u.csv", coins(30, 2))
    assert run(f"{overrides} data.group=customer_id train.max_steps=0")["test"]["count"] == 30


def test_uneven_groups_fill_even_folds_and_are_drawn_whole():
    groups = np.random.default_rng(0).permutation(np.repeat(np.arange(40) * 3, np.arange(40) % 5 + 1))
    members = np.arange(4)[:, None]
    unseen = Sampler(120, folds=4, groups=groups).unseen(members, members)
    assert (unseen.sum(0).tolist(), unseen.sum(1).tolist()) == ([1] * 120, [30] * 4)
    for drawn in Sampler(120, bootstrap=True, groups=groups).samples_at(np.arange(120)[None], members, members):
        times = pd.Series(np.bincount(drawn, minlength=120)).groupby(groups)
        assert (times.nunique() > 1).sum() <= 1  # the last is cut short
        assert 0 < (times.max() == 0).sum() < 25


def test_a_run_keeps_the_split_of_its_starting_weights_and_then_needs_them_no_more(command):
    frame = coins(330)
    run(TABLE + save("old.csv", frame[:300]), "first")
    tuned = f"{TABLE}{save('new.csv', frame[::-1])} model.init_from=first train.epochs=2"
    assert run(f"{tuned} data.duplicates=ignore", "leaky")["test"]["accuracy"] > 0.75
    whole = run(tuned, "second")
    assert (whole["test"]["accuracy"], whole["test"]["count"]) == (CHANCE, 66)
    folds = run(f"{tuned} ensemble.size=2 ensemble.sampling=kfold", "folds")
    assert folds["out_of_fold"]["count"] == 24
    with pytest.raises(UserError, match=r"Train that run with data\.val_fraction=0\.2"):
        run(f"{TABLE}old.csv model.init_from=first data.val_fraction=0.2", "refused")

    run(f"{tuned} train.max_steps=1")
    shutil.rmtree("first")
    run(tuned)
    assert same_bits(weights("run"), weights("second"))
    Path("run").rename("moved")
    assert command("evaluate run=moved output=scores.json")[0] == 0
    assert json.loads(Path("scores.json").read_text())["test"] == whole["test"]

    run(f"{TABLE}{save('other.csv', coins(50, 1))} model.init_from=second train.epochs=1", "third")
    with pytest.raises(UserError, match=r"also in what model\.init_from was trained on"):
        run(f"{TABLE}other.csv data.test_path=old.csv model.init_from=third", "fourth")


def test_without_hashes_a_start_that_may_have_seen_the_test_split_stops():
    run(f"{TABLE}{save('old.csv', coins(50))} train.max_steps=0", "table")
    Path("table/hashes.safetensors").unlink()
    run("data=digits train.max_steps=0", "digits"), run(f"{MLP} train.max_steps=0", "noise")
    for number, (overrides, change, message) in enumerate(
        [
            (f"{TABLE}old.csv model.init_from=table", "data.seed=1", "has no hashes"),
            ("data=digits model.init_from=digits", "data.seed=1", "had data.seed=0"),
            (f"{MLP} model.init_from=noise", "data.val_fraction=0.2", "had data.val_fraction=0.0"),
        ]
    ):
        with pytest.raises(UserError, match=message):
            run(f"{overrides} {change}", "refused")
        assert run(f"{overrides} train.max_steps=1", f"same-{number}")["steps"] == 1
        assert run(f"{overrides} {change} train.max_steps=1 data.duplicates=ignore", f"asked-{number}")["steps"] == 1


def documents(count, seed=0):
    return ["".join(row) for row in np.random.default_rng(seed).choice([*"abcdefgh"], (count, 49))]


def rows(name, texts):
    Path(name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return name


def test_a_text_keeps_one_copy_of_each_document():
    texts = [*documents(40), "Yes.", "Yes."]
    once = run(TEXT + rows("once.jsonl", texts), "once")
    assert run(TEXT + rows("twice.jsonl", texts + texts[:40]), "twice")["test"] == once["test"]
    assert once["test"]["count"] == (40 * 50 + 2 * 5) // 10
    some = rows("some.jsonl", documents(9, 1) + texts[:3])
    assert run(f"{TEXT}once.jsonl data.test_path={some}")["test"]["count"] == 9 * 50 - 1


def test_a_held_out_text_that_repeats_the_training_text_stops():
    text = "".join(documents(40))
    for name, content in {"whole.txt": text, "end.txt": text[-300:], "doubled.txt": text * 2}.items():
        Path(name).write_text(content)
    for overrides in ("whole.txt data.test_path=whole.txt", "whole.txt data.test_path=end.txt", "doubled.txt"):
        with pytest.raises(UserError, match=r"also in the training text.*data\.duplicates=ignore"):
            run(TEXT + overrides)
    assert run(f"{TEXT}doubled.txt data.duplicates=ignore")["test"]["count"] == 392
