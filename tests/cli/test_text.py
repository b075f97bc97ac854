import json
import random
from types import SimpleNamespace

import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from qops.cli import text
from qops.cli.text import read_windows


class Letters:
    """A tokenizer with a token for each character, so that no stray one goes unseen."""

    def __init__(self, opening=""):
        self.opening, self.bos_token_id, self.lengths = opening, ord("^"), []

    def __call__(self, text, add_special_tokens=True, verbose=True):
        self.lengths.append(len(text))
        return SimpleNamespace(input_ids=list(map(ord, self.opening * add_special_tokens + text)))

    def apply_chat_template(self, turns, tokenize):
        return self.opening + "\n".join(turn["content"] for turn in turns)


@pytest.fixture
def read(tmp_path):
    def read(name, content, window=100, tokens=None, opening=""):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        windows = read_windows(tmp_path / name, "text", Letters(opening), window, tokens)
        return ["".join(map(chr, each[0])) for each in windows]

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "one\ntwö"),
        ("a.txt", "\ufeffone\r\ntwö\r\n"),
        ("a.txt", "one\rtwö\r"),
        ("a.txt", "\n \t\none\ntwö\n\n"),
        ("a.jsonl", '{"text": "one", "id": 1}\n{"text": "tw\\u00f6"}'),
        ("a.JSONL", '\ufeff"one"\r\n\r\n{"text": ""}\r\n"twö"\r\n'),
        ("a.ndjson", '{"text": "one\\n"}\n{"text": "twö"}\n'),
        ("a.jsonl", '{"text": [{"role": "user", "content": "one"}, {"role": "bot", "content": "twö"}]}'),
    ],
)
def test_files_as_people_save_them_read_alike(read, name, content):
    assert read(name, content) == ["one\ntwö"]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "chat.jsonl"])
def test_text_arrives_as_it_was_written(read, name):
    written = "  def f():\n\n\n \t\n\treturn\x0c1 \u2028 \x85 😀"
    record = [{"role": "user", "content": written}] if name == "chat.jsonl" else written
    assert read(name, written if name == "a.txt" else json.dumps(record, ensure_ascii=False)) == [written]


def test_a_template_that_opens_the_text_gets_no_second_opening(read):
    assert read("a.jsonl", '[{"role": "user", "content": "abcd"}]', 4, opening="^") == ["^ab", "^cd"]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_long_line_is_tokenized_only_as_far_as_needed(tmp_path, name):
    (tmp_path / name).write_text(json.dumps("word " * 600_000))
    letters = Letters()
    assert sum(each.numel() for each in read_windows(tmp_path / name, "text", letters, 512, 2048)) == 2048
    assert sum(letters.lengths) < 100_000


@pytest.mark.parametrize("splitter", [pre_tokenizers.ByteLevel(), pre_tokenizers.Metaspace(split=False)])
def test_pieces_give_the_tokens_of_the_whole(tmp_path, monkeypatch, splitter):
    words = ["the", "then", "other", " ", " ", "  ", "\n", "\n\n", "12", "3", "日本", "<|end|>"]
    whole = f"a{''.join(random.Random(0).choices(words, k=3000))}a"
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = splitter
    core.train_from_iterator([whole], trainers.BpeTrainer(vocab_size=120, special_tokens=["<|end|>"]))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    (tmp_path / "a").write_text(whole, "utf-8")
    monkeypatch.setattr(text, "_PIECE", 101), monkeypatch.setattr(text, "_OVERLAP", 60)
    for most in None, 700:
        (got,) = read_windows(tmp_path / "a", "text", tokenizer, 10**5, most)
        assert got[0].tolist() == tokenizer(whole).input_ids[:most]


def test_a_record_has_a_limit(read, monkeypatch):
    monkeypatch.setattr(text, "MAX_RECORD_CHARACTERS", 10)
    with pytest.raises(ValueError, match="line 2 is longer than the limit of 10"):
        read("a.jsonl", '"one"\n"far too long"')


def test_windows(read):
    assert read("a", "abcdefgh", window=3) == ["abc", "def", "gh"]
    assert read("a", "abcdefgh", window=3, tokens=7) == ["abc", "def"]  # one token predicts nothing
    assert read("a", "abcde", window=3, opening="^") == ["^ab", "^cd", "^e"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "a.txt holds no text"),
        ("a.txt", "x", "holds only one token"),
        ("a.txt", "twö".encode("cp1252"), "a.txt is not UTF-8"),
        ("a.txt", "one".encode("utf-16"), "a.txt is not UTF-8"),
        ("a.txt", "one".encode("utf-16-le"), "not UTF-8 .* line 1 holds a NUL"),
        ("a.jsonl", '"one"\n\n{"text": ', "line 3 is not JSON"),
        ("a.jsonl", '{"body": "one"}', r"line 1 has no 'text': choose one of \['body'\] with --field"),
        ("a.jsonl", '{"text": null}', "line 1 holds None, expected a string"),
        ("a.jsonl", '"one"\n"cut \\ud83d"', r"a.jsonl, line 2 holds '\\ud83d', a lone surrogate"),
        ("a.jsonl", '[{"role": "user", "content": "\\udc00"}]', "line 1 holds .* a lone surrogate"),
        ("a.jsonl", '"one"\n[{"role": "user"}]', "line 2: the chat template fails .* 'content'"),
        pytest.param("a.jsonl", "[" * 10**5, "line 1 is not JSON", id="nested"),
        ("a.json", '[{"text": "one"}]', "a.json looks like JSON"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(name, content)
