import contextlib

import pytest
import torch
from torch import nn

from qops import from_pretrained, marlin_int4, qqq_w4a8, quantize_, w4a8_fp8
from qops.lora import AdapterPool
from tests.lora.adapters import write
from tests.quantize.test_calibration import Block, K, Tower, quantized
from tests.quantize.test_model import language_model

OUTLIERS = [3, 40]


@torch.no_grad()
def add_outliers(source, *takers):
    """Makes two inputs large and their weights small, which keeps the function."""
    for parameter in source.parameters():
        parameter[OUTLIERS] *= 64
    for layer in takers:
        (layer.weight.T if isinstance(layer, nn.Linear) else layer.weight)[OUTLIERS] /= 64


@torch.no_grad()
def error(model, config, data, test, output=lambda y: y):
    return (output(quantized(model, config, data)(test)) - output(model(test))).float().norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("source", ["norm", "up"])
@pytest.mark.parametrize("blocks", [1, 2])
def test_outliers_go_into_the_norm_or_the_layer_before(source, dtype, blocks):
    model, x = Tower(blocks=blocks), torch.randn(768, K, dtype=dtype)
    clean = error(model.to(dtype), qqq_w4a8(32), [x[:512]], x[512:])
    for block in model.blocks:
        add_outliers(*((block.norm, block.gate, block.up) if source == "norm" else (block.up, block.down)))
    smooth, rough = (error(model, qqq_w4a8(32, smooth=on), [x[:512]], x[512:]) for on in (True, False))
    assert smooth < 1.1 * clean < rough


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_language_model_is_smoothed(family):
    model, ids = language_model(family), torch.randint(100, (12, 48))
    clean = error(model, qqq_w4a8(32), [ids[:8]], ids[8:], lambda y: y.logits)
    for b in model.base_model.layers if family == "llama" else ():
        add_outliers(b.input_layernorm, b.self_attn.q_proj, b.self_attn.k_proj, b.self_attn.v_proj)
    for b in model.base_model.h if family == "gpt2" else ():
        add_outliers(b.ln_2, b.mlp.c_fc)
    smooth, rough = (
        error(model, qqq_w4a8(32, smooth=on), [ids[:8]], ids[8:], lambda y: y.logits) for on in (True, False)
    )
    assert smooth < 1.1 * clean < rough


def test_the_report_names_the_smoothed_layers():
    model = Block()
    add_outliers(model.norm, model.gate, model.up)
    report = quantize_(model, w4a8_fp8(32), calibration=[torch.randn(512, K)])
    assert report.quantized["gate"] == "int4, groups of 32, fp8 activations, smoothed, calibrated"


@pytest.mark.filterwarnings("error:the model was smoothed")
@pytest.mark.parametrize("smooth", [True, False])
def test_a_pool_warns_of_a_smoothed_model_before_and_after_it_is_saved(smooth, tmp_path):
    model = language_model("llama")
    block = model.base_model.layers[0]
    add_outliers(block.post_attention_layernorm, block.mlp.gate_proj, block.mlp.up_proj)
    write(tmp_path / "sql", model, ["model.layers.0.mlp.up_proj"])
    quantize_(model, qqq_w4a8(32, smooth=smooth), calibration=[torch.randint(100, (8, 48))])
    model.save_pretrained(tmp_path / "model")
    for base in model, from_pretrained(tmp_path / "model"):
        pool = AdapterPool(base)
        with pytest.warns(match="smoothed, so 'sql' fits only") if smooth else contextlib.nullcontext():
            pool.load("sql", tmp_path / "sql")
        assert pool.names == ["sql"]


class PostNorm(Block):
    def forward(self, x):
        h = self.norm(x)
        return h + self.down(self.gate(h) * self.up(h))


class OffsetNorm(nn.LayerNorm):
    def forward(self, x):
        return nn.functional.layer_norm(x, (K,)) * (1 + self.weight)


@pytest.mark.parametrize(
    "case", ["feeds the residual", "is not linear", "is shared", "feeds a float layer", "W4A16"]
)
def test_a_norm_is_left_alone_if_it(case):
    model, config = Tower(blocks=2), marlin_int4() if case == "W4A16" else qqq_w4a8(32)
    if case == "feeds the residual":
        model.blocks[0] = PostNorm()
    block = model.blocks[0]
    if case == "is not linear":
        block.norm = OffsetNorm(K)
    if case == "is shared":
        model.blocks[1].norm = block.norm
    add_outliers(block.norm, block.gate, block.up)
    configs = {"gate": None, "*": config} if case == "feeds a float layer" else config
    assert torch.equal(
        quantized(model, configs, [torch.randn(512, K)]).blocks[0].norm.weight, block.norm.weight
    )
