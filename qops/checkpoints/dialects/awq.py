"""The config of an AWQ checkpoint, from AutoAWQ, GPTQModel, AutoRound or Quark."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from qops.checkpoints.dialects.dialect import Dialect, LayerFormat, check_bits, check_group_size
from qops.checkpoints.dialects.gptq import Gptq
from qops.checkpoints.dialects.settings import words
from qops.formats.awq import read_awq
from qops.scheme import PlainWeight

_QUARK_EXPORT = words("weight_format pack_method weight_merge_groups kv_cache_group min_kv_scale")


def review_quark_export(dialect: Dialect, config: Mapping[str, Any]) -> None:
    export = config.get("export", {})
    dialect.review(export, _QUARK_EXPORT, "export.")
    if (form := export.get("weight_format", "real_quantized")) != "real_quantized":
        raise ValueError(f"the weight_format {form!r} is not supported: expected real_quantized")


class Awq(Dialect):
    # A `dynamic` that changes a layer's bits or groups contradicts its shapes, and is refused there.
    settings = (Gptq.settings - {"activation"}) | words("""
        version zero_point modules_to_not_convert pack_method export
        do_fuse fuse_max_seq_len modules_to_fuse
    """)
    markers = words("qweight qzeros scales")

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        version = str(config.get("version") or config.get("checkpoint_format", "gemm")).lower()
        if version != "gemm":
            raise ValueError(
                f"AWQ's {version!r} ({version.upper()}) layout is not supported: qops reads GEMM"
            )
        self.bits, self.group_size = config.get("bits", 4), config.get("group_size")
        check_bits(self.bits)
        check_group_size(self.group_size)
        self.zero_point = config.get("zero_point", True)
        self.left_out = list(config.get("modules_to_not_convert", ()))

        # Only Quark writes `pack_method`, and only its symmetric codes are signed.
        review_quark_export(self, config)
        packing = config.get("pack_method") or config.get("export", {}).get("pack_method")
        if packing not in (None, "reorder", "order"):
            raise ValueError(f"the pack_method {packing!r} is not supported: expected reorder or order")
        self.signed, self.interleave = bool(packing and not self.zero_point), packing != "order"

    def layer(self, names: Sequence[str], module: nn.Module, present: Collection[str]) -> LayerFormat | None:
        if any(f".{part}." in f".{names[0]}." for part in self.left_out):  # "gate" is no gate_proj
            return None
        # Under some transformers 5, Quark's renaming of `weight` to `qweight` hits these two as well.
        scales, zeros = ("qscales", "qqzeros") if "qscales" in present else ("scales", "qzeros")

        def read(tensors: Mapping[str, Tensor], n: int, k: int) -> PlainWeight:
            return read_awq(
                tensors["qweight"],
                tensors.get(zeros),
                tensors[scales],
                bits=self.bits,
                group_size=self.group_size,
                signed=self.signed,
                interleave=self.interleave,
            )

        required = ("qweight", scales, *([zeros] if self.zero_point else []))
        return LayerFormat(required, read, (zeros,), scales_follow_model=True)
