"""The user's text, from a plain or JSON Lines file, as windows of tokens."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

_DEFAULT_WINDOW = 2048
_MAX_CHARACTERS_A_TOKEN = 16  # on average; this bounds how much of a large file is read
_JSON_LINES = (".jsonl", ".ndjson")
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")

WindowOption = Annotated[
    int | None,
    typer.Option(
        min=2, help="Tokens in a sequence.", show_default=f"{_DEFAULT_WINDOW}, or the model's context"
    ),
]
FieldOption = Annotated[str, typer.Option(help="The key of the text in a JSON Lines file.")]


def tokenizer_of(model: str, required: bool = True) -> Any:
    """The model's own, or None. Without its files, transformers would make up an empty one."""
    from transformers import AutoTokenizer  # an extra

    from qops.checkpoints.files import Source

    if any(map(Source(model, {}).file, _TOKENIZER_FILES)):
        return AutoTokenizer.from_pretrained(model)
    if required:
        raise ValueError(f"{model} has no tokenizer to read the text with")
    return None


def window_for(architecture: Any, window: int | None) -> int:
    context = getattr(architecture.get_text_config(), "max_position_embeddings", None)
    if window and context and window > context:
        raise ValueError(f"--window {window} is longer than the model's context of {context} tokens")
    return window or min(_DEFAULT_WINDOW, context or _DEFAULT_WINDOW)


def read_windows(path: Path, field: str, tokenizer: Any, window: int, tokens: int | None) -> list[Tensor]:
    """The file's first `tokens` tokens as [1, window] tensors, of which the last may be shorter."""
    lines, characters = [], 0
    for line in _lines(path, field, tokenizer):
        lines.append(line)
        characters += len(line)
        if tokens and characters > _MAX_CHARACTERS_A_TOKEN * tokens:
            break
    ids = tokenizer("\n".join(lines), add_special_tokens=False, verbose=False).input_ids[:tokens]
    # A model whose tokenizer opens each text with a special token does badly without it.
    opening = [first for first in tokenizer("a").input_ids[:1] if first == tokenizer.bos_token_id]
    step = window - len(opening)
    windows = [opening + ids[start : start + step] for start in range(0, len(ids), step)]
    if not (usable := [torch.tensor([each]) for each in windows if len(each) > 1]):
        raise ValueError(f"{path} holds {'only one token' if ids else 'no text'}")
    return usable


def _lines(path: Path, field: str, tokenizer: Any) -> Iterator[str]:
    """The lines of text that are not blank, without their ends."""
    if path.suffix.lower() == ".json":  # as plain text, its braces and escapes would count
        raise ValueError(f"{path} looks like JSON: give it a record to a line, and the suffix .jsonl")
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if "\0" in line:
                    raise UnicodeError(f"line {number} holds a NUL")
                if path.suffix.lower() in _JSON_LINES and line.strip():
                    line = _text_of(line, field, tokenizer, f"{path}, line {number}")
                yield from filter(str.strip, line.splitlines())
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text, so save it as that: {error}") from None


def _text_of(line: str, field: str, tokenizer: Any, where: str) -> str:
    try:
        record = json.loads(line)
    except ValueError as error:
        raise ValueError(f"{where} is not JSON: {error.args[0].partition(':')[0]}") from None
    if isinstance(record, dict) and field not in record:
        raise ValueError(f"{where} has no {field!r}: choose one of {list(record)} with --field")
    text = record[field] if isinstance(record, dict) else record
    if isinstance(text, list) and text and all(isinstance(turn, dict) and "role" in turn for turn in text):
        return tokenizer.apply_chat_template(text, tokenize=False)
    if not isinstance(text, str):
        raise ValueError(f"{where} holds {text!r:.40}, expected a string or a list of chat messages")
    return text
