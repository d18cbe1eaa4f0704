"""A stack's own convolutions, pooling and attention, against a loop over the members with torch's."""

from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lockstep.engines.stack.kernels import StackKernels
from lockstep.engines.stack.vmapping import over_members
from tests.support import TINY_DATA, distance, training, updates

MEMBERS = 3
FUSED = "_scaled_dot_product_flash_attention_for_cpu"


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    for name in ("attention._FEWEST_KEYS", "attention._FEWEST_WEIGHTS", "channels_last._FEWEST_VALUES"):
        monkeypatch.setattr(f"lockstep.engines.stack.{name}", 1)
    monkeypatch.setattr("lockstep.training.engine_choice.FEWEST_BYTES", 0)


@pytest.fixture(params=["grouped", "loop"])
def loops(request, monkeypatch):
    if request.param == "loop":
        monkeypatch.setattr("lockstep.engines.stack.channels_last._LOOP_FROM", 0)
    return request.param == "loop"


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self.channels_last = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        self.counts[name] += 1
        if name in ("convolution", "max_pool2d_with_indices"):
            self.channels_last.append(args[0].stride(1) == 1)
        return func(*args, **(kwargs or {}))


def assert_equals_a_loop(function, *shapes, shared=(), constants=(), dtype=torch.float64, tolerance=1e-12):
    """The output, and its gradient by a random tensor of each shape. Gives the operations that ran below vmap."""
    tensors = [torch.randn(shape if k in shared else (MEMBERS, *shape), dtype=dtype) for k, shape in enumerate(shapes)]
    in_dims = (tuple(None if k in shared else 0 for k in range(len(shapes))), 0)

    def loss(tensors, constants):
        with StackKernels():
            output = function(*tensors, *constants)
        return output.sin().sum(), output

    with Calls() as calls:
        grads, outputs = over_members(torch.func.grad(loss, has_aux=True), in_dims=in_dims)(tuple(tensors), constants)
    for member in range(MEMBERS):
        own = [(tensor if k in shared else tensor[member]).clone().requires_grad_() for k, tensor in enumerate(tensors)]
        output = function(*own, *(constant[member] for constant in constants))
        expected = [output, *torch.autograd.grad(output.sin().sum(), own)]
        for ours, theirs in zip([outputs, *grads], expected, strict=True):
            assert ours[member].shape == theirs.shape
            assert distance(ours[member], theirs) < tolerance
    return calls


@pytest.mark.parametrize("axes", [1, 2])
@pytest.mark.parametrize("shared", [(), (0,), (1,)], ids=["own", "shared_input", "shared_weight"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bias": False, "padding": "valid"},
        {"groups": 2, "stride": 2, "padding": 1},
        {"groups": 4, "dilation": 2, "padding": "same"},
        {"in_channels": 1, "padding": 2, "padding_mode": "reflect"},
        {"out_channels": 1, "padding": 1, "padding_mode": "circular"},
        {"kernel_size": 1, "stride": 3, "padding": 1, "padding_mode": "replicate"},
    ],
    ids=str,
)
def test_convolutions(axes, shared, options, loops):
    layer = getattr(nn, f"Conv{axes}d")(**{"in_channels": 4, "out_channels": 8, "kernel_size": 3, **options})

    def convolve(images, weight, bias=None):
        return layer._conv_forward(images, weight, bias)

    shapes = [(2, layer.in_channels, *(9, 7)[:axes]), *(weight.shape for weight in layer.parameters())]
    calls = assert_equals_a_loop(convolve, *shapes, shared=shared, dtype=torch.float32, tolerance=1e-5)
    assert calls.channels_last == [True] * (MEMBERS if loops else 1)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("options", "shapes"),
    [
        ({"stride": (2, 1), "padding": (0, 2), "dilation": (1, 2)}, [(2, 3, 9, 7), (4, 3, 2, 3)]),
        ({"padding": "same"}, [(2, 3, 9, 7), (4, 3, 2, 3)]),  # more on one side
        ({}, [(3, 9, 7), (4, 3, 3, 3)]),  # no batch
        ({}, [(1, 1, 3, 3), (1, 1, 3, 3)]),  # axes of one value leave the layout open
    ],
)
def test_uneven_convolutions(options, shapes, loops):
    assert_equals_a_loop(partial(F.conv2d, **options), *shapes)


@pytest.mark.parametrize(
    "options",
    [{"kernel_size": 2}, {"kernel_size": (3, 2), "stride": 2, "padding": 1, "dilation": 2, "ceil_mode": True}],
)
def test_pooling_after_a_convolution(options, loops):
    """ReLU makes ties, of which the same value must get the gradient."""

    def stage(images, weight, offset):
        return F.max_pool2d(F.conv2d(images, weight).relu() + offset, **options)

    assert all(assert_equals_a_loop(stage, (2, 3, 11, 9), (4, 3, 3, 3), (4, 9, 7)).channels_last)
    assert assert_equals_a_loop(partial(F.max_pool2d, **options), (2, 3, 8, 9)).channels_last == [True]


QKV = [(2, 4, 5, 8), (2, 4, 6, 8), (2, 4, 6, 8)]


@pytest.mark.parametrize(
    ("options", "shapes", "shared", "fused"),
    [
        ({}, QKV, (), True),
        ({}, QKV, (0,), True),
        ({}, QKV, (1, 2), True),
        ({"is_causal": True, "scale": 0.7}, QKV, (), True),
        ({"enable_gqa": True}, [(2, 4, 5, 8), (2, 2, 6, 8), (2, 2, 6, 8)], (), True),
        ({"attn_mask": torch.ones(5, 6).tril().bool()}, QKV, (), True),
        ({}, [*QKV, (4, 5, 6)], (), False),  # a learned bias
        ({}, [*QKV[:2], (2, 4, 6, 3)], (), False),
        ({}, [(2, 4, 5, 8), (1, 4, 6, 8), (1, 4, 6, 8)], (), False),
        ({}, [shape[1:] for shape in QKV], (), False),
    ],
)
def test_attention(options, shapes, shared, fused):
    calls = assert_equals_a_loop(partial(F.scaled_dot_product_attention, **options), *shapes, shared=shared)
    assert (calls.counts[FUSED], calls.counts[f"{FUSED}_backward"]) == (fused, fused)


@pytest.mark.parametrize("options", [{}, {"scale": 0.7}, {"is_causal": True}, {"attn_mask": torch.eye(5, 6) == 0}])
@pytest.mark.parametrize("shared", [(), (1, 2)])
def test_attention_over_few_keys_in_a_large_batch(options, shared):
    shapes = [(16, *shape[1:]) for shape in QKV]
    calls = assert_equals_a_loop(partial(F.scaled_dot_product_attention, **options), *shapes, shared=shared)
    assert calls.counts["_softmax"] == (options.keys() <= {"scale"})


@pytest.mark.parametrize("shape", [(5, 6), (4, 5, 6), (2, 1, 1, 6), (2, 4, 5, 6), (2, 1, 5, 1)])
@pytest.mark.parametrize("added", [False, True])
def test_attention_with_a_mask_for_each_member(shape, added):
    """The last shape hides whole rows. The features of q, k and v lie apart in memory."""
    masks = torch.randn(MEMBERS, *shape, dtype=torch.float64)

    def attend(query, key, value, mask):
        return F.scaled_dot_product_attention(query.mT, key.mT, value.mT, mask)

    shapes = [(2, 4, 8, tokens) for tokens in (5, 6, 6)]
    assert assert_equals_a_loop(attend, *shapes, constants=(masks if added else masks > -0.5,)).counts[FUSED] == 1


class Hybrid(nn.Module):
    def __init__(self, input_shape, num_classes, dropout=0.0, attention_dropout=0.0):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(input_shape[0], 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.GELU(), nn.MaxPool2d(2)
        )
        self.mix = nn.Conv1d(16, 16, 3, padding=1)
        self.dropout = nn.Dropout(dropout)
        self.attention = nn.MultiheadAttention(16, 2, attention_dropout, batch_first=True)
        self.head = nn.Linear(16, num_classes)

    def forward(self, images):
        tokens = self.dropout(self.mix(self.dropout(self.stem(images)).flatten(2))).mT
        return self.head(self.attention(tokens, tokens, tokens, need_weights=False)[0].mean(1))


@pytest.mark.parametrize(
    ("overrides", "tolerance"),
    [
        ("", 1e-4),
        ("+model.dropout=0.3", 1e-4),
        ("+model.attention_dropout=0.3", 1e-4),
        ("precision=bf16", 2e-2),  # a sum in another order may round to the next of 8 bits
        ("precision=fp16_o2", 5e-3),
        ("precision=fp8_current precision.convolutions=true", 5e-2),
        pytest.param("train.compile=true", 1e-4, marks=pytest.mark.slow),
    ],
)
def test_a_member_trains_as_it_does_alone(overrides, tolerance):
    job = f"{TINY_DATA} model=custom model._target_={__name__}.Hybrid optimizer.lr=0.05 {overrides}"
    stack = training(f"{job} ensemble.size=2")
    assert stack.execution.in_turn is None
    alone = updates(training(f"{job} ensemble.size=2 ensemble.member=1 train.compile=false"), 2)
    assert distance({name: rows[1:] for name, rows in updates(stack, 2).items()}, alone) < tolerance
    if not stack.execution.compiled:
        with Calls() as calls:
            stack.engine.step(stack.loader.batch(3), 3)
        assert calls.counts[FUSED] == ("attention_dropout" not in overrides)
        assert all(calls.channels_last) == ("dropout" not in overrides)


class ChannelsLast(Hybrid):
    def __init__(self, input_shape, num_classes, dropout):
        super().__init__(input_shape, num_classes, dropout)
        self.to(memory_format=torch.channels_last)


def test_a_model_whose_dropout_masks_a_stack_would_lay_out_otherwise_takes_turns():
    job = f"{TINY_DATA} model=custom model._target_={__name__}.ChannelsLast +model.dropout=0.3 ensemble.size=2"
    assert "other noise" in training(job).execution.in_turn
