"""Writes GPTQ's and QQQ's checkpoints."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qops.checkpoints.dialects import readers
from qops.checkpoints.dialects.dialect import Writer
from qops.formats.compressed_tensors import Peers
from qops.formats.gptq import write_gptq
from qops.formats.groups import stored_grouping
from qops.formats.qqq import write_qqq
from qops.quantize.siblings import fused_layers
from qops.scheme import PER_CHANNEL, PlainWeight


class GptqWriter(Writer):
    def __init__(self, checkpoint_format: str) -> None:
        super().__init__()
        self.format = checkpoint_format

    def add(self, names: Sequence[str], module: nn.Module, plain: PlainWeight) -> dict[str, Tensor]:
        if plain.scheme.activations:
            raise ValueError(f"GPTQ cannot say that a layer takes {plain.scheme.activations} activations")
        tensors = write_gptq(plain, v2=self.format == "gptq_v2")
        size, shuffled = stored_grouping(plain)
        if size is None:
            raise ValueError("GPTQ has no group_size for its ragged groups")
        # float16 is the custom, but a bfloat16 model rounds such scales as it loads. Never lose a bit to it.
        half = tensors["scales"].half()
        loaded = half.bfloat16() if module.weight.dtype == torch.bfloat16 else half
        exact = torch.equal(loaded.float(), tensors["scales"].float())
        tensors["scales"] = half if exact else tensors["scales"].float()
        symmetric = plain.zeros is None or bool((plain.zeros == plain.scheme.type.midpoint).all())
        settings = {
            "bits": plain.scheme.type.bits,
            "group_size": size,
            "sym": symmetric,
            "desc_act": shuffled,
        }
        self.record(names, tuple(settings.items()), readers.gptq_objections(settings, self.format))
        return tensors

    def add_matrix(self, name: str, module: nn.Module, plain: PlainWeight, peers: Peers) -> dict[str, Tensor]:
        """The engines have one group size for a layer's experts, so larger groups repeat their scales."""
        size = min(own for _, own in peers)
        if plain.group_index is None and PER_CHANNEL != size < plain.scheme.group_size:
            scheme = replace(plain.scheme, group_size=size)
            plain = replace(plain, scheme=scheme, **plain.group_columns(plain.input_groups()[::size]))
        return self.add([name], module, plain)

    def config(self, float_layers: Sequence[str], others: Sequence[str], head: str | None) -> dict[str, Any]:
        ((commonest, _),) = Counter(self.schemes.values()).most_common(1)
        named, experts = self.abridged()
        schemes = dict.fromkeys(name for name in float_layers if name != head) | named
        # The engines match a rule against the layer that they fuse, and not against its parts.
        for fused, parts in fused_layers(schemes).items():
            if len({schemes[part] for part in parts}) == 1:
                schemes.setdefault(fused, schemes[parts[0]])
        dynamic: dict[str, dict] = {
            f"{'+' if scheme else '-'}:{re.escape(name)}$": dict(scheme or {})
            for name, scheme in schemes.items()
            if scheme != commonest
        }
        dynamic |= {f"-:{pattern}": {} for pattern in others}
        dynamic |= {rf"+:{each}(\..*)?$": dict(own) for each, own in experts.items() if own != commonest}
        config = {
            "quant_method": "gptq",
            "checkpoint_format": self.format,
            **dict(commonest),
            "lm_head": head in self.schemes,
            **({"dynamic": dynamic} if dynamic else {}),
        }
        return config | self._for_transformers(commonest)

    def _for_transformers(self, commonest: Any) -> dict[str, Any]:
        """transformers reads neither `dynamic` nor `lm_head`.

        Left to itself it takes the linear layers within the blocks, no more and no fewer, and makes up the
        tensors that it then misses. An empty prefix lets the list reach beyond the blocks.
        """
        if self.stops_transformers:
            return readers.STOPS_GPTQ_EXPERTS
        if odd := [name for name, scheme in self.schemes.items() if scheme != commonest]:
            self.objections["transformers refuses GPTQ layers whose schemes differ"] = odd[0]
            return readers.STOPS_GPTQ
        return {"block_name_to_quantize": "", "modules_in_block_to_quantize": [list(self.schemes)]}


class QqqWriter(GptqWriter):
    """Writes QQQ's tensors, under the config that GPTQModel gives them."""

    def __init__(self) -> None:
        super().__init__("qqq")

    def add(self, names: Sequence[str], module: nn.Module, plain: PlainWeight) -> dict[str, Tensor]:
        tensors = write_qqq(plain)
        size = plain.scheme.group_size if "s_group" in tensors else PER_CHANNEL
        settings = {"bits": 4, "group_size": size, "sym": True, "desc_act": False}
        self.record(names, tuple(settings.items()), readers.qqq_objections(size, plain.codes.shape[1]))
        return tensors

    def config(self, float_layers: Sequence[str], others: Sequence[str], head: str | None) -> dict[str, Any]:
        return super().config(float_layers, others, head) | {"quant_method": "qqq"}

    def _for_transformers(self, commonest: Any) -> dict[str, Any]:
        """It passes over a method that it does not know, and would fill every layer with random numbers."""
        return readers.STOPS_QQQ
