"""Derivatives are those of the dequantized layer, by whatever road they are taken, or there is an error."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.autograd import forward_ad

import qops
from qops import MarlinQTensor, QuantizedTokens

CONFIGS = {"int4": qops.marlin_int4(32, search=False), "qqq": qops.qqq_w4a8(32, search=False)}
PRODUCTS = {
    "linear": F.linear,
    "mm": lambda x, w, b: torch.mm(x, w.t()) + b,
    "over channels": lambda x, w, b: (x + b) @ w,
}


def layers(name="int4", device="cpu"):
    """A quantized layer, and its dense twin."""
    layer = nn.Linear(64, 64, device=device)
    dense = copy.deepcopy(layer)
    qops.quantize_(layer, CONFIGS[name])
    dense.weight.data = layer.weight.dequantize()
    return layer, dense


def dual(f, x, b):
    with forward_ad.dual_level(), torch.no_grad():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()), forward_ad.make_dual(b, b))).tangent


def backward(f, x, b):
    x, b = x.clone().requires_grad_(), b.clone().requires_grad_()
    y = f(x, b)
    return torch.autograd.grad(y, (x, b), torch.arange(64.0, device=x.device).expand_as(y) / 64)


def by_row(f):
    return lambda x, b: func.vmap(f, (0, None))(x[:, None], b)


def gradient(f):
    return func.grad(lambda x, b: f(x, b).sum(), (0, 1))


ROADS = {
    "jvp": lambda f, x, b: func.jvp(f, (x, b), (x.cos(), b))[1],
    "dual": dual,
    "jacfwd": lambda f, x, b: func.jacfwd(f, (0, 1))(x, b),
    "jacrev": lambda f, x, b: func.jacrev(f, (0, 1))(x, b),
    "grad for each row": lambda f, x, b: by_row(gradient(f))(x, b),
    "backward through vmap": lambda f, x, b: backward(by_row(f), x, b),
    "hessian": lambda f, x, b: func.hessian(lambda x: f(x.sin(), b).sum())(x),
    "outer grad": lambda f, x, b: func.grad(lambda x: func.grad(lambda c: (f(x, b) * c).sum())(b).sum())(x),
}


@pytest.mark.parametrize("road", ROADS)
@pytest.mark.parametrize("name", CONFIGS)
def test_transforms(name, road, device):
    layer, dense = layers(name, device)
    x, b = torch.randn(2, 64, device=device), layer.bias.detach()
    for spelling, product in PRODUCTS.items():
        # For mm, PyTorch's own rule runs the layer on the tangent, which is then rounded as any input is.
        runs_layer = spelling == "mm" and (name == "qqq" or device == "cuda")
        twin = dense.weight.detach()
        if runs_layer and (name, road) == ("int4", "jacfwd"):
            twin = twin.bfloat16().float()
        got, expected = (
            ROADS[road](lambda x, b, w=w, f=product: f(x, w, b), x, b) for w in (layer.weight, twin)
        )
        if runs_layer and road in ("jvp", "dual"):
            expected = product(x.cos(), layer.weight, b)
        torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_transform_keeps_the_value(name):
    (layer, _), x = layers(name), torch.randn(3, 64)
    assert torch.equal(func.jvp(layer, (x,), (x,))[0], layer(x))


def test_the_weight_as_an_argument_of_a_transform():
    x = torch.randn(2, 64)

    def gradients(layer):
        parameters = {name: p.detach() for name, p in layer.named_parameters()}
        return func.grad(lambda p, x: func.functional_call(layer, p, x).sum(), 1)(parameters, x)

    torch.testing.assert_close(*map(gradients, layers()))


def test_the_bias_after_quantized_tokens():
    (layer, _), b = layers("qqq"), torch.randn(64)
    tokens = QuantizedTokens.from_float(torch.randn(1, 64))
    assert torch.equal(func.jvp(lambda b: F.linear(tokens, layer.weight, b), (b,), (b,))[1], b[None])


@pytest.mark.parametrize(("name", "road"), [("int4", "jvp"), ("qqq", "jvp"), ("int4", "grad for each row")])
def test_compiled_transforms(name, road):
    (layer, dense), x = layers(name), torch.randn(2, 64)

    def run(layer):
        return ROADS[road](lambda x, b: layer(x) + b, x, x[0].clone())

    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(run, backend="aot_eager", fullgraph=True)(layer), run(dense))


def test_the_ops_refuse_what_they_lack():
    w, x = layers()[0].weight.packed, torch.randn(2, 64)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        func.jvp(lambda x: torch.ops.qops.linear(x, *w, None, None), (x,), (x,))
    with pytest.raises(NotImplementedError, match="none for a scale"):
        torch.ops.qops.linear(x, *w, None, torch.ones(2, requires_grad=True)).sum().backward()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", CONFIGS)
def test_cond(name, compiled):
    (layer, dense), x = layers(name), torch.randn(2, 64, requires_grad=True)

    def run(x):
        return torch.cond(x.abs().sum() > 0, lambda x: layer(x), lambda x: x * 2, (x,))

    torch.compiler.reset()
    y = (torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run)(x)
    assert torch.equal(y, layer(x))
    torch.testing.assert_close(
        torch.autograd.grad(y.sum(), (x, layer.bias)), torch.autograd.grad(dense(x).sum(), (x, dense.bias))
    )


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("name", "over_channels"), [("int4", False), ("qqq", False), ("int4", True)])
def test_a_write_between_the_passes(name, over_channels, compiled, device):
    (layer, _), x = layers(name, device), torch.randn(2, 64, device=device, requires_grad=True)
    run = (lambda x: x @ layer.weight) if over_channels else layer
    torch.compiler.reset()
    run = torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run
    writes = [
        lambda other: layer.load_state_dict(other.state_dict()),
        lambda other: layer.weight.data.t().copy_(other.weight.t()),
        lambda other: setattr(layer.weight, "data", other.weight.data),
    ]
    for write in writes:
        y, w = run(x), layer.weight.dequantize()
        write(layers(name, device)[0])
        try:
            (grad,) = torch.autograd.grad(y.sum(), x)
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
        else:  # the weights of the forward pass were kept
            torch.testing.assert_close(grad[0], w.sum(int(over_channels)))


def test_a_compiled_write_between_the_passes(device):
    (layer, _), (other, _) = layers(device=device), layers(device=device)
    y = layer(torch.randn(2, 64, device=device, requires_grad=True))
    torch.compile(lambda: layer.weight.copy_(other.weight), fullgraph=True)()
    assert torch.equal(layer.weight, other.weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_data_of_a_dense_weight_cannot_become_quantized(mode):
    (layer, dense), x = layers(), torch.randn(2, 64)
    before = dense(x)
    with mode(), pytest.raises(TypeError, match="cannot become quantized"):
        dense.weight.data = layer.weight
    assert torch.equal(dense(x), before)
    dense._apply(lambda t: layer.weight.clone() if t.ndim == 2 else t)  # this replaces the parameter
    assert isinstance(dense.weight, MarlinQTensor) and torch.equal(dense(x), layer(x))


def test_a_cast_to_float64_says_how_to_undo_it():
    model, x = nn.Sequential(nn.LayerNorm(64), layers()[0]), torch.randn(2, 64)
    before = model(x)
    with pytest.raises(TypeError, match="cast the model back"):
        model.double()
    assert torch.equal(model.float()(x), before)
