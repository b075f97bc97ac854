import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from qops import MarlinQTensor, marlin_int4, marlin_int8, quantize_
from qops.formats.fields import pack_fields
from qops.formats.gptq import write_gptq
from qops.formats.marlin import permute_scales, tile_codes
from qops.layout import LAYOUT_VERSION
from qops.tensor import from_plain, to_plain
from tests.support.weights import A8_KINDS, KINDS, assert_linear, random_plain

N, K = 70, 200


def weight(kind="int4_g64", dtype=torch.bfloat16, device="cpu"):
    plain = random_plain(kind, N, K, dtype, device)
    return from_plain(plain, dtype), plain


def small_model(config=None, device="cpu", dtype=torch.float32):
    model = nn.Sequential(nn.Linear(K, N), nn.ReLU(), nn.Linear(N, 9)).to(device, dtype)
    quantize_(model, config or marlin_int4())
    return model


def addresses(w):
    return [getattr(w, name).data_ptr() for name in w.__tensor_flatten__()[0] if name != "extent"]


def saved(obj):
    file = io.BytesIO()
    torch.save(obj, file)
    file.seek(0)
    return file


@pytest.mark.parametrize("kind", KINDS)
def test_it_looks_like_the_dense_weight(kind, device):
    w, plain = weight(kind, device=device)
    assert (w.shape, w.dtype, w.device.type) == ((N, K), torch.bfloat16, device)
    for dense in w.dequantize(), torch.dequantize(w), w.T.dequantize().T, to_plain(w).dequantize(w.dtype):
        assert type(dense) is torch.Tensor
        assert torch.equal(dense, plain.dequantize(w.dtype))


@pytest.mark.parametrize("kind", ["int4_act_order", "int4_channel", "int8_g32"])
@pytest.mark.parametrize("v2", [False, True])
def test_from_gptq_needs_only_the_tensors(kind, v2):
    plain = random_plain(kind, 72, 256, torch.float16)
    w = MarlinQTensor.from_gptq(**write_gptq(plain, v2=v2), v2=v2)
    assert (w.scheme, w.dtype) == (plain.scheme, torch.float16)
    assert torch.equal(w.float().dequantize(), plain.dequantize())


@pytest.mark.parametrize(("kind", "bits"), [("int4_g64", 4), ("int8_g32", 8)])
def test_from_awq(kind, bits):
    plain = random_plain(kind, 72, 256)
    qweight, qzeros = (pack_fields(t.T, bits, axis=1, interleave=True) for t in (plain.codes, plain.zeros))
    w = MarlinQTensor.from_awq(qweight, qzeros, plain.scales.T, dtype=torch.float32)
    assert torch.equal(w.dequantize(), plain.dequantize())


def test_from_marlin():
    plain = random_plain("int4_sym_g128", 128, 256, torch.float16)
    w = MarlinQTensor.from_marlin(tile_codes(plain.codes, 4), permute_scales(plain.scales.T))
    assert torch.equal(w.dequantize(), plain.dequantize(torch.float16))


def test_repr():
    expected = "MarlinQTensor(int4, group_size=64, shape=[70, 200], dtype=torch.bfloat16, device='cpu')"
    w, _ = weight()
    assert repr(w) == f"{w}" == str(nn.Parameter(w)) == expected


PRODUCTS = {
    "positional": lambda x, w: F.linear(x, w),
    "keywords": lambda x, w: F.linear(input=x, weight=w, bias=None),
    "@ T": lambda x, w: x @ w.T,
    "matmul t": lambda x, w: torch.matmul(x, other=w.t()),
    "mm mT": lambda x, w: x.mm(w.mT),
    "transpose": lambda x, w: x.matmul(w.transpose(-1, 0)),
    "permute": lambda x, w: torch.mm(x, w.permute(1, 0).contiguous()),
    "on the left": lambda x, w: (w @ x.T).T.contiguous(),
    "vectors": lambda x, w: torch.stack([torch.mv(w, row) for row in x]),
    "strided batch": lambda x, w: (x.expand(2, 3, -1, -1).transpose(0, 1) @ w.T)[1, 1],
    "bmm": lambda x, w: torch.bmm(x[:, None], w.expand(5, -1, -1).mT)[:, 0],
    "data": lambda x, w: F.linear(x, w.data.T.T.view(N, -1)),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("product", PRODUCTS)
def test_every_spelling_of_the_product(product, mode, device):
    w, plain = weight(device=device)
    x = torch.randn(5, K, dtype=w.dtype, device=device)
    with mode():
        assert_linear(PRODUCTS[product](x, w), x, plain)


@pytest.mark.parametrize("bias_shape", [(N,), (5, N), (5, 1), (1,), ()])
@pytest.mark.parametrize("options", [{}, {"alpha": 2, "beta": -0.5}, {"beta": 0}])
def test_addmm(bias_shape, options):
    w, _ = weight(dtype=torch.float32)
    x, bias = torch.randn(5, K), torch.randn(bias_shape)
    expected = torch.addmm(bias, x, w.dequantize().T, **options)
    torch.testing.assert_close(torch.addmm(bias, x, w.T, **options), expected)
    torch.testing.assert_close(bias.addmm(x, w.T, **options), expected)


def test_a_product_over_channels():
    w, _ = weight(dtype=torch.float32)
    y = torch.randn(2, 5, N)
    torch.testing.assert_close(y @ w, y @ w.dequantize())
    torch.testing.assert_close(F.linear(y, w.T), y @ w.dequantize())


def test_a_product_over_channels_keeps_no_dense_weight_for_backward():
    (w, _), y, kept = weight(dtype=torch.float32), torch.randn(5, N, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.nbytes) or t, lambda t: t):
        x = y @ w
    assert sum(kept) == w.nbytes
    torch.testing.assert_close(*(torch.autograd.grad(t.square().sum(), y) for t in (x, y @ w.dequantize())))


def test_a_sum_with_a_dense_update_is_dense():
    (w, _), update = weight(), torch.randn(N, K)
    assert torch.equal(w + update, w.dequantize() + update)
    assert torch.equal(torch.add(update.T, w.T, alpha=2), update.T + 2 * w.dequantize().T)


@pytest.mark.parametrize("kind", KINDS | A8_KINDS)
def test_padding_with_zeros_is_exact(kind):
    w, _ = weight(kind, torch.float32)
    for each in w, w.T:
        assert torch.equal(F.pad(each, (0, 3, 0, 60)).dequantize(), F.pad(each.dequantize(), (0, 3, 0, 60)))


def test_backprop_through_attention_matches_the_dense_layer():
    layer = nn.TransformerEncoderLayer(64, 4, 96, dropout=0, batch_first=True)
    dense = copy.deepcopy(layer)
    for name in quantize_(layer, marlin_int4()).quantized:
        dense.get_submodule(name).weight.data = layer.get_submodule(name).weight.dequantize()
    assert isinstance(layer.self_attn.out_proj.weight, MarlinQTensor)
    x, grad = torch.randn(2, 5, 64, requires_grad=True), torch.randn(2, 5, 64)
    got, expected = (torch.autograd.grad(m(x), (x, m.linear1.bias), grad) for m in (layer, dense))
    torch.testing.assert_close(got, expected)
    with torch.inference_mode():  # where a dense layer takes PyTorch's fused path
        torch.testing.assert_close(layer.eval()(x), dense.eval()(x))


bounds = st.none() | st.integers(-220, 220)
slices = st.builds(slice, bounds, bounds, st.sampled_from([None, None, 3]))


@pytest.mark.parametrize("kind", ["int4_g64", "int4_act_order", "int4_offsets", "int8_channel", "nvfp4"])
@given(rows=slices, columns=slices, transposed=st.booleans())
def test_slices_are_exact(kind, rows, columns, transposed):
    w, _ = weight(kind, torch.float32)
    w = w.T if transposed else w
    cut, expected = w[rows, columns], w.dequantize()[rows, columns]
    assert isinstance(cut, MarlinQTensor)
    assert torch.equal(cut.dequantize(), expected)
    x = torch.randn(3, cut.shape[1])
    torch.testing.assert_close(F.linear(x, cut), F.linear(x, expected))


@pytest.mark.parametrize(
    "cut",
    [
        lambda w: w.narrow(1, 7, 100),
        lambda w: w.chunk(3)[2],
        lambda w: w.split([33, 167], -1)[1],
        lambda w: w[[5, -1, 5]],
        lambda w: w[:, torch.arange(K, device=w.device) % 3 == 0],
        lambda w: w.T.index_select(0, torch.tensor([199, 0, 64], device=w.device)),
    ],
)
def test_other_ways_to_cut(cut, device):
    w, _ = weight(device=device)
    assert torch.equal(cut(w).dequantize(), cut(w.dequantize()))


@pytest.mark.parametrize(
    "action",
    [
        lambda w, other: w.add_(1),
        lambda w, other: w.data.mul_(2),
        lambda w, other: w.zero_(),
        lambda w, other: w.t_(),
        lambda w, other: nn.init.normal_(w),
        lambda w, other: w.copy_(other.dequantize()),
        lambda w, other: setattr(w, "data", other.dequantize()),
        lambda w, other: w[:8].copy_(other[:8]),
        lambda w, other: w[:, 64:].data.T.copy_(other[:, 64:].T),
        lambda w, other: w.chunk(2)[0].copy_(other[:35]),
        lambda w, other: w.__setitem__(slice(8), other[:8]),
        lambda w, other: w.__setitem__(slice(8), 0),
        lambda w, other: w.__setitem__([1, 2], other[:2]),
        lambda w, other: torch.mm(torch.ones(N, N), other.float(), out=w),
        lambda w, other: w[3],
        lambda w, other: w + 1,
        lambda w, other: F.pad(w, (1, 0)),
        lambda w, other: w @ other.T,
        lambda w, other: w.view(K, N),
        lambda w, other: w.view(torch.int16),
        lambda w, other: w.double(),
        lambda w, other: w.to(torch.int8),
    ],
)
def test_what_cannot_be_exact_raises_and_changes_nothing(action):
    (w, plain), (other, _) = weight(), weight()
    with pytest.raises((NotImplementedError, TypeError), match=r"quantized|MarlinQTensor"):
        action(w, other)
    assert torch.equal(w.dequantize(), plain.dequantize(w.dtype))


def test_a_slice_becomes_writable_as_a_clone_or_a_parameter():
    (w, _), (other, _) = weight(), weight()
    for own in w[:8].clone(), nn.Parameter(w[:8], requires_grad=False):
        own.data.copy_(other[:8])
        assert torch.equal(own, other[:8])
    assert not torch.equal(w[:8], other[:8])


def test_views_share_memory_and_copies_do_not():
    w, _ = weight()
    for view in w.detach(), w.data, w.T, w[:], nn.Parameter(w), w.to(w.dtype):
        assert addresses(view) == addresses(w)
    for duplicate in w.clone(), copy.deepcopy(w), w.half(), w.to(copy=True):
        assert not set(addresses(duplicate)) & set(addresses(w))


def test_setting_data_replaces_the_weight():
    (w, _), (other, plain) = weight(), weight("fp8_channel", torch.float32)
    parameter = nn.Parameter(w, requires_grad=False)
    parameter.data = other
    assert (parameter.dtype, parameter.scheme) == (torch.float32, plain.scheme)
    assert torch.equal(parameter.dequantize(), plain.dequantize())


@pytest.mark.parametrize("kind", ["int4_act_order", "int4_f32_offsets", "nvfp4"])
def test_moves_and_casts_never_round_the_scales(kind, device):
    w, plain = weight(kind, torch.float32)
    moved = w.to(device, torch.float16)
    assert (moved.dtype, moved.device.type) == (torch.float16, device)
    assert torch.equal(moved.dequantize().cpu(), plain.dequantize(torch.float16))
    assert torch.equal(moved.bfloat16().cpu().float().dequantize(), plain.dequantize())


def test_a_module_moves_and_casts(device):
    model = small_model()
    parameter, plain, bias = model[0].weight, to_plain(model[0].weight.to(device)), model[0].bias
    model.to(device).half()
    assert model[0].weight is parameter
    assert isinstance(parameter, nn.Parameter)
    x = torch.randn(3, K, device=device).half()
    assert_linear(model[0](x), x, plain, bias, compute_dtype=torch.bfloat16)


def test_new_tensors_are_dense():
    w, _ = weight()
    torch.testing.assert_close(w.new_full((2,), 3), torch.full((2,), 3, dtype=w.dtype))


def test_share_memory():
    model = small_model().share_memory()
    assert model[0].weight.is_shared()
    assert model[0].weight.packed.scales.is_shared()
    assert not small_model()[0].weight.is_shared()


def test_the_usual_sum_of_sizes_is_the_real_memory():
    w = MarlinQTensor.from_float(torch.randn(128, 1024), marlin_int4())
    assert w.numel() * w.element_size() == w.nbytes == 128 * 1024 // 2 + 128 * 8 * 3


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda m: pickle.loads(pickle.dumps(m)),
        lambda m: torch.load(saved(m), weights_only=False),
    ],
)
def test_a_whole_model_can_be_duplicated(duplicate):
    model, x = small_model(), torch.randn(3, K)
    model.append(nn.Linear(N, 9))[3].weight = model[2].weight
    twin = duplicate(model)
    assert twin[3].weight is twin[2].weight
    assert isinstance(twin[0].weight, nn.Parameter)
    assert addresses(twin[0].weight) != addresses(model[0].weight)
    assert torch.equal(twin[:3](x), model[:3](x))


@pytest.mark.parametrize("kind", KINDS)
def test_it_loads_with_weights_only_onto_any_device(kind, device):
    w, _ = weight(kind)
    there = torch.load(saved(w.T), weights_only=True, map_location=device)
    back = torch.load(saved(there), weights_only=True, map_location="cpu")
    assert (there.device.type, back.scheme) == (device, w.scheme)
    assert torch.equal(there.dequantize().cpu(), w.dequantize().T)
    assert torch.equal(back.dequantize(), w.dequantize().T)


def test_a_newer_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("qops.tensor.core.LAYOUT_VERSION", LAYOUT_VERSION + 1)
        file = saved(weight()[0])
    with pytest.raises(ValueError, match=f"saved in format {LAYOUT_VERSION + 1}.*upgrade"):
        torch.load(file, weights_only=True)


def test_load_state_dict_keeps_addresses(device):
    model, source = small_model(device=device), small_model()
    before = addresses(model[0].weight)
    model.load_state_dict(torch.load(saved(source.state_dict()), weights_only=True))
    assert addresses(model[0].weight) == before
    assert torch.equal(model[0].weight.cpu(), source[0].weight)


@pytest.mark.parametrize("how", ["assign", "to_empty", "into float"])
def test_other_ways_to_load(how):
    source, x = small_model(), torch.randn(3, K)
    model = nn.Sequential(nn.Linear(K, N), nn.ReLU(), nn.Linear(N, 9))
    if how == "assign":
        model.to("meta")
    elif how == "to_empty":
        model = small_model(device="meta")
        assert model(x.to("meta")).shape == (3, 9)
        model.to_empty(device="cpu")
    model.load_state_dict(source.state_dict(), assign=how == "assign")
    assert isinstance(model[0].weight, MarlinQTensor) == (how != "into float")
    torch.testing.assert_close(model(x), source(x))


def test_a_state_dict_of_another_kind_is_refused_by_name():
    model = small_model()
    before = model[0].weight.dequantize()
    with pytest.raises(RuntimeError, match=r"0\.weight.*a float tensor cannot be copied"):
        model.load_state_dict({"0.weight": torch.randn(N, K)}, strict=False)
    for config in marlin_int8(), marlin_int4(32), marlin_int4(symmetric=True):
        with pytest.raises(RuntimeError, match=r"0\.weight.*assign=True"):
            model.load_state_dict(small_model(config).state_dict())
    assert torch.equal(model[0].weight.dequantize(), before)
