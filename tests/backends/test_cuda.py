"""What is particular to the CUDA library: every tile and split, overlapping launches, and the binding."""

import threading

import pytest
import torch

import qops
from qops import dispatch
from qops.backends import cuda
from qops.layout import pack
from qops.ops import linear
from tests.weights import KINDS, assert_linear, poison_allocator, random_plain

pytestmark = pytest.mark.gpu
HALF_DTYPES = (torch.float16, torch.bfloat16)


@pytest.fixture(params=cuda.LOOPS)
def loop(request):
    if reason := dispatch.obstacle(request.param, torch.device("cuda")):
        pytest.skip(reason)
    with qops.backend(request.param):
        yield request.param


def operands(kind, m, n, k, dtype=torch.bfloat16):
    plain = random_plain(kind, n, k, dtype, "cuda")
    x, bias = (torch.randn(shape, dtype=dtype, device="cuda") for shape in ((m, k), n))
    return x, plain, pack(plain, dtype), bias


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_every_compiled_kernel_at_every_split(loop, kind, dtype):
    n, k = 330, 4096 + 64
    x, plain, w, bias = operands(kind, 300, n, k, dtype)
    for tile, name in enumerate(cuda.tile_names(loop)):
        tokens = int(name.split("x")[0])
        for split, m in ((1, tokens + 3), (2, tokens), (3, 1), (8, tokens + 9)):
            poison_allocator(2 * m * n, "cuda")
            with cuda.tuning(tile, split):
                y = linear(x[:m], w, bias)
            assert_linear(y, x[:m], plain, bias)


@pytest.mark.parametrize("stages", [2, 3])
def test_more_tiles_than_run_at_once(loop, stages):
    x, plain, w, bias = operands("int4_g128", 2100, 4160, 1344)
    for tile in range(len(cuda.tile_names(loop))):
        poison_allocator(2 * 2100 * 4160, "cuda")
        with cuda.tuning(tile, split=1, stages=stages):
            y = linear(x, w, bias)
        assert_linear(y, x, plain, bias)


@pytest.mark.parametrize("kind", ["int4_g128", "int4_act_order"])
@pytest.mark.parametrize("m", [1, 48, 200])
def test_a_chain_of_overlapping_launches_equals_one_at_a_time(loop, kind, m):
    """Each call reads the result of the last, and gets memory that the one before was still reading."""
    x, _, w, _ = operands(kind, m, 2048, 2048)
    shrink = torch.full((m,), 0.14, device="cuda")

    def chain(after_each):
        y = x
        for _ in range(20):
            y = linear(y, w, token_scales=shrink)
            after_each()
        return y

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    assert expected.isfinite().all() and expected.any()
    with torch.cuda.graph(graph):
        y = chain(lambda: None)
    for _ in range(50):
        graph.replay()
        assert torch.equal(y, expected)


def test_weights_written_by_the_previous_kernel_are_seen(loop):
    x, _, w, _ = operands("int4_g128", 4, 4096, 4096)
    versions = [w.codes.clone(), ~w.codes]
    expected = [linear(x, w._replace(codes=codes)) for codes in versions]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [(w.codes.bitwise_not_(), linear(x, w))[1] for _ in range(20)]
    graph.replay()
    assert all(torch.equal(y, expected[(i + 1) % 2]) for i, y in enumerate(results))


def test_new_threads_on_their_own_streams(loop):
    x, _, w, bias = operands("int4_g128", 7, 1536, 8960)
    expected, results = linear(x, w, bias), []
    torch.cuda.synchronize()

    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            results.extend(linear(x, w, bias) for _ in range(200))

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.cuda.synchronize()
    assert len(results) == 600 and all(torch.equal(y, expected) for y in results)


def test_misaligned_and_strided_parts_of_a_weight(loop):
    x, _, w, _ = operands("int4_g64", 5, 128, 256)
    codes = torch.cat([w.codes.new_zeros(1), w.codes.flatten()])[1:].view_as(w.codes)
    awkward = w._replace(codes=codes, scales=w.scales.T.contiguous().T)
    assert torch.equal(linear(x, awkward), linear(x, w))


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("codes", lambda t: t[:, :-1]),
        ("codes", lambda t: t.cpu()),
        ("scales", lambda t: t[:, :64]),
        ("scales", lambda t: t.double()),
        ("zeros", lambda t: t[:1]),
        ("weight_type", lambda _: "int3"),
    ],
)
def test_the_bare_op_refuses_parts_that_do_not_fit(loop, name, spoil):
    x, _, w, _ = operands("int4_g64", 5, 128, 256)
    with pytest.raises(ValueError, match=name):
        torch.ops.qops.linear(x, *w._replace(**{name: spoil(getattr(w, name))}), None, None)
