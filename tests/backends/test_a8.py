"""What every back end must do with 8-bit activations, against float64 and against exact integers."""

from dataclasses import replace

import pytest
import torch

import qops
from qops.layout import pack, pack_tokens, token_width, unpack_tokens
from qops.limits import MAX_EXACT_INPUTS
from qops.ops import a8
from qops.scheme import FLOAT_DTYPES, PlainWeight, Scheme
from tests.backends.test_backends import ON_GPU, backend  # noqa: F401
from tests.support.weights import (
    A8_KINDS,
    assert_linear_a8,
    exact_terms,
    poison_allocator,
    random_plain,
    random_tokens,
)

# ruff: noqa: F811
FP8 = torch.float8_e4m3fn
INTEGER_KINDS = [kind for kind in A8_KINDS if kind.startswith("qqq") or kind in ("a8_channel", "w8a8_int8")]


def check(plain, m, dtype=torch.bfloat16, bias=None):
    q, scales = random_tokens(plain, m)
    w, packed = pack(plain, dtype), pack_tokens(q)
    poison_allocator(m * len(plain.codes) * dtype.itemsize, q.device)
    y = a8.linear_quantized(packed, scales, w, bias, plain.scheme.activations)
    assert_linear_a8(y, q, scales, plain, dtype, bias)
    return y, q, scales


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("kind", A8_KINDS)
def test_each_kind_with_a_partial_tile_and_a_short_last_group(backend, kind, dtype):
    check(backend.weight(kind, 70, 301, dtype), 5, dtype, backend.randn(70, dtype=dtype))


@pytest.mark.parametrize("kind", ["qqq_g128", "qqq_channel", "a8_g128", "a8_fp8_g128"])
@pytest.mark.parametrize(
    ("m", "n", "k"), [(0, 8, 64), (1, 1, 1), (17, 64, 40), (33, 130, 1100), (260, 16, 128)]
)
def test_shapes(backend, kind, m, n, k):
    check(backend.weight(kind, n, k), m)


@pytest.mark.parametrize("backend", ON_GPU[:3], indirect=True)
@pytest.mark.parametrize(
    "kind", ["qqq_g128", "qqq_g32", "qqq_channel", "a8_g128", "a8_fp8_g128", "w8a8_int8", "w8a8_fp8"]
)
def test_a_large_layer_at_each_batch_size(backend, kind):
    plain = backend.weight(kind, 1536, 4096)
    for m in (1, 17, 64, 129, 1025):
        check(plain, m)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("kind", INTEGER_KINDS)
def test_integer_schemes_give_the_same_bits_everywhere(backend, kind, dtype):
    plain = backend.weight(kind, 64, 1280, dtype)
    y, q, token_scales = check(plain, 9, dtype)
    if plain.channel_scales is None:
        row_scales, integers = plain.scales[:, 0], plain.codes.long() - plain.scheme.type.midpoint
    else:
        row_scales = plain.channel_scales
        integers = exact_terms(replace(plain, channel_scales=torch.ones_like(row_scales)))[0].long()
    sums = (q.cpu().long() @ integers.cpu().T).to(y.device)
    assert torch.equal(y, (sums.float() * token_scales[:, None] * row_scales).to(dtype))


def test_qqq_rounds_the_exact_product_once_and_saturates(backend):
    """Every code meets float16 scales from the whole range, and one-hot tokens read the int8 values back."""
    bits = torch.cat([torch.arange(0x3000, 0x5000, 9), torch.arange(0, 0x6FFF, 401)]).short()
    scales = torch.cat([bits.view(torch.float16), -bits.view(torch.float16)]).to(backend.device)
    codes = (torch.arange(64, device=backend.device) % 16).byte().expand(len(scales), 64)
    plain = PlainWeight(
        Scheme("qqq", 32, "int8"), codes, scales[:, None].expand(-1, 2), channel_scales=scales.float() * 0 + 1
    )
    one_hot = torch.eye(16, 64, device=backend.device).to(torch.int8)
    y = a8.linear_quantized(pack_tokens(one_hot), plain.channel_scales[:16], pack(plain, torch.float16))
    exact = (codes[0, :16, None].double() - 8) * scales
    assert torch.equal(y.double(), exact.round().clamp(-128, 127))


def test_the_largest_sum_fits(backend):
    if backend.interpreted:
        pytest.skip("too slow in the interpreter")
    k, device = MAX_EXACT_INPUTS, backend.device
    plain = PlainWeight(
        Scheme("qqq", 256, "int8"),
        torch.zeros(1, k, dtype=torch.uint8, device=device),
        torch.full((1, 512), 16, dtype=torch.float16, device=device),
        channel_scales=torch.ones(1, device=device),
    )
    q = torch.full((1, k), -128, dtype=torch.int8, device=device)
    y = a8.linear_quantized(pack_tokens(q), plain.channel_scales, pack(plain, torch.bfloat16))
    assert y.item() == 2**31


@pytest.mark.parametrize("target", [torch.int8, FP8], ids=str)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("k", [1, 100, 1152, 2500])
def test_the_quantizer_divides_exactly(backend, k, dtype, target):
    limit = 127 if target == torch.int8 else 448
    x = torch.randn(7, k).to(dtype)
    x[0], x[1, 0], x[2] = 0, torch.finfo(dtype).max, x[2] * 1e-6
    x[3], x[3, 0] = (torch.arange(k) % 200 - 100.5).to(dtype), limit  # ties
    q, scales = a8.quantize_tokens(x.to(backend.device), target)

    # A float64 quotient of float32 numbers rounds to the float32 quotient.
    expected_scales = (x.double().abs().amax(1) / limit).float()
    expected = (x.double() / expected_scales[:, None]).nan_to_num().float().clamp(-limit, limit)
    expected = (expected.round() if target == torch.int8 else expected).to(target)
    assert (q.shape, q.dtype, q.is_contiguous()) == ((7, token_width(k)), target, True)
    assert torch.equal(scales.cpu(), expected_scales)
    assert torch.equal(q.cpu().float(), pack_tokens(expected).float())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter
@pytest.mark.parametrize("target", [torch.int8, FP8], ids=str)
def test_a_token_that_is_not_finite_spoils_its_own_row_alone(backend, target):
    x, w = backend.randn(3, 256), pack(backend.weight("a8_g128", 16, 256), torch.bfloat16)
    x[0, 200], x[2, 3] = torch.nan, -torch.inf
    assert a8.linear(x, w, None, target).isfinite().sum(1).tolist() == [0, 16, 0]


def test_the_quantizer_takes_any_strides_and_no_tokens(backend):
    buffer = backend.randn(4, 6, 200)
    for x in buffer[..., 1:129], buffer.mT, buffer[:, :1].expand(4, 3, 200), buffer[0, 0], buffer[:0]:
        q, scales = a8.quantize_tokens(x, torch.int8)
        with qops.backend("reference"):
            expected = a8.quantize_tokens(x.contiguous(), torch.int8)
        torch.testing.assert_close((q, scales), expected, rtol=0, atol=0)


def test_the_order_of_packed_tokens():
    q = torch.arange(1, 41).to(torch.int8)
    assert pack_tokens(q)[:6].tolist() == [1, 17, 2, 18, 3, 19]
    assert pack_tokens(q)[30:].tolist() == [16, 32, *(v for i in range(33, 41) for v in (i, 0)), *[0] * 80]
    assert torch.equal(unpack_tokens(pack_tokens(q), 40), q)


def arguments_for(kind, device):
    plain = random_plain(kind, 24, 200, device=device)
    (q, scales), w = random_tokens(plain, 3), pack(plain, torch.bfloat16)
    bias = torch.randn(24, dtype=torch.bfloat16, device=device, requires_grad=True)
    names = "x", "token_scales", "extent", "codes", "scales", "channel_scales", "weight_type", "bias"
    values = pack_tokens(q), scales, w.extent, w.codes, w.scales, w.channel_scales, w.weight_type, bias
    return dict(zip(names, values, strict=True))


def test_opcheck(device):
    torch.library.opcheck(torch.ops.qops.linear_a8, tuple(arguments_for("qqq_g128", device).values()))
    x = torch.randn(2, 3, 200, dtype=torch.bfloat16, device=device)
    torch.library.opcheck(torch.ops.qops.quantize_tokens, (x, torch.int8))
    assert not any(t.requires_grad for t in torch.ops.qops.quantize_tokens(x.requires_grad_(), FP8))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("x", lambda x: x.float(), "expected int8 or float8_e4m3fn"),
        ("x", lambda x: x.view(FP8), "qqq weights do not take fp8"),
        ("x", lambda x: x[:, :200], "takes 200 inputs, packed as 256"),
        ("token_scales", lambda t: t[:2], "token_scales has shape"),
        ("scales", lambda t: t.float(), "float16 group scales"),
        ("channel_scales", lambda _: None, "and channel scales"),
        ("bias", lambda t: t.half(), "bias has dtype"),
    ],
)
def test_bad_arguments(device, name, spoil, message):
    arguments = arguments_for("qqq_g128", device)
    arguments[name] = spoil(arguments[name])
    # The C++ kernel refuses more tersely.
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message if device == "cpu" else None):
        torch.ops.qops.linear_a8(*arguments.values())
