"""`qops.enable()`: sends transformers' own `from_pretrained` through qops, for what qops can read.

Its table of quantizers would not do. That is asked only of a config, and never sees the files beside it.
"""

from __future__ import annotations

import copy
import functools
import os
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING
from transformers.utils.quantization_config import QuantizationConfigMixin

from qops.checkpoints import loading
from qops.checkpoints.dialects import FAMILIES, method_of
from qops.checkpoints.files import Source
from qops.checkpoints.quantizer import Request
from qops.integrations.imports import import_after
from qops.quantize.configs import Config


class _Settings(QuantizationConfigMixin):
    """For tools, such as lm-eval, that parse a checkpoint's settings and pass them back."""

    def __init__(self, **settings: Any) -> None:
        vars(self).update(settings)


def take_over() -> None:
    stock: Any = vars(PreTrainedModel)["from_pretrained"].__func__
    if getattr(stock, "through_qops", False):
        return

    @functools.wraps(stock)
    def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        def opener(**options: Any) -> Any:
            return stock(cls, pretrained_model_name_or_path, *args, **options)

        return _load(opener, cls, pretrained_model_name_or_path, kwargs)

    from_pretrained.through_qops = True  # type: ignore[attr-defined]
    PreTrainedModel.from_pretrained = classmethod(from_pretrained)  # type: ignore[assignment, method-assign]
    AUTO_QUANTIZATION_CONFIG_MAPPING.update(dict.fromkeys(FAMILIES, _Settings))
    import_after("diffusers.quantizers", "qops.checkpoints.diffusers")


def _load(opener: Any, cls: Any, path: Any, kwargs: dict[str, Any]) -> Any:
    """Any other checkpoint gets the call as it was made."""
    options = dict(kwargs)
    asked, config = options.pop("quantization_config", None), options.pop("config", None)
    if path is None or isinstance(asked, Request) or options.get("gguf_file"):
        return opener(**kwargs)
    source, kept = loading.take_options(os.fspath(path), options)
    try:
        if not source.file("config.json") and (adapter := source.json("adapter_config.json")):
            source = Source(adapter.get("base_model_name_or_path") or "", source.hub_options)
        if isinstance(config, PreTrainedConfig):
            config = copy.deepcopy(config)
        else:
            config, options = (cls.config_class or PreTrainedConfig).from_pretrained(
                config or source.path_or_id, return_unused_kwargs=True, **source.hub_options, **options
            )
        found = loading.take_settings(config, source)
    except OSError:  # transformers has its own words for this
        found = None
    if found is None or method_of(found[1]) not in FAMILIES:
        return opener(**kwargs)
    request = Request(config=asked if isinstance(asked, Config) else None)
    result = loading.open_model(opener, source, config, found, request, None, options | kept)
    if getattr(asked, "dequantize", False) or not getattr(asked, "run_compressed", True):
        (result[0] if isinstance(result, tuple) else result).dequantize()
    return result
