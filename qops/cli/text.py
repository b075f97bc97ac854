"""The user's text, from a plain or JSON Lines file, as windows of tokens."""

from __future__ import annotations

import functools
import itertools
import json
import operator
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, TextIO

import torch
import typer
from torch import Tensor

from qops.limits import MAX_RECORD_CHARACTERS

_DEFAULT_WINDOW = 2048
_PIECE = 1 << 15  # characters at a time: a tokenizer takes hundreds of bytes for each
_OVERLAP = 1 << 10  # further than any character bears on a token
_JSON_LINES = (".jsonl", ".ndjson")
_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
)

WindowOption = Annotated[
    int | None,
    typer.Option(
        min=2, help="Tokens in a sequence.", show_default=f"{_DEFAULT_WINDOW}, or the model's context"
    ),
]
FieldOption = Annotated[str, typer.Option(help="The key of the text in a JSON Lines file.")]


def tokenizer_of(model: str) -> Any:
    """The model's own. Without its files, transformers would make up an empty one."""
    from transformers import AutoTokenizer  # an extra

    from qops.checkpoints.files import Source

    if not (found := list(filter(Source(model, {}).file, _TOKENIZER_FILES))):
        raise ValueError(f"{model} has no tokenizer to read the text with")
    try:
        tokenizer = AutoTokenizer.from_pretrained(model)
    except Exception as error:  # the tokenizers package raises this very class
        raise ValueError(f"{model} has no tokenizer that loads from {', '.join(found)}: {error}") from error
    if set(tokenizer.get_vocab()) <= {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens}:
        raise ValueError(f"{model} has no tokenizer: it has {found[0]}, but no vocabulary")
    return tokenizer


def window_for(architecture: Any, window: int | None) -> int:
    context = getattr(architecture.get_text_config(), "max_position_embeddings", None)
    if window and context and window > context:
        raise ValueError(f"--window {window} is longer than the model's context of {context} tokens")
    return window or min(_DEFAULT_WINDOW, context or _DEFAULT_WINDOW)


def read_windows(path: Path, field: str, tokenizer: Any, window: int, tokens: int | None) -> list[Tensor]:
    """The file's first `tokens` tokens as [1, window] tensors, of which the last may be shorter."""
    ids = _tokenize(_pieces(_texts(path, field, tokenizer)), tokenizer, tokens)
    # A model whose tokenizer opens each text with a special token does badly without it, or with two.
    opening = [first for first in tokenizer("a").input_ids[:1] if first == tokenizer.bos_token_id]
    step = window - len(opening)
    cuts = (ids[start : start + step] for start in range(0, len(ids), step))
    windows = (cut if cut[:1] == opening else opening + cut for cut in cuts)
    if not (usable := [torch.tensor([each]) for each in windows if len(each) > 1]):
        raise ValueError(f"{path} holds {'only one token' if ids else 'no text'}")
    return usable


def check_characters(text: str, where: str) -> None:
    """Python's strings can hold what is no Unicode, and a tokenizer's error would not say so."""
    if half := re.search("[\ud800-\udfff]", text):
        raise ValueError(f"{where} holds {half[0]!a}, a lone surrogate: half of a character, or a stray byte")


def _tokenize(pieces: Iterable[str], tokenizer: Any, most: int | None) -> list[int]:
    """The first tokens of the whole text, though the cuts between pieces fall anywhere.

    Each piece is read with the end of the one before. That end is also read alone, and where the two readings
    part, the earlier piece's tokens give way.
    """
    ids: list[int] = []
    end = ""
    for piece in pieces:
        alone, joined = (
            tokenizer(text, add_special_tokens=False, verbose=False).input_ids for text in (end, end + piece)
        )
        settled = sum(itertools.takewhile(bool, map(operator.eq, alone, joined)))
        ids[max(len(ids) - len(alone) + settled, 0) :] = joined[settled:]
        end = (end + piece)[-_OVERLAP:]
        if most and len(ids) > most + _OVERLAP:
            break
    return ids[:most]


def _pieces(texts: Iterable[str]) -> Iterator[str]:
    held = ""
    for text in texts:
        for start in range(0, len(text), _PIECE):
            held += text[start : start + _PIECE]
            if len(held) >= _PIECE:
                yield held
                held = ""
    yield held


def _texts(path: Path, field: str, tokenizer: Any) -> Iterator[str]:
    if path.suffix.lower() == ".json":  # as plain text, its braces and escapes would count
        raise ValueError(f"{path} looks like JSON: give it a record to a line, and the suffix .jsonl")
    try:
        with path.open(encoding="utf-8-sig") as file:
            is_plain = path.suffix.lower() not in _JSON_LINES
            yield from _plain(file) if is_plain else _records(file, field, tokenizer)
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text, so save it as that: {error}") from None


def _plain(file: TextIO) -> Iterator[str]:
    """All but the blank space at the two ends, which editors differ over."""
    held, line = "", 1
    for text in iter(functools.partial(file.read, _PIECE), ""):
        _check_no_nul(text, line)
        line += text.count("\n")
        yield held[:-_OVERLAP]
        held = held[-_OVERLAP:] + text if held else re.sub(r"\A\s*\n", "", text)
    yield held.rstrip()


def _records(file: TextIO, field: str, tokenizer: Any) -> Iterator[str]:
    separator = ""
    for number, line in enumerate(iter(functools.partial(file.readline, MAX_RECORD_CHARACTERS + 1), ""), 1):
        _check_no_nul(line, number)
        where = f"{file.name}, line {number}"
        if len(line) > MAX_RECORD_CHARACTERS:
            raise ValueError(f"{where} is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters")
        if not line.isspace() and (text := _text_of(line, field, tokenizer, where)):
            check_characters(text, where)
            yield from (separator, text)
            separator = "" if text.endswith("\n") else "\n"


def _check_no_nul(text: str, first_line: int) -> None:
    """UTF-16 without a byte-order mark passes for UTF-8, but for those."""
    if (place := text.find("\0")) >= 0:
        line = first_line + text.count("\n", 0, place)
        raise UnicodeError(f"line {line} holds a NUL")


def _text_of(line: str, field: str, tokenizer: Any, where: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not JSON: {error.args[0].partition(':')[0]}") from None
    if isinstance(record, dict) and field not in record:
        raise ValueError(f"{where} has no {field!r}: choose one of {list(record)} with --field")
    text = record[field] if isinstance(record, dict) else record
    if isinstance(text, list) and text and all(isinstance(turn, dict) and "role" in turn for turn in text):
        try:
            return tokenizer.apply_chat_template(text, tokenize=False)
        except Exception as error:  # a template is a program, and raises what it likes
            raise ValueError(f"{where}: the chat template fails on these messages: {error}") from error
    if not isinstance(text, str):
        raise ValueError(f"{where} holds {text!r:.40}, expected a string or a list of chat messages")
    return text
