"""Data sets on disk, and their download from a server on the loopback address."""

import gzip
import hashlib
import io
import pickle
import struct
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from sklearn.datasets import load_digits

from lockstep.core.errors import UserError
from lockstep.data import offline, published
from lockstep.data.dataset import Split, hold_out

PIXELS = np.random.default_rng(0).integers(256, size=(6, 28, 28), dtype=np.uint8)
LABELS = np.arange(6, dtype=np.uint8)


def idx(array):
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


IDX = {
    f"{split}-{kind}-ubyte": idx(array[:count])
    for split, count in (("train", 6), ("t10k", 4))
    for kind, array in (("images-idx3", PIXELS), ("labels-idx1", LABELS))
}
GZIPPED = {f"{name}.gz": gzip.compress(content) for name, content in IDX.items()}


def md5(content):
    return hashlib.md5(content).hexdigest()


def place(folder, files):
    folder.mkdir(parents=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)


def assert_is_the_sample(data):
    assert torch.equal(data.train.inputs, torch.from_numpy(PIXELS)[:, None])
    assert data.test.labels.tolist() == [0, 1, 2, 3]


@pytest.fixture
def server(monkeypatch):
    """Stands where torchvision looks for MNIST. `spoil` changes what it sends."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            content = GZIPPED[self.path[1:]]
            if not self.headers.get("Method"):  # torchvision's probe for redirects
                served.requests.append(self.path)
                content = served.spoil(self.path, content)
                time.sleep(0.1)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.requests, served.spoil = [], lambda _, content: content
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(torchvision.datasets.MNIST, "mirrors", [f"http://127.0.0.1:{served.server_port}/"])
        monkeypatch.setattr(torchvision.datasets.MNIST, "resources", [(n, md5(c)) for n, c in GZIPPED.items()])
        threading.Thread(target=served.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        yield served
        served.shutdown()


@pytest.mark.parametrize("files", [IDX, GZIPPED, {f"{n}.gz": c for n, c in IDX.items()}], ids=["raw", "gz", "misnamed"])
@pytest.mark.parametrize(("load", "name"), [(published.mnist, "MNIST"), (published.fashion_mnist, "FashionMNIST")])
def test_idx_files_are_read_where_they_lie(tmp_path, files, load, name):
    place(tmp_path / name / "raw", files)
    assert_is_the_sample(load(tmp_path, download=False))


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"<html>404</html>",
        IDX["train-images-idx3-ubyte"][:-1],
        GZIPPED["train-images-idx3-ubyte.gz"][:99],
        idx(PIXELS[:5]),
    ],
    ids=range(5),
)
def test_a_damaged_idx_file_is_named(tmp_path, content):
    place(tmp_path / "MNIST/raw", IDX | {"train-images-idx3-ubyte": content})
    with pytest.raises(UserError, match=r"train-images-idx3-ubyte.*Replace"):
        published.mnist(tmp_path, download=False)


def test_four_jobs_on_an_empty_cache_download_once(tmp_path, server):
    with ThreadPoolExecutor(4) as pool:
        for data in pool.map(lambda _: published.mnist(tmp_path, download=True), range(4)):
            assert_is_the_sample(data)
    assert len(server.requests) == 4


@pytest.mark.parametrize("spoil", [lambda c: c[:10], lambda _: b"<html>Sign in</html>"], ids=["cut-off", "html"])
def test_a_broken_download_leaves_nothing_cached(tmp_path, server, spoil):
    server.spoil = lambda path, content: spoil(content) if "t10k-labels" in path else content
    with pytest.raises(UserError, match=r"(?s)download failed.*MNIST/raw/.*data=digits needs no download"):
        published.mnist(tmp_path, download=True)
    assert [path for path in tmp_path.rglob("*") if path.suffix != ".lock"] == []
    server.spoil = lambda _, content: content
    assert_is_the_sample(published.mnist(tmp_path, download=True))


def test_a_silent_server_is_given_up_on(tmp_path, server, monkeypatch):
    monkeypatch.setattr("lockstep.data.published._TIMEOUT_SECONDS", 0.02)
    with pytest.raises(UserError, match="timed out"):
        published.mnist(tmp_path, download=True)


def test_nothing_is_fetched_when_that_is_forbidden(tmp_path, server):
    with pytest.raises(UserError, match=r"data\.download is false"):
        published.mnist(tmp_path, download=False)
    assert server.requests == []


@pytest.mark.parametrize("classes", [10, 100])
def test_torchvisions_cifar_archive_is_unpacked_and_read(tmp_path, monkeypatch, classes):
    dataset = getattr(torchvision.datasets, f"CIFAR{classes}")
    pixels = np.random.default_rng(0).integers(256, size=(2, 3072), dtype=np.uint8)
    batch = pickle.dumps({"data": pixels, "labels" if classes == 10 else "fine_labels": [3, 1]})
    meta = pickle.dumps({dataset.meta["key"]: [f"c{n}" for n in range(classes)]})
    files = {name: batch for name, _ in dataset.train_list + dataset.test_list} | {dataset.meta["filename"]: meta}
    with tarfile.open(tmp_path / dataset.filename, "w:gz") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(f"{dataset.base_folder}/{name}")
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    with pytest.raises(UserError, match="fails its MD5 check"):
        published.cifar(classes, tmp_path, download=False)
    for key in ("train_list", "test_list"):
        monkeypatch.setattr(dataset, key, [[name, md5(batch)] for name, _ in getattr(dataset, key)])
    monkeypatch.setattr(dataset, "meta", dataset.meta | {"md5": md5(meta)})
    monkeypatch.setattr(dataset, "tgz_md5", md5((tmp_path / dataset.filename).read_bytes()))
    data = published.cifar(classes, tmp_path, download=False)
    assert torch.equal(data.test.inputs, torch.from_numpy(pixels).view(2, 3, 32, 32))
    assert (data.test.labels.tolist(), data.classes[3]) == ([3, 1], "c3")
    assert data.prepare(torch.tensor([0, 255], dtype=torch.uint8)).tolist() == [-1, 1]


def test_cifar_as_folders_of_images_keeps_its_own_normalisation(tmp_path):
    for split in ("train", "test"):
        for n in range(10):
            (folder := tmp_path / "cifar10" / split / f"class{n}").mkdir(parents=True)
            Image.new("RGB", (32, 32), (n, 0, 255)).save(folder / "a.png")
    data = published.cifar(10, tmp_path, download=False)
    assert data.test.inputs[:, 0, 0, 0].tolist() == data.test.labels.tolist() == list(range(10))
    assert data.prepare(data.train.inputs)[0, 1:, 0, 0].tolist() == [-1, 1]
    (tmp_path / "cifar10/test").rename(tmp_path / "cifar10/val")
    with pytest.raises(UserError, match="should have train/ and test/ alone, with 10 classes"):
        published.cifar(10, tmp_path, download=False)


def test_the_digits_are_those_that_scikit_learn_loads():
    loaded = load_digits()
    whole = Split(torch.tensor(loaded.images, dtype=torch.uint8)[:, None], torch.tensor(loaded.target).long())
    data = offline.digits(0)
    for ours, theirs in zip((data.train, data.test), hold_out(whole, 0.2, 0), strict=True):
        rows = torch.arange(theirs.size)
        torch.testing.assert_close(ours.take(rows), theirs.take(rows), rtol=0, atol=0)
