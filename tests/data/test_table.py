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


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("name", ["Öl €", "ÅÄÖ", "°C", "½"])
def test_names_survive_each_encoding_and_a_guess_is_told(encoding, name, said):
    assert load(("x,y\n" + f"1,a\n2,{name}\n" * 20).encode(encoding), "y").classes == ("a", name)
    assert ("is read as Windows-1252" in said()) == (encoding == "cp1252")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_one_accent_at_the_end_of_a_long_file_survives(encoding):
    content = "x,y\n" + f"{'u' * 500},a\n" * 600 + "v,é\n"
    assert load(content.encode(encoding), "y").classes == ("a", "é")


def test_features_are_scikit_learns_fitted_on_the_training_rows_and_matched_by_name():
    train, test = FRAME[:34], FRAME[34:].assign(town=["Rome", *FRAME.town[35:]], extra=1)
    data = load(train.to_csv(index=False), test=test[test.columns[::-1]].to_csv(index=False), scaling="standard")
    numbers = ["größe", "price", "count"]
    scaled = np.nan_to_num(StandardScaler().fit(train[numbers]).transform(test[numbers]))
    flag = MissingIndicator().fit(train[numbers]).transform(test[numbers])
    towns = OneHotEncoder(handle_unknown="ignore").fit(train[["town"]].fillna("")).transform(test[["town"]].fillna(""))
    expected = np.hstack([scaled[:, :2], flag, scaled[:, 2:], towns.toarray()])
    assert inputs(data.test).numpy() == pytest.approx(expected, abs=1e-6)
    assert [data.classes[label] for label in data.train.labels] == train.kind.tolist()


@pytest.mark.parametrize("target", ["kind", "größe"])
def test_held_out_rows_take_no_part_in_the_fit(target):
    data = load(target=target, val=0.25, scaling="standard")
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
        (["0", "1", "2+"], {}, ("0", "1", "2+")),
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
    assert "was not seen in training" in said()


DAYS = pd.Series(pd.date_range("2023-12-20", periods=40, freq="D")).mask(np.arange(40) == 5)
DATE_FORMS = ["%Y-%m-%d", "%Y/%m/%d", "%m/%d/%y", "%d.%m.%Y", "%d-%b-%y", "%d %B %Y", "%b %d, %Y", "%m/%d/%Y %I:%M %p"]


def raw(data, name):
    """A column's values in the test split, from before they were standardised."""
    column = next(column for column in data.columns if column.name == name)
    return inputs(data.test)[:, 0].double().numpy() * column.std + column.mean


@pytest.mark.parametrize("form", [*DATE_FORMS, "%Y-%m-%dT01:00:00+01:00", "Parquet"])
def test_a_date_is_its_number_of_days(form):
    frame = pd.DataFrame({"day": DAYS, "kind": FRAME.kind})
    dated = load(frame.to_parquet() if form == "Parquet" else frame.to_csv(index=False, date_format=form))
    counted = load(frame.assign(day=np.where(DAYS.isna(), np.nan, 19711 + np.arange(40))).to_csv(index=False))
    assert dated.columns[0].mean == counted.columns[0].mean
    assert torch.equal(inputs(dated.train), inputs(counted.train))


@pytest.mark.parametrize(("order", "days"), [("day_first", [31, 2.5]), ("month_first", [1, 59.5])])
def test_a_key_or_the_training_file_settles_the_order_of_day_and_month(order, days, said):
    either = "x,y\n1/2/1970,a\n3/1/1970 12:00,b\n"
    sure = either + {"day_first": "13/1/1970,a\n", "month_first": "1/13/1970,a\n"}[order]
    for train, roles in ((either, {"dates": order}), (sure, {})):
        assert raw(load(train, "y", test=either, scaling="standard", **roles), "x") == pytest.approx(days, abs=1e-4)
    assert f"days since 1970: x ({order})" in said()


def test_a_few_numbers_among_other_values_are_categories(said):
    data = load(FRAME.assign(children=["0", "1", "2", "3+", None] * 8).to_csv(index=False))
    assert data.columns[-1] == Categorical("children", ["0", "1", "2", "", "3+"])
    assert "taken as categories: children" in said()


def test_identifiers_are_left_out_unless_they_are_asked_for(said):
    rows = np.arange(40)
    ids = {"n": rows + 1.0, "PID": rows**2 + 7, "plot_id": 900 - rows, "code": [f"LP{n:03}" for n in rows]}
    others = {"year": 1980 + rows, "paid": rows**2, "shop_id": rows % 30, "rank": rows * 7 % 40}
    content = FRAME[["kind"]].assign(**ids, **others).to_csv(index=False)

    def names(content=content, **roles):
        return [column.name for column in load(content, **roles).columns]

    assert names(test=FRAME[["kind"]].assign(**others).to_csv(index=False)) == list(others)
    assert "left out (unless data.ids=keep): n, PID, plot_id, code" in said()
    assert names(ids="keep") == [*ids, *others]
    assert names(categorical=["code"]) == ["code", *others]
    assert names(FRAME[["kind"]].assign(n=rows).to_csv(index=False)) == ["n"]


@pytest.mark.parametrize("options", [{}, {"sep": ";", "decimal": ","}, {"sep": "\t"}])
def test_a_table_without_a_header_is_read_by_the_names_that_it_is_given(options):
    content, clean = "\n" + saved(header=False, **options), load(test=CLEAN)
    named = load(content, header=list(FRAME), test=CLEAN)
    numbered = load(content, "column_5", header=False, test=content)
    assert (named.columns, numbered.columns[3].name) == (clean.columns, "column_4")
    assert named.info()["fingerprint"] == numbered.info()["fingerprint"] == clean.info()["fingerprint"]


def test_a_row_that_is_taken_for_the_header_is_noticed(said):
    load("u,v,a\n" + "u,w,b\nw,v,a\n" * 5, "a")
    assert "It seems to have no header" in said()


@pytest.mark.parametrize(("target", "blank"), [("kind", ""), ("kind", "NA"), ("größe", ""), ("größe", "-")])
def test_skipping_rows_without_a_label_is_as_good_as_deleting_them(target, blank, said):
    lacks = np.arange(40) % 8 == 1
    content = FRAME.astype({target: object}).assign(**{target: lambda of: of[target].mask(lacks, blank)})
    content, edited = content.to_csv(index=False), FRAME[~lacks].to_csv(index=False)
    assert load(content, target, content, skip_unlabelled=True).info() == load(edited, target, edited).info()
    assert "5 of 40 rows have no label" in said()
    with pytest.raises(UserError, match=r"test\.csv, row 3, .*data\.skip_unlabelled=true"):
        load(edited, target, content)


def test_a_wild_training_value_leaves_the_others_their_differences():
    wild = load(FRAME.assign(größe=[1e9, *FRAME["größe"][1:]]).to_csv(index=False), test=CLEAN).columns[0]
    assert (wild.mean, wild.std) == pytest.approx((FRAME["größe"][1:].mean(), FRAME["größe"][1:].std(ddof=0)))


@pytest.mark.parametrize(("words", "scale"), [({}, 1), ({"word": "a"}, 0.5)])
def test_outlying_values_and_rows_are_clipped_and_the_others_are_not(words, scale):
    train = np.random.default_rng(0).uniform(size=(200, 8))
    new = np.vstack([train[:2], [1e30, *[0.5] * 7], [1.4] * 8])
    files = [pd.DataFrame(of).add_prefix("x").assign(**words, y=of[:, 1]).to_csv(index=False) for of in (train, new)]
    scaler = StandardScaler().fit(train)
    expected = scaler.transform(new).clip(-3, 3)
    expected[3] *= np.quantile(np.linalg.norm(scaler.transform(train), axis=1), 0.99) / np.linalg.norm(expected[3])
    found = inputs(load(files[0], "y", files[1]).test).numpy()
    assert found == pytest.approx(np.hstack([expected * scale, np.ones((4, len(words)))]), rel=2e-3)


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
        ("x,y\n2024-01-02,a\n2024-02-30,b\n", "row 3, column 'x': '2024-02-30' is not a date.*data.ignore"),
        ("x,y\n2024-01-02,a\n2024-01-03,a\n7,b\n", "row 4, column 'x': '7' is not a date"),
        ("x,y\n1/1/2024,a\n1/2/2024,b\n", "row 3, column 'x': '1/2/2024' may have the day or.*data.dates=day_first"),
        ("x,y\n13/1/24,a\n14/1/24,a\n1/15/24,b\n", "row 4, column 'x': '1/15/24' has its day and month the other"),
        ("x,y\n" + "1,a\n2,b\n" * 9 + "l,a\n", "row 20, column 'x': 'l' is not a plain number"),
        ("39,u,a\n50,v,b\n", "no column 'y'.*seems to have no header.*data.header=false"),
        ("ham,hello\nspam,win\n", "no column 'y'.*no header"),
        ("x,y\n5 kg,a\n6 kg,b\n", "row 2, column 'x': '5 kg' is not a plain number"),
        ("x,y\nu,1.5\nv,2\nTotal,3.5\n", "row 4, column 'x': 'Total' looks like a sum"),
        ("x,y\n1,a\ninf,b\n", "row 3, column 'x': 'inf'"),
        ("x,y\n1,a\n1e999,b\n", "row 3, column 'x': '1e999' is too large"),
        ("x,y\n1,a\n1,5,b\n", "row 3, column 3: 'b' is under no name"),
        ("x,y\n1,a\n2\n", "row 3 ends before column 'y'"),
        ('x,y\n1,"a\n2,b\n3,b\n', "row 2: .*Close the quote"),
        ("x,y\nu,a\nx,y\n", "row 3 repeats the header"),
        ("x,y\n1,a\n2,NA\n", "row 3, column 'y': 'NA' is no label.*data.skip_unlabelled=true"),
        ("x,y\n1,0.5\n2,\n", "row 3, column 'y': '' is no label.*data.skip_unlabelled=true"),
        ("x,x,y\n1,2,a\n", "more than one column 'x'"),
        ("x;yy\n1;a\n", "no column 'y'. Nearest: 'yy'"),
        ("x,y\n1,a\n2,a\n", "is 'a' throughout"),
        ("x,y\n1,a\n2,b\n", "splits 2 samples into 2 to train on and 0"),
        ("y\na\nb\n", "no column to predict 'y' from"),
        ("x,y\n", "no rows"),
        ("", "no column 'y'"),
        (b"PK\x03\x04\x14\x00\x00\x00\x08\x00\x81\x9d\x00", "Save it as CSV in UTF-8"),
        ("x,y\n1,、\n".encode("shift-jis"), "Save it as CSV in UTF-8"),
        (CLEAN.encode("utf-16")[:-1] + b"\xd8", "Save it as CSV in UTF-8"),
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
