"""The tensors of a quantized checkpoint that neither the model nor the dialect has a place for."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from typing import Any

from qops.checkpoints.dialects.dialect import Dialect
from qops.checkpoints.files import TensorFiles

# Known to be part of what a layer computes, in ModelOpt, Quark, AutoRound or compressed-tensors.
NEEDED = re.compile(
    r"pre_quant_scale|input_prescale|svdquant_lora|bias_scale|input_rotation|hadamard|spinquant|_transform\."
)
CACHE_SCALES = re.compile(r"\.([qkv]|kv|prob)_(scale|zero_point|bias)$|[kv]_proj\.output_scale$")
# What older models saved, and transformers now computes.
_COMPUTED = (r"rotary_emb\.inv_freq$", r"position_ids$", r"\.(attn|attention)\.(masked_)?bias$")
_SHOWN = 10


def sift(model: Any, files: TensorFiles, dialect: Dialect, keys: Sequence[str]) -> list[str]:
    """Those of `keys` that are known to be harmless. Any other is named, in an error or a warning."""
    expected = (*_COMPUTED, *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()))
    keys = [key for key in keys if not any(re.search(pattern, key) for pattern in expected)]
    if key := next(filter(NEEDED.search, keys), None):
        raise ValueError(f"{files.entries[key].path}: {key} changes a layer in a way that is not supported")

    harmless = {key for key in keys if dialect.cache and CACHE_SCALES.search(key)}
    if strays := [key for key in keys if key not in harmless]:
        # One of each name, so that a tensor which every layer has does not hide the others.
        shown = list({_last_name(key): key for key in reversed(strays)}.values())[:_SHOWN]
        more = f" and {len(strays) - len(shown)} more" if len(strays) > len(shown) else ""
        warnings.warn(
            f"{files.entries[strays[0]].path} has tensors that neither {type(model).__name__} nor the "
            f"quantization config has a use for, and qops ignores: {', '.join(shown)}{more}",
            stacklevel=2,
        )
    return sorted(harmless)


def _last_name(key: str) -> str:
    return key.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
