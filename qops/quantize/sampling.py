"""Calibration text that a language model writes itself, so that it takes no tokenizer and no data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from qops.quantize.layers import Layer, Stack

SELF = "self"
_TOKENS_PER_INPUT = 5  # of the widest layer, whose Hessian is the hardest to estimate
_MIN_TOKENS, _MAX_TOKENS = 1 << 12, 1 << 17
_MAX_LENGTH = 256
# Of sequences written at once. The most bounds the cache of keys and values.
_MIN_ROWS, _MAX_ROWS = 32, 64
_BATCH_TOKENS = 2048
_RUN = 6  # no run of this many tokens comes twice in a sequence
_BAN = 1e4  # off a logit. It is finite, since a tiny vocabulary may leave no other choice
_CACHES = ("cache", "past_key_values", "cache_params")  # its name, by version of transformers and by model


def can_write(model: Any) -> bool:
    """Whether this is a causal language model of transformers, or wraps one."""
    generates = hasattr(model, "can_generate") and model.can_generate()
    return generates and not model.config.is_encoder_decoder and model.main_input_name == "input_ids"


def check_can_write(model: nn.Module) -> None:
    if not can_write(model):
        raise ValueError(
            f'calibration="{SELF}" needs a causal language model of transformers, and a '
            f"{type(model).__name__} cannot write text from nothing: give it calibration data"
        )


def text_shape(model: Any, layers: Sequence[Layer]) -> tuple[int, int]:
    """The number of sequences to write, and their length."""
    config = model.config.get_text_config()

    def tokens_for(layer: Layer) -> int:
        if not isinstance(layer, Stack):
            return _TOKENS_PER_INPUT * layer.weight.shape[0 if layer.transposed else 1]
        # Each expert sees only its share of the tokens.
        form, chosen = layer.experts.form, getattr(config, "num_experts_per_tok", None) or 1
        return _TOKENS_PER_INPUT * max(form.hidden, form.width) * form.count // chosen

    tokens = min(max([_MIN_TOKENS, *map(tokens_for, layers)]), _MAX_TOKENS)
    context = getattr(config, "max_position_embeddings", None) or _MAX_LENGTH
    length = min(tokens // _MIN_ROWS, _MAX_LENGTH, context)
    return -(-tokens // length), length


def write_text(model: Any, shape: tuple[int, int], device: torch.device | None) -> list[Tensor]:
    """Batches of token ids, on the CPU. The model's `generation_config` has no say: it narrows the text."""
    (rows, length), device = shape, device or model.device
    generator = torch.Generator(device).manual_seed(0)
    parts = torch.empty(shape, dtype=torch.int64, device=device).chunk(-(-rows // _MAX_ROWS))
    with tqdm(desc="Writing text", total=rows * length, unit="token", delay=2, leave=False) as progress:
        for ids in parts:
            _write(model, ids, generator, progress)
    return list(torch.cat(parts).cpu().split(_BATCH_TOKENS // length))


def _write(model: Any, ids: Tensor, generator: torch.Generator, progress: tqdm) -> None:
    """Fills `ids`. A sequence goes on past an end-of-text token, into the next document or turn."""
    opened = _open(model, ids, generator)
    progress.update(len(ids))
    cache: dict[str, Any] = {}
    for place in range(1, ids.shape[1]):
        output = model(input_ids=ids[:, place - 1 if cache else 0 : place], use_cache=True, **cache)
        cache = {name: value for name, value in output.items() if name in _CACHES}
        logits = output["logits"][:, -1].to(ids.device, torch.float32)
        if not logits.amax(1).isfinite().all():
            raise ValueError("the model's logits are not finite: if its dtype is float16, try a wider one")
        chances = _without_loops(logits, ids[:, :place]).softmax(1)
        drawn = torch.multinomial(chances, 1, generator=generator)[:, 0]
        ids[:, place] = drawn.where(opened <= place, ids[:, place])
        progress.update(len(ids))


def _open(model: Any, ids: Tensor, generator: torch.Generator) -> Tensor:
    """Gives each row its first tokens, and returns how many.

    After its opening token alone, a chat model says much the same each time. So most rows begin with a random
    word, and half of all with no opening token, since some tokenizers add none.
    """
    config, kinds = model.config.get_text_config(), torch.arange(len(ids), device=ids.device) % 4
    ids.random_(max(config.vocab_size // 4, 1), generator=generator)  # vocabularies list common words first
    opening = getattr(config, "bos_token_id", None)
    if opening is None or not 0 <= opening < config.vocab_size:
        return torch.ones_like(kinds)
    ids[kinds < 2, 0] = opening
    return 1 + (kinds == 1)


def _without_loops(logits: Tensor, ids: Tensor) -> Tensor:
    if ids.shape[1] < _RUN:
        return logits
    runs = ids.unfold(1, _RUN, 1)
    would_repeat = (runs[..., :-1] == ids[:, None, 1 - _RUN :]).all(-1)
    return logits - torch.zeros_like(logits).scatter_reduce_(1, runs[..., -1], would_repeat * _BAN, "amax")
