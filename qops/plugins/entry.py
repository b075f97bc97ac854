"""The entry points that vLLM and SGLang call in each of their processes, with or without the flag.

It is installed a second time, as the module `qops_entry`, since importing anything under `qops` loads the
whole package and its libraries. That waits until the flag is seen.
"""

from __future__ import annotations

import importlib
import importlib.metadata
import re
from typing import Any

NAME = "qops"
RELEASES = {"vllm": ((0, 26), (0, 35)), "sglang": ((1, 0), (1, 0))}  # the first and the last that fit


def check_version(engine: str, version: str) -> None:
    """The plugins rest on private names, and on what the loaders do with a weight."""
    first, last = RELEASES[engine]
    if not first <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= last:
        known = " to ".join(dict.fromkeys(f"{major}.{minor}" for major, minor in (first, last)))
        raise ValueError(f"--quantization {NAME} runs in {engine} {known}, and this is {engine} {version}")


def _plugin(engine: str) -> Any:
    check_version(engine, importlib.metadata.version(engine))
    return importlib.import_module(f"qops.plugins.{engine}")


def register_with_vllm() -> None:
    from vllm.model_executor.layers.quantization import register_quantization_config
    from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

    @register_quantization_config(NAME)
    class Doorway(QuantizationConfig):
        """vLLM asks this class about every checkpoint. Making one gives the real config."""

        def __new__(cls) -> Any:
            return _plugin("vllm").QopsConfig()

        @classmethod
        def from_config(cls, config: dict[str, Any]) -> Any:
            return cls()

        @staticmethod
        def get_config_filenames() -> list[str]:
            return []

        @classmethod
        def override_quantization_method(cls, _: Any, asked: str | None, hf_config: Any = None) -> str | None:
            if asked != NAME:
                return None
            _plugin("vllm").claim(hf_config)
            return NAME


def register_with_sglang() -> None:
    from sglang.srt.arg_groups.choices import add_quantization_method_choices
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    def claim(model_config: Any) -> None:
        if model_config.quantization == NAME:
            _plugin("sglang").claim(model_config)

    add_quantization_method_choices([NAME])
    target = "sglang.srt.configs.model_config.ModelConfig._verify_quantization"
    HookRegistry.register(target, claim, HookType.BEFORE)
