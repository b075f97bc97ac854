"""Calibration data, in a form that the model can be called with again and again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from qops import limits


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    padding: Tensor | None  # [sequences, tokens]: true where the attention mask is 0. None if it never is
    device: torch.device | None  # on which the model runs. None for that of its first parameter

    def feed(self, model: nn.Module) -> Any:
        """Calls the model on a copy, which it is free to change."""
        device = self.device or next(model.parameters()).device
        args, kwargs = tree_map_only(Tensor, lambda t: t.to(device, copy=True), (self.args, self.kwargs))
        return model(*args, **kwargs)

    def tokens(self, x: Tensor) -> Tensor:
        """A layer's input as [M, K], with zeros in place of padding."""
        rows, padding = x.reshape(-1, x.shape[-1]), self.padding
        if padding is None or x.shape[:-1] not in (padding.shape, (padding.numel(),)):
            return rows
        return rows.masked_fill(padding.to(x.device).reshape(-1, 1), 0)


def read_batches(calibration: Iterable[Any], device: torch.device | None = None) -> list[Batch]:
    """Reads the iterable once. A lone tensor or dict is one batch."""
    if isinstance(calibration, Tensor | Mapping):
        calibration = [calibration]
    if isinstance(calibration, Iterable) and not _has_length(calibration):
        calibration = _bounded(calibration)
    if not isinstance(calibration, Iterable):
        raise TypeError(f"calibration must be an iterable of model inputs, got {type(calibration).__name__}")
    batches = [batch for index, item in enumerate(calibration) if (batch := _batch(item, index, device))]
    if not batches:
        raise ValueError("the calibration data is empty: it has no batch with a token in it")
    return batches


def _batch(item: Any, index: int, device: torch.device | None) -> Batch | None:
    args = () if isinstance(item, Mapping) else tuple(item) if isinstance(item, tuple | list) else (item,)
    # A generator may fill the same buffer again.
    args, kwargs = tree_map_only(
        Tensor, lambda t: t.detach().clone(), (args, dict(item) if isinstance(item, Mapping) else {})
    )
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if not tensors:
        raise TypeError(
            f"calibration batch {index} is a {type(item).__name__} with no tensor in it: expected a tensor, "
            "a tuple of arguments or a dict of keywords, such as tokenizer(text, return_tensors='pt')"
        )
    mask = kwargs.get("attention_mask")
    padding = torch.eq(mask, 0) if isinstance(mask, Tensor) and mask.ndim == 2 else None
    if not any(t.numel() for t in tensors) or (padding is not None and padding.all()):
        return None
    return Batch(args, kwargs, padding if padding is not None and padding.any() else None, device)


def _has_length(items: Any) -> bool:
    """A DataLoader over a stream has a `__len__` that raises."""
    with contextlib.suppress(TypeError):
        return len(items) >= 0
    return False


def _bounded(items: Iterable[Any]) -> Iterator[Any]:
    """All batches are kept, so a stream without an end would take all memory."""
    size = 0
    for count, item in enumerate(items, 1):
        leaves = tree_leaves(dict(item) if isinstance(item, Mapping) else item)
        size += sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))
        if count > limits.MAX_STREAM_BATCHES or size > limits.MAX_STREAM_BYTES:
            raise ValueError(
                f"the calibration data has not ended after {count:,} batches and {size:,} bytes; the limits "
                f"are {limits.MAX_STREAM_BATCHES:,} and {limits.MAX_STREAM_BYTES:,}. Pass a list, or cut it "
                "with itertools.islice"
            )
        yield item
