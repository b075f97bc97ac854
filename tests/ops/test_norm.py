"""`_qops::rms_norm` against float64."""

import pytest
import torch

import qops  # noqa: F401  (registers the op)
from qops.ops.norm import MAX_INPUTS
from tests.support.weights import assert_within, poison_allocator

rms_norm = torch.ops._qops.rms_norm.default


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("k", [8, 100, 576, 4096, 5128, MAX_INPUTS, MAX_INPUTS + 8])
@pytest.mark.parametrize(("adds", "offset"), [(True, 0.0), (False, 1.0)])
def test_rows_of_any_size(adds, offset, k, dtype, device):
    x, residual, weight = (
        torch.randn(shape, dtype=dtype, device=device) for shape in ((2, 3, k), (2, 3, k), k)
    )
    x[0, 0], x[0, 1] = x[0, 0] * 5000, 0
    h = x + residual if adds else x
    ref = (
        h.double() * (h.double().square().mean(-1, keepdim=True) + 1e-5).rsqrt() * (weight.double() + offset)
    )

    poison_allocator(x.nbytes, device)
    y, *sums = rms_norm(x, residual if adds else None, weight, 1e-5, offset)
    info = torch.finfo(dtype)
    assert_within(y, ref, (info.eps / 2 + 2**-20) * (ref.abs() + info.smallest_normal), dtype)
    assert [torch.equal(total, h) for total in sums] == [True] * adds


def test_strided_and_empty_operands(device):
    x, residual = torch.randn(2, 64, 5, dtype=torch.float16, device=device).mT
    weight = torch.randn(65, dtype=torch.float16, device=device)[1:]
    expected = rms_norm(x.contiguous(), residual.contiguous(), weight.clone(), 1e-5, 0)
    assert all(map(torch.equal, rms_norm(x, residual, weight, 1e-5, 0), expected))
    assert [y.shape for y in rms_norm(x[:0], residual[:0], weight, 1e-5, 0)] == [(0, 64)] * 2
    with pytest.raises(ValueError, match="weight"):
        rms_norm(x, residual, weight[:56], 1e-5, 0)


def test_opcheck(device):
    x, residual, weights = torch.randn(3, 5, 64, dtype=torch.bfloat16, device=device)
    torch.library.opcheck(rms_norm, (x, residual, weights[0], 1e-5, 0.0))
