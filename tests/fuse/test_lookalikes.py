"""The rewrites on generated graphs, each a step or two away from what they look for."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from qops import ops
from qops.fuse import hook, nodes
from qops.layout import PackedWeight
from tests.fuse.models import BF16, K, Model, assert_same, calls_in, describe, each, layer, tokens

# For each part of a block, its usual spelling and then others. `n` is the batch size, which may be symbolic.
PARTS = {
    "stream": [
        lambda x, y, n: x + y,
        lambda x, y, n: y,
        lambda x, y, n: y + y,
        lambda x, y, n: y + n,
        lambda x, y, n: x[0] + y,
        lambda x, y, n: torch.add(x, y, alpha=n),
        lambda x, y, n: x.transpose(0, 1).contiguous().transpose(0, 1) + y,
        lambda x, y, n: y[0, 0, 0],
        lambda x, y, n: y[0, 0],
    ],
    "square": [lambda h: h.pow(2), lambda h: h * h, lambda h: h.abs() * 2, lambda h: 2 ** h.tanh()],
    "mean": [
        lambda s: s.mean(-1, True),
        lambda s: s.mean(0, True),
        lambda s: s.mean(None, True),
        lambda s: s.mean(-1)[..., None],
    ],
    "epsilon": [
        lambda m, n: m + 0.5,
        lambda m, n: m + n,
        lambda m, n: m + 1 / n,
        lambda m, n: m + m,
        lambda m, n: torch.add(m, 0.5, alpha=3),
    ],
    "scale": [lambda h, r, n: h * r, lambda h, r, n: r * r * h, lambda h, r, n: r * n * h],
    "weight": [
        lambda u, w, n: u.to(BF16) * w,
        lambda u, w, n: u * (1 + w.float()),
        lambda u, w, n: u * n,
        lambda u, w, n: u * (1 / n),
        lambda u, w, n: u * (w + n),
        lambda u, w, n: u * w[0],
        lambda u, w, n: u * u,
        lambda u, w, n: u * 2,
    ],
    "view": [lambda h: h, lambda h: h[None], lambda h: h.float().to(BF16), lambda h: h.flip(0)],
    "gate": [
        lambda a, b, n: F.silu(a) * b,
        lambda a, b, n: b * F.gelu(a, approximate="tanh"),
        lambda a, b, n: F.silu(a * n) * b,
        lambda a, b, n: F.silu(a) * n + b,
        lambda a, b, n: F.silu(a) * b + F.silu(b) * a,
        lambda a, b, n: F.silu(a + b) * b,
        lambda a, b, n: (a.float() * 1j).imag.to(BF16) * b,
        lambda a, b, n: a.abs() ** -0.0 * b * b,
    ],
}
SLIPS = st.sampled_from([(name, i) for name, spellings in PARTS.items() for i in range(1, len(spellings))])


def rewritten(slips, dynamic):
    """The layers and norms of the block's graph, once its results have been held to the eager ones."""
    part = {name: spellings[dict(slips).get(name, 0)] for name, spellings in PARTS.items()}

    def block(x, w, weights):
        first, gate, up = (PackedWeight(*tensors, "int4") for tensors in weights)
        n = x.shape[0]
        stream = part["stream"](x, ops.linear(x, first), n)
        h = stream.float()
        rsqrt = part["epsilon"](part["mean"](part["square"](h)), n).rsqrt()
        h = part["weight"](part["scale"](h, rsqrt, n), w, n).to(BF16)
        h = h if h.shape[-1:] == (K,) else h.expand(K)
        y = part["gate"](ops.linear(h, gate), ops.linear(part["view"](h), up), n)
        return y, stream.as_strided(stream.shape[-1:], stream.stride()[-1:])

    weights = [tuple(layer(n).weight.packed[:-1]) for n in (K, 64, 64)]
    x, w, mode = tokens(2, 3), torch.randn(K, dtype=BF16), FakeTensorMode(shape_env=ShapeEnv())
    sizes = [DimDynamic.DYNAMIC if dynamic else DimDynamic.STATIC, DimDynamic.STATIC, DimDynamic.STATIC]
    fakes = (
        mode.from_tensor(x, symbolic_context=StatelessSymbolicContext(sizes)),
        *torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda t: mode.from_tensor(t, static_shapes=True), (w, weights)
        ),
    )
    module = make_fx(block, select_decomp_table(), "symbolic")(*fakes)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        patch.setattr(nodes, "on_hopper", lambda device: True)
        warnings.simplefilter("error", UserWarning)
        hook.rewrite(module)
    module.recompile()
    for got, expected in zip(module(x, w, weights), block(x, w, weights), strict=True):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        # A fused norm and a fused gate each round less often.
        assert (got - expected).float().norm() <= 4 * torch.finfo(BF16).eps * expected.float().norm()
    return " ".join(map(describe, filter(nodes.is_ours, module.graph.nodes)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_usual_block_is_fused(dynamic):
    assert rewritten([], dynamic) == "linear add_norm silu[64, 64]"


@given(st.lists(SLIPS, min_size=1, max_size=3), st.booleans())
@example([("weight", 2)], True)
@example([("stream", 7)], False)
@example([("stream", 6)], False)
def test_a_lookalike_keeps_its_results(slips, dynamic):
    assert rewritten(slips, dynamic).startswith("linear ")


def test_a_graph_without_our_ops_is_not_looked_at(monkeypatch):
    seen = []
    monkeypatch.setattr(hook, "fuse_norms", seen.append)
    hook.rewrite(make_fx(lambda x: F.rms_norm(x, (K,)))(tokens(2)))
    assert not seen


@torch.no_grad()
@torch._inductor.config.patch(force_disable_caches=True)
def test_a_rewrite_that_fails_leaves_the_graph_as_it_was(monkeypatch):
    monkeypatch.setattr(hook, "fuse_norms", lambda graph: 1 / 0)
    model, x = Model(each, layer(), layer()), tokens(5)
    torch.compiler.reset()
    with pytest.warns(UserWarning, match="could not fuse a graph.*ZeroDivisionError"):
        got, (code,) = torch._inductor.utils.run_and_get_code(torch.compile(model, fullgraph=True), x)
    assert calls_in(code) == "linear linear"
    assert_same(got, model(x))
