"""The state of a recurrent layer, such as Qwen3-Next's linear attention, at fixed addresses for a step."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import Cache
from transformers.cache_utils import LinearAttentionLayer


class Recurrent:
    """transformers' own layer of the cache, which updates its tensors in place once it has seen a token."""

    def __init__(self, like: LinearAttentionLayer) -> None:
        self.layer = LinearAttentionLayer(like.number_of_states)
        self.alone = Cache(layers=[self.layer])  # for a block that is told that it is the first

    def settle(self) -> None:
        """After that token. transformers has marked the tensors as static, which would fix the rows too."""
        vars(self.layer).update(tree_map_only(Tensor, Tensor.clone, vars(self.layer)))
        for t in _tensors(self.layer):
            if t.ndim:
                torch._dynamo.maybe_mark_dynamic(t, 0)

    def marks(self) -> list[Any]:
        """What a step must not change, since a replay could not."""
        return [
            each.data_ptr() if isinstance(each, Tensor) else each for each in tree_leaves(vars(self.layer))
        ]

    def fill(self, source: LinearAttentionLayer, rows: int) -> None:
        for t in _tensors(self.layer):
            t.zero_()
        copy_rows(source, self.layer, rows)

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in _tensors(self.layer))


def copy_rows(source: LinearAttentionLayer, target: LinearAttentionLayer, rows: int) -> None:
    for given, t in zip(_tensors(source), _tensors(target), strict=True):
        t[:rows].copy_(given[:rows]) if t.ndim else t.copy_(given)


def _tensors(layer: LinearAttentionLayer) -> list[Tensor]:
    return [each for each in tree_leaves(vars(layer)) if isinstance(each, Tensor)]
