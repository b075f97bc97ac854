"""A compiled model is given a weight's parts, and never the subclass, and yet follows every change to it."""

import functools

import peft
import pytest
import torch
import torchao
from torch import nn
from transformers.pytorch_utils import Conv1D

import qops
from qops import MarlinQTensor


def network(seed=0, device="cpu"):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64, bias=False)).to(device)


def quantized(seed=0, device="cpu", config=None):
    model = network(seed, device)
    qops.quantize_(model, config or qops.marlin_int4(search=False))
    return model


def traced(model):
    """The compiled model, and the list of each graph's inputs."""
    inputs = []
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend=lambda g, given: inputs.append(given) or g), inputs


def by_torchao():
    torchao.quantization.quantize_(model := network(), qops.marlin_int4())
    return model


def with_pool():
    model = quantized()
    model.pool = qops.lora.AdapterPool(model)
    return model


def with_hook():
    model = quantized()
    model[0].register_forward_hook(lambda module, args, y: y * 2)
    return model


def conv1d():
    qops.quantize_(model := nn.Sequential(Conv1D(32, 64)), qops.marlin_int4())
    return model


@pytest.mark.parametrize(
    "make",
    [
        quantized,
        lambda: quantized(config=qops.qqq_w4a8(-1)),
        lambda: peft.get_peft_model(quantized(), peft.LoraConfig(target_modules=["0"])),
        by_torchao,
        with_pool,
        with_hook,
        conv1d,
    ],
)
@torch.no_grad()
def test_the_graph_holds_only_static_parts(make):
    model, x = make(), torch.randn(3, 64)
    compiled, graphs = traced(model)
    assert torch.equal(compiled(x), model(x))
    (inputs,) = graphs
    assert not any(isinstance(t, MarlinQTensor) for t in inputs)
    # A CUDA graph would copy any other input at each call.
    moving = [
        t for t in inputs if isinstance(t, torch.Tensor) and not hasattr(t, "_dynamo_static_input_type")
    ]
    assert [id(t) for t in moving] == [id(x)]


def requantized(w):
    return nn.Parameter(MarlinQTensor.from_float(w.dequantize(), qops.marlin_int8()), False)


CHANGES = {
    "load_state_dict": lambda model, other: model.load_state_dict(other.state_dict()),
    "assign": lambda model, other: model.load_state_dict(other.state_dict(), assign=True),
    "copy_": lambda model, other: model[2].weight.copy_(other[2].weight),
    "assignment": lambda model, other: setattr(model[2], "weight", other[2].weight),
    "data": lambda model, other: setattr(model[2].weight, "data", other[2].weight),
    "dense": lambda model, other: setattr(model[2], "weight", nn.Parameter(other[2].weight.dequantize())),
    "scheme": lambda model, other: setattr(model[2], "weight", requantized(other[2].weight)),
    "to": lambda model, other: model.half().float()[2].weight.copy_(other[2].weight),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@torch.no_grad()
def test_no_weight_is_stale(change, device):
    model, x = quantized(0, device), torch.randn(3, 64, device=device)
    compiled = torch.compile(model, mode="reduce-overhead") if device == "cuda" else traced(model)[0]
    before = [compiled(x).clone() for _ in range(3)][-1]
    change(model, quantized(1, device))
    for _ in range(3):
        torch.testing.assert_close(compiled(x), model(x))
    assert not torch.allclose(model(x), before)
    torch.compiler.reset()


@torch.no_grad()
def test_a_layer_costs_one_guard_and_a_tie_may_be_undone():
    guards, x = [], torch.randn(3, 128)
    model = nn.Sequential(quantized(0)[2], quantized(0)[0], quantized(1)[2])
    torch.compiler.reset()
    options = {"guard_filter_fn": lambda found: [guards.append(guard) or True for guard in found]}
    torch.compile(model, backend="eager", options=options)(x)
    names = [guard.name for guard in guards]
    assert [name.rpartition("]")[2] for name in names if "['weight']" in name] == ["._signature"] * 3

    compiled, graphs = traced(model)
    assert torch.equal(compiled(x), model(x))
    assert sum(t.numel() == 0 for t in graphs[0]) == 2  # the extents

    other, model[2].weight = model[2].weight, model[0].weight
    compiled, _ = traced(model)
    tied = compiled(x)
    model[2].weight = other
    assert torch.equal(compiled(x), model(x)) and not torch.equal(model(x), tied)


@torch.no_grad()
def test_a_graph_that_writes_to_a_weight_takes_it_whole():
    def run(x, layer, other):
        first = layer(x)
        layer.weight.copy_(other.weight)
        return first, layer(x)

    x, (compiled, graphs) = torch.randn(3, 128), traced(run)
    torch.testing.assert_close(
        compiled(x, quantized(0)[2], quantized(1)[2]), run(x, quantized(0)[2], quantized(1)[2])
    )
    assert sorted(type(t).__name__ for t in graphs[0]) == ["MarlinQTensor", "MarlinQTensor", "Tensor"]


def test_float_layers_and_wrappers_of_them_are_traced_as_ever():
    quantized()
    layer, x, graphs = nn.Linear(4, 4), torch.randn(2, 4), []
    stock = layer.forward
    layer.forward = functools.wraps(stock)(lambda x: stock(x).neg())
    compiled = torch.compile(nn.Sequential(layer), fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    assert torch.equal(compiled(x), -stock(x))
    assert [n.target for n in graphs[0].graph.nodes if n.op.startswith("call")] == [
        nn.functional.linear,
        "neg",
    ]
