"""Every compiled kernel on random shapes, strides and plans, against float64."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from qops.backends import cuda
from qops.layout import pack, pack_tokens
from qops.ops import a8, linear
from tests.backends.test_lora import forced_plan
from tests.stress.conftest import IS_LONG
from tests.support.adapters import Adapters
from tests.support.experts import OPTIONS, ROUTINGS, random_case
from tests.support.weights import (
    A8_KINDS,
    KINDS,
    assert_linear,
    assert_linear_a8,
    poison_allocator,
    random_plain,
    random_tokens,
)

pytestmark = pytest.mark.gpu
dtypes = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def examples(long):
    return settings(max_examples=long if IS_LONG else 2, suppress_health_check=list(HealthCheck))


def sizes(most, unit):
    return st.integers(1, most) | st.integers(1, most // unit).map(lambda i: i * unit)


def with_any_plan(run, tile, rng):
    """Calls `run` on a tile with random settings, drawing again until they fit."""
    for _ in range(20):
        split, head = rng.choice([1, rng.randint(2, 8)]), rng.choice([-1, rng.randint(1, 6)])
        stages, pair, mail = rng.choice([-1, 2, 3, 5]), rng.choice([1, 2]), rng.choice([0, 1])
        with cuda.tuning(tile, split, stages, pair=pair, channel_tiles=head, mail=mail):
            try:
                return run()
            except ValueError as error:
                assert "no tile fits" in str(error)
    with cuda.tuning(tile):
        return run()


def check_16_bits(plain, w, bias, m, tile, rng):
    k, offset, padding = plain.codes.shape[1], rng.choice([0, 0, 1, 8]), rng.choice([0, 0, 3, 64])
    x = torch.randn(m, offset + k + padding, dtype=w.extent.dtype, device="cuda")[:, offset : offset + k]
    token_scales = torch.rand(m, device="cuda") + 0.5 if rng.random() < 0.2 else None
    y = with_any_plan(lambda: linear(x, w, bias, token_scales), tile, rng)
    assert_linear(y, x, plain, bias, token_scales)


def check_8_bits(plain, w, bias, m, tile, rng):
    q, scales = random_tokens(plain, m)
    x = pack_tokens(q)
    y = with_any_plan(lambda: a8.linear_quantized(x, scales, w, bias, plain.scheme.activations), tile, rng)
    assert_linear_a8(y, q, scales, plain, w.extent.dtype, bias)


# No CUDA kernel takes the other W4A8 kinds: each of their shapes would be a compilation for Triton.
IN_CUDA = {
    "wgmma": [*KINDS, *(kind for kind in A8_KINDS if kind not in ("a8_g32", "a8_fp8_g64"))],
    "mma": [
        *KINDS,
        *(
            kind
            for kind in A8_KINDS
            if kind.startswith("qqq") or kind in ("a8_channel", "w8a8_int8", "w8a8_fp8")
        ),
    ],
}


@dtypes
@pytest.mark.parametrize(
    ("loop", "kind"), [(loop, kind) for loop, kinds in IN_CUDA.items() for kind in kinds], indirect=["loop"]
)
@examples(long=16)
@given(n=sizes(1100, 8), k=sizes(5000, 64), rng=st.randoms(use_true_random=True))
def test_each_tile_of_the_gemm(tally, loop, kind, dtype, n, k, rng):
    torch.manual_seed(rng.getrandbits(32))
    plain = random_plain(kind, n, k, dtype, "cuda")
    if kind.startswith("fp8"):  # their smallest would be subnormal in fp16, which shows where k is 1 or 2
        plain.scales.mul_(64)
    w, check = pack(plain, dtype), check_16_bits if kind in KINDS else check_8_bits
    for tile, name in enumerate(cuda.tile_names(loop)):
        m = rng.randint(1, 3 * int(name.split("x")[0]))
        bias = torch.randn(n, dtype=dtype, device="cuda") if rng.random() < 0.5 else None
        poison_allocator(2 * m * n, "cuda")
        check(plain, w, bias, m, tile, rng)
        tally["random GEMM cases"] += 1


@dtypes
@pytest.mark.parametrize("kind", KINDS)
@examples(long=16)
@given(
    count=st.integers(1, 40), size=sizes(1100, 64), width=sizes(700, 64), rng=st.randoms(use_true_random=True)
)
def test_blocks_of_experts(tally, loop, kind, dtype, count, size, width, rng):
    torch.manual_seed(rng.getrandbits(32))
    for routing in ROUTINGS:
        tokens, options = round(2 ** rng.uniform(0, 10)), OPTIONS[rng.choice(list(OPTIONS))]
        case = random_case(
            kind, tokens, count, rng.randint(1, 9), size, width, dtype, "cuda", routing, **options
        )
        poison_allocator(case.x.nbytes, "cuda")
        case.check(case.run())
        tally["random blocks of experts"] += 1


@dtypes
@pytest.mark.parametrize("rows", [16, 64])
@examples(long=60)
@given(
    ranks=st.lists(st.integers(0, 256), min_size=1, max_size=5),
    k=st.integers(1, 300),
    widths=st.lists(st.integers(1, 300), min_size=1, max_size=4),
    m=st.integers(1, 600),
    cluster=st.sampled_from([1, 2, 4, 8]),
    teams=st.integers(0, 12),
)
def test_each_plan_of_lora(tally, loop, rows, dtype, ranks, k, widths, m, cluster, teams):
    adapters = Adapters.random(ranks, 8 * k, [8 * n for n in widths], dtype, "cuda")
    with forced_plan(rows, cluster, teams):
        adapters.check(torch.randint(-1, len(ranks), (m,), device="cuda"))
    tally["random LoRA cases"] += 1
