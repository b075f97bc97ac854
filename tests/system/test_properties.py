"""Properties over every kind of weight, shape, stride, dtype and back end."""

import io
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import qops
from qops.backends import dispatch
from qops.layout import pack_tokens, unpack_tokens
from qops.scheme import FLOAT_DTYPES, round_tokens
from qops.tensor import from_plain, to_plain
from tests.backends.test_backends import FLOAT32_AS, ON_CPU, ON_GPU
from tests.support import writer
from tests.support.weights import (
    A8_KINDS,
    KINDS,
    assert_linear,
    assert_linear_a8,
    poison_allocator,
    random_plain,
)

pytestmark = pytest.mark.filterwarnings("ignore:qops runs w4a8_fp8 weight-only")

dtypes = st.sampled_from(FLOAT_DTYPES)


def sizes(largest):
    """Any size, and often one beside the edge of a word, a group or a tile."""
    edges = [size for edge in (8, 32, 64, 128, 256, 512) for size in (edge - 1, edge, edge + 1)]
    return st.integers(1, largest) | st.sampled_from([size for size in edges if size <= largest])


@st.composite
def weights(draw, kinds=(*KINDS, *A8_KINDS), n=140, k=600, device="cpu"):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    dtype = draw(dtypes)
    plain = random_plain(draw(st.sampled_from(kinds)), draw(sizes(n)), draw(sizes(k)), dtype, device)
    return from_plain(plain, dtype), plain


@st.composite
def strided(draw, shape, like):
    """Random values in any order of dimensions, with gaps, repeats and an offset. Around them are NaNs."""
    strides, span = [0] * len(shape), 1
    for dim in draw(st.permutations(range(len(shape))[::-1])):
        # Equal values along k would round alike, and the tolerances assume independent errors.
        strides[dim] = span * draw(st.sampled_from([1, 1, 1, 2] + [0] * (dim < len(shape) - 1)))
        span = max(span, strides[dim] * shape[dim]) + draw(st.sampled_from([0, 0, 1, 8]))
    offset = draw(st.sampled_from([0, 1, 8]))
    x = like.new_full((span + offset,), torch.nan).as_strided(shape, strides, offset)
    x[tuple(slice(None if stride else 1) for stride in strides)].normal_()
    return x


@st.composite
def indices(draw, size):
    """A slice that is not empty, or any rows in any order."""
    start = draw(st.integers(0, size - 1))
    cuts = st.builds(slice, st.just(start), st.integers(start + 1, size), st.sampled_from([1, 1, 2, 7]))
    return draw(cuts | st.lists(st.integers(0, size - 1), min_size=1, max_size=9))


def assert_product(y, x, plain, bias=None, compute_dtype=None):
    activations = plain.scheme.activations
    if (
        activations == "int8"
        or plain.scheme.is_w8a8
        or (activations == "fp8" and dispatch.fp8_runs(x.device))
    ):
        tokens = round_tokens(x, torch.int8 if activations == "int8" else torch.float8_e4m3fn)
        assert_linear_a8(y, *tokens, plain, x.dtype, bias)
    else:
        assert_linear(y, x, plain, bias, compute_dtype=compute_dtype)


def assert_same(w, expected):
    assert (w.shape, w.dtype, w.scheme) == (expected.shape, expected.dtype, expected.scheme)
    assert torch.equal(w.float().dequantize(), expected.float().dequantize())


@given(weights())
def test_packing_round_trips(weight):
    w, plain = weight
    back = to_plain(w)
    assert back.scheme == plain.scheme and torch.equal(back.codes, plain.codes)
    assert torch.equal(w.dequantize(), plain.dequantize(w.dtype))
    assert_same(from_plain(back, w.dtype), w)


@given(st.data(), st.lists(st.integers(0, 3), max_size=2), sizes(600))
def test_packing_tokens_round_trips(data, leading, k):
    q = data.draw(strided((*leading, k), torch.empty(0))).mul(40).to(torch.int8)
    assert torch.equal(unpack_tokens(pack_tokens(q), k), q)


# On a GPU each new shape would make Triton compile, and tests/stress has the long run for the CUDA loops.
@pytest.mark.parametrize("backend", ON_CPU + ON_GPU[:2])
@given(data=st.data())
def test_each_back_end_matches_float64(backend, data):
    name, device = backend
    with qops.backend(name):
        if reason := dispatch.obstacle(name, torch.device(device)):
            pytest.skip(reason)
        kinds = (*KINDS, *A8_KINDS) if device == "cpu" else (*KINDS, "qqq_g64", "qqq_channel")
        w, plain = data.draw(weights(kinds, device=device))
        (n, k), rows = w.shape, data.draw(st.lists(st.integers(0, 3), max_size=2) | st.tuples(sizes(70)))
        x, bias = data.draw(strided((*rows, k), w)), data.draw(st.none() | strided((n,), w))
        poison_allocator(math.prod(rows) * n * x.element_size(), device)
        y = F.linear(x, w, bias)
    assert_product(y, x, plain, bias, FLOAT32_AS[name] if x.is_cuda and x.dtype == torch.float32 else None)


@pytest.mark.parametrize("kind", ["qqq_g64", "w8a8_int8"])
def test_a_single_output_is_rounded_once_with_its_bias(kind, device):
    plain = random_plain(kind, 1, 64, torch.float16, device)
    x, bias = torch.randn(200, 64, device=device).half(), torch.full((1,), 0.3, device=device).half()
    assert_product(F.linear(x, from_plain(plain, torch.float16), bias), x, plain, bias)


@given(weights(), st.data())
def test_a_cut_of_a_cut_is_that_part_of_the_whole(weight, data):
    w, dense = weight[0], weight[0].dequantize()
    for dim in data.draw(st.lists(st.sampled_from([0, 1]), min_size=1, max_size=3)):
        index = (slice(None),) * dim + (data.draw(indices(w.shape[dim])),)
        w, dense = w[index], dense[index]
        assert torch.equal(w.dequantize(), dense)
    x = torch.randn(3, w.shape[1]).to(w.dtype)
    assert_product(F.linear(x, w), x, to_plain(w))


@given(weights(tuple(KINDS)), st.integers(1, 5))
def test_the_products_of_shards_make_the_whole(weight, count):
    w, plain = weight[0].float(), weight[1]
    x = torch.randn(3, w.shape[1])
    assert_linear(torch.cat([F.linear(x, part) for part in w.chunk(count)], 1), x, plain)
    assert_linear(sum(map(F.linear, x.chunk(count, 1), w.chunk(count, 1))), x, plain)


@given(weights(), st.data(), st.booleans())
def test_a_pickle_round_trips(weight, data, transposed):
    w, file = weight[0][:, data.draw(indices(weight[0].shape[1]))], io.BytesIO()
    w = w.T if transposed else w
    torch.save(w, file)
    assert_same(torch.load(io.BytesIO(file.getvalue()), weights_only=True), w)


@pytest.mark.parametrize("format", [None, "compressed-tensors", "gptq", "gptq_v2", "qqq"])
@given(data=st.data())
def test_a_checkpoint_round_trips_or_is_refused(format, data, tmp_path_factory):
    """Any model can be saved in the default format and as compressed-tensors."""
    prefix = {"gptq": "int", "gptq_v2": "int", "qqq": "qqq"}.get(format, "")
    kind = data.draw(st.sampled_from([kind for kind in KINDS | A8_KINDS if kind.startswith(prefix)]))
    k, dtype, start = data.draw(sizes(300)), data.draw(dtypes), data.draw(st.sampled_from([0, 0, 5, 32]))
    w = from_plain(random_plain(kind, 64, start + k, dtype), dtype)[:, start:]
    model, folder = writer.tiny(dtype=dtype, hidden=64, inner=k), tmp_path_factory.mktemp("saved")
    model.model.layers[0].mlp.down_proj.weight = nn.Parameter(w, requires_grad=False)
    qops.quantize_(model, {"*": None})
    try:
        model.save_pretrained(folder, format=format)
    except ValueError:
        assert prefix and not any(folder.iterdir())
        return
    loaded = qops.from_pretrained(folder).model.layers[0].mlp.down_proj.weight
    assert loaded.scheme.activations == w.scheme.activations
    assert torch.equal(loaded.float().dequantize(), w.float().dequantize())
