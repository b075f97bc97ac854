"""Faults that users reported against other kernels, with their own inputs and through the public API.

The docstrings cite the reports, which were read and not reproduced. Others lie beside the code they concern.
"""

import subprocess
import sys

import pytest
import torch
from torch import nn

import qops
from qops.lora import AdapterPool
from qops.scheme import round_tokens
from qops.tensor import from_plain, to_plain
from tests.lora.adapters import Block, assert_near, write
from tests.support import writer
from tests.support.weights import assert_linear, assert_linear_a8, random_plain
from tests.tensor.test_tensor import addresses

BF16 = torch.bfloat16
CONFIGS = {
    "int4": qops.marlin_int4(search=False),
    "int4_g64": qops.marlin_int4(64, search=False),
    "int4_g256_sym": qops.marlin_int4(256, symmetric=True, search=False),
    "int8": qops.marlin_int8(search=False),
    "fp8_block": qops.marlin_fp8(per="block"),
    "nvfp4": qops.marlin_nvfp4(search=False),
    "mxfp4": qops.marlin_mxfp4(search=False),
    "qqq": qops.qqq_w4a8(search=False),
}
VIEWS = {
    "narrowed": lambda buffer: buffer.view(8, 576)[:, :512],
    "transposed": lambda buffer: buffer[:4096].view(512, 8).T,
    "expanded": lambda buffer: buffer[:512].expand(8, 512),
    "odd offset": lambda buffer: buffer[1:4097].view(8, 512),
}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def quantized(k, n, config, device="cpu", dtype=BF16):
    layer = nn.Linear(k, n, device=device, dtype=dtype)
    assert not qops.quantize_(layer, config).skipped
    assert layer.weight.shape == layer.weight.dequantize().shape == (n, k)
    return layer


def assert_right(layer, x):
    plain, y = to_plain(layer.weight), layer(x)
    assert y.shape[-1] == layer.out_features
    for start in range(0, layer.out_features, 8192):  # the reference takes some 40 bytes a weight
        rows = slice(start, start + 8192)
        part, w, bias = y[..., rows].contiguous(), plain.channels(rows), layer.bias[rows]
        if plain.scheme.activations:
            assert_linear_a8(part, *round_tokens(x, torch.int8), w, x.dtype, bias)
        else:
            assert_linear(part, x, w, bias)


@pytest.mark.parametrize("n", [1, 192, 50257])
@pytest.mark.parametrize("k", [576, 7392, 10944])
def test_widths_that_fill_no_tile(k, n, device):
    """Elsewhere, a width that fills no tile will not load.

    https://github.com/vllm-project/vllm/issues/9913
    """
    if device == "cpu" and n * k > 2**25:
        pytest.skip("too large for a CPU")
    for config in CONFIGS.values() if n < 50257 else [CONFIGS["int4"]]:
        assert_right(quantized(k, n, config, device), torch.randn(3, k, device=device, dtype=BF16))


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
@pytest.mark.parametrize("name", CONFIGS)
def test_whatever_quantizes_also_runs(name, dtype, device):
    """Elsewhere, a model quantizes, and then no kernel serves it.

    https://github.com/vllm-project/llm-compressor/issues/1489
    """
    layer = quantized(8256, 72, CONFIGS[name], device, dtype)
    for m in (1, 17, 130):
        assert_right(layer, torch.randn(m, 8256, device=device, dtype=dtype))


@pytest.mark.parametrize(
    ("name", "compiler"), [*((name, None) for name in CONFIGS), ("int4", "inductor"), ("qqq", "aot_eager")]
)
def test_strided_input_gives_the_bits_of_its_copy(name, compiler, device):
    """Elsewhere, strided input is refused or misread: https://github.com/vllm-project/vllm/issues/14658"""
    torch.compiler.reset()
    layer, buffer = quantized(512, 64, CONFIGS[name], device), torch.randn(8 * 576, device=device, dtype=BF16)
    run = torch.compile(layer, fullgraph=True, backend=compiler) if compiler else layer
    for view in VIEWS.values():
        x = view(buffer)
        assert torch.equal(run(x), layer(x.clone(memory_format=torch.contiguous_format)))
    assert_right(layer, x)


@pytest.mark.parametrize("kind", ["int4_act_order", "int8_offsets", "nvfp4", "qqq_g64"])
def test_a_reload_moves_no_tensor(kind, device):
    """Elsewhere, a graph hangs after new weights are loaded.

    https://github.com/vllm-project/vllm/issues/48438
    """

    def layer_of():
        layer = nn.Linear(256, 72, device=device, dtype=BF16)
        layer.weight = nn.Parameter(from_plain(random_plain(kind, 72, 256, BF16, device), BF16), False)
        return layer

    layer, new, x = layer_of(), layer_of(), torch.randn(3, 256, device=device, dtype=BF16)
    before, old = addresses(layer.weight), layer(x)
    layer.load_state_dict(new.state_dict())
    assert addresses(layer.weight) == before
    assert torch.equal(layer(x), new(x)) and not torch.equal(layer(x), old)


@pytest.mark.parametrize("bits", [4, 8])
def test_gptq_v1_and_v2_dequantize_alike(bits):
    """Elsewhere, GPTQ v1 and v2 are mixed up: https://github.com/vllm-project/vllm/issues/26092"""
    for v2 in (False, True):
        torch.manual_seed(0)
        tensors, expected = writer.gptq(512, 512, bits, 32, sym=False, desc_act=True, v2=v2)
        w = qops.MarlinQTensor.from_gptq(**tensors, v2=v2, dtype=torch.float32)
        assert (w.zeros.min(), w.zeros.max()) == (0, 2**bits - 1)
        assert torch.equal(w.dequantize(), expected)


def test_a_saved_model_loads_and_saves_in_a_new_process(tmp_path):
    """Elsewhere, `save_pretrained` fails: https://github.com/huggingface/transformers/issues/32364"""
    model, ids = writer.tiny(tie_word_embeddings=True), torch.arange(9)[None]
    qops.quantize_(model, qops.marlin_int4())
    model.save_pretrained(tmp_path / "first")
    script = """if True:
        import os, sys, torch, qops
        os.chdir(sys.argv[1])
        model = qops.from_pretrained("first")
        torch.save(model(torch.arange(9)[None]).logits.detach(), "logits")
        model.save_pretrained("second")
    """
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert torch.equal(torch.load(tmp_path / "logits"), model(ids).logits)
    assert torch.equal(qops.from_pretrained(tmp_path / "second")(ids).logits, model(ids).logits)


@pytest.mark.parametrize("width", [576, 3424, 3696, 18944])
def test_a_pool_with_mixed_ranks_at_any_width(width, device, tmp_path):
    """Elsewhere, high or mixed ranks are refused or wrong.

    https://github.com/vllm-project/vllm/issues/3934
    """
    model = nn.Sequential(nn.Linear(24, width), nn.Linear(width, 24)).to(device)
    qops.quantize_(model, qops.marlin_int4(search=False))
    merged = {str(rank): write(tmp_path / str(rank), model, rank=rank) for rank in (1, 5, 8, 32, 256)}
    names, x = ["256", None, "1", "32", "5", None, "8"], torch.randn(7, 2, 24, device=device)
    base, pool = model(x), AdapterPool(model, slots=5, max_rank=256)
    for name in merged:
        pool.load(name, tmp_path / name)
    with pool.use(names):
        y = model(x)
    assert_near(y, torch.stack([merged[name](x[i]) if name else base[i] for i, name in enumerate(names)]))
    assert torch.equal(y[1::4], base[1::4])


def test_a_routing_never_reaches_the_next_tenant(device, tmp_path):
    """Elsewhere, a request gets another tenant's adapter.

    https://github.com/vllm-project/vllm/issues/47724
    """
    model, ids = Block().to(device), torch.randint(50, (2, 3), device=device)
    merged = {name: write(tmp_path / name, model) for name in "abc"}
    pool, routing = AdapterPool(model, slots=2), ["a", "b"]
    for name in routing:
        pool.load(name, tmp_path / name)
    with pool.use(routing):
        with pytest.raises(ValueError, match="full"):
            pool.load("c", tmp_path / "c")
        with pytest.raises(ValueError, match="in use"):
            pool.unload("a")
        assert_near(model(ids), torch.stack([merged["a"](ids[0]), merged["b"](ids[1])]))
    pool.unload("a")
    pool.load("c", tmp_path / "c")
    with pytest.raises(ValueError, match="unknown adapter 'a'"), pool.use(routing):
        pass
