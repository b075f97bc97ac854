"""Layers whose rows are not the batch's sequences. A vision tower's are images, or the patches of all images.

Where the sequences agree on an adapter for such layers, every row gets it. Where they do not, the rows are
shared out evenly if that is known to be right, and refused otherwise.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from qops.lora.blocks import stack
from qops.lora.tables import ANY_BATCH, Mix

_MEDIA = re.compile(r"(^|[._])(vision|visual|image|video|audio|speech)([._]|$)")
_EXPERTS = re.compile(r"(^|\.)(?!shared)\w*experts\.")
_HEADS = ("lm_head", "score", "classifier")
_PLACEHOLDERS = [f"{kind}_token_{end}" for kind in ("image", "video", "audio") for end in ("id", "index")]


class Tower:
    """Layers whose rows never follow the sequences."""

    def check(self, mix: Mix, y: Tensor, layer: str) -> None:
        if not self.can_serve(mix, y.shape[0] if y.ndim > 1 else 1, y.ndim):
            raise ValueError(
                f"the pool cannot tell which sequence each row of {layer} belongs to, and the sequences' "
                "adapters differ in that part of the model. Give each that reaches it a batch of its own"
            )

    def can_serve(self, mix: Mix, rows: int, ndim: int) -> bool:
        return mix.tower_most >= ANY_BATCH


class _OneItemEach(Tower):
    """As in CLIP or BLIP, which take an image for each text."""

    def can_serve(self, mix: Mix, rows: int, ndim: int) -> bool:
        return rows % mix.tower_count == 0 and rows <= mix.tower_most


class _Placeholders(Tower):
    """As in LLaVA or Qwen-VL, where a prompt has special tokens for any number of images."""

    def __init__(self, tokens: set[int]) -> None:
        self.tokens = sorted(tokens)

    def can_serve(self, mix: Mix, rows: int, ndim: int) -> bool:
        if super().can_serve(mix, rows, ndim):
            return True
        if torch.compiler.is_dynamo_compiling() or (counts := self._counts()) is None:
            return False
        if any(len(each) != mix.count for each in counts):
            return False
        if ndim > 2:  # whole items, so one each
            return rows == mix.count and all(min(each) > 0 or max(each) == 0 for each in counts)
        return rows % mix.count == 0 and all(min(each) == max(each) for each in counts)

    def _counts(self) -> list[list[int]] | None:
        """How often each token is in each prompt. Only the model's method that called the tower has those."""
        for frame in stack(sys._getframe()):
            if "input_ids" in frame.f_code.co_varnames and isinstance(frame.f_locals.get("self"), nn.Module):
                scope, key = frame.f_locals, f"qops.lora {self.tokens}"
                if isinstance(ids := scope.get("input_ids"), Tensor) and ids.ndim == 2:
                    if key not in scope:  # kept with the frame, to wait for the GPU only once in a call
                        scope[key] = [(ids == token).sum(1).tolist() for token in self.tokens]
                    return scope[key]
        return None


def find(model: nn.Module, names: Iterable[str]) -> dict[str, Tower]:
    """Those of the named layers that are in a tower."""
    modules: dict[str, Any] = dict(model.named_modules())
    configs = {name: m.config for name, m in modules.items() if hasattr(m, "config")}
    multimodal = {name: config for name, config in configs.items() if _placeholders(config)}
    texts = {id(getattr(config, "text_config", None)) for config in multimodal.values()}
    text_models = {name for name, config in configs.items() if id(config) in texts}
    tokens = {token for config in multimodal.values() for token in _placeholders(config)}
    never, media = Tower(), _Placeholders(tokens) if tokens else _OneItemEach()

    towers = {}
    for name in names:
        parts = name.split(".")
        parents = [".".join(parts[:i]) for i in range(len(parts))] if name else []
        if _EXPERTS.search(name) or (parents and _is_sequence_first(modules[parents[-1]])):
            towers[name] = never
        elif text_models.isdisjoint(parents) and parts[-1] not in _HEADS:
            beside_the_text = text_models and not multimodal.keys().isdisjoint(parents)
            if beside_the_text or _MEDIA.search(name):
                towers[name] = media
    return towers


def _placeholders(config: Any) -> set[int]:
    return {token for name in _PLACEHOLDERS if isinstance(token := getattr(config, name, None), int)}


def _is_sequence_first(module: nn.Module) -> bool:
    kinds = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
    return isinstance(module, kinds) and not module.self_attn.batch_first
