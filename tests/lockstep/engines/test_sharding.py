"""What FSDP2 and ZeRO add to several ranks: no whole copy of anything, checkpoints in parts, and few messages."""

import gc
import json
import tempfile
import weakref
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from lockstep.core.errors import UserError
from lockstep.core.trees import leaves
from lockstep.core.world import ALONE
from lockstep.engines import compiling
from lockstep.engines.sharded import engine as sharded
from lockstep.engines.step import update
from lockstep.experiments.running.jobs import _resume_and_train
from lockstep.optim import Lamb, Muon
from lockstep.optim.groups import built_in
from tests import library
from tests.library import ADAM, CLASSES, LAMB, LENET, VIT, precision, seeded, trained
from tests.lockstep.engines.test_ranks import ENGINES, assert_same_update, engines, stored, under, updates_of
from tests.ranks import lead, on_each
from tests.support import MLP, distance, job, run, same_bits, snapshot, updates, weights

slow = pytest.mark.slow
FSDP, ZERO_3 = ENGINES["FSDP2"], ENGINES["ZeRO-3"]


@pytest.mark.slow
@engines
def test_the_first_fp8_updates_are_those_of_one_process(engine):
    """Until the delayed scales have a history, each rank has scales of its own, as a micro-batch has."""
    options = {"model": VIT, "optimizer": ADAM, "precision": precision("fp8", include=library.BLOCKS)}
    ours, _ = on_each(2, updates_of, engine, options, 3)
    assert distance(ours, updates(trained(accumulate=2, **options), 3)) < 1e-3


@pytest.mark.parametrize("engine", ["engine=ddp", FSDP])
def test_current_scaling_treats_a_rank_as_a_micro_batch(engine):
    ours, _ = on_each(2, updates_of, engine, {"precision": "fp8_current"}, 3)
    alone = partial(trained, optimizer=library.PLAIN_SGD, precision="fp8_current")
    assert distance(ours, updates(alone(accumulate=2), 3)) < 1e-5 < 1e-3 < distance(ours, updates(alone(), 3))


def attention():
    layer = nn.TransformerEncoderLayer(64, 2, 16, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.Flatten(2), layer, nn.Flatten(), nn.Linear(128, CLASSES))


def attention_updates(world, engine):
    """From given scales: under ZeRO-3 attention cuts its `in_proj` in three, and each part would scale itself."""
    built = under(world, engine, {"model": attention, "precision": "fp8"})
    state = {name: tensor.clone() for name, tensor in built.engine.state().items()}
    built.engine.load(state | {"history/scales": torch.ones_like(state["history/scales"])})
    return updates(built, 2)


@pytest.mark.parametrize("engine", [FSDP, ZERO_3])
@slow
def test_torchs_attention_is_quantised_as_in_one_process(engine):
    assert distance(on_each(2, attention_updates, engine)[0], attention_updates(ALONE, "engine=ddp")) < 1e-3


class OwnLamb(Lamb):
    """A subclass has no rule, so its own `step` gets the DTensors."""


class NormalisedSgd(torch.optim.Optimizer):
    """Reads a norm as a number, which must be that of the whole tensor."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.sub_(weight.grad / weight.grad.norm().item(), alpha=self.param_groups[0]["lr"])


OPTIMIZERS = {
    "muon": partial(Muon, lr=0.02, eps=1e-4),
    "adafactor": partial(built_in, torch.optim.Adafactor, lr=0.01),
    "lamb": partial(built_in, OwnLamb, lr=0.01, eps=1e-4),
    "normalised": NormalisedSgd,
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_fsdp_shows_an_optimizer_whole_tensors(optimizer):
    assert_same_update(2, FSDP, optimizer=optimizer, clip_norm=0.5)


@pytest.mark.parametrize("engine", [ENGINES["ZeRO-2"], pytest.param(ZERO_3, marks=slow)])
def test_zero_gathers_each_matrix_for_muon(engine):
    assert_same_update(2, engine, model=LENET, optimizer=OPTIMIZERS["muon"], clip_norm=0.5)


def shards_over_the_ranks_own_group(world):
    with mock.patch("torch.cuda.is_available", return_value=True):  # whereupon torch would make another, once with NCCL
        network = under(world, FSDP, {}).execution.network
    return next(network.parameters()).device_mesh.get_group() is torch.distributed.group.WORLD


def test_fsdp_keeps_gloo_for_ranks_that_share_a_gpu():
    assert all(on_each(2, shards_over_the_ranks_own_group))


def skipping_on_the_device(world, optimizer):
    """A CPU takes the branch that only other devices get."""
    options = {"optimizer": optimizer, "precision": precision("fp16", loss_scaling=library.dynamic(2.0**19))}
    on_host, on_device = (under(world, FSDP, options | {"decay": "cosine"}) for _ in range(2))
    expected = updates(on_host, 7)
    assert 0 < on_host.engine.state()["updates"] < 7

    def without_reading(*arguments, **named):
        with mock.patch.multiple(Tensor, __bool__=None, __float__=None, item=None):
            return update(*arguments, **named | {"host_sync": False})

    on_device.engine._apply = without_reading
    return distance(updates(on_device, 7), expected)


@pytest.mark.parametrize("optimizer", [ADAM, OPTIMIZERS["muon"]], ids=["adam", "muon"])
def test_fsdp_can_leave_the_skipping_of_a_step_to_the_device(optimizer):
    assert max(on_each(2, skipping_on_the_device, optimizer)) < 1e-3


class Assigning(NormalisedSgd):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data = weight.data - weight.grad


@pytest.mark.parametrize("optimizer", [OPTIMIZERS["adafactor"], Assigning], ids=["adafactor", "assigning"])
def test_zero_0_takes_any_optimizer(optimizer):
    assert_same_update(2, ENGINES["ZeRO-0"], optimizer=optimizer, clip_norm=0.5, ema=0.5)


def test_flat_pieces_are_given_to_no_optimizer_of_the_users():
    with pytest.raises(UserError, match="NormalisedSgd may take for whole ones"):
        under(ALONE, ENGINES["ZeRO-1"], {"optimizer": NormalisedSgd})


def test_an_optimizer_that_assigns_new_tensors_is_refused():
    with pytest.raises(UserError, match=r"Assigning fails .* assigns to `.data`"):
        updates_of(ALONE, FSDP, {"optimizer": Assigning}, 1)


@pytest.mark.parametrize(
    "optimizer",
    [
        "optimizer=custom optimizer._target_=torch.optim.Adafactor",
        "optimizer=muon",
    ],
)
@slow
def test_such_an_optimizer_and_the_best_weights_resume_with_and_without_fsdp(optimizer):
    base = f"{MLP} {optimizer} optimizer.lr=0.01 data.val_fraction=0.2 train.epochs=4 train.eval_every=2"
    for steps, ranks, engine in [(4, 1, ""), (8, 2, FSDP), (10, 2, FSDP), (12, 2, ENGINES["ZeRO-0"]), (16, 1, "")]:
        run(f"{base} train.max_steps={steps}", "whole")
        lead(ranks, run, f"{base} {engine} train.max_steps={steps}")
    initial = seeded(library.MLP).state_dict()
    for stem in ("model", "best"):
        ours, whole = ({n: t - initial[n] for n, t in weights(folder, stem).items()} for folder in ("run", "whole"))
        assert distance(ours, whole) < 1e-4


class Tied(nn.Module):
    """Its head is its first layer's transpose, and one block's weight is read from outside that block."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(128, 512)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(512, 512), nn.Tanh()) for _ in range(2))
        self.wide = nn.Linear(512, 128)
        self.again = nn.Linear(128, 512)
        self.again.weight = self.first.weight
        self.head = nn.Linear(512, CLASSES)

    def forward(self, images):
        x = self.first(images.flatten(1)[:, None])
        x = self.blocks[1](self.blocks[0](x)) + self.blocks[1][0].bias
        return self.head(self.again(self.wide(x).relu_()))[:, 0]


def units(world):
    model = under(world, FSDP, {"model": Tied}).execution.network.model
    return [name for name, module in model.named_modules() if isinstance(module, FSDPModule)]


def test_tied_weights_leave_the_other_blocks_their_own_units():
    assert on_each(2, units)[0] == ["blocks.0", "wide"]
    assert_same_update(2, FSDP, model=Tied)


def gathered_types(world, options):
    built, types = under(world, FSDP, options), set()
    built.execution.network.model.head.register_forward_hook(lambda head, *_: types.add(head.weight.dtype))
    return updates(built, 3), types


@slow
@pytest.mark.parametrize(
    ("model", "half"),
    [
        (partial(library.MLP, batch_norm=True), precision("fp16_o2", loss_scaling=library.dynamic(256))),
        (VIT, precision("bf16_o2")),
    ],
    ids=["batch-norm", "vit"],
)
def test_fsdp_gathers_in_16_bits_for_o2(model, half):
    options = {"model": model, "precision": half}
    (ours, types), _ = on_each(2, gathered_types, options)
    assert types == {half.half.dtype}
    assert distance(ours, on_each(2, updates_of, "engine=ddp", options, 3)[0]) < 1e-5


@pytest.mark.parametrize("stage", [2, pytest.param(3, marks=slow)])
def test_deepspeed_offloads_the_update(stage):
    Path("offload.json").write_text('{"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}')
    engine = f"{ENGINES[f'ZeRO-{stage}']} engine.config=offload.json"
    assert_same_update(2, engine, optimizer=partial(LAMB, eps=1e-4), accumulate=2, ema=0.5)


def scatters(world, engine):
    built = under(world, engine, {"accumulate": 4})
    with mock.patch.object(_fsdp_param_group, "foreach_reduce", wraps=_fsdp_param_group.foreach_reduce) as reduced:
        built.engine.step(built.loader.batch(1), 1)
    return reduced.call_count


@slow
def test_fsdp_can_reduce_once_for_all_micro_batches():
    once = f"{FSDP} engine.reduce_micro_batches=false"
    assert on_each(2, scatters, FSDP)[0] == 4 * on_each(2, scatters, once)[0] > 0
    assert_same_update(2, once, accumulate=4)


def compiled_blocks(world):
    from torch._dynamo.utils import counters

    counters.clear()
    built = under(world, FSDP, {"model": partial(library.MLP, hidden=[8, 8]), "compile": True})
    return updates(built, 2), counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())


@slow
def test_fsdp_compiles_each_block():
    (ours, graphs, breaks), _ = on_each(2, compiled_blocks)
    assert (graphs, breaks) == (2, 0)
    assert distance(ours, updates(trained(partial(library.MLP, hidden=[8, 8]), library.PLAIN_SGD), 2)) < 1e-5


def messages(world, engine, depth):
    options = {"model": partial(VIT, depth=depth), "optimizer": LAMB, "precision": precision("fp8", level="O3")}
    built = under(world, engine, options)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduced:
        built.engine.step(built.loader.batch(1), 1)
    return sum(call.args[0].dtype == torch.float32 for call in reduced.call_args_list)


@slow
def test_norms_and_amaxes_travel_in_a_few_messages():
    assert on_each(2, messages, FSDP, 1) == on_each(2, messages, FSDP, 3) <= [6, 6]


@pytest.mark.parametrize("engine", [FSDP, pytest.param(ZERO_3, marks=slow)])
def test_each_rank_writes_its_own_part_and_a_damaged_one_is_noticed(engine):
    base = f"{MLP} optimizer=adamw {engine} train.checkpoint_every=2 train.epochs=2"
    lead(2, run, base, "whole")
    lead(2, run, f"{base} train.max_steps=6")
    parts = sorted(Path("run/checkpoints").glob("*.rank*"))
    assert [part.name[:20] for part in parts] == [f"step-00000000{n}.rank{rank}" for n in (4, 6) for rank in (0, 1)]
    assert [load_file(part)["moments/exp_avg/head.weight"].numel() for part in parts] == [24 * CLASSES // 2] * 4
    assert not any(
        "head.weight" in name for name in load_file("run/checkpoints/step-000000006.safetensors") if "steps" not in name
    )

    content = parts[-1].read_bytes()
    parts[-1].write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    lead(2, run, base)
    assert "Resuming after step 4" in Path("run/train.log").read_text()
    assert same_bits(stored("run"), stored("whole"))


def _is_allocated(tensor):
    """A mapped file's storage cannot be resized, and takes memory only where it is read."""
    return not tensor.is_meta and tensor.untyped_storage().resizable()


class Counted(nn.Sequential):
    """Has a file for as long as a whole weight of it lives, and notes how many other models have one."""

    def __init__(self):
        with Path("beside.txt").open("a") as notes:
            print(len(list(Path().glob("*.whole"))), file=notes)
        super().__init__(nn.Flatten(), nn.Linear(128, 2**15), nn.Linear(2**15, CLASSES))
        with tempfile.NamedTemporaryFile(suffix=".whole", dir=".", delete=False) as file:
            weakref.finalize(self[1].weight.untyped_storage(), Path(file.name).unlink)


@slow
@pytest.mark.parametrize("engine", [FSDP, ZERO_3], ids=["FSDP2", "ZeRO-3"])
def test_a_host_holds_the_weights_once(engine):
    on_each(2, updates_of, engine, {"model": Counted}, 0)
    assert Path("beside.txt").read_text().split() == ["0"] * 4, "two trials on rank 0, and a model for each rank"


class Computed(nn.Module):
    """Its constructor reads its weights, and then draws a constant that no `state_dict` holds."""

    def __init__(self, talks=False):
        super().__init__()
        self.talks = talks and dist.is_initialized()
        if self.talks:
            dist.barrier()
        self.first = nn.Linear(128, 9)
        nn.init.orthogonal_(self.first.weight)
        self.head = nn.Linear(9, CLASSES)
        self.head.weight.data /= torch.linalg.matrix_norm(self.head.weight, 2).item()
        self.mixing = torch.randn(9, 9)

    def forward(self, images):
        if self.talks:
            dist.all_reduce(torch.ones(1))
        return self.head(self.first(images.flatten(1)) @ self.mixing)


def start_of(world, engine, model):
    return snapshot(under(world, engine, {"model": model}).engine.weights())


@pytest.mark.parametrize("engine", [FSDP, ZERO_3], ids=["FSDP2", "ZeRO-3"])
@pytest.mark.parametrize("model", [Computed, partial(Computed, talks=True)], ids=["silent", "with-collectives"])
def test_ranks_that_take_turns_start_from_the_model_of_one_process(engine, model):
    for start in on_each(2, start_of, engine, model):
        assert same_bits({name: weight[0] for name, weight in start.items()}, seeded(Computed).state_dict())
    assert_same_update(2, engine, model=model)


def refusal(world, options):
    with pytest.raises(UserError) as caught:
        under(world, FSDP, options)
    return str(caught.value)


def test_a_mistake_that_one_rank_finds_is_raised_on_all():
    for message in on_each(2, refusal, {"model": partial(nn.Linear, 3, CLASSES)}):
        assert message.startswith("The model fails on inputs")
    for message in on_each(2, refusal, {"optimizer": partial(built_in, torch.optim.LBFGS)}):
        assert message.startswith("LBFGS needs a closure")


class LiveBytes(TorchDispatchMode):
    """The most memory that the tensors made in this block have held together."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # it comes back with the local tensors
        result = func(*args, **kwargs or {})
        for tensor in leaves(result):
            if type(tensor) is torch.Tensor and tensor.numel() > 1000 and _is_allocated(tensor):
                self.storages.setdefault(StorageWeakRef(tensor.untyped_storage()), None)
                live = (torch.UntypedStorage._new_with_weak_ptr(each.cdata) for each in self.storages)
                sizes = {
                    each: storage.nbytes()
                    for each, storage in zip(self.storages, live, strict=True)
                    if storage is not None
                }
                self.storages = sizes
                self.peak = max(self.peak, sum(sizes.values()))
        return result


DEEP = f"{MLP} model.hidden=[{','.join(['512'] * 17)}] optimizer=adamw"
DEEP_PARAMETERS = 16 * 512 * 512


def peak_of_a_life(world, overrides):
    gc.collect()
    with LiveBytes() as memory:
        _resume_and_train(world, [job(overrides, "run")])
    return memory.peak / DEEP_PARAMETERS


@slow
@pytest.mark.parametrize("engine", [FSDP, f"{ZERO_3} engine.config=small.json"], ids=["FSDP2", "ZeRO-3"])
def test_no_rank_holds_a_whole_copy_from_its_start_to_its_resumed_end(engine):
    """Half of the weights, the gradients and two moments is 8 bytes a parameter, and a whole copy is 4 more.

    ZeRO has a flat buffer beside them, and a resume a second piece of the moments. Rank 0 gathers the final weights.
    """
    limits = {"reduce_bucket_size": 300_000, "stage3_max_live_parameters": 300_000}
    Path("small.json").write_text(json.dumps({"zero_optimization": limits}))
    Path("run").mkdir()
    needed = 8 if engine == FSDP else 10
    for steps in (2, 4):
        first, second = on_each(2, peak_of_a_life, f"{DEEP} {engine} train.max_steps={steps}")
        assert 8 <= second < needed + 3
        assert first < needed + 4 + 2


@pytest.mark.parametrize("engine", [FSDP, pytest.param(ZERO_3, marks=slow)])
def test_a_forward_pass_saves_no_copy_of_the_weights_and_gives_the_same_update(engine):
    options = {"model": partial(library.MLP, hidden=[512] * 9), "precision": "bf16"}
    built = under(ALONE, engine, options)
    held = []
    built.execution.network.model.head.register_forward_hook(lambda *_: held.extend(memory.storages.values()))
    with LiveBytes() as memory:
        built.engine.step(built.loader.batch(1), 1)
    copies = [size for size in held if size in (2 * 512 * 512, 4 * 512 * 512)]  # in 16 bits, or in 32
    assert len(copies) <= 2, "of eight layers"
    expected = updates(trained(optimizer=library.PLAIN_SGD, **options), 1)
    assert distance(updates_of(ALONE, engine, options, 1), expected) < 1e-5


@slow
@pytest.mark.parametrize(("engine", "name"), [(FSDP, "bf16"), (FSDP, "fp8"), (ZERO_3, "bf16")])
def test_nor_does_a_compiled_block(engine, name, monkeypatch):
    """This back end chooses what to save as Inductor does, and generates no code."""
    monkeypatch.setattr(compiling, "compiled", lambda f, **_: torch.compile(f, backend="aot_eager_decomp_partition"))
    options = {"model": partial(library.MLP, hidden=[96, 96]), "precision": name}
    with mock.patch.object(sharded, "_unpack", wraps=sharded._unpack) as unpacked:
        ours = updates_of(ALONE, engine, options | {"compile": True}, 1)
    saved = [call.args[0][0] for call in unpacked.call_args_list]
    assert [each.shape for each in saved if not isinstance(each, nn.Parameter) and each.numel() >= 96 * 96] == []
    assert distance(ours, updates(trained(optimizer=library.PLAIN_SGD, **options), 1)) < 1e-5
