"""`qops.experts` among PyTorch's machinery, and what it refuses. tests/backends/ checks its values."""

from dataclasses import replace

import pytest
import torch

import qops
from tests.support.experts import OPTIONS, random_case


def learning(case):
    """The tensors that get a gradient, now asking for one."""
    tensors = case.x, case.weights, *(t for t in case.options.values() if isinstance(t, torch.Tensor))
    return [t.requires_grad_() for t in tensors]


def assert_gradients(y, exact, inputs, tolerance=1e-4):
    grad_y = torch.randn_like(y)
    gradients = torch.autograd.grad(y, inputs, grad_y), torch.autograd.grad(exact, inputs, grad_y.double())
    for got, expected in zip(*gradients, strict=True):
        torch.testing.assert_close(got, expected, rtol=0, atol=tolerance * expected.abs().max().item())


@pytest.mark.parametrize("name", OPTIONS)
def test_gradients(name, device):
    case = random_case(
        "int4_act_order", 12, 3, 4, dtype=torch.float32, device=device, routing="strays", **OPTIONS[name]
    )
    inputs = learning(case)
    assert_gradients(case.run(), case.exact()[0], inputs)


def test_gradients_of_gradients():
    case = random_case(dtype=torch.float32, bias=True)
    inputs = learning(case)
    first, exact = (
        torch.autograd.grad(y.sum(), case.x, create_graph=True)[0] for y in (case.run(), case.exact()[0])
    )
    assert_gradients(first, exact, inputs[:3])


def test_the_backward_pass_keeps_no_dense_weight_and_decodes_one_expert_at_a_time(monkeypatch):
    case, saved, decoded = random_case(routing="one_expert"), [], []
    inputs = learning(case)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
        y = case.run()
    assert sum(saved) == sum(t.nbytes for t in (case.gate_up, case.down, case.ids, *inputs))
    usual = qops.backends.cpu.dequantize
    monkeypatch.setattr(
        "qops.backends.cpu.dequantize", lambda w, t: decoded.append(w.extent.shape) or usual(w, t)
    )
    assert_gradients(y, case.exact()[0], inputs, 2**-6)
    assert decoded == [(192, 128, 0), (128, 96, 0)]


def test_autocast(device):
    case = random_case(dtype=torch.float32, device=device, bias=True)
    inputs = learning(case)
    with torch.autocast(device, torch.bfloat16):
        y = case.run()
    rounded = replace(
        case, x=case.x.bfloat16(), options={name: t.bfloat16() for name, t in case.options.items()}
    )
    rounded.check(y)
    assert_gradients(y, rounded.exact()[0], inputs, 2**-5)


def test_opcheck(device):
    case = random_case("int4_act_order", dtype=torch.float32, device=device, bias=True)
    _, _, first, second = learning(case)
    layers = *case.gate_up.packed, first, *case.down.packed, second
    arguments = case.x, case.ids, case.weights, *layers, "silu", 1.0, torch.inf, 0.0, False
    torch.library.opcheck(torch.ops.qops.experts.default, arguments)


def test_one_graph_serves_every_number_of_tokens_and_its_gradients(device):
    torch.compiler.reset()
    whole = random_case(tokens=9, device=device, **OPTIONS["gpt_oss"])
    inputs, compiled = (
        learning(whole),
        torch.compile(qops.experts, backend="aot_eager", fullgraph=True, dynamic=True),
    )
    for tokens, stance in (9, "default"), (7, "fail_on_recompile"), (2, "fail_on_recompile"):
        case = whole.with_tokens(torch.arange(tokens))
        with torch.compiler.set_stance(stance):
            results = case.run(compiled), case.run()
        assert torch.equal(*results)
        assert all(
            map(torch.equal, *(torch.autograd.grad(y.sum(), inputs, retain_graph=True) for y in results))
        )


def test_no_experts_and_no_data():
    case = random_case()
    assert not replace(case, gate_up=case.gate_up[:0], down=case.down[:0]).run().any()
    y = qops.experts(*(t.to("meta") for t in (case.x, case.gate_up, case.down, case.ids, case.weights)))
    assert (y.shape, y.dtype, y.is_meta) == (case.x.shape, case.x.dtype, True)


def test_shards_along_experts_and_width_add_up():
    case = random_case("int4_act_order", dtype=torch.float32, routing="skewed")
    by_expert = [
        replace(case, gate_up=case.gate_up[e : e + 2], down=case.down[e : e + 2], ids=case.ids - e)
        for e in (0, 2)
    ]
    pieces = case.gate_up.chunk(4, 1)
    by_width = [
        replace(case, gate_up=torch.cat(pieces[i::2], 1), down=case.down.chunk(2, 2)[i]) for i in (0, 1)
    ]
    for first, second in by_expert, by_width:
        case.check(first.run() + second.run())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda c: {"gate_up": c.gate_up.dequantize()}, TypeError, "gate_up must be a MarlinQTensor"),
        (lambda c: {"down": c.down[0]}, ValueError, r"down must be a stack .* \[128, 96\]"),
        (lambda c: {"down": c.down.mT}, ValueError, "the transpose of one"),
        (lambda c: {"down": c.down[1:]}, ValueError, r"\[4, 192, 128\] and down has \[3, 128, 96\]"),
        (lambda c: {"gate_up": c.gate_up[:, 1:]}, ValueError, r"expected \[E, 2I, H\]"),
        (lambda c: {"down": c.down.half()}, TypeError, "down has torch.float16"),
        (lambda c: {"x": c.x.float()}, TypeError, "x has dtype torch.float32"),
        (lambda c: {"x": c.x[:, 1:]}, ValueError, "the experts take 128 inputs"),
        (lambda c: {"ids": c.ids[1:]}, ValueError, r"topk_ids has shape \[4, 2\], expected \[5, 2\]"),
        (lambda c: {"ids": c.weights, "weights": c.ids}, TypeError, "topk_ids has dtype torch.float32"),
        (lambda c: {"ids": c.ids.tolist()}, TypeError, "topk_ids must be a tensor"),
        (lambda c: {"weights": c.weights[:, :1]}, ValueError, "topk_weights has shape"),
        (lambda c: {"weights": c.weights.to("meta")}, ValueError, "but topk_weights is on meta"),
        (lambda c: {"options": {"down_bias": c.x[0]}}, ValueError, r"down_bias has shape \[128\]"),
        (lambda c: {"options": {"down_bias": c.x[:4].float()}}, TypeError, "down_bias has dtype"),
        (lambda c: {"options": {"activation": "swish"}}, ValueError, "'swish': expected one of silu, gelu"),
        (lambda c: {"options": {"limit": -7}}, ValueError, "limit must be positive, got -7"),
    ],
)
def test_bad_input(change, error, message, device):
    case = random_case(device=device)
    with pytest.raises(error, match=message):
        replace(case, **change(case)).run()


def test_a_transform_is_refused_rather_than_given_no_derivative():
    case = random_case()
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: replace(case, x=x).run(), (case.x,), (case.x,))


def test_a_forced_back_end_that_cannot_serve_a_call_raises():
    case = random_case()
    with qops.backend("mma"), pytest.raises(RuntimeError, match="'mma' cannot run on cpu"):
        case.run()
