"""data=folder: the layouts, the kinds of image, and the cache."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from lockstep.core.errors import UserError
from lockstep.data import cache, images
from lockstep.data.images import image_folder
from lockstep.data.splitting import Holdout


def put(*files, colour=(10, 20, 30), size=(4, 4)):
    for file in files:
        (path := Path("photos", file)).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size, colour).save(path, "PNG")


def load(path="photos", shape=(3, 4, 4), **holdout):
    return image_folder(Path(path), shape, Path("root"), Holdout(**holdout))


def reds(split):
    return split.take(torch.arange(split.size))[0][:, 0, 0, 0].tolist()


@pytest.fixture
def flat():
    """Ten images of each of two classes, one of them named train. An image's red is its number."""
    for n in range(20):
        put(f"{'bus' if n < 10 else 'train'}/{n:02}.png", colour=(n, 2 * n, 7), size=(3 + n, 9))


@pytest.fixture
def decoded(monkeypatch):
    calls, decode = [], images.decode
    monkeypatch.setattr(images, "decode", lambda *arguments: calls.append(arguments) or decode(*arguments))
    return calls


def test_without_split_folders_every_class_is_divided(flat):
    data = load(val=0.25)
    splits = data.train, data.val, data.test
    assert data.classes == ("bus", "train")
    assert [split.labels.bincount().tolist() for split in splits] == [[6, 6], [2, 2], [2, 2]]
    assert sorted(n for split in splits for n in reds(split)) == list(range(20))
    assert all([n // 10 for n in reds(split)] == split.labels.tolist() for split in splits)
    assert reds(load(seed=1).test) != reds(data.test) == reds(load().test)


def test_each_channel_is_normalised_by_the_training_images_alone(flat):
    data = load()
    red = np.array(reds(data.train))
    assert data.mean == pytest.approx((red.mean(), 2 * red.mean(), 7))
    assert data.std == pytest.approx((red.std(), 2 * red.std(), 1))
    stacked = data.prepare(data.train.inputs[None])
    assert stacked[0, :, 1, 0, 0].tolist() == pytest.approx((red - red.mean()) / red.std(), abs=1e-6)


def test_classes_are_matched_by_name_and_strays_are_reported(said):
    put(
        "Train/ant/1.PNG", "Train/bee/deeper/1.Jpg", "Train/caf\u00e9/1.png", "Valid/bee/1.png", "TEST/cafe\u0301/1.png"
    )
    put("Train/.ipynb_checkpoints/1.png", "Train/ant/._1.PNG", "__MACOSX/Train/._a.png", "Train/ant/a.db", "logo.png")
    data = load()
    assert data.classes == ("ant", "bee", "caf\u00e9")
    assert [split.labels.tolist() for split in (data.train, data.val, data.test)] == [[0, 1, 2], [1], [2]]
    assert "not named as images: Train/ant/a.db\n" in said()
    assert "no class's folder: logo.png\n" in said()


def palette(transparent):
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 200, 100, 50])
    image.info |= {"transparency": 1} if transparent else {}
    return image


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.bmp", Image.new("L", (9, 2), 77), [77] * 3),
        ("bilevel.png", Image.new("1", (4, 4), 1), [255] * 3),
        ("alpha.png", Image.new("RGBA", (4, 4), (0, 100, 255, 51)), [204, 224, 255]),
        ("grey-alpha.png", Image.new("LA", (4, 4), (0, 51)), [204] * 3),
        ("palette.gif", palette(transparent=False), [200, 100, 50]),
        ("clear.png", palette(transparent=True), [255] * 3),
        ("deep.png", Image.fromarray(np.full((4, 4), 257 * 100, np.uint16)), [100] * 3),
        ("big-endian.tif", Image.frombytes("I;16B", (1, 1), b"\x64\x00"), [100] * 3),
        ("print.tiff", Image.new("CMYK", (4, 4), (255, 0, 255, 0)), [0, 255, 0]),
    ],
)
def test_every_kind_of_image_keeps_its_colour(name, image, colour):
    image.save(name)
    assert images.decode(name, (3, 2, 5)).transpose(1, 2, 0).tolist() == [[colour] * 5] * 2
    assert images.decode(name, (1, 1, 1)).item() == round(np.dot(colour, [0.299, 0.587, 0.114]))


@pytest.mark.parametrize("name", ["turned.png", "turned.tiff", "turned.jpg"])
def test_an_image_is_turned_as_its_exif_says(name):
    upright = np.kron(np.array([[0, 50, 100], [150, 200, 250]], np.uint8), np.ones((8, 8), np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    Image.fromarray(np.rot90(upright)).save(name, exif=exif)
    assert images.decode(name, (1, 16, 24))[0] == pytest.approx(upright.astype(float), abs=2)


def test_jobs_that_start_together_decode_once_and_write_only_under_the_root(flat, decoded):
    before = set(Path("photos").rglob("*"))
    with ThreadPoolExecutor(4) as pool:
        cards = list(pool.map(lambda _: load().info(), range(4)))
    assert cards == [load().info()] * 4
    assert len(decoded) == 20
    assert set(Path("photos").rglob("*")) == before


def test_the_cache_follows_the_files_and_the_fingerprint_their_content(flat):
    data_info = load().info()
    assert load(shutil.copytree("photos", "moved", copy_function=shutil.copy)).info() == data_info
    shutil.rmtree("root")
    put(f"bus/{reds(load().test)[0]:02}.png", colour=(99, 0, 0))
    changed = load()
    assert reds(changed.test)[0] == 99
    assert [key for key in data_info if changed.info()[key] != data_info[key]] == ["fingerprint"]
    for file in Path("root/decoded").glob("*-*"):
        file.write_bytes(file.read_bytes()[:20])
    assert load().info() == changed.info()


def test_a_streamed_set_gives_what_a_resident_one_does(flat, monkeypatch):
    resident = load(val=0.25)
    monkeypatch.setattr(cache, "RESIDENT_BYTES", 0)
    streamed = load(val=0.25).to(torch.device("cpu"))
    shutil.rmtree("root")
    assert not isinstance(streamed.train.inputs, torch.Tensor)
    assert streamed.info() == resident.info()
    samples = torch.tensor([3, 0, 3, 1])
    for split in ("train", "val", "test"):
        assert all(map(torch.equal, getattr(streamed, split).take(samples), getattr(resident, split).take(samples)))


def test_a_root_that_cannot_be_written_costs_only_time(flat, said):
    Path("root").touch()
    assert load().train.size == 16
    assert "read-only" in said()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: Path("photos/test/a/bad.jpg").write_bytes(b"?"), "test/a/bad.jpg is not a readable image"),
        (lambda: Path("photos/test/a/gone.jpg").symlink_to("nowhere"), "Cannot read photos/test/a/gone.jpg"),
        (lambda: Image.new("F", (4, 4)).save("photos/test/a/float.tif"), "float.tif .* 8 or 16 bits"),
        (lambda: Path("photos/test/a/vast.pgm").write_bytes(b"P5 20000 20000 255 "), "vast.pgm is too large"),
        (lambda: Path("photos/train/a/loop").symlink_to(".."), "loop is a link to a folder that holds it"),
        (lambda: put("test/A/1.png"), "test has classes that train lacks: A"),
        (lambda: put("val/1.png"), "photos/val has images, but not as"),
        (lambda: put("extra/a/1.png"), "photos/extra has images, but not as"),
        (lambda: shutil.rmtree("photos/train/b"), "at least two classes"),
        (lambda: shutil.rmtree("photos"), "Cannot read the folder photos"),
    ],
)
def test_a_fault_is_named_and_leaves_no_partial_cache(spoil, message):
    put("train/a/1.png", "train/b/1.png", "test/a/1.png")
    spoil()
    with pytest.raises(UserError, match=message):
        load()
    assert not list(Path("root").glob("*/*.partial"))


@pytest.mark.parametrize("split", ["val", "test"])
def test_a_share_is_refused_for_a_split_that_is_there(split):
    put("train/a/1.png", "train/b/1.png", "val/a/1.png", "test/a/1.png")
    with pytest.raises(UserError, match=f"Remove data.{split}_fraction"):
        load(**{split: 0.5})
