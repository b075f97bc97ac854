import copy
import importlib.util
import subprocess
import sys

import pytest
import torch
from torch import nn

import qops

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torchao"), reason="needs torchao")
CONFIGS = ["marlin_int4", "marlin_int8", "marlin_fp8", "marlin_nvfp4", "marlin_mxfp4", "qqq_w4a8", "w4a8_fp8"]


@pytest.fixture
def ao():
    return importlib.import_module("torchao.quantization")


def model():
    return nn.Sequential(nn.Linear(200, 70), nn.LayerNorm(70), nn.Linear(70, 9))


@pytest.mark.parametrize("name", CONFIGS)
def test_its_quantize_gives_the_weights_that_ours_does(name, ao):
    theirs, config = model(), getattr(qops, name)()
    ours = copy.deepcopy(theirs)
    ao.quantize_(theirs, config)
    qops.quantize_(ours, config)
    for i in 0, 2:
        assert theirs[i].weight.scheme == ours[i].weight.scheme
        assert torch.equal(theirs[i].weight, ours[i].weight)


def test_its_filter_and_its_names_choose_the_layers(ao):
    m = model()
    ao.quantize_(m, qops.marlin_int4(), lambda _, name: name == "2")
    assert type(m[0].weight) is nn.Parameter
    ao.quantize_(m, ao.FqnToConfig({"0.weight": qops.marlin_int8(), "2": qops.marlin_fp8()}), None)
    assert [m[i].weight.scheme.weight_type for i in (0, 2)] == ["int8", "int4"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("1", "LayerNorm.weight stays in float"), ("0.bias", "Linear.bias stays"), ("3", "float: an embedding")],
)
def test_what_cannot_be_quantized_is_a_warning(name, message, ao):
    m = model().append(nn.Embedding(8, 64))
    with pytest.warns(UserWarning, match=message):
        ao.quantize_(m, ao.FqnToConfig({name: qops.marlin_int4()}), None)
    assert all(type(p) is nn.Parameter for p in m.parameters())


@pytest.mark.parametrize(
    "imports",
    ["import torchao, qops", "import qops; assert not late & set(sys.modules); import torchao"],
    ids=["torchao first", "qops first"],
)
def test_either_order_of_imports(imports):
    program = f"""
import sys, torch
late = {{"torchao", "torch.distributed.tensor"}}
{imports}
layer = torch.nn.Linear(64, 8)
torchao.quantization.quantize_(layer, qops.marlin_int4())
assert isinstance(layer.weight, qops.MarlinQTensor)
assert "qops.integrations.dtensor" in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_transformers_model_can_then_be_saved(ao, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 96}
    m = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=50, tie_word_embeddings=True, **sizes)
    )
    ao.quantize_(m, qops.marlin_int4())
    assert not qops.quantize_(m, {}).quantized
    m.save_pretrained(tmp_path)
    ids = torch.randint(50, (1, 5))
    assert torch.equal(qops.from_pretrained(tmp_path)(ids).logits, m(ids).logits)
