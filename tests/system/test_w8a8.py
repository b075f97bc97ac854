"""W8A8 as a user meets it: the configs, each scaling on each back end, compiled models and calibration."""

import copy
import io
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.utils import run_and_get_code

from qops import MarlinQTensor, QuantizedTokens, quantize_, w8a8_fp8, w8a8_int8
from qops.layout import unpack_tokens
from qops.ops import a8
from qops.scheme import ACTIVATION_DTYPES, FLOAT_DTYPES
from qops.tensor import from_plain, to_plain
from tests.backends.test_backends import backend  # noqa: F401
from tests.support.weights import assert_linear_a8, random_plain

# ruff: noqa: F811
N, K = 72, 300
BF16 = torch.bfloat16
STATIC = 2**-7 * 0.75  # under it, the largest values saturate in either type
SCALINGS = "token", "group", "tensor", STATIC


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


def weight(kind, scaling, device="cpu"):
    plain = random_plain(kind, N, K, BF16, device)
    return from_plain(replace(plain, scheme=replace(plain.scheme, scaling=scaling)), BF16)


def layer_of(w):
    layer = nn.Linear(K, N, device=w.device, dtype=BF16)
    layer.weight = nn.Parameter(w, requires_grad=False)
    return layer


def tokens(m, device="cpu"):
    """Each token, and each group of one, has a size of its own."""
    sizes = torch.rand(m, 1) + 0.5, torch.tensor([1.0, 0.1, 3.0]).repeat_interleave(128)[:K]
    return (torch.randn(m, K) * sizes[0] * sizes[1]).to(device, BF16)


def rounded(x, activations, scaling):
    """The definition, written apart from qops's. A float64 quotient rounds to the float32 one."""
    x, limits = x.detach().double(), (-448, 448) if activations == "fp8" else (-128, 127)
    if scaling == "group":
        q, scales = zip(*(rounded(part, activations, "token") for part in x.split(128, -1)), strict=True)
        return torch.cat(q, -1), torch.stack(scales, -1)
    peaks = x.abs().amax(-1) if scaling == "token" else x.abs().max().expand(x.shape[:-1])
    scales = (peaks / limits[1] if isinstance(scaling, str) else torch.full_like(peaks, scaling)).float()
    q = (x / scales[..., None]).nan_to_num().float().clamp(*limits)
    return (q if activations == "fp8" else q.round()).to(ACTIVATION_DTYPES[activations]), scales


def assert_w8a8(y, x, w, bias=None):
    assert_linear_a8(y, *rounded(x, w.scheme.activations, w.scheme.scaling), to_plain(w), x.dtype, bias)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("kind", ["w8a8_int8", "w8a8_fp8", "w8a8_fp8_g128"])
def test_each_scaling_on_each_back_end(backend, kind, scaling):
    layer, x = layer_of(weight(kind, scaling, backend.device)), tokens(6, backend.device).view(2, 3, K)
    x[0, 1], x[1, 0, 128:256] = 0, 0
    assert_w8a8(layer(x), x, layer.weight, layer.bias)
    assert layer(x[:0]).shape == (0, 3, N)

    activations = layer.weight.scheme.activations
    q, scales = a8.quantize_tokens(x, ACTIVATION_DTYPES[activations], scaling)
    expected = rounded(x, activations, scaling)
    assert torch.equal(unpack_tokens(q, K).float(), expected[0].float()) and torch.equal(scales, expected[1])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("kind", ["w8a8_int8", "w8a8_fp8"])
def test_a_token_that_is_not_finite_spoils_its_own_row_alone(device, kind, scaling):
    w, x = weight(kind, scaling, device), tokens(3, device)
    x[0, 200], x[2, 3] = torch.nan, -torch.inf
    y = F.linear(x, w)
    assert y.isfinite().sum(1).tolist() == [0, N, 0]
    assert_w8a8(y[1], x[1], w)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize(
    ("per", "shared"), [("channel", (1, K)), ("tensor", (200, K)), ("block", (128, 128))]
)
@pytest.mark.parametrize(("config", "largest", "error"), [(w8a8_int8, 127, 0.015), (w8a8_fp8, 448, 0.03)])
def test_each_scale_takes_the_peak_of_its_weights_to_the_largest_code(
    config, largest, error, per, shared, dtype
):
    w = torch.randn(200, K).to(dtype)
    plain = config(per).quantize(w)
    peaks = F.max_pool2d(w.abs().float()[None], shared, ceil_mode=True)[0].repeat_interleave(shared[0], 0)[
        :200
    ]
    torch.testing.assert_close(plain.scales.float(), peaks / largest, rtol=2**-8, atol=0)
    assert (plain.dequantize() - w).norm() < error * w.float().norm()
    assert plain.scheme.scaling == ("group" if per == "block" else "token")

    w[0], w[1, 0] = 0, torch.finfo(dtype).max
    dense = MarlinQTensor.from_float(w, config(per)).dequantize()
    assert dense.isfinite().all() and not dense[0].any()


def test_bad_options_are_refused_before_the_model_changes():
    with pytest.raises(ValueError, match="per must be"):
        w8a8_fp8(128)
    with pytest.raises(ValueError, match="scaling must be"):
        w8a8_int8(scaling="dynamic")
    model = nn.Sequential(nn.Linear(64, 2), nn.Linear(2**17, 1))
    with pytest.raises(ValueError, match="layer '1' is too wide for w8a8_int8"):
        quantize_(model, w8a8_int8())
    with pytest.raises(ValueError, match=r"layer '1' cannot take scaling='static' .* calibration="):
        quantize_(model, {"0": w8a8_fp8(), "1": w8a8_fp8(scaling="static")})
    assert not isinstance(model[0].weight, MarlinQTensor)
    with pytest.raises(ValueError, match="static scale is 0"):
        torch.ops.qops.quantize_scaled(tokens(2), torch.int8, "static", 0.0)


@pytest.mark.parametrize("scaling", ["group", STATIC])
def test_the_scaling_survives_every_copy_and_cut(scaling):
    w, file, x = weight("w8a8_fp8_g128", scaling), io.BytesIO(), tokens(3)
    torch.save(w, file)
    file.seek(0)
    for other in (
        torch.load(file, weights_only=True),
        copy.deepcopy(w),
        w.half(),
        w[3:9],
        torch.cat([w, w]),
        w.T,
    ):
        assert other.scheme == w.scheme and f"scaling={scaling}" in repr(other)
    assert_w8a8(F.linear(x[:, 128:], w[:, 128:]), x[:, 128:], w[:, 128:])
    per_token = weight("w8a8_fp8_g128", "token")
    with pytest.raises(ValueError, match="for fp8 activations scaled"):
        per_token.copy_(w)
    with pytest.raises(ValueError, match="weight 0 has scaling"):
        torch.cat([w, per_token])


def test_tokens_that_arrive_quantized(device):
    w, x = weight("w8a8_int8", "token", device), tokens(5, device)
    assert torch.equal(F.linear(QuantizedTokens.from_float(x), w), F.linear(x, w))


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_pass_straight_through_the_rounding(device, compiled):
    layer, x = layer_of(weight("w8a8_fp8_g128", "group", device)), tokens(4, device).requires_grad_()
    y = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(x)
    assert_w8a8(y, x, layer.weight, layer.bias)
    y.backward(grad := torch.randn_like(y))
    torch.testing.assert_close((layer.bias.grad, x.grad), (grad.sum(0), grad @ layer.weight.dequantize()))


@torch.no_grad()
def test_layers_share_a_quantizer_and_a_call_only_under_one_scaling(device):
    scalings = "group", STATIC, "group", STATIC, 2 * STATIC
    layers, x = (
        nn.ModuleList(layer_of(weight("w8a8_fp8", each, device)) for each in scalings),
        tokens(5, device),
    )
    got, (code,) = run_and_get_code(
        torch.compile(lambda x: [f(x) for f in layers], fullgraph=True, dynamic=True), x
    )
    for y, layer in zip(got, layers, strict=True):
        assert_w8a8(y, x, layer.weight, layer.bias)
    assert [code.count(f"qops.{op}.default(") for op in ("quantize_scaled", "linear_many", "linear_a8")] == [
        3,
        2,
        1,
    ]


@torch.no_grad()
def test_compiled_code_tells_static_scales_apart(device):
    compiled, x = (
        torch.compile(lambda layer, x: layer(x), fullgraph=True, backend="aot_eager"),
        tokens(3, device),
    )
    for scale in STATIC, 3 * STATIC, 5 * STATIC:
        layer = layer_of(weight("w8a8_int8", scale, device))
        assert_w8a8(compiled(layer, x), x, layer.weight, layer.bias)
    assert torch.equal(torch.export.export(layer, (x,)).module()(x), layer(x))


@pytest.mark.parametrize("options", [("group", 0.0), ("static", STATIC)])
def test_opcheck(device, options):
    torch.library.opcheck(torch.ops.qops.quantize_scaled, (tokens(3, device), torch.int8, *options))


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layer, self.unused = nn.RMSNorm(64), nn.Linear(64, 32), nn.Linear(64, 32)
        self.norm.weight.data[::16] = 50

    def forward(self, x):
        return self.layer(self.norm(x))


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:1 of 2 layers could not be calibrated")
def test_calibration_finds_the_static_scale_of_the_smoothed_input():
    stock, x, errors = Normed(), torch.randn(512, 64), []
    stock.layer.weight[:, ::16] /= 50
    for smooth in False, True:
        model = copy.deepcopy(stock)
        report = quantize_(model, w8a8_int8(scaling="static", smooth=smooth), calibration=x.split(128))
        assert model.layer.weight.scheme.scaling == pytest.approx(model.norm(x).abs().max().item() / 127)
        assert "int8 activations scaled by" in report.quantized["layer"]
        assert model.unused.weight.scheme.scaling == "token"
        errors.append((model(x) - stock(x)).norm())
    assert errors[1] < errors[0] / 4


@pytest.mark.gpu
@pytest.mark.parametrize(
    "config", [w8a8_int8(), w8a8_fp8(), w8a8_fp8("block"), w8a8_fp8(scaling="tensor")], ids=repr
)
@torch.no_grad()
def test_a_cuda_graph_follows_its_input(config):
    layer, x, graph = nn.Linear(K, N, device="cuda", dtype=BF16), tokens(8, "cuda"), torch.cuda.CUDAGraph()
    quantize_(layer, config)
    layer(x)
    with torch.cuda.graph(graph):
        y = layer(x)
    x.normal_()
    graph.replay()
    assert_w8a8(y, x, layer.weight, layer.bias)
