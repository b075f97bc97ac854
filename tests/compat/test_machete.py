import pytest
import torch

from qops.compat.machete import (
    get_pack_factor,
    machete_mm,
    machete_prepack_B,
    machete_quantize_and_pack,
    machete_supported_schedules,
    machete_wint_mm,
    pack_rows,
    quantize_weights,
    query_machete_supported_group_size,
)
from tests.compat.calls import assert_product, assert_replays, assert_same, traced

MIDPOINTS = {"uint4b8": 8, "uint4": 8, "uint8b128": 128, "uint8": 128}


def by_input(table, k, group_size):
    return table.double().repeat_interleave(k if group_size == -1 else group_size, 0)[:k]


def prepacked(k=128, n=64, group_size=32, device="cpu"):
    """x, a prepacked weight and its scales."""
    w = torch.randn(k, n, device=device).half()
    return torch.randn(3, k, device=device).half(), *machete_quantize_and_pack(
        w, w.dtype, group_size=group_size
    )


@pytest.mark.parametrize(("name", "group_size"), [("g128", 128), ("channelwise", -1)])
def test_fastdeploys_vectors(vector, name, group_size):
    v = vector(f"machete_u4b8_{name}")
    assert_same(quantize_weights(v["w"], group_size), (v["q"].int(), v["scales"]))
    assert_same(pack_rows(v["q"].int(), 4, 256, 64), v["packed"])
    assert_same(
        machete_quantize_and_pack(v["w"], torch.float16, group_size=group_size),
        (machete_prepack_B(v["packed"].T.contiguous(), torch.float16), v["scales"]),
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("quant_type", MIDPOINTS)
@pytest.mark.parametrize(
    ("k", "n", "group_size"), [(256, 128, 128), (100, 7, -1), (200, 70, 64), (192, 64, 96)]
)
def test_a_round_trip(device, k, n, group_size, quant_type, dtype):
    w, x = torch.randn(k, n, device=device), torch.randn(2, 3, k, dtype=dtype, device=device)
    codes, scales = quantize_weights(w, group_size, quant_type)
    steps, midpoint = by_input(scales, k, group_size), MIDPOINTS[quant_type]
    assert 0 <= codes.min() <= codes.max() < 2 * midpoint
    assert ((codes - midpoint - w / steps).abs() <= 0.5 + 1e-4).all()

    packed, scales = machete_quantize_and_pack(w, dtype, quant_type, group_size=group_size)
    y = machete_wint_mm(x, packed, scales, weight_dtype=quant_type, group_size=group_size)
    assert_product(y, x, (codes - midpoint) * steps)


def test_ties_round_to_even_and_a_zero_group_stays_zero():
    w = torch.tensor([[7.0, 0], [0.5, 0], [1.5, 0], [-2.5, 0]])
    codes, scales = quantize_weights(w, -1)
    assert (codes.T.tolist(), scales.tolist()) == ([[15, 8, 10, 6], [8, 8, 8, 8]], [[1, 0]])


def test_an_unscaled_weight(device):
    w, x = torch.randn(96, 70, device=device) * 5, torch.randn(3, 96, device=device).half()
    packed, scales = machete_quantize_and_pack(w, x.dtype, group_size=None)
    for w_g_s in (scales, None):
        assert_product(machete_wint_mm(x, packed, w_g_s), x, w.round().clamp(-8, 7))


@pytest.mark.parametrize(
    ("quant_type", "bias"), [("uint4b8", 8), ("uint4", 0), ("uint8b128", 128), ("uint8", 0)]
)
@pytest.mark.parametrize("n", [64, 70])
def test_zero_terms_and_channel_and_token_scales(device, quant_type, bias, n):
    midpoint, k = MIDPOINTS[quant_type], 256
    bits, codes = midpoint.bit_length(), torch.randint(2 * midpoint, (k, n), device=device)
    scales = ((torch.rand(4, n, device=device) + 0.5) / midpoint).half()
    zero_terms = -scales * (midpoint - bias + torch.randn_like(scales))
    x, channels = torch.randn(3, k, device=device).half(), torch.randn(n, device=device)
    tokens = torch.tensor([0.5, -2, 4], device=device)  # powers of two, so that x can carry them exactly

    packed = machete_prepack_B(pack_rows(codes, bits, k, n).T, x.dtype, quant_type)
    y = machete_wint_mm(x, packed, scales, zero_terms, channels, tokens, quant_type, 64)
    dense = ((codes - bias) * by_input(scales, k, 64) + by_input(zero_terms, k, 64)) * channels
    assert_product(y, x * tokens[:, None].half(), dense)


def test_spellings_of_the_same_call(device):
    x, packed, scales = prepacked(device=device)
    y = machete_wint_mm(x, packed, scales, group_size=32)
    assert_same(machete_wint_mm(x, packed, scales), y)
    assert_same(machete_mm(x, packed, scales, None, None, None, "uint4b8", "float32", 32, ""), y.float())
    assert machete_wint_mm(x[:0], packed, scales).shape == (0, 64)


def test_each_listed_scheduler_and_no_other(device):
    x, packed, scales = prepacked(device=device)
    dense = machete_wint_mm(torch.eye(128).to(x), packed, scales)
    for name in machete_supported_schedules():
        assert_product(machete_wint_mm(x, packed, scales, scheduler=name), x, dense)
    with pytest.raises(ValueError, match="unknown scheduler 'fastest'"):
        machete_wint_mm(x, packed, scales, scheduler="fastest")


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_product_traces(device, dynamic):
    x, packed, scales = prepacked(n=70, device=device)
    arguments = x, packed, scales, -8 * scales, scales[0], x[:, 0], "uint4", 32
    assert_same(traced(machete_wint_mm, dynamic=dynamic)(*arguments), machete_wint_mm(*arguments))


def test_quantizing_and_packing_trace(device):
    w = torch.randn(128, 70, device=device)
    expected = machete_quantize_and_pack(w, torch.float16, group_size=32)
    assert_same(traced(machete_quantize_and_pack)(w, torch.float16, group_size=32), expected)
    codes, _ = quantize_weights(w, 32)
    assert_same(traced(pack_rows)(codes, 4, 128, 70), pack_rows(codes, 4, 128, 70))


@pytest.mark.gpu
def test_the_product_in_a_cuda_graph():
    x, packed, scales = prepacked(384, 70, 96, "cuda")
    assert_replays(lambda x: machete_wint_mm(x, packed, scales, -8 * scales, weight_dtype="uint4"), x)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": torch.zeros(3, 128, dtype=torch.uint8)}, TypeError, "int8 or float8_e4m3fn"),
        ({"x": torch.zeros(3, 256).half()}, ValueError, "w_prepack .* 256 inputs"),
        ({"weight_dtype": "uint8b128"}, ValueError, "w_prepack .for 8 bits"),
        ({"weight_dtype": "int4"}, ValueError, "unknown weight type 'int4'"),
        ({"group_size": 64}, ValueError, "4 rows, which does not fit K = 128 with group_size 64"),
        ({"w_g_s": torch.ones(4, 63)}, ValueError, r"w_g_s has shape \[4, 63\]"),
        ({"w_g_s": torch.ones(8, 64)}, ValueError, "multiple of 32, got 16"),
        ({"w_g_zp": torch.ones(2, 64)}, ValueError, r"w_g_zp has shape \[2, 64\]"),
        ({"w_tok_s": torch.ones(2)}, ValueError, r"w_tok_s has shape \[2\]"),
        ({"out_dtype": "int8"}, ValueError, "unknown out_dtype 'int8'"),
    ],
)
def test_bad_arguments_to_the_product_are_named(changes, error, message):
    arguments = dict(zip(("x", "w_prepack", "w_g_s"), prepacked(), strict=True))
    with pytest.raises(error, match=message):
        machete_wint_mm(**arguments | changes)


def test_bad_weights_are_refused():
    with pytest.raises(ValueError, match="not finite"):
        quantize_weights(torch.full((32, 4), torch.inf), -1)
    with pytest.raises(ValueError, match="multiple of 32, got 48"):
        machete_quantize_and_pack(torch.randn(96, 4), torch.float16, group_size=48)
    with pytest.raises(ValueError, match="spans -1 to -1"):
        pack_rows(torch.full((8, 4), -1), 4, 8, 4)
    with pytest.raises(ValueError, match="must divide 32, got 3"):
        get_pack_factor(3)


@pytest.mark.parametrize("atype", [torch.int8, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(
    ("quant_type", "group_size", "zero_terms"),
    [("uint4b8", 128, False), ("uint4b8", -1, False), ("uint4b8", 96, False), ("uint4b8", 64, True), ("uint8b128", 128, False)],
)  # fmt: skip
def test_8_bit_activations(device, atype, quant_type, group_size, zero_terms):
    k, n = 384, 72
    w, x = torch.randn(k, n, device=device).bfloat16(), (torch.randn(5, k, device=device) * 20).to(atype)
    w_prepack, scales = machete_quantize_and_pack(w, atype, quant_type, group_size=group_size)
    dense = (quantize_weights(w, group_size, quant_type)[0] - MIDPOINTS[quant_type]) * by_input(
        scales, k, group_size
    )
    zeros = torch.randn_like(scales) / 16 if zero_terms else None
    dense += by_input(zeros, k, group_size) if zero_terms else 0
    channels, tokens = torch.rand(n, device=device) + 0.5, torch.full((5, 1), 1 / 16, device=device)
    arguments = x, w_prepack, scales, zeros, channels, tokens, quant_type, group_size

    y = machete_wint_mm(*arguments)
    assert_product(y, x.bfloat16() / 16, dense * channels)
    assert machete_wint_mm(*arguments, "float16").dtype == torch.float16
    if group_size == 128:
        assert_same(traced(machete_wint_mm)(*arguments), y)


def test_fastdeploys_choice_of_group_size():
    assert [query_machete_supported_group_size(k) for k in (256, 192, 96)] == [128, 64, -1]
