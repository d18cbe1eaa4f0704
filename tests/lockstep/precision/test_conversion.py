"""What `quantize` converts in other people's models, and that all else about a layer survives."""

import copy
import inspect
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from lockstep import quantize
from lockstep.precision import Cast, Format, Recipe, health, load_state_dict, state_dict, unquantize
from lockstep.precision.recipes import RECIPES
from tests.lockstep.precision.layer import SUMMATION, through
from tests.support import distance

FINE = Recipe.of(Cast(Format(5, 10)))  # so close to fp32 that any other change to a layer would show


def encoder():
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)
    padding = torch.arange(6) > torch.tensor([[5], [3]])
    return nn.TransformerEncoder(layer, 2), lambda model: model(noise(2, 6, 32), src_key_padding_mask=padding)[:, :3]


def causal(family, **sizes):
    import transformers

    config = transformers.AutoConfig.for_model(family, vocab_size=50, bos_token_id=0, eos_token_id=0, **sizes)
    ids = torch.arange(16).view(2, 8)
    return transformers.AutoModelForCausalLM.from_config(config), lambda model: model(ids).logits


def from_timm(name, **options):
    import timm

    return timm.create_model(name, num_classes=10, **options), lambda model: model(noise(2, 3, 32, 32))


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


SMALL_VIT = {"img_size": 32, "patch_size": 4, "embed_dim": 48, "depth": 2, "num_heads": 2}
MODELS = {
    "TransformerEncoder": encoder,
    "GPT-2": partial(causal, "gpt2", n_embd=32, n_layer=2, n_head=2, n_positions=8),
    "Llama": partial(causal, "llama", hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2),
    "ViT": partial(from_timm, "vit_tiny_patch16_224", **SMALL_VIT),
    "BEiT, which reads its qkv's weight": partial(from_timm, "beit_base_patch16_224", **SMALL_VIT),
    "ResNet-18": partial(from_timm, "resnet18"),
}


@pytest.mark.parametrize("name", MODELS)
def test_real_models_are_covered_and_their_outputs_move_in_training_and_in_evaluation(name):
    model, call = MODELS[name]()
    plain = copy.deepcopy(model)
    quantize(model, "mxfp8")
    for training in (False, True):
        outputs = []
        for each in (plain, model):
            torch.manual_seed(0)
            with torch.set_grad_enabled(training):
                outputs.append(call(each.train(training)))
        assert 1e-3 < distance(outputs[1], outputs[0]) < (1 if name == "ResNet-18" else 0.1)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode(), health(model.train(mode is torch.enable_grad)) as found:
            call(model)
        assert found.coverage > 0.9
        assert set(found.left) <= {"patch_embed.proj"}


def test_coverage_equals_a_count_by_torchs_flop_counter_and_names_what_is_left():
    model, call = from_timm("resnet18")
    with FlopCounterMode(display=False) as counter:
        call(model)
    flops = {name.partition(".")[2]: sum(counts.values()) for name, counts in counter.get_flop_counts().items()}
    with pytest.warns(UserWarning, match="stay unquantised, such as layer4"):
        quantize(model, "fp8_current", convolutions=False)
    with health(model) as found:
        call(model)
    total = counter.get_total_flops()
    assert found.coverage == pytest.approx(flops["fc"] / total)
    assert found.left == pytest.approx({name: flops[name] / total for name in found.left})
    assert (len(found.left), next(iter(found.left))) == (20, "conv1")


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.head = kind(8, 16, batch_first=True), nn.Linear(16, 8)

    def forward(self, x):
        states = self.rnn(x)[0]
        return self.head((states @ states.mT).softmax(-1) @ states)  # two matmuls without a weight


@pytest.mark.parametrize(("kind", "gates"), [(nn.LSTM, 4), (nn.GRU, 3)])
def test_coverage_counts_recurrent_weights_and_no_matmul_of_activations(kind, gates):
    with warnings.catch_warnings(action="ignore"):
        model = quantize(Recurrent(kind), "mxfp8")
    with health(model) as found:
        model(noise(2, 5, 8))
    assert found.coverage == pytest.approx(16 * 8 / (16 * 8 + gates * 16 * (8 + 16)))


class Hidden(nn.Module):
    """Three ways for a weight's matmul to stay out of sight."""

    def __init__(self):
        super().__init__()
        self.norm, self.excluded, self.converted = nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.experts = nn.Parameter(torch.randn(3, 3, 8, 8))
        self.table = nn.Embedding(8, 8)

    def forward(self, batch):
        x = self.converted(self.excluded(self.norm(batch.x)))
        return torch.bmm(self.experts.flatten(0, 1)[x.argmax(-1)], x[..., None])[..., 0]

    def logits(self, batch):
        return F.linear(self(batch), self.table.weight)


def test_coverage_sees_objects_as_batches_unconverted_experts_and_other_methods_than_forward():
    with pytest.warns(UserWarning, match="such as experts"):
        model = quantize(Hidden(), "mxfp8", exclude=["excluded"])
    with health(model) as found:
        model.logits(SimpleNamespace(x=noise(5, 8))).sum().backward()
        torch.optim.SGD(model.parameters()).step()
    assert (found.coverage, found.left) == (0.25, dict.fromkeys(["excluded", "experts", "table"], 0.25))


def test_a_part_of_torchs_transformer_layer_is_not_bypassed_in_evaluation():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    with torch.no_grad():
        exact = layer(noise(2, 4, 16))
        quantize(layer.linear1, "nvfp4")
        assert distance(layer(noise(2, 4, 16)), exact) > 1e-3


class OwnWeight(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.kernel, self.use = nn.Parameter(torch.randn(16, 16) / 4), use
        self.register_buffer("mask", torch.rand(16, 16) > 0.3)

    def forward(self, x):
        if self.use == "masked":
            return F.linear(x, weight=self.kernel * self.mask).relu_()
        if self.use == "in parts":
            return F.linear(x, self.kernel.split(8)[0]) + x @ self.kernel[8:].T
        if self.use == "on the left":
            return (self.kernel @ x.mT).mT
        return x @ self.kernel.T if self.use == "transposed" else self.project(x)

    def project(self, x):
        return torch.matmul(x, self.kernel.to(x.dtype))


class Adapted(nn.Linear):
    def __init__(self):
        super().__init__(16, 16)
        self.down, self.up = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x, gain=2.0):
        return super().forward(x) * gain + self.up(self.down(x))


class CrossAttention(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 2, **options)

    def forward(self, x):
        memory = x.flip(0)[..., : self.attention.kdim]
        return self.attention(x, memory, memory)[0]


def project(x, weight):
    return F.linear(x, weight)


class Projection(nn.Module):
    def __init__(self):
        super().__init__()
        self.own = nn.Linear(16, 16)

    def forward(self, x, weight):
        return self.own(x) + x @ weight.T


class Elsewhere(nn.Module):
    """No `forward` here names a matmul beside the weight that goes into it."""

    def __init__(self, use):
        super().__init__()
        self.use = use
        self.positions = nn.Parameter(torch.randn(4, 16))
        if use == "a helper function":
            self.kernel = nn.Parameter(torch.randn(16, 16) / 4)
        elif use == "a list of parameters":
            self.kernels = nn.ParameterList([torch.randn(16, 16) / 4])
        elif use == "an embedding as the head":
            self.table = nn.Embedding(16, 16)
        else:
            self.inner, self.projection = nn.Linear(16, 16, bias=False), Projection()

    def forward(self, x):
        x = x + self.positions
        if self.use == "a weight given to another module":
            return self.projection(x, self.inner.weight)
        return project(x, list(self.parameters())[1])


def hooked():
    layer = nn.Linear(16, 16)
    layer.register_forward_hook(lambda _, __, y: y * 3)
    layer.register_forward_pre_hook(lambda _, x: x[0].tanh())
    return layer


def patched():
    layer = nn.Linear(16, 16)
    layer.forward = lambda x: nn.Linear.forward(layer, x) + 1
    return layer


ELSEWHERE = (
    "a helper function",
    "a list of parameters",
    "an embedding as the head",
    "a weight given to another module",
)
LAYERS = {
    **{use: partial(OwnWeight, use) for use in ("masked", "transposed", "on the left", "in a method", "in parts")},
    **{use: partial(Elsewhere, use) for use in ELSEWHERE},
    "a subclass": Adapted,
    "hooks": hooked,
    "a patched forward": patched,
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(16, 16)),
    "spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(16, 16)),
    "a spectral convolution": lambda: parametrizations.spectral_norm(nn.Conv1d(4, 4, 3, padding_mode="reflect")),
    "pruned": lambda: prune.l1_unstructured(nn.Linear(16, 16), "weight", 0.5),
    "lazy": lambda: nn.LazyLinear(16),
    "cross-attention": CrossAttention,
    "attention with other widths": partial(CrossAttention, kdim=8, vdim=8, add_bias_kv=True),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_keeps_all_that_it_does_and_all_its_matmuls_are_quantised(name):
    def results(model):
        torch.manual_seed(0)
        y = model(noise(3, 4, 16))
        y.square().sum().backward()
        return {"y": y.detach(), **model.state_dict(), **{f"d{n}": w.grad for n, w in model.named_parameters()}}

    torch.manual_seed(0)
    expected = results(LAYERS[name]())
    torch.manual_seed(0)
    model = quantize(LAYERS[name](), FINE, convolutions=True)
    with health(model) as found:
        ours = results(model)
    assert 1e-5 < distance(ours["y"], expected["y"]) < 2e-3
    assert (list(ours), distance(ours, expected) < 2e-3, found.coverage) == (list(expected), True, 1)


@pytest.mark.parametrize("use", ["masked", "transposed", "on the left", "in parts"])
def test_the_compiler_finds_the_matmuls_that_eager_code_does(use):
    torch.compiler.reset()
    model = quantize(OwnWeight(use), "mxfp4")
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(noise(3, 4, 16)), model(noise(3, 4, 16)))


def test_an_excluded_layer_inside_a_converted_one_is_left_alone():
    model = quantize(Adapted(), "mxfp4", exclude=["down"])
    with health(model) as found:
        model(noise(2, 16))
    assert found.left == {"down": pytest.approx(1 / 3)}
    assert list(inspect.signature(model.forward).parameters) == ["x", "gain"]


def test_an_excluded_layer_is_not_taken_for_its_parents_weight_under_functional_call():
    plain = Adapted()
    model = quantize(copy.deepcopy(plain), "mxfp4", exclude=["down", "up"])
    weights = {name: weight.detach() * (name != "weight") for name, weight in plain.named_parameters()}
    ours, expected = (torch.func.functional_call(each, weights, noise(2, 16)) for each in (model, plain))
    assert torch.equal(ours, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_module_quantises_a_helpers_matmul_in_both_of_its_passes(reentrant):
    class Outer(nn.Module):
        def __init__(self, recomputes):
            super().__init__()
            self.block, self.recomputes = Elsewhere("an embedding as the head"), recomputes

        def forward(self, x):
            return checkpoint(self.block, x, use_reentrant=reentrant) if self.recomputes else self.block(x)

    def gradient(recomputes, precision):
        torch.manual_seed(0)
        model = quantize(nn.Sequential(Outer(recomputes), nn.Linear(16, 2)), precision)
        model(noise(2, 4, 16).requires_grad_()).square().sum().backward()
        return model[0].block.table.weight.grad

    assert torch.equal(gradient(True, "mxfp4"), gradient(False, "mxfp4"))


def test_a_state_of_format_2_goes_on_with_the_layers_that_it_had():
    def model():
        torch.manual_seed(0)
        return nn.Sequential(OwnWeight("transposed"), Elsewhere("a helper function"), nn.Linear(16, 16))

    then, now, x = quantize(model(), "fp8", exclude=["1.*"]), quantize(model(), "fp8"), noise(2, 4, 16)
    assert not torch.equal(now(x), then(x))
    load_state_dict(now, state_dict(then))
    assert torch.equal(now(x), then(x))


def test_like_blocks_that_are_compiled_one_by_one_share_a_graph():
    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    graphs, x = [], noise(2, 4, 16)
    model = quantize(nn.Sequential(*(Elsewhere("a weight given to another module") for _ in range(3))), "mxfp8")
    expected = model(x.requires_grad_())
    for block in model:
        block.compile(backend=backend, fullgraph=True)
    assert (torch.equal(model(x), expected), len(graphs)) == (True, 1)


@pytest.mark.slow
def test_they_share_their_graphs_across_a_break_too():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.projection = nn.Linear(16, 16, bias=False), Projection()

        def forward(self, x):
            torch._dynamo.graph_break()
            return self.projection(x.view(-1, 4, 16).relu(), self.inner.weight.float()[:16])

    class Stack(nn.Sequential):
        def forward(self, x):
            return super().forward(x)

    def graphs_for(depth):
        def backend(graph, _):
            graphs.append(graph)
            return graph.forward

        torch.compiler.reset()
        graphs, x = [], noise(2, 4, 16).requires_grad_()
        model = quantize(Stack(*(Block() for _ in range(depth))), "mxfp8")
        expected = model(x)
        for block in model:
            block.compile(backend=backend)
        assert torch.equal(model(x), expected)
        return len(graphs)

    assert graphs_for(3) == graphs_for(1) > 0


def test_a_forward_that_was_wrapped_after_quantize_stays_so_after_unquantize():
    plain = Elsewhere("a helper function")
    model = quantize(copy.deepcopy(plain), "mxfp4")
    model.forward = lambda x, inner=model.forward: 2 * inner(x)
    assert torch.equal(unquantize(model)(noise(4, 16)), 2 * plain(noise(4, 16)))


class Recomputing(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.inner, self.reentrant = nn.Linear(16, 16), reentrant

    def forward(self, x):
        return checkpoint(lambda x: F.linear(x, self.inner.weight).sin(), x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_weight_that_a_checkpointed_function_reads_is_not_quantised_by_halves(reentrant):
    plain = Recomputing(reentrant)
    model = quantize(copy.deepcopy(plain), "mxfp4")
    with health(model) as found:
        for each in (plain, model):
            each(noise(2, 16).requires_grad_()).square().sum().backward()
    assert (found.left, distance(model.inner.weight.grad, plain.inner.weight.grad)) == ({"inner": 1}, 0)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("options", [{"padding": 1}, {"stride": (2, 1), "dilation": 2, "padding": (0, 2)}])
def test_a_convolution_equals_unfold_and_a_quantised_matmul(name, options):
    conv, x = nn.Conv2d(5, 20, (3, 2), bias=False, **options), noise(3, 5, 9, 8).requires_grad_()
    linear = nn.Linear(30, 20, bias=False)
    linear.weight = nn.Parameter(conv.weight.detach().flatten(1).clone())
    y = quantize(conv, name, convolutions=True)(x)
    expected = quantize(linear, name)(F.unfold(x, (3, 2), **options).mT).mT.reshape(y.shape)
    g = torch.randn_like(y)
    ours, theirs = torch.autograd.grad(y, (x, conv.weight), g), torch.autograd.grad(expected, (x, linear.weight), g)
    for a, b in zip((y, *ours), (expected, *theirs), strict=True):
        assert distance(a.flatten(), b.flatten()) < SUMMATION


def test_a_convolution_with_one_scale_equals_torchs_on_operands_rounded_by_torch():
    def rounded(values, dtype):
        scale = torch.finfo(dtype).max / values.abs().max().double()
        return ((values * scale.float()).to(dtype).double() / scale).detach().requires_grad_()

    conv, x, g = nn.Conv2d(6, 4, 3, groups=2, bias=False), noise(2, 6, 7, 7).requires_grad_(), noise(2, 4, 5, 5)
    y = quantize(conv, "fp8_current", convolutions=True)(x)
    exact = [rounded(each, torch.float8_e4m3fn) for each in (x, conv.weight)]
    expected = F.conv2d(*exact, groups=2)
    theirs = torch.autograd.grad(expected, exact, rounded(g, torch.float8_e5m2))
    for a, b in zip((y, *torch.autograd.grad(y, (x, conv.weight), g)), (expected, *theirs), strict=True):
        assert distance(a, b) < SUMMATION


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (partial(nn.Conv1d, 4, 6, 4, padding="same", groups=2), (2, 4, 9)),
        (partial(nn.Conv1d, 4, 6, 3, stride=3, padding="valid"), (4, 10)),
        (partial(nn.Conv2d, 4, 4, 3, padding=1, padding_mode="circular", groups=4), (2, 4, 5, 6)),
        (partial(nn.Conv3d, 2, 3, (1, 2, 3), stride=2, padding=(0, 1, 1)), (2, 2, 3, 4, 5)),
        (partial(nn.Conv2d, 4, 4, 3), (0, 4, 5, 5)),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_every_kind_of_convolution_keeps_its_geometry(make, shape):
    plain = make()
    converted = quantize(copy.deepcopy(plain), Recipe.of(Cast(Format(5, 10), (1, 16))), convolutions=True)
    torch.testing.assert_close(converted(noise(*shape)), plain(noise(*shape)), atol=3e-3, rtol=0)


def test_a_block_shape_of_ones_own_equals_a_loop_over_its_blocks():
    cast, x = Cast(Format(4, 3, largest=448), block=(2, 8)), noise(5, 20)
    expected = torch.empty_like(x)
    for row in range(0, 5, 2):
        for column in range(0, 20, 8):
            block = x[row : row + 2, column : column + 8]
            scale = 448 / block.abs().max()
            expected[row : row + 2, column : column + 8] = (block * scale).to(torch.float8_e4m3fn).float() / scale
    assert distance(through(Recipe(forward=(cast, cast)), x, torch.eye(20), x).y, expected) < SUMMATION
