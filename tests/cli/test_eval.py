import re

import pytest
import torch

import qops
from tests.cli.conftest import WORDS

transformers = pytest.importorskip("transformers")


@torch.no_grad()
def test_it_matches_the_definitions(run, folder, tmp_path):
    ids = torch.randint(len(WORDS), (50,))
    (tmp_path / "text").write_text(" ".join(WORDS[i] for i in ids))
    model = qops.from_pretrained(folder, qops.marlin_int4(), dtype=torch.float32)
    model.save_pretrained(tmp_path / "small")
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path / "small")
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    windows = ids[None, :45].split(20, dim=1)
    q, p = (
        torch.cat([m(w).logits[0, :-1] for w in windows]).double().softmax(-1) for m in (model, reference)
    )
    targets = torch.cat([w[0, 1:] for w in windows])[:, None]
    ours, theirs = (each.gather(1, targets).log().mean().neg().exp().item() for each in (q, p))
    kl = (p * (p / q).log()).sum(1).mean().item()

    options = "--text", tmp_path / "text", "--tokens", 45, "--window", 20, "--device", "cpu"
    code, out, err = run("eval", tmp_path / "small", "--reference", folder, *options)
    assert code == 0, err
    figures = [float(figure) for figure in re.findall(r": +([\d.]+)", out)]
    assert figures == pytest.approx([42, ours, theirs, ours / theirs, kl], rel=1e-3)
    assert run("eval", folder, *options).out.splitlines()[1:] == [f"Perplexity:  {figures[2]:.2f}"]


def test_bad_input_is_refused_in_one_line(refused, folder, tmp_path):
    (text := tmp_path / "text").write_text("\n \n")
    assert "holds no text" in refused("eval", folder, "--text", text)
    assert "context of 32 tokens" in refused("eval", folder, "--text", text, "--window", 33)
    transformers.LlamaConfig(vocab_size=7).save_pretrained(tmp_path)
    assert "has no tokenizer" in refused("eval", tmp_path, "--text", text)
    assert "vocabulary of 128 tokens" in refused("eval", folder, "--text", text, "--reference", tmp_path)
