"""Which norms the pass takes over."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn
from torch._inductor import config
from torch._inductor.utils import run_and_get_code

import qops
from tests.fuse.models import BF16, K, Model, assert_near, calls_in, fused, layer, tokens
from tests.lora.adapters import write

pytestmark = pytest.mark.usefixtures("as_on_hopper")


def unit(h, epsilon=0.5, axis=-1):
    return h.float() * (h.float().pow(2).mean(axis, keepdim=True) + epsilon).rsqrt()


def llama(h, w):
    return w * unit(h).to(h.dtype)


class Norm(nn.Module):
    def __init__(self, formula, shape=K, dtype=BF16):
        super().__init__()
        self.formula, self.weight = formula, nn.Parameter(torch.randn(shape, dtype=dtype))

    def forward(self, h):
        return self.formula(h, self.weight)


def block(x, first, norm, second):
    h = x + first(x)
    return torch.cat([h, second(norm(h))], dim=-1)


def calls(formula=llama, outer=block, **options):
    return fused(Model(outer, layer(K), Norm(formula, **options), layer()), tokens(2, 3), assert_near)


@pytest.mark.parametrize(
    "formula",
    [
        llama,
        lambda h, w: (unit(h) * (1.0 + w.float())).type_as(h),
        lambda h, w: F.rms_norm(h, (K,), w, 0.5),
        lambda h, w: ((h.float() * h.float()).mean(2, True).add(0.5).rsqrt() * h.float() * w).to(h.dtype),
    ],
    ids=["llama", "gemma", "torch", "spelled out"],
)
def test_spellings(formula):
    assert calls(formula) == "linear add_norm linear"


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        (lambda h, w: w * unit(h, axis=1).to(h.dtype), {}),
        (lambda h, w: w * unit(h, epsilon=h[..., :1].float().abs()).to(h.dtype), {}),
        (lambda h, w: w * unit(h).half().to(h.dtype), {}),
        (lambda h, w: w * (h.flip(0) * (h.float().pow(2).mean(-1, True) + 1).rsqrt()).to(h.dtype), {}),
        (lambda h, w: w * (h * (h.float().pow(4).mean(-1, True) + 1).rsqrt()).to(h.dtype), {}),
        (lambda h, w: w.exp() * unit(h).to(h.dtype), {}),
        (lambda h, w: (w * (u := unit(h).to(h.dtype))) + u, {}),
        (lambda h, w: F.layer_norm(h, (K,), w), {}),
        (llama, {"shape": 1}),
        (llama, {"shape": (3, K)}),
        (lambda h, w: (w * unit(h)).to(h.dtype), {"dtype": torch.float32}),
    ],
)
def test_what_only_looks_like_one_stays(formula, options):
    assert calls(formula, **options) == "linear linear"


@pytest.mark.parametrize(
    ("outer", "expected"),
    [
        (lambda x, a, norm, b: b(norm(a(x))), "linear norm linear"),
        (lambda x, a, norm, b: b(norm(a(x) + x[0])), "linear linear"),
        (lambda x, a, norm, b: b(norm(torch.add(x, a(x), alpha=2))), "linear linear"),
        (lambda x, a, norm, b: b(norm(a(x).relu())), "linear linear"),
        (lambda x, a, norm, b: b(norm(x + a(x)).relu()), "linear linear"),
    ],
)
def test_only_a_norm_right_between_two_layers(outer, expected):
    assert calls(outer=outer) == expected


def test_the_user_may_want_each_step_rounded():
    with config.patch(emulate_precision_casts=True):
        assert calls() == "linear linear"


@torch.no_grad()
def test_compiled_for_every_m_with_adapters(device, tmp_path):
    model = Model(block, nn.Linear(K, K, False), Norm(llama), nn.Linear(K, 64, False))
    write(tmp_path / "a", model, ["layers.0"])
    qops.quantize_(model.to(device, BF16), qops.marlin_int4())
    pool = qops.lora.AdapterPool(model, dora=False)
    pool.load("a", tmp_path / "a")
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True)
    with pool.use(["a", None]):
        x = tokens(2, 5, device=device)
        torch._dynamo.mark_dynamic(x, 1)
        _, (code,) = run_and_get_code(compiled, x)
        for x in tokens(2, 3, device=device), tokens(2, 70, device=device):
            assert_near(compiled(x), model(x))
    assert_expected_inline(calls_in(code), """linear lora rms_norm linear lora""")


def test_training_keeps_the_norm_for_its_backward_pass():
    model, x = Model(block, layer(K), Norm(llama), layer()), tokens(5).requires_grad_()
    torch.compiler.reset()
    # From a warm cache, the backward pass's code comes too.
    y, (code, *_) = run_and_get_code(torch.compile(model, fullgraph=True), x)
    assert_near(*(torch.autograd.grad(z.square().sum(), x)[0] for z in (y, model(x))))
    assert calls_in(code) == "linear linear"
