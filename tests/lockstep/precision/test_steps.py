"""The step count and the scales of `quantize`, from the first step and across other people's checkpoints."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lockstep import UserError, precision, quantize
from tests.support import MLP, PLAIN_SGD, distance, run, same_bits, weights

ENDING = [{"precision": "fp32", "from_step": 5}]
ARGUMENTS = {"fp8": ("fp8", []), "nvfp4": ("nvfp4", []), "an ending": ("mxfp8", ENDING)}
SAMPLES = torch.randn(32, 16, generator=torch.Generator().manual_seed(0)) * torch.linspace(3, 1, 32)[:, None]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return {"loss": F.mse_loss(self.second(self.first(x).tanh()), x)}


def quantized(name, seed=0):
    torch.manual_seed(seed)
    chosen, rules = ARGUMENTS[name]
    return quantize(Net(), chosen, rules=rules)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(SAMPLES[4 * step : 4 * step + 4])["loss"].backward()
        optimizer.step()
    return model.state_dict()


def stored(*parts):
    torch.save([part.state_dict() for part in parts], file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def steps_of(model):
    return precision.state_dict(model)["steps"].item()


@pytest.mark.parametrize("kernel", ["auto", "reference"])
def test_a_layer_without_a_history_scales_each_tensor_by_its_own_amax(kernel, monkeypatch):
    def rounded(values, dtype):
        scale = torch.tensor(torch.finfo(dtype).max) / values.abs().max()
        return (values * scale).to(dtype).double() / scale

    monkeypatch.setenv("LOCKSTEP_KERNEL", kernel)
    layer, x, g = quantize(nn.Linear(16, 8, bias=False), "fp8"), 2000 * torch.randn(4, 16), 1e-9 * torch.randn(4, 8)
    y = layer(x)
    y.backward(g)
    x, w = (rounded(each.detach(), torch.float8_e4m3fn) for each in (x, layer.weight))
    assert distance(y, x @ w.T) < 1e-6
    assert distance(layer.weight.grad, rounded(g, torch.float8_e5m2).T @ x) < 1e-6


@pytest.mark.parametrize("members", [1, 2])
def test_the_first_step_of_the_command_is_that_of_current_scaling(members):
    for name in ("fp8", "fp8_current"):
        run(f"{MLP} {PLAIN_SGD} precision={name} train.max_steps=1 ensemble.size={members}", name)
    assert same_bits(weights("fp8"), weights("fp8_current"))


@pytest.mark.parametrize("name", ARGUMENTS)
@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])
def test_an_optimizers_checkpoint_resumes_it_and_the_weights_fit_the_plain_model(name, frozen):
    def start(seed):
        torch.manual_seed(seed)
        model = Net()
        chosen, rules = ARGUMENTS[name]
        quantize(model.second.requires_grad_(False) if frozen else model, chosen, rules=rules)
        return model, torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])

    model, optimizer = start(0)
    train(model, optimizer, range(3))
    saved = stored(model, optimizer)
    expected = train(model, optimizer, range(3, 8))
    del optimizer
    model, optimizer = start(1)
    for part, state in zip((model, optimizer), saved, strict=True):
        part.load_state_dict(state)
    assert same_bits(train(model, optimizer, range(3, 8)), expected)
    assert "lockstep" not in optimizer.param_groups[0]
    Net().load_state_dict(saved[0], strict=True)


def test_an_optimizer_that_was_loaded_before_quantize_stops_with_the_fix():
    model = quantized("nvfp4")
    train(model, optimizer := torch.optim.AdamW(model.parameters()), range(2))
    optimizers = [torch.optim.AdamW((plain := Net()).parameters()), torch.optim.AdamW((other := Net()).parameters())]
    for each in optimizers:
        each.load_state_dict(*stored(optimizer))
    with pytest.raises(UserError, match=r"step 2 of a quantised training.*quantize before optimizer\.load_state_dict"):
        train(quantize(plain, "nvfp4"), optimizers[0], [2])
    del optimizers[1].param_groups[0]["lockstep"]
    train(quantize(other, "nvfp4"), optimizers[1], [2])
    assert steps_of(other) == 1


def test_with_other_layers_the_count_goes_on_and_the_scales_start_anew():
    model = quantized("fp8")
    train(model, optimizer := torch.optim.AdamW(model.parameters()), range(2))
    other = quantize(Net(), "fp8", exclude=["first"])
    torch.optim.AdamW(other.parameters()).load_state_dict(*stored(optimizer))
    assert (steps_of(other), precision.state_dict(other)["amaxes"].any()) == (2, False)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_resumes_it():
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model, resumed = quantized("nvfp4"), quantized("nvfp4", seed=1)
    optimizer, theirs = (torch.optim.AdamW(each.parameters()) for each in (model, resumed))
    get_state_dict(model, optimizer)
    train(model, optimizer, range(3))
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id="saved")
    dcp.load(state := dict(zip("mo", get_state_dict(resumed, theirs), strict=True)), checkpoint_id="saved")
    set_state_dict(resumed, theirs, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert steps_of(resumed) == 3
    assert same_bits(train(resumed, theirs, range(3, 6)), train(model, optimizer, range(3, 6)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ARGUMENTS)
def test_it_resumes_under_transformers_trainer(name):
    from transformers import Trainer, TrainingArguments

    def fit(model, folder, checkpoint=None):
        sizes = {"max_steps": 7, "save_steps": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        arguments = TrainingArguments(folder, learning_rate=0.01, use_cpu=True, disable_tqdm=True, **sizes)
        Trainer(model, arguments, train_dataset=[{"x": x} for x in SAMPLES]).train(checkpoint)
        assert steps_of(model) == 7
        return model.state_dict()

    whole = fit(quantized(name), "whole")
    assert same_bits(fit(quantized(name, seed=1), "resumed", "whole/checkpoint-3"), whole)


@pytest.mark.slow
@pytest.mark.parametrize("name", ARGUMENTS)
@pytest.mark.filterwarnings("ignore")
def test_it_resumes_under_lightning(name):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, seed):
            super().__init__()
            self.net = quantized(name, seed)

        def training_step(self, x):
            return self.net(x)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.01)

    def fit(module, epochs, checkpoint=None):
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"], False)
        trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", **quiet)
        trainer.fit(module, torch.utils.data.DataLoader(SAMPLES, 12), ckpt_path=checkpoint)
        trainer.save_checkpoint("last.ckpt")
        return module.state_dict()

    whole = fit(Module(0), 3)
    fit(Module(0), 1)
    assert same_bits(fit(Module(1), 3, "last.ckpt"), whole)


@pytest.mark.parametrize("name", ARGUMENTS)
@pytest.mark.parametrize("where", ["backward", "after"])
def test_an_optimizer_for_each_parameter_makes_one_step_an_iteration(name, where):
    def step(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    usual = quantized(name)
    model = copy.deepcopy(usual)
    optimizers = {weight: torch.optim.AdamW([weight]) for weight in model.parameters()}
    for weight in optimizers if where == "backward" else ():
        weight.register_post_accumulate_grad_hook(step)
    for x in SAMPLES.split(4):
        model(x)["loss"].backward()
        for weight in optimizers if where == "after" else ():
            step(weight)
    assert steps_of(model) == 8
    assert same_bits(model.state_dict(), train(usual, torch.optim.AdamW(usual.parameters()), range(8)))


def test_steps_are_counted_where_the_backward_pass_cannot_be_seen():
    model = quantized("an ending")
    optimizers = [torch.optim.SGD(layer.parameters()) for layer in (model.first, model.second)]
    fast = torch.compile(model, backend="aot_eager")
    for x in SAMPLES.split(4)[:4]:
        fast(x)["loss"].backward(inputs=list(model.parameters()))
        for optimizer in optimizers:
            optimizer.step()
    assert steps_of(model) == 4
    assert model(SAMPLES)["loss"].item() == pytest.approx(precision.unquantize(model)(SAMPLES)["loss"].item(), 1e-6)
