from dataclasses import replace

import pytest
import torch

import qops
from qops.quantize import gptq
from qops.quantize.hessian import Hessian

CONFIGS = {
    "int4": qops.marlin_int4(32),
    "int4-sym": qops.marlin_int4(64, symmetric=True),
    "int8": qops.marlin_int8(-1, symmetric=False),
    "fp8": qops.marlin_fp8(),
    "nvfp4": qops.marlin_nvfp4(),
    "mxfp4": qops.marlin_mxfp4(),
    "qqq": qops.qqq_w4a8(32),
    "qqq-channel": qops.qqq_w4a8(-1),
}


def correlated(tokens, k):
    """Tokens whose inputs differ in size and move together, always in the same way for one k."""
    generator = torch.Generator().manual_seed(k)
    mixing = torch.randn(k, k, generator=generator) / torch.arange(1, k + 1)[:, None] ** 0.8
    return torch.randn(tokens, k) @ mixing * torch.randn(k, generator=generator).mul(0.7).exp()


def hessian_of(x):
    hessian = Hessian(x.shape[1], x.device)
    hessian.add(x)
    return hessian


def textbook(w, plain, h, order):
    """The paper's recurrence in float64, with an inverse and a search over all codes."""
    codes = range(1 << plain.scheme.type.bits)
    grid = torch.stack([replace(plain, codes=torch.full_like(plain.codes, c)).dequantize() for c in codes])
    w, grid = w.double()[:, order], grid.double().nan_to_num(torch.inf)[:, :, order]
    upper = torch.linalg.cholesky(h[order][:, order].inverse(), upper=True)
    for j in range(len(order)):
        nearest = grid[:, :, j].gather(0, (grid[:, :, j] - w[:, j]).abs().argmin(0, keepdim=True))[0]
        w[:, j:] -= torch.outer((w[:, j] - nearest) / upper[j, j], upper[j, j:])
    return w[:, order.argsort()]


@pytest.mark.parametrize("name", CONFIGS)
def test_it_gives_the_codes_of_the_textbook(name):
    k = 200  # a short block and a short group
    x, weights = correlated(1000, k), [torch.randn(9, k), torch.randn(15, k)]
    hessian = hessian_of(x)
    importance = hessian.importance()
    h = x.double().T @ x.double()
    h.diagonal().copy_(importance * (1.01 + k / 1000))
    rounded = [CONFIGS[name].quantize(w, importance) for w in weights]

    for w, before, after in zip(
        weights, rounded, gptq.refine(weights, rounded, hessian.factor()), strict=True
    ):
        expected = textbook(w, before, h, importance.argsort(descending=True))
        assert after.scales is before.scales
        assert after.group_index is None
        if name == "qqq":  # rounding to int8 moves its levels a little, and the borders stay where they were
            error, best = ((x @ (each.float() - w).T).norm() for each in (after.dequantize(), expected))
            assert error < 1.05 * best
        else:  # a near tie may go either way in float32, and changes the rest of its row
            assert ((after.dequantize() - expected).abs().amax(1) > 1e-5).sum() <= 1


@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "fp8"])
def test_the_search_spares_the_inputs_that_matter(name):
    w, importance = torch.randn(64, 128), torch.ones(128).index_fill_(0, torch.arange(0, 128, 16), 1000)
    weighted, plain = (CONFIGS[name].quantize(w, each).dequantize() for each in (importance, None))
    assert ((weighted - w).square() @ importance).sum() < ((plain - w).square() @ importance).sum()


@pytest.mark.parametrize("name", CONFIGS)
def test_extreme_rows_stay_finite(name):
    w = (torch.randn(64, 64) * 40000).clamp(-65504, 65504).half()
    w[0], w[1] = 0, 6e-8
    hessian = hessian_of(correlated(500, 64))
    (plain,) = gptq.refine([w], [CONFIGS[name].quantize(w, hessian.importance())], hessian.factor())
    assert plain.dequantize(torch.float16).isfinite().all()
    assert not plain.dequantize()[0].any()


def test_the_hessian_matches_float64():
    x = correlated(5000, 300).bfloat16()
    expected = (x.double().T @ x.double()).tril()
    bound = 1e-5 * x.double().norm(dim=0).outer(x.double().norm(dim=0))
    assert ((hessian_of(x).sums.tril() - expected).abs() <= bound).all()


def test_repeats_and_zeros_are_not_counted_as_tokens():
    x = correlated(300, 64)
    assert hessian_of(torch.cat([x, x, 2 * x, torch.zeros(50, 64)])).tokens == 300


def test_a_huge_input_does_not_hide_the_differences_between_tokens():
    assert hessian_of(torch.randn(300, 64).index_fill_(1, torch.tensor(3), 1000)).tokens == 300


def test_the_damping_grows_until_the_matrix_factors():
    hessian = hessian_of(correlated(1000, 16))
    hessian.sums[5, 2] = 3 * hessian.sums.max()
    assert hessian.factor().lower.isfinite().all()
