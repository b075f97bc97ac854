"""What every back end must do with a block of experts, through `qops.experts` and against float64."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import qops
from qops.backends import cpu, cpu_kernel, cuda, experts_reference
from qops.backends.experts_block import Block
from qops.scheme import FLOAT_DTYPES
from tests.backends.test_backends import FLOAT32_AS, ON_CPU, ON_GPU, backend, gpu_kernels  # noqa: F401
from tests.support.experts import OPTIONS, ROUTINGS, random_case, random_routing
from tests.support.weights import KINDS, poison_allocator

# ruff: noqa: F811
# Triton's interpreter takes long over each block of weights, so it has a few cases of its own.
fast_backends = pytest.mark.parametrize("backend", [ON_CPU[0], *ON_GPU[:3]], indirect=True)


def check(backend, case):
    for nbytes in case.x.nbytes, *(4 * case.ids.numel() * w.shape[1] for w in (case.gate_up, case.down)):
        poison_allocator(nbytes, backend.device)
    y = case.run()
    case.check(y, FLOAT32_AS.get(backend.name) if y.is_cuda and y.dtype == torch.float32 else None)
    return y


@fast_backends
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_with_partial_tiles_and_short_last_groups(backend, kind):
    for dtype in FLOAT_DTYPES:
        check(backend, random_case(kind, count=3, size=168, width=136, dtype=dtype, device=backend.device))


@pytest.mark.parametrize("backend", [*ON_CPU[:2], *ON_GPU], indirect=True)
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option(backend, name):
    for dtype in torch.float16, torch.float32:
        check(backend, random_case(dtype=dtype, device=backend.device, routing="strays", **OPTIONS[name]))


@fast_backends
@pytest.mark.parametrize("routing", ROUTINGS)
def test_each_routing(backend, routing):
    for tokens in 1, 17, 300:
        case = random_case("int4_act_order", tokens, 9, 3, device=backend.device, routing=routing, bias=True)
        assert torch.equal(check(backend, case), replace(case, ids=case.ids.int()).run())


@pytest.mark.parametrize("backend", [ON_CPU[2]], indirect=True)
@pytest.mark.parametrize(
    ("kind", "dtype", "tokens", "routing", "name"),
    [
        ("int4_ragged", torch.float16, 9, "strays", "gpt_oss"),
        ("int8_offsets", torch.float32, 40, "one_expert", "gelu"),
        ("nvfp4", torch.bfloat16, 14, "skewed", "relu"),
        ("fp8_channel", torch.float16, 2, "repeats", "llama4"),
        ("mxfp4", torch.float32, 1, "none", "default"),
    ],
    ids=str,
)
def test_triton_in_its_interpreter(backend, kind, dtype, tokens, routing, name):
    check(backend, random_case(kind, tokens, 2, 2, 136, 40, dtype, routing=routing, **OPTIONS[name]))


@fast_backends
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    kind=st.sampled_from(list(KINDS)),
    sizes=st.tuples(
        st.integers(0, 70), st.integers(1, 7), st.integers(0, 9), st.integers(1, 200), st.integers(1, 140)
    ),
    dtype=st.sampled_from(FLOAT_DTYPES),
    routing=st.sampled_from(ROUTINGS),
    name=st.sampled_from(list(OPTIONS)),
)
def test_any_sizes(backend, kind, sizes, dtype, routing, name):
    torch.manual_seed(sum(sizes))
    check(backend, random_case(kind, *sizes, dtype, backend.device, routing, **OPTIONS[name]))


@fast_backends
def test_the_two_weights_may_differ_in_kind(backend):
    case, other = (random_case(kind, device=backend.device) for kind in ("int4_act_order", "nvfp4"))
    check(backend, replace(case, down=other.down, plains=(case.plains[0], other.plains[1])))


@fast_backends
def test_operands_with_any_strides_and_leading_axes(backend):
    case = random_case(tokens=6, device=backend.device, bias=True)
    x, ids, weights = (
        t.repeat(1, 2).T.contiguous().T.chunk(2, 1)[1] for t in (case.x, case.ids, case.weights)
    )
    options = {name: t.T.contiguous().T for name, t in case.options.items()}
    x, ids, weights = (t.unflatten(0, (2, 3)) for t in (x, ids, weights.bfloat16()))
    check(backend, replace(case, x=x, ids=ids, weights=weights, options=options))


@fast_backends
def test_a_token_that_is_not_finite_spoils_no_other(backend):
    case = random_case(tokens=9, device=backend.device)
    expected = case.run()
    case.x[0] = torch.nan
    y = case.run()
    assert y[0].isnan().all() and torch.equal(y[1:], expected[1:])


@fast_backends
def test_a_token_alone_and_in_any_batch(backend):
    dtype = torch.float16 if backend.device == "cuda" else torch.float32
    case = random_case("int4_g128", 300, 4, 2, 1024, 75, dtype, backend.device, "skewed", alpha=1.702)
    with qops.batch_invariant():
        whole = check(backend, case)
        for m in 1, 2, 17, 65:
            assert torch.equal(case.with_tokens(slice(m, 2 * m)).run(), whole[m : 2 * m])


@gpu_kernels
@pytest.mark.parametrize("tokens", [1, 40, 600])
def test_a_cuda_graph_follows_new_routing_with_the_bits_of_an_eager_call(backend, tokens):
    case, graph = random_case("int4_act_order", tokens, 16, 4, device="cuda"), torch.cuda.CUDAGraph()
    case.run()
    with torch.cuda.graph(graph):
        y = case.run()
    for routing in ROUTINGS:
        for held, new in zip(
            (case.ids, case.weights), random_routing(routing, tokens, 16, 4, "cuda"), strict=True
        ):
            held.copy_(new)
        y.fill_(torch.nan)
        graph.replay()
        assert torch.equal(y, check(backend, case))


@gpu_kernels
@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("tokens", [1, 8, 9, 300])
def test_each_tile_on_rows_that_the_gemm_gathers_and_may_sort(backend, tokens, routing):
    """An odd number of blocks leaves the last stage half empty, and x's neighbours there are not finite."""
    case = random_case("int4_g128", tokens, 6, 4, 576, 320, device="cuda", routing=routing)
    case = replace(case, x=F.pad(case.x, (8, 64), value=torch.nan)[:, 8:-64])
    for tile in cuda.tile_names(backend.name) if backend.name in cuda.LOOPS else ():
        if tile.split("x")[1] in ("32", "128", "256"):
            with cuda.tuning(cuda.tile_names(backend.name).index(tile)):
                check(backend, case)
    check(backend, case)


def test_while_a_graph_is_captured_the_reference_reads_no_routing(monkeypatch):
    monkeypatch.setattr(experts_reference, "_is_capturing", lambda _: True)
    case = random_case("int4_act_order", routing="strays", bias=True)
    case.check(case.run())
    x, ids, weights, *stacks = (
        t.to("meta") for t in (case.x, case.ids, case.weights, case.gate_up, case.down)
    )
    block = Block(stacks[0].packed, None, stacks[1].packed, None, "silu", 1.0, 7.0, 0.0, False)
    assert experts_reference.experts(x, ids, weights, block).shape == x.shape


def test_a_long_prompt_takes_several_passes(monkeypatch):
    case = random_case(tokens=11)
    monkeypatch.setattr("qops.ops.experts._PASS_ELEMENTS", 4 * 2 * 192)
    case.check(case.run())


def test_the_cpu_runs_its_compiled_kernel():
    if reason := cpu_kernel.obstacle("portable"):
        pytest.skip(reason)
    with mock.patch.object(cpu, "linear", wraps=cpu.linear) as in_python:
        case = random_case(routing="one_expert")
        case.run()
        assert in_python.call_count == 0
        with cpu_kernel.forced("pytorch"):
            case.check(case.run())
        assert in_python.call_count == 2
