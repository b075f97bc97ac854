"""`qops.compat.vllm` and `qops.compat.sglang`, where they differ from `qops.compat.gptq_marlin`."""

import pytest
import torch
import torch.nn.functional as F

from qops.compat import sglang, vllm
from tests.compat.calls import assert_product, assert_replays, assert_same, traced
from tests.compat.test_gptq_marlin import TYPES

FP4 = [name for name in TYPES if "fp4" in name]


def vllm_gemm(x, v, b_q_type, bias=None):
    """As vLLM calls it: the newer FP4 scales, and a float32 global scale."""
    scales, outer = v.get("b_scales_vllm035", v["b_scales"]), v.get("global_scale")
    tables = scales, None if outer is None else outer.float(), v.get("b_zeros")
    sizes = len(x), scales.shape[1], x.shape[1]
    return vllm.marlin_gemm(x, None, v["b_q_weight"], bias, *tables, None, b_q_type, *sizes)


@pytest.mark.parametrize("name", [name for name in TYPES if "actorder" not in name])
def test_vllms_gemm_with_its_bias(vector, name):
    v = vector(f"gptq_marlin_{name}")
    x, w = v["x"], v["w_ref"]
    bias = torch.randn_like(w[0])
    y = vllm_gemm(x, v, TYPES[name], vllm.marlin_permute_bias(bias))
    error = torch.finfo(x.dtype).eps / 2
    assert_product(y, F.pad(x, (0, 1), value=1), torch.cat([w, bias[None]]), weight_error=error)


def test_vllms_bias_is_in_the_order_of_one_row_of_scales(vector):
    v = vector("gptq_marlin_u4b8_channelwise_bf16")
    assert_same(vllm.marlin_permute_bias(v["scales"][0]), v["b_scales"][0])
    assert_same(vllm.marlin_permute_bias(v["scales"].expand(3, -1)), v["b_scales"].expand(3, -1))


def test_vllms_repack_takes_no_perm(vector):
    v = vector("gptq_marlin_u8b128_g64")
    assert_same(vllm.gptq_marlin_repack(v["gptq_qweight"], *v["q"].shape, 8), v["b_q_weight"])


def test_vllms_gemm_traces(vector):
    v, kind = vector("gptq_marlin_nvfp4_bf16"), vllm.scalar_types.float4_e2m1f
    assert_same(traced(vllm_gemm)(v["x"], v, kind), vllm_gemm(v["x"], v, kind))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_vllms_gemm_in_a_cuda_graph(vector):
    v = vector("gptq_marlin_nvfp4")
    assert_replays(lambda x: vllm_gemm(x, v, vllm.scalar_types.float4_e2m1f, v["w_ref"][0]), v["x"])


@pytest.mark.parametrize("name", FP4)
def test_sglangs_fp4_scales(vector, name):
    v = vector(f"gptq_marlin_{name}")
    x, (k, n) = v["x"], v["w_ref"].shape
    scales = v["b_scales_vllm035"].view(torch.float8_e4m3fn if "nv" in name else torch.float8_e8m0fnu)
    tables = scales, v.get("global_scale"), None, None, None
    y = sglang.gptq_marlin_gemm(x, None, v["b_q_weight"], *tables, None, TYPES[name], len(x), n, k)
    assert_product(y, x, v["w_ref"], weight_error=torch.finfo(x.dtype).eps / 2)
