"""What lies between a checkpoint and an engine's layer. These need no engine."""

import operator
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import qops
from qops.checkpoints.dialects import parse
from qops.checkpoints.dialects.settings import respell
from qops.plugins import entry
from qops.plugins.gates import fuse_gate
from qops.plugins.methods import Linear
from qops.plugins.proxy import Proxy, Stored
from qops.plugins.stream import Stream
from tests.checkpoints.checks import assert_identical, settings_of

HALF = torch.float16


def stored(n, k, config=None):
    """A proxy as the stream makes them, and its values."""
    plain = (config or qops.marlin_int4(32)).quantize(torch.randn(n, k, dtype=HALF))
    return Proxy.of((Stored("stored", (n, k), lambda _: plain),), (n, k), HALF, "cpu"), plain.dequantize(HALF)


def layer_of(sizes, k):
    layer = nn.Module()
    layer.quant_method, layer.output_partition_sizes, layer.bias = Linear("layer", None), sizes, None
    layer.quant_method.create_weights(layer, k, sizes, k, sum(sizes), HALF)
    layer.quant_method.on_loaded = lambda _: None
    layer.forward = lambda x: layer.quant_method.apply(layer, x)
    return layer


def values(layer):
    layer.quant_method.process_weights_after_loading(layer)
    return torch.cat(
        [part.dense if part.scheme is None else part.whole.dequantize() for part in layer.qops_weight]
    )


MOVES = {
    "shard": lambda w: w.narrow(1, 48, 80).narrow(0, 8, 40),
    "split": lambda w: w.to("cpu").unsqueeze(0).unbind()[0].chunk(2)[1].contiguous(),
    "heads": lambda w: w.view(4, 3, 8, -1).transpose(0, 1).reshape(96, -1),
    "rotary": lambda w: w.T.reshape(-1, 3, 16, 2).transpose(2, 3).flatten(1).t(),
    "gather": lambda w: w[torch.arange(95, 0, -3)][:, ::2],
    "join": lambda w: torch.cat([w[64:], w.clone()[:16]]),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_what_a_loader_moves_arrives_quantized_and_exact(move, mode):
    proxy, dense = stored(96, 128)
    layer = layer_of([len(move(dense))], move(dense).shape[1])
    with mode():
        layer.weight.data.copy_(move(proxy))
    assert_identical(values(layer), move(dense))
    assert [part.scheme.weight_type for part in layer.qops_weight] == ["int4"]


def test_what_a_loader_computes_arrives_in_float():
    (proxy, dense), layer = stored(32, 64), layer_of([32], 64)
    layer.weight.data.copy_(proxy * 2)
    layer.quant_method.process_weights_after_loading(layer)
    assert_identical(layer.weight.data, dense * 2)
    assert_identical(torch.empty_like(dense).copy_(proxy), dense)


def test_pieces_of_mixed_precision_make_one_layer():
    layer, x, bias = (
        layer_of([64, 32, 32, 16], 64),
        torch.randn(3, 64, dtype=HALF),
        torch.randn(144, dtype=HALF),
    )
    pieces = (
        stored(64, 64),
        stored(32, 64),
        stored(32, 64, qops.marlin_int8()),
        (torch.randn(16, 64, dtype=HALF),) * 2,
    )
    for place, (piece, _) in reversed(
        list(zip(layer.weight.data.split([64, 32, 32, 16]), pieces, strict=True))
    ):
        place.copy_(piece)
    assert_identical(values(layer), dense := torch.cat([dense for _, dense in pieces]))
    assert len(layer.qops_weight) == 3
    reference = F.linear(x.double(), dense.double(), bias.double())
    torch.testing.assert_close(
        layer.quant_method.apply(layer, x, bias).double(), reference, rtol=2e-3, atol=2e-2
    )


def test_what_cannot_be_followed_is_refused():
    (proxy, _), layer = stored(64, 64), layer_of([64, 64], 64)
    with pytest.raises(NotImplementedError, match=r"mixes the channels of Proxy\(stored"):
        layer.weight.data[:64].copy_(proxy.t())
    with pytest.raises(NotImplementedError, match="the engine pads layer"):
        layer.weight.data[:64, :32].copy_(proxy[:, :32])
    with pytest.raises(NotImplementedError, match="the engine uses layer as a float tensor"):
        layer.weight.sum()
    with pytest.raises(NotImplementedError, match="in place"):
        proxy.mul_(2)
    layer.weight.data[:64].copy_(proxy)
    with pytest.raises(ValueError, match="the checkpoint fills 64 of the 128 rows of layer"):
        values(layer)


class SiluAndMul(nn.Module):
    def forward(self, y):
        gate, up = y.chunk(2, -1)
        return F.silu(gate) * up


@pytest.mark.parametrize("limit", [None, 7.0])
def test_a_gate_is_fused_unless_the_model_clamps_first(limit):
    mlp, (proxy, dense), x = nn.Module(), stored(144, 64), torch.randn(5, 64, dtype=HALF)
    mlp.gate_up_proj, mlp.act_fn = layer_of([72, 72], 64), SiluAndMul()
    clamp = (lambda y: y) if limit is None else (lambda y: y.clamp_(max=limit))
    mlp.forward = lambda x: mlp.act_fn(clamp(mlp.gate_up_proj(x)))
    mlp.gate_up_proj.weight.data.copy_(proxy)
    fuse_gate(mlp)
    assert mlp.gate_up_proj.quant_method.gate == ("" if limit else "silu")
    reference = SiluAndMul()(clamp(x.double() @ dense.double().T))
    assert (mlp(x) - reference).norm() < 2e-3 * reference.norm()


def checkpoint(folder):
    tensors = {key: t for path in folder.glob("model*.safetensors") for key, t in load_file(path).items()}
    return tensors, lambda: Stream(parse("config.json", respell(settings_of(folder))), HALF, False)


def assert_has_the_fixtures_weights(folder, weights):
    known = {
        key: w for key, w in load_file(folder / "expected.safetensors").items() if key.endswith(".weight")
    }
    assert len(known) == 2 and all(key.endswith((".weight", ".bias")) for key in weights)
    for key, w in known.items():
        assert_identical(weights[key].to(w.dtype).dense(), w)


@pytest.mark.parametrize("name", ["gptq_w4_descact_g64", "awq_gemm_g128", "ct_w4a16_asym", "qqq_w4a8_g128"])
@given(data=st.data())
def test_tensors_may_come_in_any_order_and_again_one_to_a_call(fixtures, name, data):
    tensors, make = checkpoint(folder := fixtures / "checkpoints" / name)
    stream, items = make(), [(key, tensors[key]) for key in data.draw(st.permutations(sorted(tensors)))]
    first = dict(stream(items, True))
    again = {key: w for item in items for key, w in stream([item], False)}
    assert first.keys() == again.keys() and not stream.pending
    assert_has_the_fixtures_weights(folder, first)
    assert_has_the_fixtures_weights(folder, again)


def test_qqqs_group_scales_may_come_after_all_else(fixtures):
    tensors, make = checkpoint(folder := fixtures / "checkpoints/qqq_w4a8_g128")
    items = sorted(tensors.items(), key=lambda item: (item[0].endswith("s_group"), item[0]))
    assert_has_the_fixtures_weights(folder, dict(make()(items, True)))


def test_shards_may_come_a_dtype_at_a_time_and_are_not_all_held(fixtures):
    """That is the order of a safetensors file. Some tools store zero points that are all 0."""
    tensors, make = checkpoint(folder := fixtures / "checkpoints/ct_w8a16_sharded")
    for key in [key for key in tensors if key.endswith("_scale")]:
        tensors[key.replace("_scale", "_zero_point")] = torch.zeros_like(tensors[key], dtype=torch.int8)
    items = sorted(tensors.items(), key=lambda item: (".layers.1." in item[0], -item[1].itemsize, item[0]))
    unread, weights, left = iter(items), {}, {}
    for key, w in make()(unread, True):
        weights[key], left[key] = w, operator.length_hint(unread)
    assert_has_the_fixtures_weights(folder, weights)
    assert all(count > 0 for key, count in left.items() if ".layers.0." in key)


@pytest.mark.parametrize(
    ("drop", "add", "message"),
    [
        (
            "qzeros",
            None,
            r"missing model.layers.0.mlp.up_proj.qzeros, which the quantization config calls for",
        ),
        ("qweight", None, r"model.layers.0.mlp.up_proj has .*, but its quantized weight is missing"),
        (None, "pre_quant_scale", r"up_proj.pre_quant_scale changes a layer in a way that is not supported"),
    ],
)
def test_a_broken_layer_is_named(fixtures, drop, add, message):
    tensors, make = checkpoint(fixtures / "checkpoints/gptq_w4_sym_g128")
    tensors.pop(f"model.layers.0.mlp.up_proj.{drop}", None)
    tensors |= {f"model.layers.0.mlp.up_proj.{add}": torch.ones(256)} if add else {}
    with pytest.raises(ValueError, match=message):
        list(make()(tensors.items(), True))


def test_codes_without_settings_are_refused():
    with pytest.raises(ValueError, match=r"a.qweight is quantized, but there is no quantization_config"):
        list(Stream(None, HALF, False)([("a.qweight", torch.zeros(8, 8, dtype=torch.int32))], True))


def test_only_known_releases_are_accepted():
    for engine, version in ("vllm", "0.26.0"), ("vllm", "0.35.1+cpu"), ("sglang", "1.0.1.post2"):
        entry.check_version(engine, version)
    with pytest.raises(
        ValueError, match=r"^--quantization qops runs in vllm 0.26 to 0.35, and this is vllm 0.9.2$"
    ):
        entry.check_version("vllm", "0.9.2")
    with pytest.raises(ValueError, match=r"runs in sglang 1.0, and this is sglang 1.1.0rc1$"):
        entry.check_version("sglang", "1.1.0rc1")


def test_the_entry_points_module_needs_only_the_standard_library():
    subprocess.run([sys.executable, "-I", "-S", entry.__file__], check=True)
