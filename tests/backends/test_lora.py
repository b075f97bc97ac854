"""What every back end must do for the LoRA ops, against float64."""

import contextlib
from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import qops
from qops.backends import cuda, dispatch
from qops.ops.lora_at import Addressed, lora_at
from qops.scheme import FLOAT_DTYPES
from tests.support.adapters import Adapters, assert_update, bits, ops, product

ON_CPU = [pytest.param((name, "cpu"), id=f"{name}-cpu") for name in ("cpu", "triton")]
ON_GPU = [
    pytest.param((name, "cuda"), id=f"{name}-cuda", marks=pytest.mark.gpu)
    for name in ("wgmma", "mma", "triton")
]
gpu_kernels = pytest.mark.parametrize("backend", ON_GPU, indirect=True)
fused_kernels = pytest.mark.parametrize("backend", ON_GPU[:2], indirect=True)
python_backends = pytest.mark.parametrize("backend", [*ON_CPU, ON_GPU[2]], indirect=True)
# Each new shape would make Triton compile.
shape_blind = pytest.mark.parametrize("backend", [*ON_CPU, *ON_GPU[:2]], indirect=True)


@dataclass
class Backend:
    name: str
    device: str

    def adapters(self, ranks, k=72, widths=(40,), dtype=torch.float16, **options):
        return Adapters.random(ranks, k, widths, dtype, self.device, **options)

    def ints(self, *values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def slots(self, count, *shape):
        """Unsorted, with -1 among them."""
        return torch.randint(-1, count, shape, device=self.device)

    def randn(self, *shape, dtype=torch.float16):
        return torch.randn(shape, dtype=dtype, device=self.device)


@pytest.fixture(params=[*ON_CPU, *ON_GPU])
def backend(request):
    name, device = request.param
    with qops.backend(name):
        if reason := dispatch.obstacle(name, torch.device(device)):
            pytest.skip(reason)
        yield Backend(name, device)


@contextlib.contextmanager
def forced_plan(rows, cluster, teams):
    cuda.library().qops_force_lora_plan(rows, cluster, teams)
    try:
        yield
    finally:
        cuda.library().qops_force_lora_plan(0, 0, 0)


def clones(tensors):
    return [t.clone() for t in tensors]


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_mixed_ranks_and_base_rows_in_one_batch(backend, dtype):
    adapters = backend.adapters([1, 5, 8, 32, 256, 0], k=264, dtype=dtype)
    adapters.check(torch.randperm(14, device=backend.device) % 7 - 1)


@pytest.mark.parametrize("width", [1, 77, 576, 3424, 3696, 18944])
def test_any_width(backend, width):
    """Elsewhere, LoRA has no kernel for a width: https://github.com/vllm-project/vllm/issues/4708"""
    for k, n in (width, 24), (24, width):
        backend.adapters([16, 3], k, (n,)).check(backend.ints(1, -1, 0, 1))


def test_a_stack_of_odd_rank(backend):
    backend.adapters([5, 3], max_rank=5).check(backend.ints(0, 1, -1))


@pytest.mark.parametrize("widths", [(96, 24, 24), (8,) * 5], ids=["qkv", "five"])
def test_outputs_that_share_an_input(backend, widths):
    backend.adapters([16, 0, 24], widths=widths).check(backend.slots(3, 2, 9))


def test_outputs_may_be_slices_of_one_tensor(backend):
    adapters, slots = backend.adapters([8, 16], widths=(32, 16)), backend.ints(1, 0, -1)
    (x, _), old = adapters.batch(3), backend.randn(3, 56)
    y = old.clone()
    adapters.apply([y[:, :32], y[:, 40:]], x, slots)
    adapters.assert_applied([y[:, :32], y[:, 40:]], [old[:, :32], old[:, 40:]], x, slots)
    assert torch.equal(y[:, 32:40], old[:, 32:40])


def test_a_slot_for_each_sequence(backend):
    adapters, slots = backend.adapters([8, 16]), backend.ints(1, -1, 0, 1)
    x, old = adapters.batch(4, 19)
    adapters.apply(y := clones(old), x, slots)
    adapters.assert_applied(y, old, x, slots.repeat_interleave(19))


def test_an_index_out_of_range_is_no_adapter(backend):
    slots = backend.ints(0, 2, -2, 2**31 - 1, -(2**31), 2**32, 2**32 + 1, -(2**63), 1, dtype=torch.int64)
    backend.adapters([8, 16]).check(slots)


def test_a_rank_out_of_range_is_clamped(backend):
    adapters, slots = backend.adapters([16, 16]), backend.ints(0, 1)
    x, old = adapters.batch(2)
    ranks = backend.ints(2**31 - 1, -(2**31))[None]
    ops.lora(y := clones(old), x, adapters.a, adapters.b, slots, ranks, adapters.scales)
    adapters.assert_applied(y, old, x, backend.ints(0, -1))


def test_ranks_and_scales_are_optional(backend):
    adapters, slots = backend.adapters([16, 16]), backend.ints(1, 0, -1)
    adapters.scales.fill_(1)
    x, old = adapters.batch(3)
    ops.lora(y := clones(old), x, adapters.a, adapters.b, slots)
    adapters.assert_applied(y, old, x, slots)


def test_a_row_of_nan_stays_in_its_row(backend):
    adapters, slots = backend.adapters([8, 16]), backend.ints(0, 0, 1, -1)
    x, old = adapters.batch(4)
    x[0] = x[3] = torch.nan
    adapters.apply(y := clones(old), x, slots)
    adapters.assert_applied([y[0][1:]], [old[0][1:]], x[1:], slots[1:])


def test_segments_may_be_unsorted_empty_and_too_long(backend):
    adapters = backend.adapters([8, 16, 4])
    segments = [(40, 99, 0), (-5, 3, 1), (7, 7, 2), (9, 8, 2), (3, 5, 7), *[(0, 0, 1)] * 14, (10, 40, 2)]
    starts, ends, slots = (backend.ints(*column) for column in zip(*segments, strict=True))
    x, old = adapters.batch(50)
    adapters.apply(y := clones(old), x, slots, starts, ends)
    adapters.assert_applied(y, old, x, backend.ints(*[1] * 3, *[-1] * 7, *[2] * 30, *[0] * 10))


@fused_kernels
def test_more_segments_than_a_warp_has_lanes(backend):
    adapters, lengths = backend.adapters([8, 16, 4]), torch.randint(9, (70,), device=backend.device)
    slots, ends, order = backend.slots(3, 70), lengths.cumsum(0).int(), torch.randperm(70)
    x, old = adapters.batch(int(ends[-1]))
    adapters.apply(y := clones(old), x, slots[order], (ends - lengths).int()[order], ends[order])
    adapters.assert_applied(y, old, x, slots.repeat_interleave(lengths))


@pytest.mark.parametrize("awkward", ["layer of a stack", "transposed", "misaligned"])
def test_any_strides(backend, awkward):
    def move(t):
        if awkward == "layer of a stack":
            return torch.stack([torch.full_like(t, torch.nan), t], 1)[:, 1]
        if awkward == "transposed":
            return t.permute(2, 1, 0).contiguous().permute(2, 1, 0)
        return torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape)

    adapters, slots = backend.adapters([8, 16]), backend.slots(2, 3, 4)[:, ::2]
    x, old = adapters.batch(3, 2)
    adapters.a, adapters.b, y = ([move(t[0])] for t in (adapters.a, adapters.b, old))
    adapters.apply(y, move(x), slots.contiguous() if awkward == "layer of a stack" else slots)
    adapters.assert_applied(y, old, x, slots)


def test_an_empty_batch(backend):
    backend.adapters([8]).check(backend.ints())


@shape_blind
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_random_shapes(backend, data):
    largest = 1 if backend == Backend("triton", "cpu") else 8
    ranks = data.draw(st.lists(st.integers(0, 32 * largest), min_size=1, max_size=3 * largest))
    k, *widths = (8 * n for n in data.draw(st.lists(st.integers(1, 12 * largest), min_size=2, max_size=3)))
    slots = backend.slots(len(ranks), data.draw(st.integers(1, 40 * largest)))
    backend.adapters(ranks, k, widths).check(slots.sort().values if data.draw(st.booleans()) else slots)


@python_backends
@pytest.mark.parametrize("v_dtype", [torch.float16, torch.float32], ids=str)
def test_shrink_and_expand_add_to_their_outputs(backend, v_dtype):
    adapters, slots = backend.adapters([5, 0, 72], widths=(40, 24)), backend.slots(3, 21)
    x, old_y = adapters.batch(21)
    old_v = [backend.randn(21, 72, dtype=v_dtype) for _ in old_y]
    ops.lora_shrink(v := clones(old_v), x, adapters.a, slots, adapters.ranks)
    adapters.assert_shrunk(v, old_v, x, slots)
    ops.lora_expand(y := clones(old_y), v, adapters.b, slots, adapters.ranks, adapters.scales)
    adapters.assert_expanded(y, old_y, v, slots)


def _segment_products(x, weights, segments):
    update, error = x.new_zeros(2, len(x), len(weights[0]), dtype=torch.float64)
    changed = torch.zeros_like(update[:, :1], dtype=torch.bool)
    for w, rows in zip(weights, segments, strict=True):
        (update[rows], error[rows]), changed[rows] = product(x[rows], w), True
    return update, error, changed


@python_backends
def test_segmented_matmul_sets_each_segment(backend):
    x, weights = backend.randn(45, 300), [backend.randn(77, 300) for _ in range(3)]
    biases, y = [backend.randn(77), None, None], torch.full_like(backend.randn(45, 77), torch.nan)
    ops.segmented_matmul(y, x, weights, biases, backend.ints(5, 2, 0), backend.ints(99, 2, 3))
    update, error, changed = _segment_products(x, weights, [slice(5, 45), slice(0), slice(3)])
    update[5:] += biases[0]
    assert_update(y, torch.full_like(y, torch.nan).masked_fill(changed, 0), update, error, changed)


@python_backends
@pytest.mark.parametrize("transposed", [False, True])
def test_segmented_matmul_at_reads_raw_addresses(backend, transposed):
    shape = (2, 264, 8) if transposed else (2, 8, 264)
    stacks = [backend.randn(*shape), backend.randn(1 + 2 * 264 * 8)[1:].view(shape)]
    addresses = backend.ints(*(t.data_ptr() for t in stacks), 0, dtype=torch.int64)
    x, old = backend.randn(12, 264), backend.randn(12, 8)
    segments = backend.ints(0, 6, 4), backend.ints(4, 11, 6)
    ops.segmented_matmul_at(y := old.clone(), x, addresses, *segments, 1, transposed)
    weights = [t[1].T if transposed else t[1] for t in stacks]
    assert_update(y, old, *_segment_products(x, weights, [slice(4), slice(6, 11)]))


def _check_lora_at(backend, m, k, n, rank, a_turned, b_turned, dtype=torch.float16):
    """Shrinks, expands and does both, by rows and by segments. Slot 1 is not aligned, and slot 2 is empty."""

    def factors(rows, columns, turned):
        shape = (2, columns, rows) if turned else (2, rows, columns)
        stacks = [backend.randn(i + 2 * rows * columns, dtype=dtype)[i:].view(shape) for i in (0, 1)]
        addresses = backend.ints(*(t.data_ptr() for t in stacks), 0, dtype=torch.int64)
        return [t[1].T if turned else t[1] for t in stacks], addresses

    (a, a_at), (b, b_at) = factors(rank, k, a_turned), factors(n, rank, b_turned)
    x, v, y = (backend.randn(m, width, dtype=dtype) for width in (k, rank, n))
    slots = torch.randperm(m, device=backend.device) % 5 - 1
    by_rows = (slots, None, None), [(slots == i).nonzero()[:, 0] for i in (0, 1)]
    bounds = backend.ints(0, m // 2, m // 3), backend.ints(m // 3, m - 1, m // 2)
    by_segments = (None, *bounds), [slice(m // 3), slice(m // 2, m - 1)]
    for routing, rows in by_rows, by_segments:
        call = Addressed(a_at, b_at, *routing, 1, rank, a_turned, b_turned)
        lora_at(new := v.clone(), x, call._replace(b=None))
        assert_update(new, v, *_segment_products(x, a, rows))
        lora_at(new := y.clone(), v, call._replace(a=None))
        assert_update(new, y, *_segment_products(v, b, rows))

        lora_at(middle := torch.zeros_like(v), x, call._replace(b=None))
        lora_at(new := y.clone(), x, call)
        update, error, changed = _segment_products(middle, b, rows)
        for w, each in zip(b, rows, strict=True):  # another plan may round v the other way
            error[each] = product(middle[each], w, torch.finfo(dtype).eps / 2)[1]
        assert_update(new, y, update, error, changed)


@python_backends
@pytest.mark.parametrize("turned", [False, True])
def test_lora_at_reads_raw_addresses(backend, turned):
    _check_lora_at(backend, 12, 72, 40, 8, turned, turned)


@fused_kernels
@pytest.mark.parametrize(("a_turned", "b_turned"), [(False, False), (False, True), (True, True)])
@pytest.mark.parametrize("rank", [8, 16, 24, 64, 144])
@pytest.mark.parametrize(
    ("m", "k", "n"), [(6, 72, 200), (40, 4096, 1096), (1000, 520, 392), (3500, 264, 136)]
)
def test_lora_at_in_the_fused_kernel(backend, m, k, n, rank, a_turned, b_turned):
    if backend.name == "mma" and m > 1024:
        pytest.skip("Triton takes so many rows")
    _check_lora_at(backend, m, k, n, rank, a_turned, b_turned, torch.bfloat16 if m == 40 else torch.float16)


@gpu_kernels
@pytest.mark.parametrize("m", [1, 32, 300, 4500])
def test_the_shapes_of_a_real_model(backend, m):
    adapters = backend.adapters([16, 64, 8, 33] * 4, 4096, (4096, 1024), torch.bfloat16)
    adapters.check(backend.slots(16, m).abs())
    adapters.check(backend.slots(16, m).sort().values)


@fused_kernels
@pytest.mark.parametrize("cluster", [1, 2, 4, 8])
@pytest.mark.parametrize("rows", [16, 64])
def test_every_plan_of_the_fused_kernel(backend, rows, cluster):
    adapters = backend.adapters([1, 16, 17, 40, 64, 100, 128], 1096, (4104, 8), torch.bfloat16)
    for teams, m in (1, 40), (9, 3), (16, 2), (5, 600):
        with forced_plan(rows, cluster, teams):
            adapters.check(backend.slots(7, m))
            adapters.check(backend.slots(7, m).sort().values)


@gpu_kernels
def test_a_graph_follows_the_routing_and_the_weights(backend):
    adapters = backend.adapters([16] * 8, 1024, (512,))
    (x, old), slots = adapters.batch(32), backend.ints(*[0] * 32)
    next_slots, y, graph = slots.clone(), clones(old), torch.cuda.CUDAGraph()
    adapters.apply(y, x, slots)
    with torch.cuda.graph(graph):
        y[0].copy_(old[0])
        torch.add(next_slots, 0, out=slots)  # a kernel, right before ours
        adapters.apply(y, x, slots)
    for count in 8, 2, 0:
        next_slots.copy_(backend.slots(count, 32))
        adapters.ranks.sub_(3)
        adapters.b[0].neg_()
        graph.replay()
        adapters.assert_applied(y, old, x, next_slots)


@gpu_kernels
def test_a_call_may_write_the_routing_of_the_next(backend):
    """The fused kernel reads the routing early, while a kernel that lets it start may still be writing it."""
    slow, adapters = backend.adapters([256], 65536, (64,)), backend.adapters([8, 16])
    slow.a[0].fill_(2**-16), slow.b[0].fill_(2**-8), slow.scales.fill_(1)
    ones, first_slot = backend.randn(1, 65536).fill_(1), backend.ints(0)
    routing, (x, old) = backend.randn(1, 64), adapters.batch(32)
    slots, y, graph = routing.view(torch.int32)[0], clones(old), torch.cuda.CUDAGraph()

    def run():
        y[0].copy_(old[0])
        routing.fill_(-1)  # as int32, no adapter; adding 1.0 makes it slot 0
        slow.apply([routing], ones, first_slot)
        adapters.apply(y, x, slots)

    run()
    with torch.cuda.graph(graph):
        run()
    graph.replay()
    adapters.assert_applied(y, old, x, torch.zeros_like(slots))


@gpu_kernels
def test_a_thousand_runs_give_the_same_bits(backend):
    """Elsewhere, LoRA differs between runs: https://github.com/vllm-project/vllm/issues/50278"""
    adapters, slots = backend.adapters([32], 4096, (4096,), torch.bfloat16), backend.ints(0)
    x, (old,) = adapters.batch(1)
    results = old.repeat(1000, 1, 1)
    for y in results:
        adapters.apply([y], x, slots)
    assert (bits(results) == bits(results[0])).all()
    adapters.assert_applied([results[0]], [old], x, slots)


@gpu_kernels
@pytest.mark.parametrize("m", [87_383, 175_000])
def test_offsets_past_two_to_the_31(backend, m):
    """Elsewhere, offsets overflow 32 bits: https://github.com/vllm-project/vllm/issues/53034"""
    adapters = backend.adapters([16, 8], 64, (12288,), torch.bfloat16)
    x, slots = backend.randn(m, 64, dtype=torch.bfloat16), backend.slots(2, m)
    y = x.new_ones(m, 12288)
    adapters.apply([y], x, slots)
    adapters.assert_applied([y[-99:]], [torch.ones_like(y[-99:])], x[-99:], slots[-99:])
