"""Under `qops.batch_invariant()`, a row has the same bits alone and anywhere in any batch."""

import pytest
import torch

import qops
from qops.backends import invariance
from qops.layout import pack, pack_tokens
from qops.ops import a8, linear
from tests.backends.test_backends import backend  # noqa: F401
from tests.support.adapters import Adapters, bits
from tests.support.weights import (
    A8_KINDS,
    KINDS,
    assert_linear,
    assert_linear_a8,
    random_plain,
    random_tokens,
)

# ruff: noqa: F811
EVERYWHERE = ["int4_g128", "int4_act_order", "a8_g128"]


def batches(backend):
    """A whole batch, and runs of its rows."""
    if backend.interpreted:  # its `dot` is NumPy's, in which a row's place matters
        return [slice(0, 40), slice(0, 1), slice(0, 17)]
    sizes = (1, 2, 16, 17, 64, 257) if backend.name != "reference" else (1, 17)
    return [slice(0, 700 if backend.device == "cuda" else 300), *(slice(m % 7, m % 7 + m) for m in sizes)]


@pytest.mark.parametrize("kind", [*KINDS, *A8_KINDS])
def test_a_row_of_the_gemm(backend, kind):
    """Elsewhere, a row depends on its batch: https://github.com/IST-DASLab/marlin/issues/38"""
    if backend.name not in ("wgmma", "mma") and kind not in EVERYWHERE:
        pytest.skip("only the CUDA loops have other tiles for other kinds")
    n, k = (1536, 4096) if backend.device == "cuda" else (64, 1024)
    dtype = torch.float16 if backend.device == "cuda" else torch.float32
    plain, (whole, *parts) = random_plain(kind, n, k, dtype, backend.device), batches(backend)
    w, bias = pack(plain, dtype), backend.randn(n, dtype=dtype)
    with qops.batch_invariant():
        if kind in KINDS:
            x = backend.randn(whole.stop, k, dtype=dtype)
            y, *others = (linear(x[rows], w, bias) for rows in (whole, *parts))
            assert_linear(y, x, plain, bias)
        else:
            q, scales = random_tokens(plain, whole.stop)
            y, *others = (
                a8.linear_quantized(pack_tokens(q[rows]), scales[rows], w, bias, plain.scheme.activations)
                for rows in (whole, *parts)
            )
            assert_linear_a8(y, q, scales, plain, dtype, bias)
    for rows, other in zip(parts, others, strict=True):
        assert torch.equal(bits(other), bits(y[rows])), rows


def test_a_row_of_lora(backend):
    k, dtype = (4096, torch.bfloat16) if backend.device == "cuda" else (264, torch.float32)
    adapters = Adapters.random([16, 5, 64], k, (k, 72), dtype, backend.device)
    whole, *parts = batches(backend)
    x, old = adapters.batch(whole.stop)
    slots = torch.randint(-1, 3, (whole.stop,), device=backend.device)

    def apply(rows):
        y = [t[rows].clone() for t in old]
        with qops.batch_invariant():
            adapters.apply(y, x[rows], slots[rows])
        return y

    y = apply(whole)
    adapters.assert_applied(y, old, x, slots)
    for rows in parts:
        assert all(torch.equal(bits(a), bits(b[rows])) for a, b in zip(apply(rows), y, strict=True)), rows


def test_the_mode_nests_and_ends_after_an_error():
    with pytest.raises(KeyError), qops.batch_invariant():
        with qops.batch_invariant():
            pass
        assert invariance.required
        raise KeyError
    assert not invariance.required
