"""`from_pretrained`: works out what a checkpoint is, and has transformers load it through our quantizer."""

from __future__ import annotations

import warnings
from typing import Any

from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, PreTrainedConfig

from qops.checkpoints.claims import read_config
from qops.checkpoints.dialects import QUANTIZED_TENSORS, method_of, parse
from qops.checkpoints.dialects.gptq import respell
from qops.checkpoints.files import Source
from qops.checkpoints.quantizer import Request
from qops.quantize.layers import Configs, Filter

_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
_SETTINGS_KEYS = ("quantization_config", "compression_config")
_SETTINGS_FILES = ("quantize_config.json", "quant_config.json")


class AlreadyQuantizedError(ValueError):
    """A config was given for a checkpoint that is quantized. No weight has been read."""


def load(
    path_or_id: str,
    config: Configs | None,
    filter_fn: Filter | None,
    auto_class: Any,
    weights_file: str | None,
    kwargs: dict[str, Any],
) -> Any:
    config = kwargs.pop("quantization_config", config)
    source = Source(path_or_id, {name: kwargs.pop(name) for name in _HUB_OPTIONS if name in kwargs})
    # AutoConfig would swallow these, and the model needs them too.
    kept: dict[str, Any] = {name: kwargs.pop(name) for name in ("dtype", "torch_dtype") if name in kwargs}
    kept |= {name: kwargs[name] for name in ("trust_remote_code", "code_revision") if name in kwargs}
    model_config, kwargs = read_config(path_or_id, source.hub_options, return_unused_kwargs=True, **kwargs)

    if not (weights_file or kwargs.get("variant") or hasattr(model_config, "transformers_weights")):
        source.check_shards()
    dialect = None
    if found := _take_settings(model_config, source):
        where, settings = found
        if config is not None or filter_fn is not None:
            raise AlreadyQuantizedError(
                f"{path_or_id} is already quantized, so it takes no config or filter_fn"
            )
        dialect = parse(f"{path_or_id}/{where}", settings)
        if not (weights_file or kwargs.get("variant")):
            weights_file = source.unusual_weights_file(
                settings.get("model_file_base_name"), QUANTIZED_TENSORS
            )
    if weights_file:
        model_config.transformers_weights = weights_file
    source.check_indexes(getattr(model_config, "transformers_weights", None), kwargs.get("variant"))

    try:
        model = (auto_class or AutoModelForCausalLM).from_pretrained(
            path_or_id,
            config=model_config,
            quantization_config=Request(dialect, config, filter_fn),
            **(source.hub_options | kwargs | kept),
        )
    except SafetensorError as error:
        # Where the config gives no dtype, transformers opens the weights before our checks do.
        raise ValueError(f"a safetensors file in {path_or_id} is truncated or corrupt: {error}") from None
    if dialect is None and config is None:
        warnings.warn(
            f"{path_or_id} is not quantized and no config was given: it stays in float", stacklevel=3
        )
    return model


def is_quantized(path_or_id: str) -> bool:
    """It reads no weights."""
    return _take_settings(read_config(path_or_id), Source(path_or_id, {})) is not None


def _take_settings(model_config: PreTrainedConfig, source: Source) -> tuple[str, dict[str, Any]] | None:
    """The name of the file with the quantization settings, and what it says.

    They leave `model_config`, since transformers would hand them to another package.
    """
    configs = (model_config, model_config.get_text_config(decoder=True))
    own = [vars(config).pop(key, None) for config in configs for key in _SETTINGS_KEYS]
    beside = ((name, respell(content)) for name in _SETTINGS_FILES if (content := source.json(name)))
    if (settings := next(filter(None, own), None)) is None:
        return next(beside, None)
    if not isinstance(settings, dict):
        raise ValueError(
            f"{source.path_or_id}/config.json: quantization_config is {settings!r}, not an object"
        )
    settings = respell(settings)
    if method_of(settings) == "gptq" and "checkpoint_format" not in settings:
        # Nothing in the tensors tells v1 from v2, and some tools copy only the older keys into config.json.
        _, repeated = next(beside, ("", {}))
        settings = {key: repeated[key] for key in repeated.keys() & {"checkpoint_format"}} | settings
    return "config.json", settings
