"""What the two engines' quantization configs share: what the checkpoint is, and what to make of it."""

from __future__ import annotations

import os
from typing import Any

import torch
from transformers import PreTrainedConfig

from qops.checkpoints.dialects import parse
from qops.checkpoints.dialects.dialect import Dialect
from qops.checkpoints.files import Source
from qops.checkpoints.loading import SETTINGS_KEYS, take_settings
from qops.cli.options import config_named
from qops.plugins.entry import NAME
from qops.quantize.configs import Config
from qops.scheme import FLOAT_DTYPES

# The methods that vLLM has renamed by then. It gives an empty one to the files that name none.
_IN_FILE = {"gpt_oss_mxfp4": "mxfp4", "deepseek_v4_fp8": "fp8", "": None}


def claim(hf_config: Any) -> None:
    """Wraps a config's quantization settings, so that the engine and its models act on none of them."""
    configs = hf_config, hf_config.get_text_config()
    found = [vars(config).pop(key, None) for config in configs for key in SETTINGS_KEYS]
    settings: Any = next(filter(None, found), {})
    settings = settings.to_dict() if hasattr(settings, "to_dict") else settings
    if settings.get("quant_method") != NAME:
        if (method := settings.get("quant_method")) in _IN_FILE:
            settings["quant_method"] = _IN_FILE[method]
        settings = {"quant_method": NAME, "stored": settings}
    hf_config.quantization_config = settings


class Settings:
    dialect: Dialect | None  # None for a float checkpoint
    config: Config  # for a float checkpoint, and for dummy weights
    transposed: bool
    has_served = False  # a draft model may share the config, and be all in float

    def read(self, path_or_id: str, hf_config: Any, revision: str | None) -> None:
        stored = PreTrainedConfig()
        stored.quantization_config = (getattr(hf_config, "quantization_config", None) or {}).get("stored")  # type: ignore[attr-defined]
        found = take_settings(stored, Source(path_or_id, {"revision": revision}))
        self.dialect = None if found is None else parse(f"{path_or_id}/{found[0]}", found[1])
        self.transposed = hf_config.model_type == "gpt2"
        try:
            self.config = config_named(os.environ.get("QOPS_SCHEME") or "int4", None)
        except ValueError as error:
            raise ValueError(f"QOPS_SCHEME: {error}") from None

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return list(FLOAT_DTYPES)

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []
