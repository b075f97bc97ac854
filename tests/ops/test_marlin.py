"""`_qops::marlin_linear`. On a GPU, any call that converts its weight unasked fails on the warning."""

import dataclasses
import itertools
import warnings

import pytest
import torch

import qops
from qops.backends import cuda
from qops.formats.marlin import permute_scales
from qops.ops import marlin
from tests.support.marlin import random_foreign
from tests.support.weights import assert_linear, assert_linear_a8, exact_terms, random_tokens

HALF, BFLOAT = torch.float16, torch.bfloat16
EITHER = ["int4_sym_g128", "int4_g128", "int4_g256", "int4_g64", "int4_sym_g32", "int4_channel"]
EITHER += ["int4_act_order", "int8_sym_g128", "int8_g32", "int8_channel", "fp8_channel", "fp8_f32_g128"]
EITHER += ["nvfp4", "nvfp4_paired"]
CASES = [*itertools.product(EITHER, (HALF, BFLOAT))]
CASES += [(kind, BFLOAT) for kind in ("mxfp4", "mxfp4_paired", "mxfp8")]
CASES += [(kind, HALF) for kind in ("qqq_g32", "qqq_g128", "qqq_channel")]
each_case = pytest.mark.parametrize(("kind", "dtype"), CASES, ids=str)


@pytest.fixture(autouse=True)
def _no_conversion():
    marlin._warn.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert [w.message for w in caught if "Marlin's layout" in str(w.message)] == []


def check(plain, w, m, dtype, with_bias=False):
    (n, k), device = plain.codes.shape, plain.codes.device
    y = torch.full((m + 1, n), torch.nan, dtype=dtype, device=device)
    if plain.scheme.activations:
        q, scales = random_tokens(plain, m)
        marlin.linear_into(y[:m], q, w, scales)
        assert_linear_a8(y[:m], q, scales, plain, dtype)
    else:
        x, bias = torch.randn(m, k, dtype=dtype, device=device), None
        if with_bias and w.perm is None:
            bias = torch.randn(n, dtype=dtype, device=device)
            w = w._replace(bias=permute_scales(bias[None])[0])
        marlin.linear_into(y[:m], x, w)
        assert_linear(y[:m], x, plain, bias)
    assert y[m].isnan().all()


@each_case
def test_on_the_cpu(kind, dtype):
    check(*random_foreign(kind, 64, 320, dtype, "cpu"), 3, dtype, with_bias=True)


@pytest.mark.gpu
@each_case
def test_one_hot_tokens_give_each_weight(loop, kind, dtype):
    plain, w = random_foreign(kind, 192, 512, dtype, "cuda")
    x, y = torch.eye(512, device="cuda"), torch.empty(512, 192, dtype=dtype, device="cuda")
    if plain.scheme.activations:
        marlin.linear_into(y, x.to(torch.int8), w, torch.ones(512, device="cuda"))
    else:
        marlin.linear_into(y, x.to(dtype), w)
    expected, info = exact_terms(plain)[0].T, torch.finfo(dtype)
    exact = w.outer_scales is None
    tolerance = (
        {"rtol": 0, "atol": 0} if exact else {"rtol": info.eps, "atol": info.eps * info.smallest_normal}
    )
    torch.testing.assert_close(y, expected.to(dtype), **tolerance)


@pytest.mark.gpu
@each_case
def test_every_tile(loop, kind, dtype):
    """Neither N nor K is whole tiles or stages. A tile that the format lacks leaves the choice open."""
    plain, w = random_foreign(kind, 448, 1088, dtype, "cuda")
    may_split = loop == "wgmma" or not plain.scheme.activations
    for tile, name in enumerate(cuda.tile_names(loop)):
        tokens = int(name.partition("x")[0])
        plans = [{"split": 1, "pair": 1}] + [{"split": 2}] * may_split
        plans += [{"pair": 2}] * (loop == "wgmma" and tokens >= 64)
        plans += [{"split": 3, "mail": 1}] * (loop == "wgmma")
        for plan, m in itertools.product(plans, (tokens - 3, 2 * tokens + 1)):
            with cuda.tuning(tile, **plan):
                check(plain, w, m, dtype, with_bias=m > tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["int4_g128", "int8_channel", "nvfp4_paired", "qqq_g128"])
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 64, 64), (7, 4160, 4096), (300, 9024, 1024), (2100, 4288, 512)]
)
def test_the_plans_of_small_and_large_layers(loop, kind, m, n, k):
    k = max(k, 256 * (kind == "qqq_g128"))  # one group would be another format
    check(*random_foreign(kind, n, k, HALF, "cuda"), m, HALF, with_bias=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [HALF, BFLOAT], ids=str)
@pytest.mark.parametrize("kind", ["int4_act_order", "int4_ragged", "int8_g32"])
def test_ragged_groups_that_were_announced_as_whole(loop, kind, dtype):
    plain, w = random_foreign(kind, 128, 256, dtype, "cuda")
    perm = torch.arange(256, dtype=torch.int32, device="cuda") if w.perm is None else w.perm
    g_idx = torch.randint(len(w.scales), (256,), dtype=torch.int32, device="cuda").sort().values
    plain = dataclasses.replace(plain, group_index=g_idx[perm.argsort()].long())
    check(plain, w._replace(perm=perm, g_idx=g_idx), 5, dtype)


@pytest.mark.parametrize("kind", ["int4_g128", "int4_act_order"])
def test_operands_that_lie_awkwardly(device, kind):
    plain, w = random_foreign(kind, 256, 256, HALF, device)
    wide = torch.randn(2, 3, 600, dtype=HALF, device=device)
    for x in wide[..., 8:264], wide[..., 1:257], wide[..., :512:2]:
        for y in torch.empty_like(wide)[..., 1:257], wide.new_empty(2, 3, 256, dtype=torch.float32):
            marlin.linear_into(y, x, w)
            assert_linear(y.half().contiguous(), x, plain)
    both = x.contiguous()
    marlin.linear_into(both, both, w)
    assert_linear(both, x, plain)


@pytest.mark.gpu
def test_a_call_allocates_no_copy_of_the_weight():
    plain, w = random_foreign("int4_g128", 2048, 2048, HALF, "cuda")
    x, y = torch.randn(2, 1, 2048, dtype=HALF, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    marlin.linear_into(y, x, w)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < w.codes.nbytes / 16
    assert_linear(y, x, plain)


@pytest.mark.gpu
def test_batch_invariance(loop):
    _, w = random_foreign("int4_g64", 256, 1024, BFLOAT, "cuda")
    x = torch.randn(150, 1024, dtype=BFLOAT, device="cuda")
    many, one = x.new_empty(150, 256), x.new_empty(1, 256)
    with qops.batch_invariant():
        marlin.linear_into(many, x, w)
        marlin.linear_into(one, x[77:78], w)
    assert torch.equal(many[77:78], one)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "k", "dtype", "reason"),
    [
        ("int4_sym_g32", 96, HALF, "K or N is no multiple of 64"),
        ("int4_g128", 256, torch.float32, "x is neither float16 nor bfloat16"),
        ("mxfp4", 256, HALF, "no kernel takes scales of this dtype"),
        ("int4_ragged", 256, HALF, "groups are ragged"),
    ],
)
def test_a_rare_call_converts_and_warns_once(kind, k, dtype, reason):
    plain, w = random_foreign(kind, 64, k, dtype, "cuda")
    x, y = torch.randn(3, k, dtype=dtype, device="cuda"), torch.empty(3, 64, dtype=dtype, device="cuda")
    with pytest.warns(UserWarning, match=reason) as caught:
        for _ in range(2):
            marlin.linear_into(y, x, w._replace(whole_groups=False))
    assert len(caught) == 1
    assert_linear(y, x, plain, compute_dtype=BFLOAT if dtype == torch.float32 else None)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda w: {"zeros": w.zeros[:1]}, r"b_zeros has shape \[1, 8\]"),
        (lambda w: {"bias": w.scales[0, :32]}, r"b_bias has shape \[32\]"),
        (lambda w: {"codes": w.codes[:8]}, "takes 128 inputs"),
        (lambda w: {"outer_scales": w.scales[0, :1]}, "only they, need a global_scale"),
    ],
)
def test_bad_operands_are_named(device, changes, message):
    _, w = random_foreign("int4_g128", 64, 256, HALF, device)
    x = torch.zeros(1, 256, dtype=HALF, device=device)
    with pytest.raises(ValueError, match=message):
        marlin.linear_into(x.new_empty(1, 64), x, w._replace(**changes(w)))


def test_x_has_a_gradient():
    plain, w = random_foreign("int4_act_order", 64, 128, torch.float32, "cpu")
    x, y = torch.randn(2, 128, requires_grad=True), torch.empty(2, 64)
    marlin.linear_into(y, x, w)
    y.sum().backward()
    torch.testing.assert_close(x.grad, exact_terms(plain)[0].sum(0).float().expand(2, -1))


def test_opcheck(device):
    _, w = random_foreign("int4_act_order", 64, 128, HALF, device)
    x = torch.randn(2, 128, dtype=HALF, device=device)
    arguments = x.new_zeros(2, 64), x, None, *w
    torch.library.opcheck(
        torch.ops._qops.marlin_linear, arguments, test_utils=("test_schema", "test_faketensor")
    )
