"""`_qops::linear_many` against float64, and against the separate ops."""

import pytest
import torch

from qops.layout import pack, pack_tokens
from qops.ops.many import GATES
from tests.support.weights import (
    A8_KINDS,
    assert_linear,
    assert_linear_a8,
    assert_within,
    poison_allocator,
    random_plain,
    random_tokens,
)

linear_many = torch.ops._qops.linear_many.default
BF16, FP16 = torch.bfloat16, torch.float16
CASES = [
    ("int4_g128", BF16, False),
    ("int4_sym_g128", FP16, True),
    ("int4_offsets", BF16, True),
    ("int8_channel", FP16, False),
    ("nvfp4", BF16, True),
    ("qqq_g128", BF16, True),
    ("a8_channel", FP16, False),
    ("a8_g128", BF16, False),
    ("a8_fp8_g128", BF16, True),
]


class Call:
    """Random operands for weights of `widths` channels."""

    def __init__(self, kind, widths, dtype, bias, device):
        self.kind, self.dtype, self.device, self.k = kind, dtype, device, 1024 if device == "cuda" else 256
        self.plains = [random_plain(kind, n, self.k, dtype, device) for n in widths]
        self.weights = [pack(plain, dtype) for plain in self.plains]
        self.biases = [torch.randn(n, dtype=dtype, device=device) if bias else None for n in widths]

    def draw(self, m):
        """Draws an input, and returns the op's arguments without the gate."""
        if self.kind in A8_KINDS:
            self.x, self.token_scales = random_tokens(self.plains[0], m)
            x = pack_tokens(self.x)
        else:
            x = self.x = torch.randn(m, self.k, dtype=self.dtype, device=self.device)
            self.token_scales = None
        extents, codes, scales, zeros, offsets, channels, _, types = zip(*self.weights, strict=True)
        tables = extents, codes, scales, zeros + offsets, channels, self.biases
        return [x, self.token_scales, *([t for t in table if t is not None] for table in tables), types[0]]

    def check(self, results):
        for y, plain, bias in zip(results, self.plains, self.biases, strict=True):
            if self.kind in A8_KINDS:
                assert_linear_a8(y, self.x, self.token_scales, plain, self.dtype, bias)
            else:
                assert_linear(y, self.x, plain, bias, compute_dtype=BF16 if y.dtype.itemsize == 4 else None)


def run(arguments, gate=""):
    x, _, extents, *_ = arguments
    for extent in extents:
        poison_allocator(len(x) * len(extent) * extent.element_size(), x.device)
    return linear_many(*arguments, gate)


def batches(device):
    return (1, 20, 100, 300) if device == "cuda" else (3,)


@pytest.mark.parametrize(("kind", "dtype", "bias"), [*CASES, ("int4_g128", torch.float32, True)])
def test_each_result_is_its_layers(kind, dtype, bias, device):
    for widths in [(4096, 1000, 72), (67, 256)] if device == "cuda" else [(128, 67, 8)]:
        call = Call(kind, widths, dtype, bias, device)
        for m in batches(device):
            arguments = call.draw(m)
            results = run(arguments)
            call.check(results)
            assert len({y.untyped_storage().data_ptr() for y in results}) == len(widths)
            assert all(map(torch.equal, results, run(arguments)))


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize(("kind", "dtype", "bias"), CASES)
def test_gates(kind, dtype, bias, gate, device):
    """The factors are held to float64 first. A kernel need not round them, so each may be a step away."""
    for n in (4096, 1000, 72, 67) if device == "cuda" else (72,):
        call = Call(kind, (n, n), dtype, bias, device)
        for m in batches(device):
            arguments = call.draw(m)
            (y,), factors = run(arguments, gate), run(arguments)
            call.check(factors)
            first, second = (factor.double() for factor in factors)
            info, activation = torch.finfo(dtype), GATES[gate](first)
            # Float32 sums in another order differ by a share of their terms, however small the sum.
            first_step, second_step = (info.eps * t.abs() + 2**-16 * t.abs().max() for t in (first, second))
            ref = activation * second
            # Neither gate has a slope above 1.13.
            bound = 1.13 * first_step * (second.abs() + second_step) + activation.abs() * second_step
            assert_within(y, ref, bound + info.eps * (ref.abs() + info.smallest_normal), dtype)


def test_no_tokens(device):
    arguments = Call("int4_g128", (72, 72), BF16, True, device).draw(0)
    assert [y.shape for gate in ("", "silu") for y in linear_many(*arguments, gate)] == [(0, 72)] * 3


@pytest.mark.parametrize(("kind", "gate"), [("int4_g128", ""), ("qqq_g128", "silu")])
def test_opcheck(kind, gate, device):
    torch.library.opcheck(linear_many, (*Call(kind, (72, 72), BF16, True, device).draw(5), gate))


@pytest.mark.parametrize(
    ("widths", "gate", "message"),
    [
        ((8,), "", "takes 2 or 3 weights, got 1"),
        ((8, 8, 8, 8), "", "takes 2 or 3 weights, got 4"),
        ((8, 8), "relu", "unknown gate 'relu'"),
        ((8, 16), "silu", r"two weights of one size, got \[8, 16\]"),
    ],
)
def test_refusals(widths, gate, message):
    with pytest.raises(ValueError, match=message):
        linear_many(*Call("int4_g128", widths, BF16, False, "cpu").draw(1), gate)
