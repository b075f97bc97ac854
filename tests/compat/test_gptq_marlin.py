from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from qops.compat.gptq_marlin import (
    awq_marlin_repack,
    gptq_marlin_gemm,
    gptq_marlin_repack,
    marlin_permute_scales,
    scalar_types,
    to_qtensor,
)
from qops.formats.fields import pack_fields
from qops.formats.gptq_marlin import read_gptq_marlin
from tests.compat.calls import assert_product, assert_replays, assert_same, traced

TYPES = {
    "u4b8_g128": scalar_types.uint4b8,
    "u4b8_channelwise_bf16": scalar_types.uint4b8,
    "u4b8_g32_actorder": scalar_types.uint4b8,
    "u8b128_g64": scalar_types.uint8b128,
    "u4_zp_g64": scalar_types.uint4,
    "u4_zp_channelwise": scalar_types.uint4,
    "u8_zp_g128": scalar_types.uint8,
    "fp8_channelwise": scalar_types.float8_e4m3fn,
    "fp8_g128_bf16": scalar_types.float8_e4m3fn,
    "nvfp4": scalar_types.float4_e2m1f,
    "nvfp4_bf16": scalar_types.float4_e2m1f,
    "mxfp4_bf16": scalar_types.float4_e2m1f,
}
ONE_OF_EACH_PATH = ["u4b8_g32_actorder", "u8_zp_g128", "fp8_g128_bf16", "nvfp4", "mxfp4_bf16"]


@pytest.fixture
def layer(vector):
    """A vector, and its weight as keyword arguments."""

    def load(name):
        v = vector(f"gptq_marlin_{name}")
        weight = {key: v.get(key) for key in ("b_q_weight", "b_scales", "global_scale", "b_zeros", "perm")}
        return v, weight | {"g_idx": v.get("g_idx_sorted"), "b_q_type": TYPES[name]}

    return load


def gemm(a, weight, **changes):
    sizes = {"size_m": a.shape[0], "size_n": weight["b_scales"].shape[1], "size_k": a.shape[1]}
    return gptq_marlin_gemm(a, **{"c": None, "workspace": None, **sizes, **weight, **changes})


@pytest.mark.parametrize("name", TYPES)
def test_vllms_vectors(layer, name):
    v, weight = layer(name)
    x, w = v["x"], to_qtensor(**weight, dtype=v["x"].dtype)
    assert_product(gemm(x, weight), x, v["w_ref"], weight_error=torch.finfo(x.dtype).eps / 2)
    assert_product(F.linear(x, w), x, v["w_ref"], weight_error=torch.finfo(x.dtype).eps / 2)
    # vLLM rounds its NVFP4 weights twice.
    rtol = 2 * torch.finfo(x.dtype).eps if "nvfp4" in name else 0
    torch.testing.assert_close(w.dequantize().T, v["w_ref"], rtol=rtol, atol=0)


@pytest.mark.parametrize("name", [name for name in TYPES if name.startswith("u")])
def test_repacking_is_bit_for_bit(layer, name):
    v, _ = layer(name)
    (k, n), bits, groups = v["q"].shape, TYPES[name].size_bits, len(v["scales"])
    if "awq_qweight" in v:
        assert_same(awq_marlin_repack(v["awq_qweight"], k, n, bits), v["b_q_weight"])
    else:
        perm = v.get("perm", torch.empty(0, dtype=torch.int32))
        assert_same(gptq_marlin_repack(v["gptq_qweight"], perm, k, n, bits), v["b_q_weight"])
    for group_size in [k // groups] if groups > 1 else [-1, k]:
        assert_same(marlin_permute_scales(v["scales"], k, n, group_size), v["b_scales"])


@pytest.mark.parametrize("name", ["nvfp4", "nvfp4_bf16", "mxfp4_bf16"])
def test_fp4_scales_are_recovered_bit_for_bit(layer, name):
    v, _ = layer(name)
    as_vllm_has_them = v["b_scales"].view(torch.float8_e4m3fn if "nv" in name else torch.float8_e8m0fnu)
    plain = read_gptq_marlin("fp4", v["b_q_weight"], as_vllm_has_them, v.get("global_scale"))
    assert_same((plain.codes.T, plain.scales.T), (v["q"], v["scales"].view(torch.uint8)))


def test_every_nvfp4_scale_is_recovered():
    scales = torch.arange(127, dtype=torch.uint8)
    stored = ((scales.view(torch.float8_e4m3fn).half() * 128).view(torch.int16) >> 7).to(torch.uint8)
    b_scales = stored.repeat_interleave(2)[:, None].expand(254, 64)
    plain = read_gptq_marlin("fp4", torch.zeros(254, 128, dtype=torch.int32), b_scales, torch.ones(1).half())
    assert_same(plain.scales[:, ::2], scales.expand(64, 127))


@pytest.mark.parametrize(("start", "stop"), [(0, 128), (128, 256), (48, 64)])
def test_a_shard_of_an_act_order_layer(layer, start, stop):
    v, weight = layer("u4b8_g32_actorder")
    g_idx, perm = v["g_idx"][start:stop].sort()
    codes = gptq_marlin_repack(v["gptq_qweight"][start // 8 : stop // 8], perm, stop - start, 128, 4)
    weight |= {"b_q_weight": codes, "g_idx": g_idx, "perm": perm.int()}
    x, dense = v["x"][:, start:stop], v["w_ref"][start:stop]
    assert_product(gemm(x, weight, is_k_full=False), x, dense)
    assert_same(to_qtensor(**weight, dtype=x.dtype).dequantize().T, dense)


@pytest.mark.parametrize("lengths", [[0, 0, 128], [128, 0, 0], [1, 33, 0, 65, 29], [33, 33, 33, 29]], ids=str)
def test_groups_of_any_length(device, lengths):
    g_idx = torch.repeat_interleave(torch.tensor(lengths, device=device))
    codes, perm = torch.randint(16, (128, 64), device=device), torch.randperm(128, device=device)
    scales, x = torch.rand(len(lengths), 64, device=device).half(), torch.randn(3, 128, device=device).half()
    weight = {
        "b_q_weight": gptq_marlin_repack(pack_fields(codes, 4, axis=0), perm, 128, 64, 4),
        "b_scales": marlin_permute_scales(scales, 128, 64, 32),
        "b_q_type": scalar_types.uint4b8,
    }
    y = gemm(x, weight, global_scale=None, b_zeros=None, g_idx=g_idx, perm=perm, is_k_full=False)
    assert_product(y, x, (codes - 8.0) * scales[g_idx[perm.argsort()]])


@pytest.mark.parametrize(("name", "group_size"), [("u4_zp_g64", 64), ("u4_zp_channelwise", 256)])
def test_float_zero_points(layer, name, group_size):
    v, weight = layer(name)
    zeros = torch.rand_like(v["scales"]) * 4 + 6
    weight |= {"b_zeros": marlin_permute_scales(zeros, 256, 128, group_size), "is_zp_float": True}
    dense = (v["q"].double().view(-1, group_size, 128) - zeros[:, None]) * v["scales"][:, None]
    assert_product(gemm(v["x"], weight), v["x"], dense.flatten(0, 1))
    assert_product(F.linear(v["x"], to_qtensor(**weight, dtype=torch.float16)), v["x"], dense.flatten(0, 1))


def test_spellings_of_the_same_call(layer):
    v, weight = layer("u4b8_g128")
    x, y = v["x"], gemm(v["x"], weight)
    empty, c = torch.empty(0, dtype=torch.int32), torch.full_like(y, torch.nan)
    for changes in [
        dict.fromkeys(["c", "global_scale", "b_zeros", "g_idx", "perm", "workspace"], empty),
        {"g_idx": torch.zeros(256, dtype=torch.int32, device=x.device), "perm": empty},
        {"b_q_type": SimpleNamespace(id=1125899907892224)},
        {"use_atomic_add": True, "use_fp32_reduce": True, "is_k_full": False},
    ]:
        assert_same(gemm(x, weight, **changes), y)
    assert gemm(x, weight, c=c) is c
    assert_same(c, y)
    assert gemm(x[:0], weight).shape == (0, 128)


@pytest.mark.parametrize("name", ONE_OF_EACH_PATH)
def test_the_gemm_traces(layer, name):
    v, weight = layer(name)
    assert_same(traced(gemm)(v["x"], weight), gemm(v["x"], weight))


def test_the_gemm_traces_once_for_every_batch_size(layer):
    v, weight = layer("u4_zp_g64")
    compiled = traced(gemm, dynamic=True)
    compiled(v["x"].clone(), weight)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled(v["x"][:3].clone(), weight), gemm(v["x"][:3], weight))


def test_inductor_compiles_the_gemm(layer):
    v, weight = layer("u4b8_g32_actorder")
    assert_same(traced(gemm, backend="inductor")(v["x"], weight), gemm(v["x"], weight))


def test_repacking_traces(layer):
    (gptq, _), (awq, _) = layer("u4b8_g32_actorder"), layer("u8_zp_g128")
    assert_same(
        traced(gptq_marlin_repack)(gptq["gptq_qweight"], gptq["perm"], 256, 128, 4), gptq["b_q_weight"]
    )
    assert_same(traced(awq_marlin_repack)(awq["awq_qweight"], 256, 128, 8), awq["b_q_weight"])
    assert_same(traced(marlin_permute_scales)(awq["scales"], 256, 128, 128), awq["b_scales"])


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("name", ONE_OF_EACH_PATH)
def test_the_gemm_in_a_cuda_graph(layer, name):
    v, weight = layer(name)
    assert_replays(lambda x: gemm(x, weight), v["x"])


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("u4b8_g128", {"size_n": 64}, "size_n and size_k are 64 and 256, but the weight has 128 and 256"),
        ("u4b8_g128", {"size_m": 4}, r"a has shape \[5, 256\], expected \[4, 256\]"),
        ("u4b8_g128", {"c": torch.empty(5, 64)}, r"c has shape \[5, 64\]"),
        ("u4b8_g128", {"b_q_type": scalar_types.uint8b128}, r"b_q_weight has shape \[16, 256\]"),
        ("u4b8_g128", {"b_q_type": "uint4b8"}, "b_q_type is 'uint4b8'"),
        ("u4b8_g128", {"b_q_type": scalar_types.uint4}, "need b_zeros"),
        ("u4b8_g128", {"b_scales": torch.empty(2, 128, device="meta")}, "b_scales is on meta"),
        ("u4_zp_g64", {"b_zeros": torch.zeros(4, 8, dtype=torch.int32)}, r"b_zeros has shape \[4, 8\]"),
        ("u4_zp_g64", {"b_q_type": scalar_types.uint4b8}, "only they, need b_zeros"),
        ("u4b8_g32_actorder", {"g_idx": torch.arange(256) // 16}, "within the 8 rows"),
        ("u4b8_g32_actorder", {"g_idx": torch.arange(256) % 8}, "must be sorted"),
        ("u4b8_g32_actorder", {"perm": torch.arange(128)}, r"perm has shape \[128\]"),
        ("nvfp4", {"global_scale": None}, "need a global_scale"),
        ("nvfp4", {"b_scales": torch.zeros(2, 128, dtype=torch.uint8)}, "2 rows for K = 128"),
    ],
)
def test_bad_arguments_are_named(layer, name, changes, message):
    v, weight = layer(name)
    with pytest.raises(ValueError, match=message):
        gemm(v["x"], weight, **changes)
