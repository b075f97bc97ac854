from types import SimpleNamespace

import pytest

from qops.cli.text import read_windows


class Letters:
    """A tokenizer with a token for each character, so that no stray one goes unseen."""

    def __init__(self, opening=""):
        self.opening, self.bos_token_id = opening, ord("^")

    def __call__(self, text, add_special_tokens=True, verbose=True):
        return SimpleNamespace(input_ids=list(map(ord, self.opening * add_special_tokens + text)))

    def apply_chat_template(self, turns, tokenize):
        return "".join(f"{turn['content']}\n" for turn in turns)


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
        ("a.txt", "\n\none\n \t\n\ntwö\n\n"),
        ("a.jsonl", '{"text": "one", "id": 1}\n{"text": "tw\\u00f6"}'),
        ("a.JSONL", '\ufeff"one"\r\n\r\n{"text": ""}\r\n"twö"\r\n'),
        ("a.ndjson", '{"text": "one\\r\\n\\r\\ntwö"}\n'),
        ("a.jsonl", '{"text": [{"role": "user", "content": "one"}, {"role": "bot", "content": "twö"}]}'),
    ],
)
def test_files_as_people_save_them_read_alike(read, name, content):
    assert read(name, content) == ["one\ntwö"]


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
        ("a.json", '[{"text": "one"}]', "a.json looks like JSON"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(name, content)
