import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qops
from qops import MarlinQTensor, marlin_int4, marlin_int8
from tests.quantize.test_model import language_model
from tests.support import writer

WITH_HEAD = {"lm_head": marlin_int8(), "*": marlin_int4()}


@pytest.mark.parametrize("config", [marlin_int8(), marlin_int4(32), qops.marlin_nvfp4(), qops.qqq_w4a8(32)])
@pytest.mark.parametrize("shape", [(0,), (1, 1), (3, 50)])
def test_a_lookup_gives_the_dequantized_rows(config, shape, device):
    w = MarlinQTensor.from_float(torch.randn(150, 72, device=device).bfloat16(), config)
    ids = torch.randperm(150, device=device)[: torch.Size(shape).numel()].view(shape)
    assert torch.equal(F.embedding(ids, w), w.dequantize()[ids])


@pytest.mark.parametrize("token", [-1, 100])
def test_a_lookup_out_of_range_is_refused(token):
    w = MarlinQTensor.from_float(torch.randn(100, 64), marlin_int8())
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        F.embedding(torch.tensor([token]), w)


@torch.no_grad()
def test_a_lookup_compiles_once_for_all_lengths(device):
    w = MarlinQTensor.from_float(torch.randn(150, 64, device=device), marlin_int8())
    embedding = nn.Embedding.from_pretrained(w)
    torch.compiler.reset()
    backend = "aot_eager" if device == "cpu" else "inductor"
    compiled = torch.compile(embedding, fullgraph=True, dynamic=True, backend=backend)
    for length in (5, 64, 70, 200):
        ids = torch.randint(150, (length,), device=device)
        with torch.compiler.set_stance("default" if length == 5 else "fail_on_recompile"):
            assert torch.equal(compiled(ids), w.dequantize()[ids])


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@torch.no_grad()
def test_a_tied_head_shares_its_quantized_weight(family):
    model = language_model(family, tie_word_embeddings=True)
    twin = copy.deepcopy(model)
    report = qops.quantize_(model, WITH_HEAD)
    model.tie_weights()
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert report.quantized["lm_head"].startswith("int8")
    for name in report.quantized:
        twin.get_submodule(name).weight.copy_(model.get_submodule(name).weight.dequantize())
    ids = torch.randint(100, (2, 9))
    torch.testing.assert_close(model(ids).logits, twin(ids).logits)


@pytest.mark.parametrize("tied", [False, True])
@torch.no_grad()
def test_loading_and_saving_keep_the_logits(tied, tmp_path):
    model = language_model("llama", tie_word_embeddings=tied)
    model.save_pretrained(tmp_path / "float")
    qops.quantize_(model, WITH_HEAD)
    loaded = qops.from_pretrained(tmp_path / "float", WITH_HEAD)
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied
    loaded.save_pretrained(tmp_path / "saved")
    ids = torch.randint(100, (2, 9))
    for other in (loaded, qops.from_pretrained(tmp_path / "saved")):
        assert other.lm_head.weight.scheme.weight_type == "int8"
        assert torch.equal(other(ids).logits, model(ids).logits)


def test_a_tie_holds_where_the_checkpoint_stores_both_weights(tmp_path):
    model = language_model("llama", tie_word_embeddings=True)
    model.config.save_pretrained(tmp_path)
    tensors = {key: t.clone() for key, t in model.state_dict().items()}
    pytest.importorskip("safetensors.torch").save_file(tensors, tmp_path / "model.safetensors")
    loaded = qops.from_pretrained(tmp_path, WITH_HEAD)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert isinstance(loaded.lm_head.weight, MarlinQTensor)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("tokens", "mean_resizing"), [(104, True), (104, False), (80, True)])
def test_resizing_works_or_changes_nothing(tied, tokens, mean_resizing):
    model, ids = writer.tiny(dtype=torch.float32, tie_word_embeddings=tied), torch.arange(9)[None]
    qops.quantize_(model, WITH_HEAD)
    model, before = copy.deepcopy(model), model(ids).logits
    if tied or (tokens > 96 and mean_resizing):
        with pytest.raises(NotImplementedError, match="resize the embeddings before quantizing"):
            model.resize_token_embeddings(tokens, mean_resizing=mean_resizing)
        tokens = 96
    else:
        with pytest.warns(UserWarning, match="left the head in float"):
            model.resize_token_embeddings(tokens, mean_resizing=mean_resizing)
    embedding, after = model.get_input_embeddings(), model(ids).logits
    assert {model.config.vocab_size, embedding.num_embeddings, len(embedding.weight), after.shape[-1]} == {
        tokens
    }
    torch.testing.assert_close(after[..., :80], before[..., :80])
