import pytest
import torch
import torch.nn.functional as F

from qops import ops
from qops.layout import pack
from qops.tensor import from_plain
from tests.support.weights import assert_linear, random_plain

N, K = 70, 200
DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def operands(device, kind="int4_g64", dtype=torch.bfloat16, shape=(5,)):
    plain = random_plain(kind, N, K, dtype, device)
    x, bias = (torch.randn(size, dtype=dtype, device=device) for size in ((*shape, K), (N,)))
    return x, from_plain(plain, dtype), bias, plain


@pytest.mark.parametrize("kind", ["int4_sym_g128", "int4_act_order", "int4_offsets", "nvfp4"])
def test_opcheck(kind, device):
    x, w, bias, _ = operands(device, kind, shape=(2, 3))
    extras = (bias.requires_grad_(), torch.rand(2, 3, device=device)) if "sym" not in kind else (None, None)
    torch.library.opcheck(torch.ops.qops.linear, (x.requires_grad_(), *w.packed, *extras))
    torch.library.opcheck(torch.ops.qops.dequantize, tuple(w.packed))


ACTIVATIONS = {
    "vector": lambda t: t[0, :K],
    "batch": lambda t: t[:6, :K].reshape(1, 2, 3, K),
    "no tokens": lambda t: t[:0, :K],
    "empty batch": lambda t: t[:0, :K].reshape(2, 0, K),
    "wide buffer": lambda t: t[:5, :K],
    "transposed": lambda t: t[:K, :5].T,
    "every other input": lambda t: t[:5, ::2],
    "expanded": lambda t: t[:1, :K].expand(5, K),
    "misaligned": lambda t: t.view(-1)[1 : 1 + 5 * K].view(5, K),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", ACTIVATIONS)
def test_activations_of_any_form(form, dtype, device):
    _, w, bias, plain = operands(device, dtype=dtype)
    x = ACTIVATIONS[form](torch.randn(K, 2 * K, dtype=dtype, device=device))
    rounded = torch.bfloat16 if (dtype, device) == (torch.float32, "cuda") else None
    assert_linear(F.linear(x, w, bias), x, plain, bias, compute_dtype=rounded)


@pytest.mark.parametrize("shape", [(), (5,), (2, 3)])
@pytest.mark.parametrize("kind", ["int4_act_order", "fp8_channel"])
def test_gradients_are_those_of_the_dense_layer(kind, shape, device):
    x, w, bias, _ = operands(device, kind, torch.float32, shape)
    inputs, grad = (x.requires_grad_(), bias.requires_grad_()), torch.randn(*shape, N, device=device)
    token_scales = torch.rand(shape, device=device)
    y = ops.linear(x, w.packed, bias, token_scales)
    dense = F.linear(x, w.dequantize()) * token_scales[..., None] + bias
    got, expected = torch.autograd.grad(y, inputs, grad), torch.autograd.grad(dense, inputs, grad)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def test_backward_keeps_no_dense_weight():
    x, w, _, _ = operands("cpu")
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.nbytes) or t, lambda t: t):
        F.linear(x.requires_grad_(), w)
    assert sum(kept) == w.nbytes


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(dtype, device):
    x, w, bias, plain = operands(device, dtype=torch.float32)
    with torch.autocast(device, dtype):
        results = F.linear(x.requires_grad_(), w, bias), torch.addmm(bias, x, w.T), bias.addmm(x, w.T)
    for y in results:
        assert_linear(y, x.to(dtype), plain, bias.to(dtype))
        (grad,) = torch.autograd.grad(y.sum(), x)
        torch.testing.assert_close(grad, w.dequantize().sum(0).expand_as(x), rtol=0.02, atol=0.02)


def test_a_weight_made_under_inference_mode_runs_outside_it(device):
    with torch.inference_mode():
        x, w, bias, plain = operands(device)
        assert_linear(F.linear(x, w, bias), x, plain, bias)
    assert_linear(x @ w.T, x, plain)


def test_bad_operands_are_named(device):
    x, w, bias, _ = operands(device)
    with pytest.raises(ValueError, match=r"\[5, 199\].*200 inputs"):
        F.linear(x[:, 1:], w)
    with pytest.raises(ValueError, match=r"\[5, 256\].*200 inputs"):  # K as it is padded
        F.linear(F.pad(x, (0, 56)), w)
    with pytest.raises(TypeError, match=r"float16.*bfloat16"):
        F.linear(x.half(), w)
    with pytest.raises(TypeError, match=r"float16.*bfloat16"):
        x.half() @ w.T
    with pytest.raises(TypeError, match="float64"):
        ops.linear(x.double(), w.packed)
    with pytest.raises(TypeError, match=r"bias has dtype torch\.float32"):
        F.linear(x, w, bias.float())
    with pytest.raises(ValueError, match=r"bias has shape \[69\]"):
        F.linear(x, w, bias[1:])


def test_parts_that_do_not_fit_together_are_refused(device):
    x, w, _, _ = operands(device)
    other = pack(random_plain("int4_g64", N, 2 * K, device=device), x.dtype)
    for name in "codes", "zeros":
        with pytest.raises(ValueError, match=f"{name} has shape"):
            ops.linear(x, w.packed._replace(**{name: getattr(other, name)}))


@pytest.mark.gpu
def test_mixed_devices_are_refused():
    """Elsewhere, a kernel runs on the wrong GPU: https://github.com/casper-hansen/AutoAWQ/issues/662"""
    x, w, bias, _ = operands("cuda")
    for arguments in (x.cpu(), w), (x, w.cpu()), (x, w, bias.cpu()):
        with pytest.raises(ValueError, match=r"cpu.*cuda|cuda.*cpu"):
            F.linear(*arguments)
