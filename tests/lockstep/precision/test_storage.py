"""MS-AMP's levels: what is stored, in how many bytes, and the arithmetic on it."""

import gc
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch

from lockstep.data.offline import synthetic
from lockstep.models import mlp
from lockstep.precision.storage import FP8, pack, unpack
from tests.library import ADAMW, MLP, SGD, precision, trained
from tests.support import advance, distance, updates

E4M3, FP16 = ml_dtypes.float8_e4m3fn, np.float16


def one_wide_layer(level):
    model, data = partial(mlp.MLP, (1, 32, 32), 1024, hidden=[]), synthetic(0, 2, 1, (1, 32, 32), 1024)
    return trained(model, ADAMW, data=data, precision=precision("fp8", level=level))


def scaled(values, dtype):
    """MS-AMP's rounding: a power-of-two scale from the tensor's own amax."""
    if dtype is None:
        return values
    scale = 2.0 ** np.floor(np.log2(float(ml_dtypes.finfo(dtype).max) / np.abs(values).max()))
    return (values * scale).astype(dtype).astype(np.float64) / scale


@pytest.mark.parametrize(("dtype", "oracle"), [(FP8, E4M3), (torch.float16, FP16)])
def test_packing(dtype, oracle):
    for size in (1e-30, 1e-3, 1.0, 1e20):
        values = size * torch.randn(1000)
        np.testing.assert_array_equal(unpack(pack(values, dtype)), scaled(values.double().numpy(), oracle))
    assert unpack(pack(torch.zeros(3), dtype)).tolist() == [0, 0, 0]
    assert unpack(pack(torch.tensor([1.0, torch.inf]), dtype)).isnan().all()


def bytes_alive():
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
    tensors += [t.grad for t in tensors if t.is_leaf and t.grad is not None]  # which Python may not have seen yet
    real = (t for t in tensors if not torch._C._functorch.is_functorch_wrapped_tensor(t) and t.layout == torch.strided)
    storages = {t.untyped_storage() for t in real if t.is_cpu}  # not by address: what compiling leaves has none
    return sum(storage.nbytes() for storage in storages)


@pytest.mark.parametrize(
    ("level", "least", "most"), [(None, 16, 16.1), ("O1", 11, 11.1), ("O2", 6, 6.1), ("O3", 7, 7.1)]
)
def test_bytes_a_parameter_between_backward_and_update(level, least, most, monkeypatch):
    """Counts every tensor in the process, so that a hidden fp32 copy would show."""
    before = bytes_alive()
    built = one_wide_layer(level)
    assert built.engine.weights()["head.weight"].shape == (1, 1024, 1024)
    advance(built, 1)
    measured, real = [], built.engine._update
    monkeypatch.setattr(built.engine, "_update", lambda *args: measured.append(bytes_alive()) or real(*args))
    advance(built, 1, first=2)
    assert least <= (measured[-1] - before) / 1024**2 <= most


def test_the_backward_pass_keeps_no_wide_copy_of_a_weight():
    built, saved = one_wide_layer("O3"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        built.engine.step(built.loader.batch(1), 1)
    assert max(t.untyped_storage().nbytes() for t in saved) == 1024**2


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_steps_equal_a_numpy_statement_of_the_level(level):
    # A tenth of an FP8 value is often a tie in decimal, which fp32 and fp64 would break differently.
    adamw = partial(ADAMW, lr=0.01, weight_decay=0.1, betas=(0.875, 0.999))
    built = trained(partial(MLP, hidden=[]), adamw, precision=precision("fp8_current", level=level))
    mean_type, square_type = (None, None) if level == "O1" else (E4M3, FP16)
    first = {key: built.engine.weights()[f"head.{key}"][0].double().numpy() for key in ("weight", "bias")}
    w, m, v = dict(first), dict.fromkeys(first, 0), dict.fromkeys(first, 0)

    def current(values, dtype=E4M3):
        scale = np.float32(ml_dtypes.finfo(dtype).max) / np.float32(np.abs(values).max())
        return (values.astype(np.float32) * scale).astype(dtype).astype(np.float64) / scale

    for t in range(1, 4):
        inputs, labels = built.loader.batch(t).member(0)
        x, targets = current(inputs.flatten(1).double().numpy()), np.eye(4)[labels.numpy()]
        logits = x @ (scaled(w["weight"], E4M3) if level == "O3" else current(w["weight"])).T + w["bias"]
        g = (np.exp(logits) / np.exp(logits).sum(1, keepdims=True) - targets) / len(x)
        for key, grad in {"weight": scaled(current(g, ml_dtypes.float8_e5m2).T @ x, E4M3), "bias": g.sum(0)}.items():
            mean, square = 0.875 * m[key] + 0.125 * grad, 0.999 * v[key] + 0.001 * grad**2
            direction = mean / (1 - 0.875**t) / (np.sqrt(square / (1 - 0.999**t)) + 1e-8) + 0.1 * w[key]
            w[key] = scaled(w[key] - 0.01 * direction, FP16 if key == "weight" else None)
            m[key], v[key] = scaled(mean, mean_type), scaled(square, square_type)
    advance(built, 3)
    for key in first:
        ours = built.engine.weights()[f"head.{key}"][0].double().numpy()
        # One master weight in 512 that rounds the other way gives 1e-4; a level's own rounding gives 1e-2.
        assert np.linalg.norm(ours - w[key]) < 5e-4 * np.linalg.norm(w[key] - first[key])


def test_packed_gradients_accumulate():
    build = partial(trained, MLP, partial(SGD, lr=1), precision=precision("fp8_current", level="O1"))
    assert distance(updates(build(accumulate=4), 1), updates(build(), 1)) < 0.15
