"""The C++ kernel, on every instruction set that this processor has."""

import contextlib
import ctypes
import os
import platform
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import qops
from qops.backends import cpu, cpu_kernel
from qops.layout import pack
from qops.ops import linear
from qops.scheme import FLOAT_DTYPES, PlainWeight, Scheme
from tests.support.adapters import bits
from tests.support.weights import KINDS, assert_linear, random_plain


@pytest.fixture(scope="module", autouse=True)
def _library():
    if isinstance(reason := cpu_kernel.library(), str):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="module", params=cpu_kernel.PATHS[:-1])
def path(request):
    if reason := cpu_kernel.obstacle(request.param):
        pytest.skip(reason)
    return request.param


@contextlib.contextmanager
def poisoned():
    """Makes glibc fill what it allocates with 0xFF, which is a NaN in every float type."""
    mallopt, m_perturb = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0), -6
    mallopt(m_perturb, 0x100)  # the filler is the complement of the low byte
    try:
        yield
    finally:
        mallopt(m_perturb, 0)


@contextlib.contextmanager
def only(path):
    """Runs that path on poisoned memory, and fails a call that reaches the PyTorch path."""
    with cpu_kernel.forced(path), pytest.MonkeyPatch.context() as patch, poisoned():
        patch.delattr(cpu, "linear")
        yield


@contextlib.contextmanager
def threads(count):
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


@pytest.fixture
def handed_back(monkeypatch):
    """The number of rows in each call that reached the PyTorch path."""
    rows, original = [], cpu.linear
    monkeypatch.setattr(cpu, "linear", lambda x, *rest: rows.append(len(x)) or original(x, *rest))
    return rows


def weights_read_back(plain):
    """The [N, K] weight as one-hot rows see it: in a batch, and one row at a time."""
    w, rows = pack(plain, torch.float32), torch.eye(plain.codes.shape[1])
    return linear(rows, w).T, torch.stack([linear(row, w) for row in rows], dim=1)


@pytest.mark.skipif(
    (platform.libc_ver()[0], platform.machine()) != ("glibc", "x86_64"),
    reason="PyTorch has another allocator",
)
def test_an_unwritten_result_would_show():
    with poisoned():
        assert torch.empty(3, 130).isnan().all()


@pytest.mark.parametrize("kind", KINDS)
@given(
    m=st.integers(1, 14) | st.integers(90, 200),
    n=st.integers(1, 140),
    k=st.integers(1, 600),
    dtype=st.sampled_from(FLOAT_DTYPES),
    extras=st.booleans(),
)
@example(m=1, n=130, k=577, dtype=torch.float32, extras=True)
def test_against_float64(path, kind, m, n, k, dtype, extras):
    plain, x = random_plain(kind, n, k, dtype), torch.randn(m, k).to(dtype)
    bias, token_scales = (torch.randn(n).to(dtype), torch.rand(m)) if extras else (None, None)
    w = pack(plain, dtype)
    with only(path):
        y = linear(x, w, bias, token_scales)
    assert_linear(y, x, plain, bias, token_scales)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_each_weight_is_exactly_the_dequantized_one(path, kind, dtype):
    plain = random_plain(kind, 70, 150, dtype)
    with only(path):
        results = weights_read_back(plain)
    assert all(torch.equal(result, plain.dequantize()) for result in results)


@pytest.mark.parametrize(
    ("scheme", "one", "dtype"),
    [
        (Scheme("int4", 32), 9, torch.float16),
        (Scheme("int4", 32), 9, torch.bfloat16),
        (Scheme("nvfp4", 16), 2, torch.uint8),
        (Scheme("mxfp4", 32), 2, torch.uint8),
    ],
    ids=["fp16", "bf16", "e4m3", "e8m0"],
)
def test_every_scale_is_read_exactly(path, scheme, one, dtype):
    """Subnormals, infinities and NaNs included."""
    patterns = torch.arange(1 << 8 * dtype.itemsize).to(torch.uint8 if dtype.itemsize == 1 else torch.int16)
    codes = torch.full((len(patterns), 64), one, dtype=torch.uint8)
    plain = PlainWeight(scheme, codes, patterns.view(dtype)[:, None].expand(-1, scheme.groups(64)))
    x, w = torch.full((64,), 1.0), pack(plain, torch.float32)
    with only(path):
        y = linear(x, w)
    torch.testing.assert_close(y, plain.dequantize()[:, 0] * 64, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", ["int4_g64", "fp8_channel", "nvfp4"])
def test_small_codes_and_scales_survive_flushing_of_subnormals(path, kind):
    plain = random_plain(kind, 64, 128, torch.float16)
    if kind != "nvfp4":
        plain = replace(plain, scales=plain.scales * 2**-12)
    expected = plain.dequantize()
    with only(path), threads(1):
        torch.set_flush_denormal(True)
        try:
            results = weights_read_back(plain)
        finally:
            torch.set_flush_denormal(False)
    assert all(torch.equal(result, expected) for result in results)


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(path, kind):
    w = pack(random_plain(kind, 200, 600, torch.float32), torch.float32)
    x, bias = torch.randn(200, 600), torch.randn(200)
    with only(path):
        with threads(1):
            whole = linear(x, w, bias)
        for count, sizes in (1, range(1, 9)), (5, (1, 7, 97, 193)):
            with threads(count):
                for m in sizes:
                    rows = slice(m % 7, m % 7 + m)
                    assert torch.equal(bits(linear(x[rows], w, bias)), bits(whole[rows])), (count, m)


@pytest.mark.skipif(cpu_kernel.obstacle("avx512") is not None, reason="needs a processor with AVX-512")
@pytest.mark.parametrize("m", [1, 20])
def test_avx2_and_avx512_agree_to_the_bit(m):
    w, x = pack(random_plain("int4_g64", 200, 600), torch.float32), torch.randn(m, 600)
    with only("avx2"):
        narrow = linear(x, w)
    with only("avx512"):
        assert torch.equal(linear(x, w), narrow)


def test_python_threads_can_share_a_weight():
    w, batches = pack(random_plain("int4_g64", 200, 600), torch.float32), torch.randn(16, 5, 600)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: linear(x, w), batches))
    assert torch.equal(torch.stack(results), linear(batches, w))


@pytest.mark.parametrize("kind", ["int4_g64", "int8_channel"])
@pytest.mark.parametrize(("m", "n", "k"), [(0, 70, 200), (3, 0, 200), (9, 70, 0), (0, 0, 0)])
def test_an_empty_product_is_the_bias(kind, m, n, k):
    w, bias = pack(random_plain(kind, n, k), torch.float32), torch.randn(n)
    with only(cpu_kernel.chosen()):
        assert torch.equal(linear(torch.randn(2, m, k), w, bias), bias.expand(2, m, n))


def test_forcing_a_path_or_a_back_end_reaches_the_library(handed_back):
    plain = random_plain("int4_g64", 70, 200)
    w, x = pack(plain, torch.float32), torch.randn(3, 200)
    with qops.backend("reference"):
        by_reference = linear(x, w)
        with qops.backend("cpu"):
            by_kernel = linear(x, w)
            with cpu_kernel.forced("pytorch"):
                linear(x[:2], w)
    assert handed_back == [2]
    assert torch.equal(linear(x, w), by_kernel)
    assert not torch.equal(by_reference, by_kernel)


def test_the_best_path_agrees_with_pytorchs_view_of_the_processor():
    best = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability(), "portable")
    assert cpu_kernel.PATHS.index(cpu_kernel.chosen()) <= cpu_kernel.PATHS.index(best)


@pytest.mark.parametrize("name", ["codes", "scales", "zeros", "order", "channel_scales"])
def test_the_op_itself_refuses_a_part_that_is_too_small(name):
    plain = replace(random_plain("int4_act_order", 130, 200), channel_scales=torch.ones(130))
    w = pack(plain, torch.float32)
    cut = w._replace(**{name: getattr(w, name)[..., :-64]})
    with pytest.raises(ValueError, match=r"qops: .* has (the wrong shape|too few columns)"):
        torch.ops.qops.linear(torch.randn(2, 200), *cut, None, None)


def test_an_order_that_points_outside_x_reads_nothing():
    w, x = pack(random_plain("int4_act_order", 70, 200), torch.float32), torch.randn(2, 200)
    wild, absent = w.order.clone(), w.order.clone()
    wild[:3], absent[:3] = torch.tensor([200, 2**31 - 1, -(2**31)]), -1
    assert torch.equal(linear(x, w._replace(order=wild)), linear(x, w._replace(order=absent)))
