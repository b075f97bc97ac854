"""`from_pretrained`: works out what a checkpoint is, and has transformers load it through our quantizer."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from safetensors import SafetensorError
from transformers import PreTrainedConfig

from qops.checkpoints.claims import read_config, read_config_dict
from qops.checkpoints.classes import class_for
from qops.checkpoints.dialects import QUANTIZED_TENSORS, method_of, parse
from qops.checkpoints.dialects.settings import respell
from qops.checkpoints.dialects.w8a8 import SETTING as W8A8_SETTING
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
SETTINGS_KEYS = ("quantization_config", "compression_config")
_SETTINGS_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")


class AlreadyQuantizedError(ValueError):
    """A config was given for a checkpoint that is quantized. No weight has been read."""


def load(
    path_or_id: str,
    config: Configs | None,
    filter_fn: Filter | None,
    auto_class: Any,
    weights_file: str | None,
    w8a8: bool | None,
    kwargs: dict[str, Any],
) -> Any:
    config = kwargs.pop("quantization_config", config)
    request = Request(None, config, filter_fn)
    source, kept = take_options(path_or_id, kwargs)
    stored = read_config_dict(path_or_id, source.hub_options)
    if "_diffusers_version" in stored and "model_type" not in stored:
        from qops.checkpoints import diffusers

        if stored.get("quantization_config"):
            _refuse_config(path_or_id, request)
        elif config is None:
            _warn_of_float(path_or_id)
        kind = auto_class or diffusers.class_named(stored.get("_class_name"))
        return diffusers.load(kind, path_or_id, request, source.hub_options | kwargs | kept)
    model_config, kwargs = read_config(path_or_id, source.hub_options, return_unused_kwargs=True, **kwargs)
    kind = auto_class or class_for(model_config, kept.get("trust_remote_code"))
    if not hasattr(kind, "_model_mapping"):  # only an auto class takes it
        kept.pop("code_revision", None)
    opener, found = functools.partial(kind.from_pretrained, path_or_id), take_settings(model_config, source)
    if found and w8a8 is not None:
        found[1][W8A8_SETTING] = w8a8
    model = open_model(opener, source, model_config, found, request, weights_file, kwargs | kept)
    if found is None and config is None:
        _warn_of_float(path_or_id)
    return model


def _warn_of_float(path_or_id: str) -> None:
    warnings.warn(f"{path_or_id} is not quantized and no config was given: it stays in float", stacklevel=4)


def _refuse_config(path_or_id: str, request: Request) -> None:
    if request.config is not None or request.filter_fn is not None:
        raise AlreadyQuantizedError(f"{path_or_id} is already quantized, so it takes no config or filter_fn")


def take_options(path_or_id: str, kwargs: dict[str, Any]) -> tuple[Source, dict[str, Any]]:
    """Takes out the hub's options, and those that a config would swallow though the model needs them too."""
    source = Source(path_or_id, {name: kwargs.pop(name) for name in _HUB_OPTIONS if name in kwargs})
    kept: dict[str, Any] = {name: kwargs.pop(name) for name in ("dtype", "torch_dtype") if name in kwargs}
    kept |= {name: kwargs[name] for name in ("trust_remote_code", "code_revision") if name in kwargs}
    return source, kept


def open_model(
    opener: Callable[..., Any],
    source: Source,
    model_config: PreTrainedConfig,
    found: tuple[str, dict[str, Any]] | None,
    request: Request,
    weights_file: str | None,
    kwargs: dict[str, Any],
) -> Any:
    """`opener` is a class's `from_pretrained` with its path, and `found` is what `take_settings` gave."""
    if not (weights_file or kwargs.get("variant") or hasattr(model_config, "transformers_weights")):
        source.check_shards()
    if found:
        where, settings = found
        _refuse_config(source.path_or_id, request)
        request = Request(parse(f"{source.path_or_id}/{where}", settings))
        if not (weights_file or kwargs.get("variant")):
            weights_file = source.unusual_weights_file(
                settings.get("model_file_base_name"), QUANTIZED_TENSORS
            )
    request = replace(request, resizes_head=bool(kwargs.get("ignore_mismatched_sizes")))
    if weights_file:
        model_config.transformers_weights = weights_file
    source.check_indexes(getattr(model_config, "transformers_weights", None), kwargs.get("variant"))
    try:
        return opener(config=model_config, quantization_config=request, **(source.hub_options | kwargs))
    except SafetensorError as error:
        # Where the config gives no dtype, transformers opens the weights before our checks do.
        raise ValueError(
            f"a safetensors file in {source.path_or_id} is truncated or corrupt: {error}"
        ) from None


def is_quantized(path_or_id: str) -> bool:
    """It reads no weights."""
    return take_settings(read_config(path_or_id), Source(path_or_id, {})) is not None


def take_settings(model_config: PreTrainedConfig, source: Source) -> tuple[str, dict[str, Any]] | None:
    """The name of the file with the quantization settings, and what it says.

    They leave `model_config`, since transformers would hand them to another package.
    """
    configs = (model_config, model_config.get_text_config(decoder=True))
    own = [vars(config).pop(key, None) for config in configs for key in SETTINGS_KEYS]
    beside = ((name, respell(content)) for name in _SETTINGS_FILES if (content := source.json(name)))
    if (settings := next(filter(None, own), None)) is None:
        return next(beside, None)
    settings = settings.to_dict() if hasattr(settings, "to_dict") else settings  # in a caller's own config
    if not isinstance(settings, dict):
        raise ValueError(
            f"{source.path_or_id}/config.json: quantization_config is {settings!r}, not an object"
        )
    settings = respell(settings)
    # Some tools copy only the older keys into config.json, and no tensor shows a v2 or a rotation.
    repeated = next((each for _, each in beside if method_of(each) == method_of(settings)), {})
    return "config.json", repeated | settings
