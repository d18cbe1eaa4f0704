"""Routers and adapters stay in high precision unless they are asked for, and nothing else is taken for one."""

import pytest
import torch
from torch import nn

from lockstep import quantize
from lockstep.precision import health
from lockstep.precision.spared import adapters, routers


def module(**parts):
    return nn.ModuleDict({"block": nn.ParameterDict(parts)})


def linears(count=4):
    return nn.ModuleList(nn.Linear(16, 16) for _ in range(count))


def frozen(inner=16, outer=16):
    return nn.Linear(inner, outer).requires_grad_(False)


STACK = torch.zeros(4, 16, 16)


@pytest.mark.parametrize(
    ("parts", "found"),
    [
        ({"experts": linears(), "choose": nn.Linear(16, 4), "out": nn.Linear(16, 16)}, ["choose"]),
        ({"mlps": linears(), "gate": nn.Sequential(nn.Linear(16, 8), nn.Linear(8, 4))}, ["gate.1"]),
        ({"w1": STACK, "w_gate": torch.zeros(16, 4)}, ["w_gate"]),
        ({"experts": STACK, "gate": nn.Linear(16, 4), "mlp": nn.ModuleDict({"gate_proj": nn.Linear(16, 4)})}, ["gate"]),
        ({"flat": torch.zeros(64, 16), "router": nn.ModuleDict({"layer": nn.Linear(16, 4)})}, ["router.layer"]),
        ({"experts": nn.ModuleDict({"base": nn.ParameterList([STACK])}), "gate": nn.Linear(16, 4)}, ["gate"]),
        ({"gate_proj": nn.Linear(16, 4), "router_gate": nn.Linear(16, 4)}, ["router_gate"]),
        ({"layers": linears(), "head": nn.Linear(16, 4)}, []),
        ({"gate_proj": nn.Linear(16, 4), "down_proj": nn.Linear(4, 16)}, []),
    ],
)
def test_what_is_a_router(parts, found):
    assert list(routers(module(**parts))) == [f"block.{name}" for name in found]


@pytest.mark.parametrize(
    ("parts", "found"),
    [
        ({"base": frozen(16, 32), "a": nn.Linear(16, 2), "b": nn.Linear(2, 32)}, {"a", "b"}),
        ({"base": frozen(16, 32), "A": torch.zeros(16, 2), "B": torch.zeros(2, 32)}, {"A", "B"}),
        ({"lora_down": frozen(16, 2), "lora_up": frozen(2, 16), "lora_base": frozen()}, {"lora_down", "lora_up"}),
        ({"o": nn.Linear(16, 16), "q_a": nn.Linear(16, 2), "q_b": nn.Linear(2, 16)}, set()),
        ({"q": frozen(), "k": nn.Linear(16, 4), "v": nn.Linear(16, 4), "exploration": nn.Linear(16, 2)}, set()),
        ({"q": frozen(), "fc1": nn.Linear(16, 64), "fc2": nn.Linear(64, 16)}, set()),
    ],
)
def test_what_is_an_adapter(parts, found):
    assert adapters(module(**parts)) == {f"block.{name}" for name in found}


@pytest.mark.parametrize(("include", "count"), [(None, 1), (["*"], 3)])
def test_pefts_adapters_are_converted_only_on_request(include, count):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(nn.Sequential(nn.Linear(16, 16)), peft.LoraConfig(r=4, target_modules=["0"]))
    with health(quantize(model, "nvfp4", include=include)) as found:
        model(torch.randn(8, 16)).sum().backward()
    assert (len(found.layers), len(found.left), next(iter(found.layers))) == (
        count,
        3 - count,
        "base_model.model.0.base_layer",
    )
