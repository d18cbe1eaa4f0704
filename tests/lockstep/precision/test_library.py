"""`lockstep.quantize` in a user's own loop."""

import copy
import doctest
import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lockstep import UserError, precision, quantize
from lockstep.core.world import World
from lockstep.precision import Cast, Format, Recipe, casts, formats, library, recipes, rotations
from lockstep.precision.recipes import RECIPES, Rule
from tests import library as commands
from tests import ranks
from tests.support import advance, distance, same_bits


class Net(nn.Module):
    """With attention, a layer that runs twice, and a head that is tied to the embedding."""

    def __init__(self, recompute=None):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.twice, self.head = nn.Embedding(20, 16), nn.Linear(16, 16), nn.Linear(16, 20, bias=False)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
        self.head.weight = self.embed.weight
        self.recompute = recompute

    def forward(self, ids):
        x = self.twice(self.twice(self.embed(ids)).tanh())
        x = self.block(x) if self.recompute is None else checkpoint(self.block, x, use_reentrant=self.recompute)
        return self.head(x)


def loss_of(model, step):
    ids = torch.randint(20, (4, 6), generator=torch.Generator().manual_seed(step))
    return F.cross_entropy(model(ids).flatten(0, 1).float(), ids.roll(1).flatten())


def train(model, steps=range(3), optimizer=None):
    """Gives the last step's gradients."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.05)
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()
    return {number: weight.grad for number, weight in enumerate(model.parameters())}


LATER = [{"layers": "blocks.1.*", "precision": "fp8", "passes": ["forward"], "from_step": 3}]


@pytest.mark.parametrize(
    ("name", "accumulate", "rules"),
    [*((name, 1, []) for name in RECIPES), ("fp8", 2, []), ("nvfp4", 2, LATER)],
)
def test_a_users_loop_gets_the_gradients_of_the_command(name, accumulate, rules):
    chosen = commands.precision(name, rules=tuple(map(Rule.parse, rules)))
    built = commands.trained(commands.VIT, commands.PLAIN_SGD, precision=chosen, accumulate=accumulate, seed=3)
    model = quantize(commands.seeded(commands.VIT, 3), name, rules=rules)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=True)
    for step in range(1, 5):
        optimizer.zero_grad()
        inputs, labels = built.loader.batch(step).member(0)
        for x, y in zip(inputs.chunk(accumulate), labels.chunk(accumulate), strict=True):
            (F.cross_entropy(model(x), y) / accumulate).backward()
        optimizer.step()
    advance(built, 4)
    ours, theirs = ({n: w.grad for n, w in of.named_parameters()} for of in (model, built.execution.network.model))
    assert distance(ours, theirs) < 1e-5


def test_parameters_ties_classes_and_keys_stay_and_it_can_be_undone():
    model = Net()
    before = list(model.parameters()), list(model.state_dict()), [type(module) for module in model.modules()]
    attributes, exact = [set(vars(module)) for module in model.modules()], loss_of(model, 0)
    assert quantize(model, "fp8") is model
    assert all(a is b for a, b in zip(model.parameters(), before[0], strict=True))
    assert (list(model.state_dict()), [type(module) for module in model.modules()]) == before[1:]
    assert loss_of(model, 0) != exact == loss_of(precision.unquantize(model), 0)
    assert [set(vars(module)) for module in model.modules()] == attributes


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def from_checkpoint(model, name):
    saved = pickled({"model": model.state_dict(), "precision": precision.state_dict(model)})
    fresh = Net()
    torch.manual_seed(99)
    quantize(fresh, name).load_state_dict(saved["model"])
    precision.load_state_dict(fresh, saved["precision"])
    return fresh


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_a_copy_and_a_checkpoint_go_on_as_the_original_does(name):
    model = quantize(Net(), name)
    train(model)
    copies = [copy.deepcopy(model), pickled(model), from_checkpoint(model, name)]
    forgetful = quantize(Net(), name)
    forgetful.load_state_dict(model.state_dict())
    expected = train(model, range(3, 6))
    assert [same_bits(train(each, range(3, 6)), expected) for each in (*copies, forgetful)] == [True] * 3 + [False]


@pytest.mark.parametrize(("name", "reentrant"), [("fp8", False), ("fp8", True), ("nvfp4", False), ("nvfp4", True)])
def test_activation_checkpointing_changes_nothing(name, reentrant):
    assert same_bits(train(quantize(Net(reentrant), name)), train(quantize(Net(), name)))


def test_evaluation_and_health_leave_the_training_as_it_is():
    expected, model = train(quantize(Net(), "fp8")), quantize(Net(), "fp8")
    train(model, [0])
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            loss_of(model, 9)
    with precision.health(model) as found:
        train(model, [1])
    assert same_bits(train(model, [2]), expected)
    assert found.coverage == 1
    assert 28 < found.layers["block.self_attn.in_proj"]["weight"]["snr_db"] < 34
    assert 21 < found.layers["block.linear1"]["gradient"]["snr_db"] < 28


def test_delayed_scales_move_in_a_loop_without_an_optimizer():
    model = quantize(Net(), "fp8")
    for step in range(4):
        amax = model.twice.weight.abs().max().item()
        weights = list(model.parameters())
        for weight, grad in zip(weights, torch.autograd.grad(loss_of(model, step), weights), strict=True):
            weight.data -= 0.05 * grad
    state = precision.state_dict(model)
    assert (state["steps"], state["amaxes"][0, 1, -1]) == (4, amax)


@pytest.mark.parametrize("reentrant", [None, True])
def test_a_loop_without_an_optimizer_counts_its_steps_and_resumes(reentrant):
    def by_hand(model, steps):
        for step in steps:
            model.zero_grad()
            loss_of(model, step).backward()
            for weight in model.parameters():
                weight.data -= 0.05 * weight.grad
        return dict(model.named_parameters())

    model = quantize(Net(reentrant), "nvfp4")
    by_hand(model, range(3))
    resumed = from_checkpoint(model, "nvfp4")
    assert precision.state_dict(model)["steps"] == 3
    assert same_bits(by_hand(resumed, range(3, 6)), by_hand(model, range(3, 6)))


def test_the_scales_of_frozen_layers_move_whether_the_rest_or_only_the_input_is_trained():
    x = torch.randn(8, 16) * 1e-3
    for frozen in (1, 2):
        model = nn.Sequential(nn.Linear(16, 16, bias=False), nn.Linear(16, 16))
        model[:frozen].requires_grad_(False)
        exact = model[0](x)
        quantize(model, "fp8")
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            model(x.clone().requires_grad_(frozen == 2)).sum().backward()
            if frozen == 1:
                optimizer.step()
        with precision.health(model) as found:
            assert distance(model[0](x), exact) < 0.05
        assert list(found.layers["0"]) == ["input", "weight"]


def test_only_its_own_optimizers_real_steps_count():
    model, other = quantize(Net(), "fp8"), torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler("cpu")
    for factor in (1, torch.inf, 1):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, 0) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        loss_of(model, 1).backward()  # as a generator's loss passes through a discriminator
        other.step()
    assert precision.state_dict(model)["steps"] == 2


def test_a_loop_whose_steps_cannot_be_seen_is_told_so():
    model = quantize(nn.Linear(16, 16), "fp8", rules=[{"precision": "fp32", "from_step": 2}])
    with pytest.warns(UserWarning, match="torch.func"):
        torch.vmap(torch.func.grad(lambda x: model(x).sum()))(torch.ones(2, 16))


def test_a_gradient_penalty_keeps_its_size():
    def penalty_gradient(model):
        x = torch.randn(64, 32, generator=torch.Generator().manual_seed(0), requires_grad=True)
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model[0].weight)[0].flatten()

    plain = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
    exact, rounded = penalty_gradient(plain), penalty_gradient(quantize(copy.deepcopy(plain), "fp8_rowwise"))
    assert 0 < distance(rounded, exact) < 0.1
    assert rounded @ exact / (exact @ exact) == pytest.approx(1, abs=0.04)


def test_blocks_share_one_graph_and_formats_can_be_compared_in_one_process():
    torch.compiler.reset()
    x = torch.randn(4, 16, requires_grad=True)
    for number, name in enumerate(["fp8", "mxfp4"], 1):
        model = quantize(nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)) for _ in range(3))), name)
        expected = model(x)
        with torch._dynamo.config.patch(recompile_limit=number):
            y = x
            for block in model:
                y = run_compiled(block, y)
        assert distance(y, expected) < 1e-6


@torch.compile(backend="aot_eager", fullgraph=True)
def run_compiled(block, x):
    return block(x)


def test_other_trainings_in_the_process_keep_their_vectorised_optimizers():
    train(quantize(Net(), "fp8"))
    assert commands.trained(members=2).execution.functional.groups


def test_a_step_that_a_loss_scaler_skips_leaves_no_trace_in_the_scales():
    model = quantize(Net(), "fp8")
    (loss_of(model, 0) * torch.inf).backward()
    assert same_bits(train(model), train(quantize(Net(), "fp8")))


def test_under_autocast_a_layer_gives_the_autocast_type():
    model = quantize(Net(), "fp8_current")
    with torch.autocast("cpu", torch.bfloat16):
        assert model.twice(torch.ones(2, 16)).dtype == torch.bfloat16
        loss = loss_of(model, 0)
    loss.backward()
    grads = {number: weight.grad for number, weight in enumerate(model.parameters())}
    assert {grad.dtype for grad in grads.values()} == {torch.float32}
    assert 0.01 < distance(grads, train(Net(), [0])) < 0.25


def wrapped_gradients(world, wrapper, name):
    """Every rank has the same batch, so the mean of their gradients is one process's."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = quantize(Net(), name)
    if wrapper == "ddp":
        return train(nn.parallel.DistributedDataParallel(model)), precision.state_dict(model)["scales"]
    mesh = init_device_mesh("cpu", (World.current().size,))
    for unit in (model.block, model.twice, model):
        fully_shard(unit, mesh=mesh)
    with precision.health(model) as found:
        grads = train(model)
    assert found.coverage == 1
    return {number: grad.full_tensor() for number, grad in grads.items()}, precision.state_dict(model)["scales"]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_it_trains_under_torchs_wrappers_on_two_ranks(wrapper):
    alone = quantize(Net(), "fp8")
    expected = train(alone)
    for grads, scales in ranks.on_each(2, wrapped_gradients, wrapper, "fp8"):
        assert distance(grads, expected) < 1e-5
        assert torch.equal(scales, precision.state_dict(alone)["scales"])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "recompute"), [("fp8", False), ("nvfp4", None)])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_it_compiles_to_one_graph_that_rounds_as_eager_code_does(name, recompute, backend):
    torch.compiler.reset()
    make = partial(quantize, precision=name, exclude=["twice"])  # a compiled graph adds the amaxes of its calls
    model = copy.deepcopy(make(Net(recompute)))
    with torch._dynamo.config.patch(recompile_limit=1):
        ours = train(torch.compile(model, fullgraph=True, backend=backend))
    expected = train(make(Net()))
    assert distance(ours, expected) < distance(train(Net()), expected) / 10
    assert precision.state_dict(model)["steps"] == 3


def test_a_model_that_was_compiled_before_is_quantised_too():
    torch.compiler.reset()
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Tanh()), torch.randn(4, 16)
    fast = torch.compile(lambda x: model(x), backend="eager")
    exact = fast(x)
    assert torch.equal(fast(x), model(x))
    quantize(model, "mxfp8")
    assert torch.equal(fast(x), model(x))
    assert not torch.equal(fast(x), exact)


def test_rules_go_by_layer_by_pass_and_by_step_and_the_last_wins():
    x, g = torch.randn(32, 32, requires_grad=True), torch.randn(32, 32)

    def matmuls(model):
        y = model(x)
        return dict(zip(recipes.PASSES, (y, *torch.autograd.grad(y, (x, model[0].weight), g)), strict=True))

    plain = nn.Sequential(nn.Linear(32, 32, bias=False))
    pure = {name: matmuls(quantize(copy.deepcopy(plain), name)) for name in ("mxfp8", "fp8_rowwise", "fp8_current")}
    pure["fp32"] = matmuls(plain)
    rules = [
        {"layers": "*", "precision": "fp8_rowwise", "passes": ["forward", "input_gradient"]},
        {"layers": "0", "precision": "fp32", "passes": ["forward"]},
        {"precision": "fp8_current", "passes": ["weight_gradient"], "from_step": 3},
    ]
    model = quantize(copy.deepcopy(plain), "mxfp8", rules=rules)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    for last in ("mxfp8", "mxfp8", "fp8_current"):
        with precision.health(model) as found:
            ours = matmuls(model)
        optimizer.step()
        for name, expected in zip(ours, ("fp32", "fp8_rowwise", last), strict=True):
            assert distance(ours[name], pure[expected][name]) < 1e-6
        assert found.coverage == pytest.approx(2 / 3)


CAST = Cast(Format(3, 2))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: quantize(Net, "fp8"), "takes an nn.Module, not a type"),
        (lambda: quantize(Net(), "bf16"), "one of fp8, fp8_current.*use torch.autocast"),
        (lambda: quantize(nn.Sequential(Net()), "fp8", exclude=["0"]), r"write '0\.\*'"),
        (lambda: quantize(Net(), CAST), "or a Recipe"),
        (lambda: quantize(Net(), "fp8", exclude="head"), "exclude is a list of patterns"),
        (lambda: quantize(Net(), "fp8", exclude=["haed"]), "^exclude has 'haed'.*Nearest: head"),
        (lambda: quantize(nn.Conv1d(2, 2, 1), "fp8", convolutions=False), "converts no layer.*turn on convolutions"),
        (lambda: quantize(nn.Sequential(quantize(Net(), "fp8")), "mxfp8"), "quantised already"),
        (lambda: quantize(Net(), "fp8", rules={"precision": "fp32"}), "list of dicts"),
        (lambda: quantize(Net(), "fp8", rules=[{"layers": "head"}]), "A rule is a dict such as"),
        (lambda: quantize(Net(), "fp8", rules=[{"layer": "head", "precision": "fp32"}]), "Nearest: layers"),
        (lambda: quantize(Net(), "fp8", rules=[{"passes": "forward", "precision": "fp32"}]), "passes are a list"),
        (lambda: quantize(Net(), "fp8", rules=[{"layers": "embed", "precision": "fp32"}]), "no converted layer"),
        (lambda: quantize(Net(), Recipe()), "quantises no matmul"),
        (lambda: quantize(nn.Linear(2, 2), "fp8")(torch.ones(2, dtype=torch.uint8)), "takes dense floats"),
        (lambda: quantize(nn.Conv1d(1, 1, 3), "fp8", convolutions=True)(torch.ones(1, 1, 2)), "does not fit"),
        (lambda: precision.state_dict(Net()), "was not quantised"),
        (lambda: precision.load_state_dict(quantize(Net(), "fp8"), {}), "not that of"),
        (lambda: Format(8, 7), "up to 6 exponent bits"),
        (lambda: Format(2, 1, largest=8), "such as 6, not 8"),
        (lambda: Cast(Format(3, 2), 32), "a pair of sizes"),
        (lambda: Cast(Format(3, 2), scale="ceil"), "no scale rule"),
        (lambda: Cast(Format(3, 2), (1, 32), "delayed"), "one scale"),
        (lambda: Format(0, 0), "at least one"),
        (lambda: Cast(Format(2, 1), (1, 16), "four_over_six", stochastic=True), "to nearest"),
        (lambda: Cast(Format(2, 1), (1, 16), "ms_eden"), "divide a rotation"),
        (lambda: Cast(precision.UNQUANTIZED.format, (1, 16)), "has no blocks"),
        (lambda: precision.RandomHadamard(48), "a power of two"),
        (lambda: Recipe.of(Cast(Format(3, 2), from_forward=True)), "second cast of a backward matmul"),
        (lambda: Recipe(CAST), "a pair of Casts"),
        (lambda: Recipe((CAST, Cast(Format(3, 2), transform=rotations.hadamard))), "same transform"),
    ],
)
def test_a_bad_argument_gets_a_short_error(mistake, message):
    with pytest.raises(UserError, match=message):
        mistake()


@pytest.mark.parametrize("module", [library, formats, casts, recipes, rotations])
def test_the_examples_in_the_docstrings_run(module):
    result = doctest.testmod(module, extraglobs={"Cast": Cast, "Format": Format, "UNQUANTIZED": precision.UNQUANTIZED})
    assert (result.failed, result.attempted > 0) == (0, True)


@pytest.mark.slow
def test_a_peft_model_that_was_merged_can_be_unquantised():
    import peft

    config = peft.LoraConfig(r=4, target_modules=["0"], init_lora_weights=False)
    adapted, x = peft.get_peft_model(nn.Sequential(nn.Linear(16, 8), nn.Linear(8, 8)), config), torch.randn(5, 16)
    expected = copy.deepcopy(adapted).merge_and_unload()(x)
    merged = quantize(adapted, "mxfp4").merge_and_unload()
    assert not torch.equal(merged(x), expected)
    with pytest.raises(UserError, match="Pass the module"):
        precision.unquantize(merged[1])
    assert torch.equal(precision.unquantize(merged)(x), expected)
