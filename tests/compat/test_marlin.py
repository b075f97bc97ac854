import copy

import pytest
import torch
from torch import nn

from qops.compat.marlin import MarlinLinear, MarlinWeight, mul
from qops.formats.marlin import permute_scales, tile_codes
from tests.compat.calls import assert_product, assert_replays, assert_same, traced

VECTORS = ["marlin_g128", "marlin_channelwise"]


def random_weight(k=128, n=64, group_size=32, dtype=torch.float16, device="cpu"):
    """A `MarlinWeight`, and the dense [K, N] weight that it stands for."""
    codes = torch.randint(16, (k, n), dtype=torch.uint8, device=device)
    scales = (torch.rand(-(-k // group_size), n, device=device) / 8).to(dtype)
    dense = (codes - 8.0) * scales.repeat_interleave(group_size, 0)[:k]
    return MarlinWeight(B=tile_codes(codes.T, 4), s=permute_scales(scales)), dense


def product(x, weight):
    c = x.new_full((len(x), weight.s.shape[1]), torch.nan)
    assert mul(x, weight.B, c, weight.s, None) is None
    return c


@pytest.mark.parametrize("name", VECTORS)
def test_marlins_own_vectors(vector, name):
    v = vector(name)
    c = torch.full_like(v["y"], torch.nan, dtype=torch.float16)
    mul(v["x"], v["B"], c, v["s"], torch.zeros(32, dtype=torch.int32), 128, 128, 4, 8)
    assert_product(c, v["x"], v["w_ref"])

    layer = MarlinLinear(B=v["B"], s=v["s"], bias=None)
    assert_same(layer(torch.eye(len(v["w_ref"])).to(v["x"])), v["w_ref"])
    assert_same(dict(layer.state_dict()), {"B": v["B"], "s": v["s"]})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("k", "group_size"), [(16, 16), (80, 32), (576, 128), (64, 16), (384, 96)])
def test_shapes_groups_and_dtypes_beyond_marlins(device, k, group_size, dtype):
    weight, dense = random_weight(k, 192, group_size, dtype, device)
    layer, x = MarlinLinear(B=weight.B, s=weight.s, bias=None), torch.randn(3, k, dtype=dtype, device=device)
    assert_product(product(x, weight), x, dense)
    assert_product(layer(x), x, dense)
    assert_same((layer.B, layer.s), (weight.B, weight.s))


def test_mul_sees_a_weight_that_was_changed_in_place():
    (weight, _), (other, dense), x = random_weight(), random_weight(), torch.randn(2, 128).half()
    product(x, weight)
    weight.B.copy_(other.B)
    weight.s.copy_(other.s)
    assert_product(product(x, weight), x, dense)


def test_the_layer_adds_its_bias_to_any_leading_shape(device):
    (weight, dense), bias = random_weight(), torch.randn(64).half()
    layer = copy.deepcopy(weight.get_linear(bias)).to(device)
    x = torch.randn(2, 3, 128).half()
    y = layer(x.to(device)).cpu()
    assert_product(y, torch.cat([x, x.new_ones(2, 3, 1)], -1), torch.cat([dense, bias[None]]))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("group_size", [16, 32])
def test_the_state_dict_is_marlins(group_size, assign):
    def model(device):
        weight, _ = random_weight(group_size=group_size)
        layer = MarlinLinear(B=weight.B, s=weight.s, bias=torch.randn(64).half())
        return nn.Sequential(layer).to(device)

    source, target, x = model("cpu"), model("meta" if assign else "cpu"), torch.randn(2, 128).half()
    addresses = [t.data_ptr() for t in target.buffers()]
    assert list(source.state_dict()) == ["0.B", "0.s", "0.bias"]
    target.load_state_dict(source.state_dict(), assign=assign)
    assert_same(target(x), source(x))
    assert assign or [t.data_ptr() for t in target.buffers()] == addresses


def test_loading_reports_marlins_keys():
    weight, _ = random_weight()
    layer = MarlinLinear(B=weight.B, s=weight.s, bias=None)
    result = layer.load_state_dict({"s": weight.s * 2, "codes": weight.B}, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["B"], ["codes"])
    assert_same((layer.B, layer.s), (weight.B, weight.s * 2))
    with pytest.raises(RuntimeError, match="size mismatch for B"):
        layer.load_state_dict({"B": weight.B[:4], "s": weight.s})


def test_the_layer_holds_no_second_copy():
    weight, _ = random_weight()
    layer = MarlinLinear(B=weight.B, s=weight.s, bias=None)
    assert sum(t.nbytes for t in layer.buffers()) == weight.B.nbytes + weight.s.nbytes


@pytest.mark.parametrize("dynamic", [False, True])
def test_both_calls_trace(device, dynamic):
    (weight, _), x = random_weight(device=device), torch.randn(3, 128, device=device).half()
    layer = MarlinLinear(B=weight.B, s=weight.s, bias=torch.randn(64, device=device).half())
    assert_same(traced(product, dynamic=dynamic)(x, weight), product(x, weight))
    assert_same(traced(layer, dynamic=dynamic)(x), layer(x))


@pytest.mark.gpu
@pytest.mark.parametrize("group_size", [16, 128])
def test_mul_in_a_cuda_graph(group_size):
    weight, _ = random_weight(256, 64, group_size, device="cuda")
    assert_replays(lambda x: product(x, weight), torch.randn(3, 256, device="cuda").half())


def test_bad_arguments_are_named():
    (weight, _), x = random_weight(), torch.randn(1, 128).half()
    with pytest.raises(ValueError, match=r"C has shape \[4, 64\], expected \[1, 64\]"):
        mul(x, weight.B, x.new_empty(4, 64), weight.s, None)
    with pytest.raises(ValueError, match="A is on cpu, but C is on meta"):
        mul(x, weight.B, x.new_empty(1, 64, device="meta"), weight.s, None)
    with pytest.raises(ValueError, match="takes 128 inputs"):
        product(x[:, :64], weight)
    with pytest.raises(ValueError, match=r"bias has shape \[63\]"):
        MarlinLinear(B=weight.B, s=weight.s, bias=torch.zeros(63))
