"""data=csv: the forms in which a table is saved, and what is made of its columns."""

import csv
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.impute import MissingIndicator
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from lockstep.core.errors import UserError
from lockstep.data.dataset import Categorical, Numeric
from lockstep.data.splitting import Holdout
from lockstep.data.table import Roles, table

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "größe": RANDOM.normal(size=40).round(2),
        "price": np.where(np.arange(40) % 7, RANDOM.uniform(900, 9000, 40).round(1), np.nan),
        "count": RANDOM.integers(500, 5000, 40),
        "town": ["Zürich", "Paris, TX", 'The "Hague"', None] * 10,
        "kind": ["café", "thé"] * 15 + ["=1+1"] * 10,
    }
)
CLEAN = FRAME.to_csv(index=False, lineterminator="\n")


def load(content=CLEAN, target="kind", test=None, val=0.0, seed=0, **roles):
    Path("t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    if test:
        Path("test.csv").write_text(test, encoding="utf-8")
    return table(Path("t.csv"), test and Path("test.csv"), Roles(target, **roles), Holdout(seed, val))


def inputs(split):
    return split.take(torch.arange(split.size))[0]


def saved(**options):
    return FRAME.to_csv(**{"index": False, "lineterminator": "\n"} | options)


def grouped(thousands, decimal, sep):
    marks = str.maketrans({",": thousands, ".": decimal})
    numbers = FRAME.select_dtypes("number")
    text = {name: numbers[name].map(lambda x: f"{x:,}".translate(marks), na_action="ignore") for name in numbers}
    return FRAME.assign(**text).to_csv(index=False, sep=sep)


def spaced():
    def cell(text):
        return '"' + text.replace('"', '""') + '"' if "," in text or '"' in text else text

    return "".join(f" {' , '.join(map(cell, row))}  \n" for row in csv.reader(io.StringIO(CLEAN)))


FORMS = {
    "semicolons": lambda: saved(sep=";"),
    "tabs": lambda: saved(sep="\t"),
    "bars": lambda: saved(sep="|"),
    "decimal commas": lambda: saved(sep=";", decimal=","),
    "quoted decimal commas": lambda: saved(decimal=","),
    "English thousands": lambda: grouped(",", ".", ","),
    "German thousands": lambda: grouped(".", ",", ";"),
    "French thousands": lambda: grouped("\N{NARROW NO-BREAK SPACE}", ",", "\t"),
    "byte-order mark": lambda: CLEAN.encode("utf-8-sig"),
    "UTF-16": lambda: saved(sep="\t").encode("utf-16"),
    "Windows-1252": lambda: CLEAN.encode("cp1252"),
    "decomposed accents": lambda: CLEAN.replace("é", "e\N{COMBINING ACUTE ACCENT}"),
    "CRLF": lambda: saved(lineterminator="\r\n"),
    "CR": lambda: saved(lineterminator="\r"),
    "empty rows": lambda: "\n\n" + CLEAN.replace("\n", "\n\n,,,,\n  \n"),
    "title": lambda: "Drinks, by town; 2024\n\n" + CLEAN,
    "title that names the target": lambda: "kind,,,,\n" + CLEAN,
    "sep line": lambda: "sep=;\n" + saved(sep=";"),
    "target in capitals": lambda: CLEAN.replace("kind", "KIND"),
    "stray spaces": spaced,
    "all quoted": lambda: saved(quoting=csv.QUOTE_ALL),
    "trailing separators": lambda: CLEAN.replace("\n", ",,\n"),
    "index column": lambda: saved(index=True),
    "NA": lambda: saved(na_rep="NA"),
    "question marks": lambda: saved(na_rep="?"),
    "Parquet": lambda: FRAME.set_axis(np.arange(40) ** 2).to_parquet(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_is_the_same_however_it_was_saved(form):
    clean, other = load(), load(FORMS[form]())
    assert other.info() == clean.info()
    assert torch.equal(inputs(other.train), inputs(clean.train))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-32"])
def test_names_survive_other_encodings(encoding):
    assert load(("x,y\n" + "1,süß\n2,Öl €\n" * 20).encode(encoding), "y").classes == ("süß", "Öl €")


def test_features_are_scikit_learns_fitted_on_the_training_rows_and_matched_by_name():
    train, test = FRAME[:34], FRAME[34:].assign(town=["Rome", *FRAME.town[35:]], extra=1)
    data = load(train.to_csv(index=False), test=test[test.columns[::-1]].to_csv(index=False))
    numbers = ["größe", "price", "count"]
    scaled = np.nan_to_num(StandardScaler().fit(train[numbers]).transform(test[numbers]))
    flag = MissingIndicator().fit(train[numbers]).transform(test[numbers])
    towns = OneHotEncoder(handle_unknown="ignore").fit(train[["town"]].fillna("")).transform(test[["town"]].fillna(""))
    expected = np.hstack([scaled[:, :2], flag, scaled[:, 2:], towns.toarray()])
    assert inputs(data.test).numpy() == pytest.approx(expected, abs=1e-6)
    assert [data.classes[label] for label in data.train.labels] == train.kind.tolist()


@pytest.mark.parametrize("target", ["kind", "größe"])
def test_held_out_rows_take_no_part_in_the_fit(target):
    data = load(target=target, val=0.25)
    count = inputs(data.train)[:, 3 if target == "kind" else 2]
    assert (data.train.size, data.val.size, data.test.size) == (24, 8, 8)
    assert (count.mean(), count.std(correction=0)) == pytest.approx((0, 1), abs=1e-6)
    assert not torch.equal(inputs(load(target=target, seed=1).test)[:, 0].argsort(), inputs(data.test)[:, 0].argsort())


def test_a_split_keeps_the_share_of_each_class():
    assert load().test.labels.bincount().tolist() == [2, 3, 3]


def test_a_regression_has_standardised_labels():
    data = load(target="größe")
    assert (data.classes, data.train.labels.dtype) == ((), torch.float32)
    assert (data.train.labels.mean(), data.train.labels.std(correction=0)) == pytest.approx((0, 1), abs=1e-6)
    values = torch.cat([data.train.labels, data.test.labels]) * data.target.std + data.target.mean
    assert sorted(values.tolist()) == pytest.approx(sorted(FRAME["größe"]), abs=1e-6)


def test_no_group_is_in_two_splits():
    patients = np.arange(40) // 2 % 10
    data = load(FRAME.assign(patient=patients, kind=patients).to_csv(index=False), group="patient", val=0.25)
    members = [set(split.labels.tolist()) for split in (data.train, data.val, data.test)]
    assert [*map(len, members), len(set.union(*members))] == [6, 2, 2, 10]
    assert "patient" not in [column.name for column in data.columns]


@pytest.mark.parametrize(
    ("labels", "roles", "classes"),
    [
        (["10", "2", "2.0"], {}, ("2.0", "10")),
        (["10", "2"], {"task": "regression"}, ()),
        (["0.5", "1.5"], {}, ()),
        (["0.5", "1.5"], {"task": "classification"}, ("0.5", "1.5")),
        (range(21), {}, ()),
        (["EU", "NA"], {"categorical": ["y"]}, ("EU", "NA")),
    ],
)
def test_the_task_follows_from_the_target_unless_it_is_named(labels, roles, classes):
    assert load("x,y\n" + "".join(f"1,{label}\n" for label in labels) * 5, "y", **roles).classes == classes


def test_roles_are_obeyed_and_the_result_is_summarised(said):
    data = load(ignore=["größe"], categorical=["count"])
    assert [(type(c), c.name) for c in data.columns] == [
        (Numeric, "price"),
        (Categorical, "count"),
        (Categorical, "town"),
    ]
    for line in ("classification of kind", "flagged: price", "town (4)", "3 classes: =1+1, café, thé"):
        assert line in said()
    assert "'count' occur once" in said()
    assert "was not seen in training" in said()


def test_large_numbers_keep_their_differences():
    data = load("time,y\n" + "".join(f"{1_700_000_000_000 + n},{n % 2}\n" for n in range(10)), "y")
    assert len(inputs(data.train).unique()) == 8


def test_one_changed_cell_changes_the_fingerprint():
    assert load(test=CLEAN).info() != load(test=CLEAN.replace("Zürich", "", 1)).info()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('x,y\n7,a\n"1,234",b\n', "row 3, column 'x': '1,234' may have a decimal mark or a thousands"),
        ("x;y\n7;a\n1.234;b\n", "row 3, column 'x': '1.234' may have"),
        ("x;y\n1,5;a\n2,5;a\n3.5;b\n", "row 4, column 'x': '3.5' is not a plain number"),
        ("Title\n\nx,y\n1,a\n\n2,a\nl2,b\n", "row 7, column 'x': 'l2' is not a plain number.*data.categorical"),
        ("x,y\n$5,a\n$6,b\n", "row 2, column 'x': '.5' is not a plain number"),
        ("x,y\n2024-01-02,a\n2024-01-03,b\n", "row 2, column 'x'.*data.ignore"),
        ("x,y\n5 kg,a\n6 kg,b\n", "row 2, column 'x': '5 kg' is not a plain number"),
        ("x,y\nu,1.5\nv,2\nTotal,3.5\n", "row 4, column 'x': 'Total' looks like a sum"),
        ("x,y\n1,a\ninf,b\n", "row 3, column 'x': 'inf'"),
        ("x,y\n1,a\n1e999,b\n", "row 3, column 'x': '1e999' is too large"),
        ("x,y\n1,a\n1,5,b\n", "row 3, column 3: 'b' is under no name"),
        ("x,y\n1,a\n2\n", "row 3 ends before column 'y'"),
        ('x,y\n1,"a\n2,b\n3,b\n', "row 2: .*Close the quote"),
        ("x,y\nu,a\nx,y\n", "row 3 repeats the header"),
        ("x,y\n1,a\n2,NA\n", "row 3, column 'y': 'NA' is no label"),
        ("x,y\n1,0.5\n2,\n", "row 3, column 'y': '' is no label"),
        ("x,x,y\n1,2,a\n", "more than one column 'x'"),
        ("x;yy\n1;a\n", "no column 'y'. Nearest: 'yy'"),
        ("x,y\n1,a\n2,a\n", "is 'a' throughout"),
        ("x,y\n1,a\n2,b\n", "splits 2 samples into 2 to train on and 0"),
        ("y\na\nb\n", "no column to predict 'y' from"),
        ("x,y\n", "no rows"),
        ("", "no column 'y'"),
        (b"PK\x03\x04\x14\x00\x00\x00\x08\x00\x81\x9d\x00", "Save it as CSV in UTF-8"),
        ("x,y\n1,a\n2,Москва\n".encode("cp1251"), "row 3 is in an encoding .* Save it as UTF-8"),
        (b"PAR1 cut short", "not a whole Parquet file"),
        pytest.param(pd.DataFrame({"x": [[1]], "y": ["a"]}).to_parquet(), "column 'x' holds list", id="nested"),
        pytest.param("y," + ",".join(f"c{n}" for n in range(20_000)), "limit is 20,000", id="columns"),
        pytest.param("x,y\n" + "".join(f"id{n},{n % 2}\n" for n in range(13_000)), "'x'.*10,000", id="categories"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_refused_with_its_place(content, message):
    with pytest.raises(UserError, match=message):
        load(content, "y")


def test_a_test_file_cannot_bring_a_new_class():
    with pytest.raises(UserError, match=r"test\.csv, row 3, column 'kind': 'tea' is not a class"):
        load(test=CLEAN.replace("thé", "tea"))
