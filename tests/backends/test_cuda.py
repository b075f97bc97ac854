"""What is particular to the CUDA library: every tile and split, overlapping launches, and the binding."""

import functools
import itertools
import threading
from dataclasses import replace

import pytest
import torch

import qops
from qops.backends import cuda
from qops.layout import pack, pack_tokens
from qops.ops import a8, linear
from qops.scheme import PlainWeight, Scheme
from tests.ops.test_many import Call, run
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


def operands(kind, m, n, k, dtype=torch.bfloat16):
    plain = random_plain(kind, n, k, dtype, "cuda")
    x, bias = (torch.randn(shape, dtype=dtype, device="cuda") for shape in ((m, k), n))
    return x, plain, pack(plain, dtype), bias


def every_plan(loop, splits, n):
    """Forces each tile in turn, with each split that the loop has for it. Yields a number of tokens to try."""
    for tile, name in enumerate(cuda.tile_names(loop)):
        tokens, channels, _ = map(int, name.split("x"))
        for split, m in zip(splits, (tokens + 3, tokens, 1, tokens + 9), strict=False):
            with cuda.tuning(tile, split, pair=1):
                yield m
        if loop == "wgmma" and tokens >= 64 and n % 8 == 0:
            with cuda.tuning(tile, pair=2):
                yield tokens + 5
        # Seven take the most shared memory, and more warps than the narrowest tiles have.
        most = 8 if tokens * channels > 2**15 else 4 if tokens > channels else 7
        for split, pair in ((most, 1), (3, 1 + (tokens > 16))) if loop == "wgmma" else ():
            with cuda.tuning(tile, split, pair=pair, mail=1):
                yield tokens - 1


# Results leave by another way unless n is a multiple of 8.
@pytest.mark.parametrize(
    ("dtype", "n"), [(torch.float16, 328), (torch.bfloat16, 328), (torch.bfloat16, 331)], ids=str
)
@pytest.mark.parametrize("kind", KINDS)
def test_every_compiled_kernel_at_every_split(loop, kind, dtype, n):
    x, plain, w, bias = operands(kind, 300, n, 4096 + 64, dtype)
    for m in every_plan(loop, (1, 2, 3, 8), n):
        poison_allocator(2 * m * n, "cuda")
        assert_linear(linear(x[:m], w, bias), x[:m], plain, bias)


@pytest.mark.parametrize(
    ("dtype", "n"), [(torch.float16, 328), (torch.bfloat16, 328), (torch.float32, 331)], ids=str
)
@pytest.mark.parametrize("kind", A8_KINDS)
def test_every_kernel_for_8_bit_activations(loop, kind, dtype, n):
    plain = random_plain(kind, n, 8192 + 64, dtype, "cuda")
    w, bias = pack(plain, dtype), torch.randn(n, dtype=dtype, device="cuda")
    q, token_scales = random_tokens(plain, 300)
    x, weight = pack_tokens(q), (w.extent, w.codes, w.scales, w.channel_scales, w.weight_type)
    for m in every_plan(loop, (1, 2, 3, 8) if loop == "wgmma" else (1,), n):
        poison_allocator(m * n * dtype.itemsize, "cuda")
        y = torch.ops.qops.linear_a8(x[:m], token_scales[:m], *weight, bias)
        assert_linear_a8(y, q[:m], token_scales[:m], plain, dtype, bias)


@pytest.mark.parametrize(("dtype", "n"), [(torch.bfloat16, 328), (torch.float32, 331)], ids=str)
@pytest.mark.parametrize("kind", ["w8a8_fp8", "w8a8_fp8_g128"])
def test_every_kernel_for_tokens_scaled_in_groups(loop, kind, dtype, n):
    plain = random_plain(kind, n, 8192 + 64, dtype, "cuda")
    w, q, scales = pack(plain, dtype), random_tokens(plain, 300)[0], torch.rand(300, 65, device="cuda") / 128
    x, weight = pack_tokens(q), (w.extent, w.codes, w.scales, None, w.weight_type)
    for m in every_plan(loop, (1, 2, 3, 8) if loop == "wgmma" else (1,), n):
        y = torch.ops.qops.linear_a8(x[:m], scales[:m], *weight, None)
        assert_linear_a8(y, q[:m], scales[:m], plain, dtype)


def test_tokens_scaled_in_groups_over_more_tiles_than_run_at_once(loop):
    plain = random_plain("w8a8_fp8_g128", 4160, 640, torch.bfloat16, "cuda")
    w, q = pack(plain, torch.bfloat16), random_tokens(plain, 1100)[0]
    scales = torch.rand(1100, 5, device="cuda") / 128
    y = torch.ops.qops.linear_a8(
        pack_tokens(q), scales, w.extent, w.codes, w.scales, None, w.weight_type, None
    )
    assert_linear_a8(y, q, scales, plain, torch.bfloat16)


@pytest.mark.parametrize("rows", [8, 32, 128])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_scale_of_a_symmetric_weight(loop, dtype, rows):
    """In order of size, so that the usual ones lie in tiles of their own and meet the faster decoder."""
    scales = torch.arange(-(2**15), 2**15, device="cuda").short().view(dtype)
    scales = scales[(scales * 8).isfinite()]
    codes = (torch.arange(len(scales), device="cuda")[:, None] + torch.arange(128, device="cuda")) % 16
    plain = PlainWeight(Scheme("int4", 128), codes.byte(), scales[:, None])
    w, expected = pack(plain, dtype), plain.dequantize(dtype)
    y = torch.cat([linear(x, w) for x in torch.eye(128, dtype=dtype, device="cuda").split(rows)]).T
    is_tiny = scales.double().abs() < 2.0**-120
    assert torch.equal(y[~is_tiny], expected[~is_tiny])
    assert (y[is_tiny].double() - expected[is_tiny].double()).abs().max() <= 2.0**-123


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_zero_points_at_the_middle_give_the_bits_of_none(loop, dtype):
    x, plain, w, bias = operands("int4_sym_outliers", 300, 1000, 4096, dtype)
    explicit = pack(replace(plain, zeros=torch.full_like(plain.scales, 8, dtype=torch.uint8)), dtype)
    assert w.zeros is None and explicit.zeros is not None
    assert plain.scales.abs().max() > (1 / 32 if dtype == torch.float16 else 2)
    for tile in range(len(cuda.tile_names(loop))):
        with cuda.tuning(tile, split=1, pair=1, channel_tiles=0, mail=0):
            assert torch.equal(linear(x, w, bias), linear(x, explicit, bias))


def test_a_green_context_stays_current(loop):
    if not getattr(getattr(torch.cuda, "green_contexts", None), "SUPPORTED", False):
        pytest.skip("this PyTorch has no green contexts")
    x, plain, w, bias = operands("int4_g128", 5, 328, 1024)
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=64, device_id=x.device.index)
    context.set_context()
    y = linear(x, w, bias)
    context.pop_context()  # it raises if another context is on top
    torch.cuda.synchronize()
    assert_linear(y, x, plain, bias)


@pytest.mark.parametrize("stages", [2, 3])
@pytest.mark.parametrize(("kind", "k"), [("int4_g128", 64), ("int4_g128", 1344), ("int4_sym_outliers", 1344)])
def test_more_tiles_than_run_at_once(loop, kind, k, stages):
    m, n = 2100, 4160
    x, plain, w, bias = operands(kind, m, n, k)
    for tile, name in enumerate(cuda.tile_names(loop)):
        for pair in (1, 2) if loop == "wgmma" and int(name.split("x")[0]) >= 64 else (1,):
            poison_allocator(2 * m * n, "cuda")
            with cuda.tuning(tile, split=1, stages=stages, pair=pair):
                y = linear(x, w, bias)
            assert_linear(y, x, plain, bias)


def streamed(call, tile, pair):
    """The call's result under stream-K, or None where that has nothing to share out or no such kernel."""
    with cuda.tuning(tile, split=1, pair=pair, mail=1):
        try:
            return call()
        except ValueError as error:
            assert "no tile fits" in str(error)


@pytest.mark.parametrize("loop", ["wgmma"], indirect=True)
@pytest.mark.parametrize("waves", [0.4, 0.9, 1.3, 2.6])
@pytest.mark.parametrize("kind", ["int4_g128", "int4_sym_outliers", "int8_g32", "qqq_g128", "a8_fp8_g128"])
def test_stream_k_with_any_number_of_waves(loop, kind, waves):
    n, dtype, results = 4152, torch.bfloat16, 0
    x, plain, w, bias = operands(kind, 5000, n, 1344)
    if kind in A8_KINDS:
        q, scales = random_tokens(plain, len(x))
        x = pack_tokens(q)
    for name, pair in itertools.product(cuda.tile_names(loop), (1, 2)):
        tokens, channels, _ = map(int, name.split("x"))
        m = (
            round(waves * torch.cuda.get_device_properties().multi_processor_count * channels / n) * tokens
            - 3
        )
        poison_allocator(2 * m * n, "cuda")
        if kind in A8_KINDS:
            y = streamed(functools.partial(a8.linear_quantized, x[:m], scales[:m], w, bias), name, pair)
        else:
            y = streamed(functools.partial(linear, x[:m], w, bias), name, pair)
        if y is None:
            continue
        results += 1
        if kind in A8_KINDS:
            assert_linear_a8(y, q[:m], scales[:m], plain, dtype, bias)
        else:
            assert_linear(y, x[:m], plain, bias)
    assert results >= 8


@pytest.mark.parametrize("loop", ["wgmma"], indirect=True)
@pytest.mark.parametrize("n", [1480, 1483])
def test_a_tail_takes_over_at_any_channel_tile(loop, n):
    x, plain, w, bias = operands("int4_offsets", 300, n, 1024)
    for m, channel_tiles in itertools.product((3, 300), (1, 2, 5)):
        for tile in cuda.tile_names(loop):
            poison_allocator(2 * m * n, "cuda")
            with cuda.tuning(tile, channel_tiles=channel_tiles):
                assert_linear(linear(x[:m], w, bias), x[:m], plain, bias)


@pytest.mark.parametrize("loop", ["wgmma"], indirect=True)
@pytest.mark.parametrize(("widths", "gate"), [((328, 72, 584), ""), ((1096, 1096), "silu")])
def test_a_tail_takes_over_anywhere_among_several_weights(loop, widths, gate):
    """In the batch-invariant mode, all tiles agree to the bit."""
    arguments = Call("int4_g128", widths, torch.bfloat16, True, "cuda").draw(150)
    with qops.batch_invariant():
        expected = run(arguments, gate)
        for channel_tiles in range(1, 9):
            with cuda.tuning("64x256x128" if gate else "128x192x128", channel_tiles=channel_tiles):
                assert all(map(torch.equal, run(arguments, gate), expected))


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


def test_a_result_too_large_for_the_gpu_is_pytorchs_own_error(loop):
    x, plain, w, _ = operands("int4_g64", 1, 65536, 64)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        linear(x.expand(1 << 23, 64), w)
    assert_linear(linear(x, w), x, plain)
