import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qops import ops
from qops.backends import cpu, cpu_kernel
from qops.layout import pack
from tests.support.weights import KINDS, assert_linear, random_plain


@pytest.mark.parametrize("kind", KINDS)
@given(
    m=st.integers(1, 140),
    n=st.integers(1, 140),
    k=st.integers(1, 600),
    block=st.sampled_from([1, 20_000, 1 << 20]),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
)
def test_linear_against_float64(kind, m, n, k, block, dtype):
    plain = random_plain(kind, n, k, dtype)
    x, bias, token_scales = torch.randn(m, k).to(dtype), torch.randn(n).to(dtype), torch.rand(m)
    with pytest.MonkeyPatch.context() as patch, cpu_kernel.forced("pytorch"):
        patch.setattr(cpu, "_CPU_BLOCK", block)
        y = ops.linear(x, pack(plain, dtype), bias, token_scales)
    assert_linear(y, x, plain, bias, token_scales)


@pytest.mark.parametrize("block", [1, 20_000, 1 << 20])
@pytest.mark.parametrize("kind", KINDS)
def test_dequantize_has_the_bits_of_the_definition(kind, block, device, monkeypatch):
    monkeypatch.setattr(cpu, "_CPU_BLOCK", block)
    monkeypatch.setattr(cpu, "_GPU_BLOCK", block)
    plain = random_plain(kind, 70, 600, device=device)
    for dtype in torch.bfloat16, torch.float32:
        dense = cpu.dequantize(pack(plain, dtype), dtype)
        assert dense.is_contiguous()
        assert torch.equal(dense, plain.dequantize(dtype))
