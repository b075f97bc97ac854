"""What every back end must do, through the op and against float64."""

from dataclasses import dataclass, replace

import pytest
import torch

import qops
from qops.backends import dispatch
from qops.layout import pack
from qops.ops import dequantize, linear
from qops.scheme import FLOAT_DTYPES, PlainWeight, Scheme
from tests.support.weights import KINDS, assert_linear, poison_allocator, random_plain

HALF_DTYPES = (torch.float16, torch.bfloat16)
ON_CPU = [pytest.param((name, "cpu"), id=f"{name}-cpu") for name in ("cpu", "reference", "triton")]
ON_GPU = [
    pytest.param((name, "cuda"), id=f"{name}-cuda", marks=pytest.mark.gpu)
    for name in ("wgmma", "mma", "triton", "reference")
]
# How precisely each GPU kernel multiplies float32 x. tf32 has the mantissa of fp16.
FLOAT32_AS = {"wgmma": torch.bfloat16, "mma": torch.bfloat16, "triton": torch.float16}
EXACT_KINDS = [
    kind
    for kind, (_, _, features) in KINDS.items()
    if not {"offsets", "channel_scales", "f32"} & set(features)
]

gpu_kernels = pytest.mark.parametrize("backend", ON_GPU[:3], indirect=True)


@dataclass
class Backend:
    name: str
    device: str

    @property
    def interpreted(self):
        return (self.name, self.device) == ("triton", "cpu")

    def weight(self, kind, n, k, dtype=torch.bfloat16):
        return random_plain(kind, n, k, dtype, self.device)

    def randn(self, *shape, dtype=torch.bfloat16):
        return torch.randn(shape, dtype=dtype, device=self.device)

    def check(self, x, plain, bias=None, token_scales=None):
        w = pack(plain, x.dtype)
        poison_allocator(x.shape[:-1].numel() * plain.codes.shape[0] * x.element_size(), self.device)
        y = linear(x, w, bias, token_scales)
        compute_dtype = FLOAT32_AS.get(self.name) if x.is_cuda and x.dtype == torch.float32 else None
        assert_linear(y, x, plain, bias, token_scales, compute_dtype)
        return y


@pytest.fixture(params=ON_CPU + ON_GPU)
def backend(request):
    name, device = request.param
    with qops.backend(name):
        if reason := dispatch.obstacle(name, torch.device(device)):
            pytest.skip(reason)
        yield Backend(name, device)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_with_a_partial_tile_and_a_short_last_group(backend, kind, dtype):
    n, k = 80, 304
    backend.check(backend.randn(5, k, dtype=dtype), backend.weight(kind, n, k, dtype))


@pytest.mark.parametrize("backend", [ON_CPU[2], ON_GPU[2]], indirect=True)
@pytest.mark.parametrize("kind", [*KINDS, "qqq_g32"])
def test_dequantize_has_the_bits_of_the_definition(backend, kind):
    for n, k, dtype in (70, 304, torch.bfloat16), (1, 37, torch.float32), (0, 304, torch.float16):
        plain = backend.weight(kind, n, k, dtype)
        w = pack(plain, dtype)
        poison_allocator(n * k * dtype.itemsize, backend.device)
        dense = dequantize(w)
        assert dense.is_contiguous() and dense.dtype == dtype
        assert torch.equal(dense, plain.dequantize(dtype))


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("kind", EXACT_KINDS)
def test_one_hot_rows_give_the_dequantized_weight_exactly(backend, kind, dtype):
    n, k = 64, 192
    plain = backend.weight(kind, n, k, dtype)
    y = linear(torch.eye(k, dtype=dtype, device=backend.device), pack(plain, dtype))
    torch.testing.assert_close(y.T, plain.dequantize(dtype), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["int4_g128", "int8_offsets"])
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1, 1), (3, 65, 63), (33, 7, 129), (300, 130, 72), (2, 48, 1100)]
)
def test_ragged_shapes(backend, kind, m, n, k):
    backend.check(backend.randn(m, k), backend.weight(kind, n, k), backend.randn(n))


@pytest.mark.parametrize(
    ("kind", "n", "k"),
    [
        ("int4_g128", 1, 7392),
        ("int4_g128", 192, 576),
        ("int4_g128", 192, 10944),
        ("int4_g128", 50257, 96),
        ("int4_g64", 192, 8256),
    ],
)
def test_model_shapes_that_other_kernels_refuse(backend, kind, n, k):
    if backend.interpreted and n * k > 2**20:
        pytest.skip("too slow in the interpreter")
    backend.check(backend.randn(3, k), backend.weight(kind, n, k))


def test_every_column_at_every_batch_size(backend):
    n, k = (192, 128) if backend.interpreted else (512, 256)
    plain, x = backend.weight("int4_g128", n, k, torch.float16), backend.randn(130, k, dtype=torch.float16)
    w = pack(plain, x.dtype)
    for m in (1, 16, 17, 32, 33, 64, 65, 130) if backend.device == "cpu" else range(1, 131):
        poison_allocator(2 * m * n, backend.device)
        assert_linear(linear(x[:m], w), x[:m], plain)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("kind", ["int4_sym_g128", "int4_offsets", "int8_channel"])
def test_activations_with_a_large_mean(backend, kind, dtype):
    """They expose a kernel that multiplies by biased codes and subtracts the bias afterwards."""
    backend.check(backend.randn(4, 1024, dtype=dtype) + 8, backend.weight(kind, 64, 1024, dtype))


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_an_outlier_spoils_no_other_row(backend, dtype):
    x = backend.randn(6, 512, dtype=dtype)
    x[1, 7], x[4, 300] = 30000, -20000
    backend.check(x, backend.weight("int4_g128", 80, 512, dtype))


def test_a_nan_stays_in_its_row(backend):
    plain, x = backend.weight("int4_ragged", 80, 304), backend.randn(3, 304)
    x[1] = torch.nan
    y = linear(x, pack(plain, x.dtype))
    assert y[1].isnan().all()
    assert_linear(y[::2].contiguous(), x[::2], plain)


def test_nvfp4_does_not_overflow_before_its_global_scale(backend):
    """Elsewhere, NVFP4 overflows in fp16: https://github.com/vllm-project/vllm/issues/33972"""
    n, k, six, one = 64, 4096, 7, 0x38
    plain = PlainWeight(
        Scheme("nvfp4", 16),
        codes=torch.full((n, k), six, dtype=torch.uint8, device=backend.device),
        scales=torch.full((n, k // 16), one, dtype=torch.uint8, device=backend.device),
        channel_scales=torch.full((n,), 1e-3, device=backend.device),
    )
    y = linear(torch.full((1, k), 30, dtype=torch.float16, device=backend.device), pack(plain, torch.float16))
    torch.testing.assert_close(y, torch.full_like(y, 737.28))


@pytest.mark.parametrize("factor", [2.0**-18, 2.0**15])
def test_float32_scales_are_not_rounded_to_the_activations_type(backend, factor):
    """The small ones are below all of fp16, and the large ones reach the top of it."""
    plain = backend.weight("fp8_f32_g128", 64, 192)
    plain = replace(plain, scales=plain.scales * factor)
    y = linear(torch.eye(192, dtype=torch.float16, device=backend.device), pack(plain, torch.float16))
    torch.testing.assert_close(y.T, plain.dequantize(torch.float16), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(0,), (2, 0), (), (2, 3)], ids=str)
def test_leading_dimensions(backend, shape):
    backend.check(backend.randn(*shape, 304), backend.weight("int4_g128", 80, 304), backend.randn(80))


@pytest.mark.parametrize("kind", ["int4_g128", "int4_act_order"])
@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda buffer: buffer.view(8, 576)[:, :512], id="narrowed"),
        pytest.param(lambda buffer: buffer[: 8 * 515].view(8, 515)[:, :512], id="odd_row_stride"),
        pytest.param(lambda buffer: buffer[:4096].view(512, 8).T, id="transposed"),
        pytest.param(lambda buffer: buffer[:4096].view(4, 1024)[:, ::2], id="every_other"),
        pytest.param(lambda buffer: buffer[:512].expand(8, 512), id="expanded"),
        pytest.param(lambda buffer: buffer[1:4097].view(8, 512), id="misaligned"),
    ],
)
def test_a_view_gives_the_bits_of_its_copy(backend, kind, view):
    plain, x = backend.weight(kind, 64, 512), view(backend.randn(8 * 576))
    copy = x.clone(memory_format=torch.contiguous_format)
    assert torch.equal(backend.check(x, plain), linear(copy, pack(plain, x.dtype)))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("k", [128, 1024])
def test_strided_bias_and_token_scales(backend, k, dtype):
    bias = backend.randn(161, dtype=dtype)[1::2]
    token_scales = backend.randn(3, 2, dtype=torch.float32).T
    plain = backend.weight("int4_offsets", 80, k, dtype)
    backend.check(backend.randn(2, 3, k, dtype=dtype), plain, bias, token_scales)


@pytest.mark.parametrize("m", [1, 40])
def test_the_same_call_gives_the_same_bits(backend, m):
    n, k, repeats = (64, 1024, 1) if backend.device == "cpu" else (1536, 8960, 100)
    plain, x = backend.weight("int4_g128", n, k), backend.randn(m, k)
    first, w = backend.check(x, plain), pack(plain, x.dtype)
    assert all(torch.equal(linear(x, w), first) for _ in range(repeats))


@gpu_kernels
@pytest.mark.parametrize("kind", ["int4_g128", "int4_act_order"])
def test_a_captured_graph_follows_its_input(backend, kind):
    """Elsewhere, a kernel runs on the wrong stream: https://github.com/vllm-project/vllm/issues/2147"""
    plain, x, bias = backend.weight(kind, 256, 2048), backend.randn(4, 2048), backend.randn(256)
    w, graph = pack(plain, x.dtype), torch.cuda.CUDAGraph()
    linear(x, w, bias)
    with torch.cuda.graph(graph):
        y = linear(x, w, bias)
    x.normal_()
    graph.replay()
    assert_linear(y, x, plain, bias)


@gpu_kernels
def test_the_kernel_waits_for_its_own_stream(backend):
    """Elsewhere, a kernel runs on the wrong stream: https://github.com/vllm-project/vllm/issues/2147"""
    plain, fresh = backend.weight("int4_g128", 256, 2048), backend.randn(4, 2048)
    w, x = pack(plain, fresh.dtype), torch.zeros_like(fresh)
    linear(x, w)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        y = linear(x.copy_(fresh), w)
    torch.cuda.synchronize()
    assert_linear(y, fresh, plain)


@gpu_kernels
@pytest.mark.parametrize(("m", "n", "k"), [(175_000, 12288, 64), (8_500_000, 64, 256)])
def test_more_than_two_billion_outputs_or_inputs(backend, m, n, k):
    """Elsewhere, offsets overflow 32 bits: https://github.com/vllm-project/vllm/issues/53034"""
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GB of free GPU memory")
    plain, x = backend.weight("int4_g64", n, k), backend.randn(m, k)
    y = linear(x, pack(plain, x.dtype))
    for rows in (slice(100), slice(-300, None)):
        assert_linear(y[rows], x[rows], plain)
    del x, y
    torch.cuda.empty_cache()
