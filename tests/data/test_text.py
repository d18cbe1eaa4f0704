"""Texts, token ids and a user's sequences, as windows with their next tokens."""

import hashlib
import os
import threading
import tracemalloc
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch

from lockstep.core.errors import UserError
from lockstep.core.randomness import permuted
from lockstep.core.world import ALONE, World
from lockstep.data import published
from lockstep.data import text as text_files
from lockstep.data.augment import Augmentation
from lockstep.data.loader import BatchLoader, Sampler, Stream
from lockstep.data.vocabulary import Vocabulary
from tests import texts
from tests.texts import CHARACTERS, CONTEXT, TEXT, Padded, corpus, own, read, whole, write

IDS = [CHARACTERS.index(character) for character in TEXT]


def predicted(*splits):
    return [token for split in splits for token in whole(split)[1].flatten().tolist() if token != -100]


def loader(data, seeds=(0,), batch_size=7, world=ALONE):
    streams = [Stream(seed) for seed in seeds]
    return BatchLoader(data, streams, Sampler(data.train.size), batch_size, Augmentation(), world=world)


@pytest.mark.parametrize("context", [1, 5, CONTEXT, 400])
def test_every_token_but_the_first_is_predicted_once_from_those_before_it(context):
    data = corpus(context=context, val_fraction=0.2)
    assert predicted(data.train, data.val, data.test) == IDS[1:]
    assert len(predicted(data.test)) == len(IDS) - int(0.9 * len(IDS))
    pairs = map(whole, (data.train, data.val, data.test))
    assert [token for ids, labels in pairs for token in ids[labels != -100].tolist()] == IDS[:-1]
    assert data.vocabulary.decode(IDS) == TEXT


def test_a_second_text_is_the_test_split_and_brings_its_characters():
    data = read(write(), write("Zoë speaks", "other.txt"))
    assert data.vocabulary.decode(predicted(data.train)) == TEXT[1:]
    assert data.vocabulary.decode(predicted(data.test)) == "oë speaks"


def test_a_budget_takes_whole_windows_from_all_over_the_training_text():
    inputs, labels = whole(corpus(train_tokens=10 * CONTEXT).train)
    starts = [TEXT.rindex("".join(CHARACTERS[i] for i in row), 0, int(0.9 * len(TEXT))) for row in inputs.tolist()]
    assert labels.shape == (10, CONTEXT)
    assert torch.equal(inputs[:, 1:], labels[:, :-1])
    assert starts[-1] > 0.75 * len(TEXT)


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_an_order_that_is_never_held_is_a_permutation(size):
    orders = permuted(np.arange(size), size, np.array([[0], [1]]), 3)
    assert (np.sort(orders) == np.arange(size)).all()
    if size == 1000:
        assert np.abs(np.corrcoef([*orders, np.arange(size), np.roll(orders[0], 1)]) - np.eye(4)).max() < 0.1


def test_an_epoch_has_every_window_and_depends_on_neither_ranks_nor_batches_nor_other_members():
    def epoch(loaders, number=0, member=0):
        steps = range(number * loaders[0].steps_per_epoch + 1, (number + 1) * loaders[0].steps_per_epoch + 1)
        batches = [each.batch(step) for step in steps for each in loaders]
        return torch.cat([batch.targets[member] for batch in batches if batch.shard.own]).tolist()

    data = corpus()
    alone = epoch([loader(data)])
    assert sorted(alone) == sorted(whole(data.train)[1].tolist())
    assert alone == epoch([loader(data, world=World(rank, 3)) for rank in range(3)])
    assert alone == epoch([loader(data, seeds=(5, 0), batch_size=20)], member=1)
    assert alone != epoch([loader(data)], 1)


def test_memory_does_not_grow_with_the_text():
    size = 2**24
    path = write("to be or not\n" * (size // 13))
    tracemalloc.start()
    loader(read(path, context=2)).batch(1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size / 2


def test_a_text_is_encoded_once_and_again_when_it_changes(monkeypatch):
    path = write()
    first = read(path).info()
    with monkeypatch.context() as patch:
        patch.setattr(text_files, "pieces", None)
        assert read(path).info() == first
    stamp = path.stat()
    write(TEXT[::-1])
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns + 1))
    assert read(path).info()["fingerprint"] != first["fingerprint"]
    assert len(list(Path("root/decoded").glob("*-*"))) == 2


def test_windows_line_ends_a_byte_order_mark_and_a_folder_give_the_same_text():
    write(TEXT[:100], "folder/a.txt"), write(TEXT[100:], "folder/b/c.md"), write("\0", "folder/.git/index")
    windows = write("\ufeff" + TEXT.replace("\n", "\r\n"), "windows.txt")
    assert read(windows).info() == read("folder").info() == corpus().info()


@pytest.mark.parametrize("kind", ["bytes", "metaspace"])
def test_a_text_in_pieces_gets_the_tokens_of_the_whole_text(kind, monkeypatch):
    monkeypatch.setattr(text_files, "PIECE", 61)
    (tokenizer := texts.tokenizer(kind)).save_pretrained("tokenizer")
    write(TEXT, "folder/a.txt"), write("the queen", "folder/b.txt")
    data = read("folder", vocabulary=Vocabulary.of_tokenizer("tokenizer"))
    expected = [*tokenizer.encode(TEXT), tokenizer.eos_token_id, *tokenizer.encode("the queen")]
    assert predicted(data.train, data.test) == expected[1:]


@pytest.mark.parametrize(
    ("name", "dtype"), [("ids.bin", "uint16"), ("ids.bin", "uint32"), ("ids.npy", ">i8"), ("ids.npy", "uint16")]
)
def test_ids_are_taken_as_they_are(name, dtype):
    ids = np.array(IDS) * 2000 + 1
    (ids.astype(dtype).tofile if name.endswith("bin") else partial(np.save, arr=ids.astype(dtype)))(name)
    data = read(name, dtype=dtype)
    assert predicted(data.train, data.test) == ids[1:].tolist()
    assert data.vocabulary.size == data.largest_id + 1 == ids.max() + 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "a.txt is empty"),
        ("a.txt", b"\xef\xbb\xbf", "a.txt is empty"),
        ("a.txt", b"too short", "9 tokens, of which 8 .* lower data.context"),
        ("a.txt", "café au lait".encode("latin-1"), "a.txt is not UTF-8"),
        ("a.txt", "no mark of byte order".encode("utf-16-le"), "a.txt is not UTF-8"),
        ("a.bin", b"odd", "not a whole array of ids"),
        ("a.bin", np.array(IDS, "<u4").tobytes(), "every second id .* data.dtype"),
        ("a.npy", b"not an array", "numpy.save"),
        ("a.npy", np.zeros(99), r"float64 \[99\]"),
        ("a.npy", np.zeros((9, 9), int), r"int64 \[9, 9\]"),
        ("a.npy", np.arange(-100, 99), "the id -100"),
    ],
    ids=range(11),
)
def test_a_file_that_is_no_text_to_train_on_is_named(name, content, message):
    Path(name).write_bytes(content) if isinstance(content, bytes) else np.save(name, content)
    with pytest.raises(UserError, match=message):
        read(name)


def test_an_id_beyond_the_vocabulary_and_a_folder_of_both_kinds_are_refused():
    np.save("ids.npy", np.arange(100))
    with pytest.raises(UserError, match="the id 99, and the vocabulary is 3 characters"):
        read("ids.npy", vocabulary=Vocabulary(3, "abc"))
    with pytest.raises(UserError, match=r"ids.npy holds token ids, and text.txt does not"):
        read("ids.npy", write())


def test_shakespeare_is_downloaded_and_kept_only_if_it_is_whole(monkeypatch, caplog):
    root = Path("root")
    with pytest.raises(UserError, match=r"(?s)data.download is false.*tinyshakespeare.txt"):
        published.shakespeare(root, download=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(published, "PLAYS_URL", f"http://127.0.0.1:{server.server_port}/text.txt")
        monkeypatch.setattr(published, "PLAYS_MD5", hashlib.md5(TEXT.encode()).hexdigest())
        write(TEXT[:-1])
        with pytest.raises(UserError, match="download failed"):
            published.shakespeare(root, download=True)
        assert published.locations(root)["shakespeare"] is None
        write()
        assert published.shakespeare(root, download=True).read_bytes() == TEXT.encode()
        server.shutdown()
    assert "not the usual text" not in caplog.text
    published.shakespeare(write("another", "root/tinyshakespeare.txt").parent, download=False)
    assert "not the usual text" in caplog.text


def test_pairs_and_dicts_shifted_or_not_all_predict_the_next_token():
    pairs = list(map(Padded("pair").__getitem__, range(30)))
    expected = [token for _, labels in pairs for token in labels.tolist() if token != -100]
    shifted = [{"input_ids": ids, "labels": labels} for ids, labels in pairs]
    padded_inputs = [(ids.where(labels != -100, -100), labels) for ids, labels in pairs]
    narrow = [(ids.byte(), labels.short()) for ids, labels in pairs]
    for dataset in (pairs, Padded(), shifted, padded_inputs, narrow):
        data = own(dataset)
        inputs, labels = whole(data.train)
        ids = data.prepare(inputs)["input_ids"] if isinstance(inputs, dict) else data.prepare(inputs)
        assert (data.task, ids.dtype, int(ids.min())) == ("language", torch.int64, 0)
        assert predicted(data.train) == expected
        assert ids[labels != -100].tolist() == [token for x, y in pairs for token in x[y != -100].tolist()]


def test_labels_that_may_be_tags_are_shifted_only_on_request():
    tagged = [{"input_ids": torch.arange(4), "labels": torch.tensor([1, 0, 0, 1])}] * 2
    assert own(tagged).task == own(Padded("pair"), has_loss=True).task == "custom"
    assert own(tagged, task="language").train.labels[0].tolist() == [0, 0, 1, -100]


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (([1, 2, 3], [1, 2, 3]), "learn to copy"),
        (([1, 2, 3], [2, 3, -1]), "the id -1"),
        (([-100, 2, 3], [2, 3, 4]), "the id -100"),
        ({"input_ids": [1, 2], "labels": [1, -100]}, "No label of the train set counts"),
        (([1, 2, 3], [2, 3]), "one length"),
    ],
)
def test_sequences_that_cannot_be_meant_are_refused(sample, message):
    with pytest.raises(UserError, match=message):
        own([sample] * 2, task="language")
