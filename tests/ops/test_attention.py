"""`_qops::attend` against attention in float64 over the positions themselves, with no ring."""

import contextlib
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qops
from qops.backends import cuda

attend = torch.ops._qops.attend.default


def case(
    device,
    dtype,
    spans,
    group=4,
    key_heads=2,
    dim=64,
    capacity=64,
    rope=False,
    norm=False,
    sinks=False,
    softcap=0.0,
):
    """The op's arguments, and what it must return and write."""
    rows, heads = len(spans), key_heads * group

    def random(*shape, scale=1.0):
        return (torch.randn(shape, device=device) * scale).to(dtype)

    # Views of one layer's result, as in a model with a fused projection.
    q, k, v = (
        random(rows, 1, heads + 2 * key_heads, dim).transpose(1, 2).split([heads, key_heads, key_heads], 1)
    )
    angles = torch.randn(rows, 1, 1, dim // 2, device=device).repeat(1, 1, 1, 2)
    cos, sin = (angles.cos().to(dtype), angles.sin().to(dtype)) if rope else (None, None)
    norms = (random(dim, scale=0.3), random(dim, scale=0.3)) if norm else (None, None)
    sink = random(heads, scale=3) if sinks else None

    def prepared(x, weight):
        x = x.double()
        if norm:
            x = x / (x.square().mean(-1, keepdim=True) + 1e-3).sqrt() * (1 + weight.double())
        if rope:
            x = (
                x * cos
                + x.roll(dim // 2, -1) * sin * torch.arange(dim, device=device).sub(dim / 2 - 0.5).sign()
            )
        return x[:, :, 0]

    # What a row does not see must not matter. Only the kernel leaves it unread, and so can take a NaN there.
    poison = math.nan if device == "cuda" and dtype != torch.float32 and dim % 16 == 0 else 1e3
    rings = torch.full((2, rows, key_heads, capacity, dim), poison, device=device, dtype=dtype)
    new, expected = torch.stack([prepared(k, norms[1]), v[:, :, 0].double()]), []
    for row, (start, last) in enumerate(spans):
        seen = torch.arange(last, device=device)[max(start, last + 1 - capacity, 0) :]
        rings[:, row, :, seen % capacity] = past = random(2, key_heads, len(seen), dim)
        keys, values = torch.cat([past.double(), new[:, row, :, None]], 2).repeat_interleave(group, 1)
        scores = torch.einsum("hd,hpd->hp", prepared(q, norms[0])[row], keys) * 2 / dim**0.5
        weights = ((scores / softcap).tanh() * softcap if softcap else scores).exp()
        total = weights.sum(-1, keepdim=True) + (sink.double().exp()[:, None] if sinks else 0)
        expected.append(torch.einsum("hp,hpd->hd", weights / total, values))
    after = rings.double()
    for row, (_, last) in enumerate(spans):
        after[:, row, :, last % capacity] = new[:, row]
    spans = torch.tensor(spans, dtype=torch.int32, device=device)
    arguments = q, k, v, *rings.clone(), spans, sink, cos, sin, *norms, 2 / dim**0.5, softcap, 1e-3, 1.0
    return arguments, torch.stack(expected)[:, None], after


def check(arguments, expected, after):
    q = arguments[0]
    torch.full_like(expected, math.nan, dtype=q.dtype)  # freed at once, for the result to take its place
    y, eps = attend(*arguments), torch.finfo(q.dtype).eps
    # Rounding q, k or a score moves a weight by some eps times the score, and these scores reach about 8.
    torch.testing.assert_close(y.double(), expected, rtol=2 * eps, atol=16 * eps)
    assert (y - expected).norm() <= 4 * eps * expected.norm()
    torch.testing.assert_close(
        torch.stack(arguments[3:5]).double(), after, rtol=eps, atol=4 * eps, equal_nan=True
    )
    return y


CASES = st.fixed_dictionaries(
    {
        "spans": st.lists(st.tuples(st.integers(0, 40), st.integers(0, 300)), min_size=1, max_size=3),
        "group": st.sampled_from([1, 2, 3, 4, 7, 8, 12, 17]),
        "key_heads": st.integers(1, 3),
        "dim": st.sampled_from([16, 40, 64, 80, 96, 128, 192, 256]),
        "capacity": st.sampled_from([1, 5, 16, 100, 512]),
        "softcap": st.sampled_from([0.0, 3.0]),
        **dict.fromkeys(["rope", "norm", "sinks"], st.booleans()),
    }
)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@given(settings=CASES)
def test_random_cases(device, dtype, settings):
    check(*case(device, dtype, **settings))


def test_long_sums_in_float32(device):
    check(*case(device, torch.float32, [(0, 300)] * 3, group=17, dim=256, capacity=512, rope=True, norm=True))


@contextlib.contextmanager
def plan(warps, split):
    cuda.library().qops_force_attention_plan(warps, split)
    try:
        yield
    finally:
        cuda.library().qops_force_attention_plan(0, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("loop", ["cuda", "mma"])  # the second has no clusters
@pytest.mark.parametrize(("warps", "split"), [(0, 0), (4, 1), (8, 1), (4, 3), (8, 8), (4, 32)])
@pytest.mark.parametrize(("dim", "group"), [(64, 12), (96, 1), (128, 4), (256, 8)])
def test_every_plan_is_right_and_repeats(loop, warps, split, dim, group):
    spans = [(0, 0), (3, 17), (0, 2999), (70, 7000)]
    arguments, *truth = case("cuda", torch.bfloat16, spans, group, 2, dim, 3000, True, True, True)
    with qops.backend(loop), plan(warps, split):
        assert torch.equal(check(arguments, *truth), attend(*arguments))


@pytest.mark.gpu
def test_a_replay_reads_the_span_that_the_kernel_before_it_wrote():
    arguments, *truth = case("cuda", torch.float16, [(0, 200), (5, 90)], capacity=256)
    spans, graph = arguments[5], torch.cuda.CUDAGraph()
    right = spans.clone()
    with torch.cuda.graph(graph):
        spans.copy_(right + 0)
        y = attend(*arguments)
        spans.zero_()
    expected = check(arguments, *truth)
    for _ in range(20):
        graph.replay()
        assert torch.equal(y, expected)


@pytest.mark.gpu
def test_a_row_does_not_depend_on_its_batch():
    arguments, *_ = case("cuda", torch.bfloat16, [(0, 900)] * 40, key_heads=8, capacity=1024)
    with qops.batch_invariant():
        assert torch.equal(attend(*arguments)[:1], attend(*(t[:1] for t in arguments[:6]), *arguments[6:]))


def test_schema_and_fake(device):
    arguments, *_ = case(device, torch.float32, [(0, 3), (1, 9)], rope=True, norm=True, sinks=True)
    torch.library.opcheck(attend, arguments, test_utils=("test_schema", "test_faketensor"))


def test_a_wrong_shape_is_refused_and_nothing_is_written(device):
    (q, k, v, keys, *rest), *_ = case(device, torch.bfloat16, [(0, 3)])
    before = keys.nan_to_num()
    # The stable ABI passes on neither the type nor the text of an error in Python.
    with pytest.raises(ValueError, match="v has") if device == "cpu" else pytest.raises(RuntimeError):
        attend(q, k, v[:, :1], keys, *rest)
    assert torch.equal(keys.nan_to_num(), before)
