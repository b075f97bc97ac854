"""W4A8 as a user meets it: the configs, the tensor, quantized tokens and compiled models."""

import copy
import io
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code

from qops import MarlinQTensor, QuantizedTokens, marlin_int4, qqq_w4a8, quantize_, w4a8_fp8
from qops.backends import dispatch
from qops.scheme import FLOAT_DTYPES, round_tokens
from qops.tensor import from_plain, to_plain
from tests.support.weights import assert_linear, assert_linear_a8, random_plain, random_tokens

N, K = 72, 320
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
pytestmark = pytest.mark.filterwarnings("ignore:qops runs w4a8_fp8 weight-only")


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    dispatch._fp8_runs.cache_clear()


def randn(*shape, device="cpu", dtype=BF16):
    return torch.randn(shape, device=device, dtype=dtype)


def layer_for(config, device="cpu"):
    layer = nn.Linear(K, N, device=device, dtype=BF16)
    quantize_(layer, config)
    return layer


def assert_w4a8(y, x, w, bias=None, target=torch.int8):
    assert_linear_a8(y, *round_tokens(x, target), to_plain(w), x.dtype, bias)


@pytest.mark.parametrize("m", [0, 1, 17])
@pytest.mark.parametrize("group_size", [32, 64, 128, 256, -1, None])
def test_every_group_size_gives_the_right_answer(device, group_size, m):
    """Elsewhere, NaN at some group sizes: https://github.com/HandH1998/QQQ/issues/9"""
    layer, x = layer_for(qqq_w4a8(group_size), device), randn(m, K, device=device)
    assert_w4a8(layer(x), x, layer.weight, layer.bias)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("group_size", [32, 128])
def test_qqq_never_saturates_and_loses_little_to_its_second_rounding(group_size, dtype):
    w = randn(64, 512, dtype=dtype) * 0.02
    plain = qqq_w4a8(group_size).quantize(w)
    assert plain.scales.abs().max() * 8 <= 127
    weight_only = marlin_int4(group_size, symmetric=True).quantize(w)
    assert (plain.dequantize() - w).norm() < 1.01 * (weight_only.dequantize() - w).norm()


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("config", [qqq_w4a8(32), qqq_w4a8(-1), w4a8_fp8()], ids=repr)
def test_extreme_weights_stay_finite(config, dtype):
    w, info = randn(5, 256, dtype=dtype), torch.finfo(dtype)
    w[0], w[1, :128], w[2, 0], w[3, 1], w[4] = 0, 0, info.max, -info.max, w[4] * info.tiny
    dense = MarlinQTensor.from_float(w, config).dequantize()
    assert dense.isfinite().all() and not dense[0].any() and not dense[1, :128].any()
    assert dense[2, 0] > 0.8 * info.max and dense[3, 1] < -0.8 * info.max


def test_what_cannot_be_exact_is_refused_before_the_model_changes():
    model = nn.Sequential(nn.Linear(64, 2), nn.Linear(2**17, 1))
    with pytest.raises(ValueError, match=r"layer '1' is too wide .* could overflow"):
        quantize_(model, qqq_w4a8())
    assert not isinstance(model[0].weight, MarlinQTensor)
    for config in qqq_w4a8, w4a8_fp8:
        with pytest.raises(ValueError, match="group_size must be"):
            config(16)


def test_a_wrong_width_is_refused_though_padding_would_hide_it(device):
    with pytest.raises(ValueError, match=f"takes {K} inputs"):
        layer_for(qqq_w4a8(), device)(randn(2, K + 1, device=device))


def test_fp8_adds_no_rounding_to_the_weights():
    w = randn(N, K)
    pair = (MarlinQTensor.from_float(w, config) for config in (w4a8_fp8(), marlin_int4(128, symmetric=True)))
    assert torch.equal(*pair)


@pytest.mark.parametrize("compiled", [False, True])
def test_fp8_off_hopper_warns_once_and_runs_weight_only(compiled):
    layer, x = layer_for(w4a8_fp8()), randn(3, K)
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        y, _ = run(x), run(x[:2])
    assert sum("weight-only on cpu" in str(warning.message) for warning in caught) == 1
    assert_linear(y, x, to_plain(layer.weight), layer.bias)


@pytest.mark.gpu
@pytest.mark.parametrize("group_size", [64, 128, -1])
def test_fp8_on_hopper_rounds_the_activations_and_does_not_warn(group_size):
    if reason := dispatch.obstacle("wgmma", torch.device("cuda")):
        pytest.skip(reason)
    layer, x = layer_for(w4a8_fp8(group_size), "cuda"), randn(17, K, device="cuda")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "qops")
        y = layer(x)
    assert_w4a8(y, x, layer.weight, layer.bias, FP8)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), y)


def test_the_activations_survive_every_copy_and_are_shown():
    layer = nn.Linear(K, N)
    assert quantize_(layer, qqq_w4a8(-1)).quantized == {"": "int4, per channel, int8 activations"}
    w, file = layer.weight, io.BytesIO()
    torch.save(w, file)
    file.seek(0)
    for other in torch.load(file, weights_only=True), copy.deepcopy(w), w.half(), w[3:9], w[:, 5:99], w.T:
        assert other.scheme == w.scheme and "activations=int8" in repr(other)
    weight_only = from_plain(random_plain("int4_sym_g128", N, K), BF16)
    with pytest.raises(ValueError, match=r"cannot copy int4 .* for fp8 activations"):
        weight_only.copy_(layer_for(w4a8_fp8()).weight.detach())


@pytest.mark.parametrize("kind", ["qqq_g64", "qqq_channel", "a8_g128"])
def test_every_product_and_slice(device, kind):
    w, x = from_plain(random_plain(kind, N, K, device=device), BF16), randn(5, K, device=device)
    bias = randn(N, device=device)
    for y in x @ w.T, (w @ x.T).T.contiguous(), torch.mm(x, w.t()):
        assert_w4a8(y, x, w)
    assert_w4a8(torch.addmm(bias, x, w.T), x, w, bias)
    assert_w4a8(F.linear(x[0], w[7:30]), x[0], w[7:30])
    cut, part = w[:, 10:300], x[:, 10:300]  # its groups are ragged
    assert torch.equal(cut.dequantize(), w.dequantize()[:, 10:300])
    assert_w4a8(F.linear(part, cut), part, cut)
    assert torch.equal(F.linear(QuantizedTokens.from_float(part), cut), F.linear(part, cut))


def test_autocast(device):
    layer, x = layer_for(qqq_w4a8(), device).float(), randn(3, K, device=device, dtype=torch.float32)
    with torch.autocast(device, BF16):
        y, from_tokens = layer(x), layer(QuantizedTokens.from_float(x.to(BF16)))
    assert_w4a8(y, x.to(BF16), layer.weight, layer.bias.to(BF16))
    assert torch.equal(from_tokens, y)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("x_grad", [False, True])
def test_gradients_pass_straight_through_the_rounding(device, compiled, x_grad):
    layer, x = layer_for(qqq_w4a8(), device), randn(2, 3, K, device=device).requires_grad_(x_grad)
    y = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(x)
    assert_w4a8(y, x.detach(), layer.weight, layer.bias)
    grad = torch.randn_like(y)
    y.mul_(1).backward(grad)
    torch.testing.assert_close(layer.bias.grad, grad.sum((0, 1)))
    torch.testing.assert_close(x.grad, grad @ layer.weight.dequantize() if x_grad else None)


@pytest.mark.parametrize("kind", ["qqq_g128", "qqq_channel", "a8_fp8_g128"])
def test_tokens_that_arrive_quantized(device, kind):
    plain, layer = random_plain(kind, N, K, device=device), nn.Linear(K, N, device=device, dtype=BF16)
    layer.weight = nn.Parameter(from_plain(plain, BF16), requires_grad=False)
    q, scales = random_tokens(plain, 6)
    q, scales = q.view(2, 3, K), scales.view(2, 3)
    y = layer(QuantizedTokens(q, scales))
    assert_linear_a8(y, q, scales, plain, BF16, layer.bias)
    assert torch.equal(QuantizedTokens(q, scales).values.float(), q.float())
    traced = torch.compile(lambda q, s: layer(QuantizedTokens(q, s)), fullgraph=True, backend="aot_eager")
    assert torch.equal(traced(q, scales[..., None]), y)
    y = layer(QuantizedTokens(q, scales[0, 0]))
    assert_linear_a8(y, q, scales[0, 0].expand(2, 3), plain, BF16, layer.bias)


def test_quantized_tokens_meet_any_weight(device):
    plain = random_plain("int8_g32", N, K, device=device)
    q, scales = random_tokens(plain, 4)
    y = F.linear(QuantizedTokens(q, scales), from_plain(plain, BF16))
    assert_linear(y, q.to(BF16), plain, token_scales=scales)


def test_bad_quantized_tokens():
    q, scales, layer = torch.zeros(3, K, dtype=torch.int8), torch.ones(3), layer_for(qqq_w4a8())
    for call, error, message in [
        (lambda: QuantizedTokens(q.byte(), scales), TypeError, "expected int8 or float8_e4m3fn"),
        (lambda: QuantizedTokens(q, scales[:2]), ValueError, "a scale for each row"),
        (lambda: QuantizedTokens.from_float(q), TypeError, "x has dtype torch.int8"),
        (lambda: layer(QuantizedTokens(q[:, 1:], scales)), ValueError, f"takes {K} inputs"),
        (lambda: layer(QuantizedTokens(q.view(FP8), scales)), ValueError, "do not take fp8"),
        (lambda: nn.Linear(K, N)(QuantizedTokens(q, scales)), TypeError, "a quantized"),
        (lambda: layer(q), TypeError, "QuantizedTokens"),
    ]:
        with pytest.raises(error, match=message):
            call()


class Attention(nn.Module):
    def __init__(self, device, write=False):
        super().__init__()
        self.layers, self.write = nn.ModuleList(layer_for(qqq_w4a8(), device) for _ in "qkv"), write

    def forward(self, x):
        q, k = self.layers[0](x), self.layers[1](x)
        if self.write:
            x[:, :100] *= 2
        return q, k, self.layers[2](x)


@pytest.mark.parametrize("mode", ["inference", "training", "autocast", "write"])
def test_layers_that_share_an_input_quantize_it_once(device, mode):
    model, x = Attention(device, write=mode == "write"), randn(5, K, device=device)
    x = x.float() if mode == "autocast" else x.requires_grad_(mode == "training")
    with torch.set_grad_enabled(mode == "training"), torch.autocast(device, BF16, enabled=mode == "autocast"):
        got, (code,) = run_and_get_code(torch.compile(model, fullgraph=True), x.clone())
        torch.testing.assert_close(got, model(x.clone()), rtol=0, atol=0)
    assert code.count("= torch.ops.qops.quantize_tokens.default(") == 1 + (mode == "write")
    assert code.count("= torch.ops._qops.linear_many.default(") == 1
    namespace = "_qops" if device == "cuda" else "qops"  # a GPU's graph calls the twin without autograd
    assert code.count(f"= torch.ops.{namespace}.linear_a8.default(") == (mode == "write")


@torch.no_grad()
def test_dynamic_shapes_and_export(device):
    layer, counter = layer_for(qqq_w4a8(), device), CompileCounterWithBackend("inductor")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    shapes = ({0: torch.export.Dim("tokens")},)
    exported = torch.export.export(layer, (randn(4, K, device=device),), dynamic_shapes=shapes).module()
    for x in (randn(m, K, device=device) for m in (2, 17, 130)):
        assert torch.equal(compiled(x), layer(x)) and torch.equal(exported(x), layer(x))
    assert counter.frame_count == 1


def test_compiled_code_tells_schemes_apart_by_their_activations():
    plain, x = random_plain("a8_g128", N, K), randn(3, K)
    compiled = torch.compile(lambda x, w: F.linear(x, w), fullgraph=True, backend="aot_eager")
    for w in from_plain(plain, BF16), from_plain(random_plain("int4_sym_g128", N, K), BF16):
        assert torch.equal(compiled(x, w), F.linear(x, w))


@pytest.mark.gpu
@pytest.mark.parametrize("config", [qqq_w4a8(), qqq_w4a8(-1), w4a8_fp8(), w4a8_fp8(32)], ids=repr)
@torch.no_grad()
def test_a_cuda_graph_follows_its_input(config):
    layer, x, graph = layer_for(config, "cuda"), randn(8, K, device="cuda"), torch.cuda.CUDAGraph()
    layer(x)
    with torch.cuda.graph(graph):
        y = layer(x)
    x.normal_()
    graph.replay()
    assert torch.equal(y, layer(x))


def test_a_product_that_is_caught_below_autograd_has_the_same_gradient(device):
    w, x = layer_for(qqq_w4a8(), device).weight, randn(3, K, device=device).requires_grad_()
    grad = randn(3, N, device=device)
    torch.mm(x, w.T).backward(grad)
    torch.testing.assert_close(x.grad, grad @ w.dequantize())
