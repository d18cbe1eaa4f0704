"""Experts in one stacked tensor compute what separate linear layers do, however they are multiplied."""

import copy
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lockstep import Ensemble, quantize
from lockstep.core.errors import UserError
from lockstep.precision import health, load_state_dict, state_dict
from lockstep.precision.recipes import RECIPES
from tests.lockstep.precision.layer import SUMMATION
from tests.support import distance

UNEVEN, EVEN = (40, 0, 7, 81), (24, 24, 24, 24)
INNER, OUTER = 48, 80


def ends(sizes):
    return torch.tensor(sizes).cumsum(0).int()


def ids(sizes):
    return torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))


def in_a_loop(multiply):
    return lambda x, w, sizes: torch.cat([multiply(part, w, e) for e, part in enumerate(x.split(sizes))])


def padded(multiply):
    return lambda x, w, _: multiply(x.unflatten(0, (len(w), -1)), w).flatten(0, 1)


# Each takes rows that are sorted by expert, the weights as [experts, outer, inner], and the experts' numbers of rows.
FORMS = {
    "grouped_mm": lambda x, w, sizes: torch._grouped_mm(x, w.transpose(-2, -1), offs=ends(sizes)),
    "slices": in_a_loop(lambda x, w, e: F.linear(x, w[e])),
    "slices by a tensor": in_a_loop(lambda x, w, e: x @ w[torch.tensor(e)].T),
    "slices of a copy": in_a_loop(lambda x, w, e: x @ w.mT.contiguous()[e]),
    "unbound": lambda x, w, sizes: torch.cat(
        [F.linear(part, own) for part, own in zip(x.split(sizes), w, strict=True)]
    ),
    "gathered": lambda x, w, sizes: torch.bmm(w[ids(sizes)], x[..., None])[..., 0],
    "gathered einsum": lambda x, w, sizes: torch.einsum("ti,toi->to", x, w.index_select(0, ids(sizes))),
    "bmm": padded(lambda x, w: torch.bmm(x, w.mT)),
    "matmul in halves": padded(lambda x, w: torch.cat([x[:2] @ w[:2].mT, x[2:] @ w[2:].mT])),
    "einsum": padded(lambda x, w: torch.einsum("eoi,e...i->e...o", w, x)),
}
NEED_EVEN_GROUPS = ("bmm", "matmul in halves", "einsum")


class Stacked(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form = FORMS.get(form, form)
        sizes = torch.tensor([1e-3, 1, 30, 0.1])[:, None, None]  # which one shared scale would not survive
        self.weight = nn.Parameter(torch.randn(4, OUTER, INNER, generator=torch.Generator().manual_seed(0)) * sizes)

    def forward(self, x, sizes):
        return self.form(x, self.weight, sizes)


class Separate(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(INNER, OUTER, bias=False) for _ in range(4))
        for expert, weight in zip(self.experts, Stacked("bmm").weight, strict=True):
            expert.weight.data = weight.detach().clone()

    def forward(self, x, sizes):
        return torch.cat([expert(part) for expert, part in zip(self.experts, x.split(sizes), strict=True)])


def operands(sizes, step=0):
    generator = torch.Generator().manual_seed(step)
    by_expert = (4.0 ** ids(sizes))[:, None] / (1 + step)
    x, g = (torch.randn(sum(sizes), width, generator=generator) * by_expert for width in (INNER, OUTER))
    return x.requires_grad_(), g


def second_step(model, precision, sizes, wrap=lambda model: model):
    """The output and both gradients, once delayed scales have a history."""
    torch.manual_seed(0)
    called = wrap(quantize(model, precision))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    for step in range(2):
        optimizer.zero_grad()
        x, g = operands(sizes, step)
        y = called(x, sizes)
        y.backward(g)
        optimizer.step()
    by_expert = torch.cat([weight.grad.view(-1, OUTER, INNER) for weight in model.parameters() if weight.requires_grad])
    return [part for each in (y.detach(), x.grad) for part in each.split(sizes) if len(part)] + list(by_expert)


def worst(ours, theirs):
    return max(distance(a, b) if b.any() else float(a.any()) for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize(
    ("form", "precision"),
    [("grouped_mm", name) for name in RECIPES] + [(form, name) for form in [*FORMS][1:] for name in ("fp8", "nvfp4")],
)
def test_stacked_experts_equal_separate_layers(form, precision):
    sizes = EVEN if form in NEED_EVEN_GROUPS else UNEVEN
    assert worst(second_step(Stacked(form), precision, sizes), second_step(Separate(), precision, sizes)) < SUMMATION


def test_experts_that_lie_end_to_end_in_a_matrix_have_their_own_delayed_scales():
    class EndToEnd(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.Parameter(Stacked("bmm").weight.detach().flatten(0, 1))
            self.router = nn.Linear(INNER, 4).requires_grad_(False)

        def forward(self, x, sizes):
            return FORMS["slices by a tensor"](x, self.experts.view(4, OUTER, INNER), sizes)

    assert worst(second_step(EndToEnd(), "fp8", UNEVEN), second_step(Separate(), "fp8", UNEVEN)) < SUMMATION


@pytest.mark.slow
@pytest.mark.parametrize("form", ["slices", "slices by a tensor", "unbound", "gathered", "matmul in halves", "einsum"])
def test_the_compiler_gives_each_expert_its_own_scales(form):
    def compiled(model):
        return torch.compile(model, backend="eager", fullgraph=form in ("slices", "unbound", *NEED_EVEN_GROUPS))

    torch.compiler.reset()
    ours, theirs = second_step(Stacked(form), "fp8", EVEN, compiled), second_step(Separate(), "fp8", EVEN)
    assert worst(ours, theirs) < SUMMATION


@pytest.mark.slow
def test_a_compiled_grouped_matmul_in_bf16_is_quantised():
    """It is the one type in which the compiler takes that matmul into its graph."""
    form = FORMS["grouped_mm"]
    model = quantize(Stacked(lambda x, w, sizes: form(x.bfloat16(), w.bfloat16(), sizes)), "fp8_current")
    x = operands(EVEN)[0]
    torch.compiler.reset()
    assert torch.equal(torch.compile(model, backend="aot_eager")(x, EVEN), model(x, EVEN))


@pytest.mark.parametrize("form", ["slices", "unbound", "bmm", "einsum"])
def test_a_vmapped_member_quantises_its_experts_as_it_would_alone(form):
    x = operands(EVEN)[0].detach()

    def loss(model, x):
        return model(x, EVEN).square().mean()

    ensemble = Ensemble(
        lambda: Stacked(form), loss, lambda model, _: torch.optim.SGD(model.parameters(), 0.0), [0, 1], precision="fp8"
    )
    alone = quantize(Stacked(form), "fp8")
    for batch in (x, 2 * x):  # which the scales of the first step clip
        expected = loss(alone, batch)
        expected.backward()
        torch.optim.SGD(alone.parameters(), 0.0).step()
        assert ensemble.step(batch)[1].item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("btd,df->btf", [(2, 5, 16), (16, 8)]),
        ("td,fd", [(5, 16), (8, 16)]),
        ("bd,dhk->bhk", [(5, 16), (16, 4, 8)]),
        ("bhk,dhk->db", [(5, 4, 8), (16, 4, 8)]),
        ("...d, edf -> ...ef", [(2, 5, 16), (3, 16, 8)]),
        ("tef,efd->td", [(5, 3, 16), (3, 16, 8)]),
        ("gecm,emh->egch", [(2, 3, 5, 16), (3, 16, 8)]),
    ],
)
def test_an_einsum_that_is_a_matmul_is_quantised(equation, shapes):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(shapes[1]))

        def forward(self, x):
            return torch.einsum(equation, [x, self.weight])

    plain, x = Model(), torch.randn(shapes[0])
    model = quantize(copy.deepcopy(plain), "mxfp8")
    with health(model) as found:
        assert 0.01 < distance(model(x), plain(x)) < 0.07
    assert found.coverage == 1


def test_a_product_that_mixes_the_experts_is_left_alone_and_counts_as_missed():
    plain, x = Stacked(lambda x, w, _: F.linear(x, w.flatten(0, 1))), operands(EVEN)[0]
    model = quantize(copy.deepcopy(plain), "fp8_current")
    with health(model) as found:
        assert torch.equal(model(x, EVEN), plain(x, EVEN))
    assert found.coverage == 0


def test_mxfp8_experts_match_torchaos_grouped_matmul():
    from torchao.prototype.moe_training.mxfp8_grouped_mm import _to_mxfp8_then_scaled_grouped_mm
    from torchao.quantization.quantize_.common import KernelPreference

    model = Stacked("grouped_mm")
    generator = torch.Generator().manual_seed(0)
    x, w, g = (torch.randn(shape, generator=generator).bfloat16() for shape in ((128, 64), (4, 96, 64), (128, 96)))
    model.weight.data = w.float()
    ours = x.float().requires_grad_()
    y = quantize(model, "mxfp8")(ours, UNEVEN)
    y.backward(g.float())

    whole = [-(-size // 32) * 32 for size in UNEVEN]  # torchao takes groups that are padded to whole blocks
    rows = torch.cat([torch.arange(size) + sum(whole[:e]) for e, size in enumerate(UNEVEN)])
    wide_x, wide_g = (each.new_zeros(sum(whole), each.shape[1]).index_copy(0, rows, each) for each in (x, g))
    wide_x.requires_grad_(), w.requires_grad_()
    theirs = _to_mxfp8_then_scaled_grouped_mm(wide_x, w.mT, ends(whole), kernel_preference=KernelPreference.EMULATED)
    theirs.backward(wide_g)
    pairs = [(y, theirs[rows]), (ours.grad, wide_x.grad[rows]), (model.weight.grad, w.grad)]
    assert max(distance(a.bfloat16().float(), b.float()) for a, b in pairs) < 1e-4  # theirs are rounded to bf16


def test_the_grouped_kernel_gets_operands_that_cuda_takes_and_rounds_as_the_loop_does(monkeypatch):
    def stand_in(a, b, scale_a, scale_b, ends, out_dtype):
        """torch's shape function has CUDA's rules but for the one that is asserted here."""
        operands = (a, b, scale_a, scale_b, ends)
        shape = torch._scaled_grouped_mm(*(each.to("meta") for each in operands), out_dtype=out_dtype).shape
        result = torch.full(shape, torch.nan)
        for e, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
            if b.ndim == 3:
                result[start:end] = a[start:end].float() @ b[e].float() * scale_a[start:end, None] * scale_b[e]
            else:
                assert (end > start, end % 16) == (True, 0)
                scales = torch.outer(*(each.view(len(ends), -1)[e] for each in (scale_a, scale_b)))
                result[e] = a[:, start:end].float() @ b[start:end].float() * scales
        return result.to(out_dtype)

    def passes(**arguments):
        model = quantize(Stacked("grouped_mm"), "fp8_rowwise", **arguments)
        x, g = (each.detach().bfloat16().float() for each in operands(UNEVEN))
        y = model(x.requires_grad_(), (40, 0, 7, 70))  # which leaves rows without an expert
        y.backward(g)
        return [each.bfloat16().float() for each in (y, x.grad, *model.weight.grad)]

    with pytest.raises(UserError, match=r"needs compute capability 9\.0"):
        passes(grouped_kernel=True)
    with pytest.raises(UserError, match="is for stacked experts in fp8_rowwise"):
        quantize(Stacked("grouped_mm"), "mxfp8", grouped_kernel=True)
    monkeypatch.setattr("lockstep.precision.grouped_kernel.has_kernel", lambda _: True)
    monkeypatch.setattr("lockstep.core.torch_private.scaled_grouped_mm", stand_in)
    assert worst(passes(grouped_kernel=True), passes()) < 1e-4


@pytest.mark.gpu
def test_the_grouped_kernel_on_an_h100():
    def passes(**arguments):
        model = quantize(
            Stacked(lambda x, w, sizes: torch._grouped_mm(x, w.mT, ends(sizes).cuda())).cuda(),
            "fp8_rowwise",
            **arguments,
        )
        x, g = (each.detach().bfloat16().float().cuda() for each in operands(UNEVEN))
        y = model(x.requires_grad_(), UNEVEN)
        y.backward(g)
        return [each.detach().cpu() for each in (y, x.grad, *model.weight.grad)]

    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs compute capability 9.0")
    assert worst(passes(grouped_kernel=True), passes()) < 2**-8  # its result is bf16


FAMILIES = {
    "mixtral": {"num_local_experts": 6},
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 32},
    "gpt_oss": {"num_local_experts": 6},
    "deepseek_v3": {
        **{"n_routed_experts": 6, "moe_intermediate_size": 32, "first_k_dense_replace": 0, "n_group": 2},
        **{"topk_group": 1, "q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16},
        "v_head_dim": 16,
    },
}


def tiny(family, implementation="grouped_mm"):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model(family, **sizes | heads | FAMILIES[family], use_cache=False)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation=implementation)


TOKENS = torch.randint(64, (4, 32), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("family", FAMILIES)
def test_all_but_the_routers_of_transformers_mixtures_is_quantised_alike_in_every_implementation(family):
    losses = []
    for implementation in ("grouped_mm", "batched_mm", "eager"):
        model = quantize(tiny(family, implementation), "mxfp8")
        with health(model) as found:
            loss = model(TOKENS, labels=TOKENS).loss
            loss.backward()
        routers = {f"model.layers.{k}.mlp.{'router' if family == 'gpt_oss' else 'gate'}" for k in range(2)}
        assert found.left.keys() == found.rerouted.keys() == routers
        assert found.coverage > 0.97
        assert 25 < found.layers["model.layers.1.mlp.experts.down_proj"]["gradient"]["snr_db"] < 40
        losses.append(loss.item())
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-6)


def test_rerouted_is_the_share_of_tokens_with_other_experts_than_in_the_plain_model():
    def choices(model):
        logits = model(TOKENS, output_router_logits=True).router_logits
        return torch.stack(logits).topk(2).indices.sort().values

    plain = tiny("mixtral")
    for include in (None, ["*"]):
        model = quantize(copy.deepcopy(plain), "nvfp4", include=include)
        with health(model) as found:
            expected = (choices(model) != choices(plain)).any(-1).float().mean(1).tolist()
    assert (list(found.rerouted.values()), min(expected) > 0.05, found.coverage) == (expected, True, 1)


def test_under_autocast_the_layers_that_are_left_still_count_and_get_gradients():
    model = quantize(tiny("mixtral"), "mxfp8", exclude=["*.self_attn.*"])
    with health(model) as expected:
        model(TOKENS[:1]).logits.sum().backward()
    model.zero_grad()
    with torch.autocast("cpu"):
        model(TOKENS[:1])  # which leaves autocast's copies of the weights behind
        with health(model) as found:
            model(TOKENS[:1]).logits.sum().backward()
    assert found.coverage == pytest.approx(expected.coverage)
    assert all(weight.grad.any() for weight in model.parameters())


def test_a_router_is_followed_in_a_block_whose_forward_is_never_called():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "kv_channels": 16}
    torch.manual_seed(0)
    plain = transformers.JetMoeModel(transformers.JetMoeConfig(**sizes, num_key_value_heads=2, use_cache=False))
    model, name = quantize(copy.deepcopy(plain), "nvfp4", include=["*"]), "layers.0.self_attention.experts.router.layer"
    with health(model) as found:
        model(TOKENS)
    x = plain.layers[0].input_layernorm(plain.embed_tokens(TOKENS))
    low, exact = (each.get_submodule(name)(x).topk(2).indices.sort().values for each in (model, plain))
    assert found.rerouted[name] == (low != exact).any(-1).float().mean() > 0


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm", "eager"])
def test_experts_with_pefts_adapters_compute_what_the_merged_ones_do(implementation):
    peft = pytest.importorskip("peft")
    targets = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    model = peft.get_peft_model(tiny("qwen3_moe", implementation), peft.LoraConfig(**targets, init_lora_weights=False))
    merged = quantize(copy.deepcopy(model).merge_and_unload(), "mxfp4")
    with health(quantize(model, "mxfp4")) as found:
        logits = model(TOKENS).logits
        logits.square().sum().backward()
    assert found.left.keys() == found.rerouted.keys() == {f"base_model.model.model.layers.{k}.mlp.gate" for k in (0, 1)}
    assert distance(logits, merged(TOKENS).logits) < 1e-4
    assert all(weight.grad.any() for weight in model.parameters() if weight.requires_grad)


def test_a_state_of_format_2_goes_on_with_its_routers_and_without_its_experts():
    def begun(**arguments):
        model = quantize(tiny("mixtral"), "fp8", **arguments)
        return model, torch.optim.SGD(model.parameters(), lr=0.0)

    then, its_optimizer = begun(include=["*_proj", "*.gate", "lm_head"], exclude=["*.experts.*"])
    then(TOKENS[:1, :4]).logits.sum().backward()
    its_optimizer.step()
    (first, optimizer), (second, _) = begun(), begun()
    assert not torch.equal(first(TOKENS).logits, then(TOKENS).logits)
    optimizer.load_state_dict(its_optimizer.state_dict())
    load_state_dict(second, state_dict(then))
    assert all(torch.equal(each(TOKENS).logits, then(TOKENS).logits) for each in (first, second))
