"""Training on one's own data, and then predict and export, as a user types them."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from lockstep.experiments.using import exporting
from tests.support import MLP, ROOT, TINY_DATA, VIT, run, summary, weights

pytestmark = pytest.mark.usefixtures("without_pages")

CLASSES = ["<script>", "=1+1", "plain"]
TABLE = "data=csv data.path=train.csv data.test_path=test.csv train.epochs=3 optimizer=adam optimizer.lr=0.02"
FOLDER = "data=folder data.path=photos data.shape=[3,4,6] train.epochs=2"
ALONE = """
import sys
sys.modules.update(dict.fromkeys(["data", "experiments", "launch", "lockstep", "models"]))
import numpy as np
file, batch = sys.argv[1], np.load("batch.npy")
if file.endswith(".onnx"):
    import onnxruntime
    (output,) = onnxruntime.InferenceSession(file).run(None, {"input": batch})
else:
    import torch
    output = torch.export.load(file).module()(torch.from_numpy(batch)).detach().numpy()
np.save("output.npy", output)
"""


@pytest.fixture
def table():
    """Writes train.csv and test.csv, and gives the second."""
    random = np.random.default_rng(0)
    kind = random.integers(3, size=150)
    frame = pd.DataFrame(
        {
            "size": np.where(random.random(150) < 0.1, np.nan, 1000 + kind + random.normal(size=150)),
            "town": random.choice(["Bern", "Rome", None], 150),
            "kind": np.array(CLASSES)[kind],
            "price": 5000 + 100 * kind + random.normal(size=150),
        }
    )
    frame[:100].to_csv("train.csv", index=False)
    frame[100:].to_csv("test.csv", index=False)
    return frame[100:].reset_index(drop=True)


@pytest.fixture
def photos():
    random = np.random.default_rng(0)
    for split in ("train", "test"):
        for n in range(30):
            (folder := Path("photos", split, "abc"[n % 3])).mkdir(parents=True, exist_ok=True)
            pixels = random.integers(200, size=(5 + n, 9, 3)) + 20 * (np.arange(3) == n % 3)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{n}.png")


@pytest.fixture
def predict(command):
    def predicted(arguments):
        status, output = command(f"predict {arguments} output=out.csv")
        assert status == 0, output
        return pd.read_csv("out.csv")

    return predicted


def probabilities(frame):
    return frame.filter(regex="^p_").to_numpy()


def test_a_moved_run_predicts_its_test_images_as_its_summary_says(photos, predict):
    scores = run(f"{FOLDER} ensemble.size=3")["test"]
    shutil.rmtree("photos/train")
    shutil.rmtree("data-root")
    Path("run").rename("moved")
    rows = predict("run=moved input=photos/test")
    truth = rows.input.map(lambda path: Path(path).parent.name)
    assert rows.input.tolist() == sorted(map(str, Path("photos/test").glob("*/*")))
    assert (rows.prediction == truth).mean() == pytest.approx(scores["accuracy"])
    assert -np.log([rows[f"p_{name}"][n] for n, name in enumerate(truth)]).mean() == pytest.approx(scores["loss"], 1e-5)
    assert rows.disagreement.mean() == pytest.approx(scores["disagreement"])
    one = predict(f"run=moved input={rows.input[7]}")
    assert probabilities(one) == pytest.approx(probabilities(rows[7:8]), abs=1e-6)


def test_a_tables_columns_are_matched_by_name_and_its_classes_stay_text(table, predict):
    scores = run(f"{TABLE} data.target=kind")["test"]
    table[["price", "town", "size"]].assign(note="?").to_csv("new.csv", index=False, sep=";", decimal=",")
    rows = predict("run=run input=new.csv")
    assert list(rows) == ["input", "prediction", "p_<script>", "p_=1+1", "p_plain"]
    assert rows.input.tolist() == list(range(1, 51))
    assert set(rows.prediction) == {"<script>", "'=1+1", "plain"}
    assert (rows.prediction.str.lstrip("'") == table.kind).mean() == pytest.approx(scores["accuracy"])


def test_a_regression_predicts_in_the_targets_units(table, predict):
    scores = run(f"{TABLE} data.target=price ensemble.size=3")["test"]
    rows = predict("run=run input=test.csv")
    members = np.array([predict(f"run=run input=test.csv member={k}").prediction for k in range(3)])
    assert list(rows) == ["input", "prediction", "disagreement"]
    assert np.sqrt(((rows.prediction - table.price) ** 2).mean()) == pytest.approx(scores["rmse"], 1e-5)
    assert rows.disagreement.to_numpy() == pytest.approx(members.std(0, ddof=1), 1e-4)


@pytest.mark.parametrize("settings", ["data.val_fraction=0.2 data.test_fraction=0.3", "data.preparation=legacy"])
def test_a_new_table_is_scored_whole_as_predict_answers_it(table, predict, command, settings):
    then = run(f"data=csv data.path=train.csv data.target=kind train.epochs=3 {settings}")
    rows = predict("run=run input=test.csv")
    loss = -np.log(probabilities(rows)[range(50), table.kind.map(CLASSES.index)]).mean()
    pd.concat([table, pd.read_csv("train.csv")[:10]]).to_csv("some_old.csv", index=False)
    status, said = command("evaluate run=run data.test_path=test.csv output=scores.json")
    assert status == 0, said
    scores = json.loads(Path("scores.json").read_text())
    assert (scores["test"]["count"], scores["test"]["loss"]) == (50, pytest.approx(loss, 1e-5))
    assert scores.get("val") == then.get("val")
    assert "also in the train split, and are not scored" in command("evaluate run=run data.test_path=some_old.csv")[1]
    for mistake, fix in {"test_path=train.csv": "Give other ones", "path=test.csv": "as data.test_path"}.items():
        status, said = command(f"evaluate run=run data.{mistake}")
        assert (status, fix in said) == (2, True), said


def test_a_wild_value_gives_an_ordinary_prediction(table, command):
    run(f"{TABLE} data.target=price")
    table.assign(size=[1e99, -1e9, *table["size"][2:]]).to_csv("wild.csv", index=False)
    status, said = command("predict run=run input=wild.csv output=out.csv")
    assert (status, "row 2, column 'size': '1e+99' is" in said, "taken as 3." in said) == (0, True, True), said
    assert "without the header: 1, 2." in said
    assert pd.read_csv("out.csv").prediction.between(4900, 5300).all()


def test_a_run_on_dates_without_a_header_predicts_for_rows_with_or_without_one(table, predict):
    table.insert(0, "day", pd.date_range("2024-01-01", periods=50).strftime("%d/%m/%Y"))
    for file in ("train.csv", "test.csv"):
        table.to_csv(file, index=False, header=False)
    scores = run(f"{TABLE} data.header=[day,size,town,kind,price] data.target=price data.duplicates=ignore")["test"]
    rows = predict("run=run input=test.csv")
    assert np.sqrt(((rows.prediction - table.price) ** 2).mean()) == pytest.approx(scores["rmse"], 1e-5)
    for columns, header in ((["day", "size", "town", "kind"], False), (["kind", "town", "size", "day"], True)):
        table[columns][:9].to_csv("new.csv", index=False, header=header)
        assert predict("run=run input=new.csv").prediction.tolist() == pytest.approx(rows.prediction[:9].tolist())


def test_a_diverged_member_is_left_out(predict, command):
    run("ensemble.size=3 train.epochs=2")
    Path("points.csv").write_text("y,x\n0.5,-0.25\n")
    others = [probabilities(predict(f"run=run input=points.csv member={k}")) for k in (0, 2)]
    stored, ending = weights("run"), summary("run")
    stored["head.weight"][1], ending["members"][1]["status"] = torch.nan, "diverged"
    save_file(stored, "run/model.safetensors")
    Path("run/summary.json").write_text(json.dumps(ending))
    assert probabilities(predict("run=run input=points.csv")) == pytest.approx(np.mean(others, 0), abs=1e-6)
    assert command("export run=run member=1 output=m.pt2") == (2, "Error: Member 1 diverged. Choose another.\n")


def test_an_image_file_gets_the_range_of_the_digits(predict):
    run("data=digits train.max_steps=0")
    pixels = np.arange(64).reshape(1, 1, 8, 8) % 2 * 16
    np.save("digit.npy", pixels)
    Image.fromarray((pixels[0, 0] / 16 * 255).astype(np.uint8)).save("digit.png")
    assert np.allclose(*(probabilities(predict(f"run=run input=digit.{kind}")) for kind in ("png", "npy")))


def test_a_dataset_of_ones_own_is_seeded_and_not_needed_afterwards(predict):
    Path("mine.py").write_text(
        "import numpy, torch\n"
        "def points(train, count, root='own'):\n"
        "    assert root == 'own'\n"
        "    return [(torch.randn(2) + numpy.random.rand(), n % 2) for n in range(count if train else 3)]\n"
    )
    for folder, seed in (("a", 0), ("b", 0), ("c", 1)):
        ending = run(f"data=custom data._target_=points data.file=mine.py +data.count=8 data.seed={seed}", folder)
        assert ending["test"]["count"] == 3
    a, b, c = (Path(folder, "data.json").read_text() for folder in "abc")
    assert a == b != c
    Path("mine.py").unlink()
    np.save("new.npy", np.zeros((4, 2)))
    assert len(predict("run=a input=new.npy")) == 4


def test_a_run_is_not_resumed_on_an_edited_table(table, command):
    run(f"{TABLE} data.target=kind")
    Path("test.csv").write_text(Path("test.csv").read_text().replace("Bern", "Rome", 1))
    status, output = command(f"train {TABLE} data.target=kind train.epochs=4 accelerator=cpu output_dir=run")
    assert (status, "fingerprint" in output) == (2, True)


def test_mistakes_are_told_and_write_nothing(table, command):
    run(f"{TABLE} data.target=kind")
    table.rename(columns={"town": "towns"}).to_csv("renamed.csv", index=False)
    np.save("nan.npy", np.full((2, 6), np.nan))
    np.save("short.npy", np.zeros((2, 3)))
    np.save("pickled.npy", np.array([{}]))
    for arguments, message in {
        "predict input=test.csv": "needs input=PATH and output=FILE.csv",
        "predict input=nothing.csv output=out.csv": "There is no nothing.csv",
        "predict input=test.csv output=./test.csv": "other than the input",
        "predict input=renamed.csv output=out.csv": "no column 'town'. Nearest: 'towns'",
        "predict input=nan.npy output=out.csv": "input 1 is not finite",
        "predict input=run output=out.csv": "Give it a table or a .npy array",
        "predict input=short.npy output=out.csv": "shaped [samples, 6]",
        "predict input=pickled.npy output=out.csv": "not an array of numbers",
        "predict input=test.csv output=out.csv member=1": "member must be from 0 to 0",
        "export output=out.pt": "output=FILE.pt2 or output=FILE.onnx",
    }.items():
        status, output = command(f"{arguments} run=run")
        assert (status, message in output) == (2, True), output
    assert not list(Path().glob("out*"))


@pytest.mark.parametrize("file", ["model.pt2", pytest.param("model.onnx", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_an_export_runs_without_this_project_on_features_made_as_the_manual_says(table, predict, command, file):
    run(f"{TABLE} data.target=kind ensemble.size=2 model.batch_norm=true model.dropout=0.5")
    assert command(f"export run=run output={file}")[0] == 0
    described, manual = json.loads(Path(f"{file}.json").read_text()), {}
    exec(re.search(r"def features.*?(?=```)", (ROOT / "docs/using.md").read_text(), re.DOTALL)[0], manual)
    table.loc[0, "size"] = 1e9
    table.to_csv("test.csv", index=False)
    rows = json.loads(table.to_json(orient="records"))
    np.save("batch.npy", np.float32([list(manual["features"](row, described["columns"])) for row in rows]))
    subprocess.run([sys.executable, "-I", "-c", ALONE, file], check=True)
    assert described["classes"] == CLASSES
    assert np.load("output.npy") == pytest.approx(probabilities(predict("run=run input=test.csv")), abs=1e-5)


def test_an_exported_member_takes_raw_pixels(photos, predict, command):
    run(f"{FOLDER} model=lenet model.channels=[2,2] model.hidden=8 ensemble.size=2")
    assert command("export run=run output=one.pt2 member=1")[0] == 0
    image = Image.open("photos/test/a/0.png").resize((6, 4), Image.Resampling.BILINEAR)
    output = torch.export.load("one.pt2").module()(torch.tensor(np.float32(image)).permute(2, 0, 1)[None])
    expected = probabilities(predict("run=run input=photos/test/a/0.png member=1"))
    assert output.detach().numpy() == pytest.approx(expected, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("file", ["vit.pt2", "vit.onnx"])
def test_a_vit_trained_in_fp8_is_exported_for_any_batch(predict, command, file):
    run(f"{VIT} precision=fp8 train.epochs=1")
    assert command(f"export run=run output={file}")[0] == 0
    np.save("batch.npy", np.random.default_rng(0).uniform(0, 255, (9, 2, 8, 8)).astype(np.float32))
    subprocess.run([sys.executable, "-I", "-c", ALONE, file], check=True)
    assert np.load("output.npy") == pytest.approx(probabilities(predict("run=run input=batch.npy")), abs=1e-5)


def test_an_export_that_differs_from_the_original_is_not_kept(command, monkeypatch):
    run(f"{MLP} train.max_steps=0")
    write = exporting._write_pt2
    monkeypatch.setattr(exporting, "_write_pt2", lambda *given: lambda batch: write(*given)(batch) * 1.001)
    status, output = command("export run=run output=model.pt2")
    assert (status, "differs from the original by 1.0e-03" in output) == (1, True)
    assert [path.name for path in Path().iterdir()] == ["run"]


def test_a_model_of_ones_own_needs_permission_and_must_be_traceable(command):
    Path("net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self): super().__init__(128, 4)\n"
        "    def forward(self, x): return super().forward(x.flatten(1) if x.sum() > 0 else -x.flatten(1))\n"
    )
    run(f"{TINY_DATA} model=custom model._target_=Net model.file=net.py train.max_steps=0")
    assert "add allow_custom=true" in command("export run=run output=model.pt2")[1]
    status, output = command("export run=run output=model.pt2 allow_custom=true")
    assert (status, "cannot trace" in output, len(output.splitlines())) == (2, True, 2), output
