import random
from typing import NamedTuple

import pytest
import torch

from qops.cli import main

WORDS = ["<unk>", "user:", "bot:", *(f"w{i}" for i in range(125))]
CONTEXT = 32


class Finished(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs the command line in this process."""
    monkeypatch.delenv("QOPS_DEBUG", raising=False)

    def run(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main([str(arg) for arg in args])
        return Finished(exit.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def refused(run):
    """Runs a command that must fail with one line, and gives that line."""

    def refused(*args):
        code, out, err = run(*args)
        assert (code, out, err.count("\n")) == (1, "", 1), err
        assert err.startswith("qops: error: ")
        return err

    return refused


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A random one-block Llama that never ends an answer, with a word for each token."""
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=1,
        num_attention_heads=4,
        max_position_embeddings=CONTEXT,
        initializer_range=0.2,
        eos_token_id=None,
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "user: {{ messages[0].content }}{% if add_generation_prompt %} bot:{% endif %}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(
        folder
    )
    return folder


@pytest.fixture
def prose(tmp_path):
    path = tmp_path / "prose.txt"
    path.write_text(" ".join(random.Random(0).choices(WORDS, k=700)))
    return path


@pytest.fixture
def quantize(run):
    def quantize(*args):
        code, out, err = run("quantize", *args, "--device", "cpu")
        assert code == 0, err
        return out, err

    return quantize
