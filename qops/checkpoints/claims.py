"""Refuses sizes that a checkpoint only claims, before time or memory is spent on them."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from huggingface_hub.utils import validate_repo_id
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from qops import limits
from qops.checkpoints.staging import recover

# transformers loops over the first three as it makes a config or a model, even on the meta device.
_LIMITS = (
    (re.compile(r"(^|_)(n_layer|num_layer|layers|blocks|depths?)$"), limits.MAX_LAYERS),
    (re.compile(r"(^|_)experts$"), limits.MAX_EXPERTS),
    (re.compile(r"(^|_)labels$"), limits.MAX_LABELS),
    (re.compile(r"^[nd]_|(^|_)(size|dim|heads|channels|rank)$"), limits.MAX_SIZE),
)


def read_config(path_or_id: str, hub_options: dict[str, Any] | None = None, **options: Any) -> Any:
    """`AutoConfig.from_pretrained`, once the file's numbers are known to be within reason."""
    hub_options = hub_options or {}
    check_config(path_or_id, read_config_dict(path_or_id, hub_options))
    return AutoConfig.from_pretrained(path_or_id, **hub_options, **options)


def read_config_dict(path_or_id: str, hub_options: dict[str, Any]) -> dict[str, Any]:
    if not os.path.exists(path_or_id):
        try:
            validate_repo_id(path_or_id)
        except ValueError:
            raise FileNotFoundError(f"there is no folder {path_or_id}, nor is that a hub id") from None
    elif not os.path.isdir(path_or_id):
        raise ValueError(f"{path_or_id} is a file, and a checkpoint is a folder: name the one that holds it")
    elif not (file := Path(path_or_id, hub_options.get("subfolder") or "", "config.json")).exists():
        recover(file.parent)  # a save may have been killed as it exchanged the files
        if not file.exists():
            is_adapter = file.with_name("adapter_config.json").exists()
            raise ValueError(f"{file.parent} has no config.json{': it holds an adapter' * is_adapter}")
    try:
        config, _ = PreTrainedConfig.get_config_dict(path_or_id, **hub_options)
    except (OSError, TypeError, RecursionError) as error:
        if isinstance(error, OSError) and not isinstance(
            error.__context__, json.JSONDecodeError | UnicodeError
        ):
            raise
        cause = error.__context__ or error  # transformers does not repeat it
        raise ValueError(f"{path_or_id}/config.json is not a JSON object: {cause}") from None
    return config


def check_config(path_or_id: str, config: dict[str, Any]) -> None:
    for key, value in _numbers(config):
        limit = next((limit for pattern, limit in _LIMITS if pattern.search(key)), None)
        if limit is not None and value > limit:
            raise ValueError(f"{path_or_id}/config.json: {key} is {value}, and the limit is {limit:,}")


def _numbers(value: Any, key: str = "") -> Iterator[tuple[str, int | float]]:
    """Each number with its key, from the configs of a model's parts too."""
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _numbers(each, str(name))
    elif isinstance(value, list):
        for each in value:
            yield from _numbers(each, key)
    elif isinstance(value, int | float):
        yield key, value


def check_model(where: str, model: Any, filled: dict[str, Tensor], file_bytes: int) -> None:
    """Refuses a model on the meta device that is far larger than the files which are to fill it.

    Most shapes are compared one by one. This covers stacked experts, and buffers that no file holds.
    """
    if (count := sum(t.numel() for t in filled.values())) > 8 * file_bytes:
        raise ValueError(
            f"{where}: the config makes {count:,} weights, which {file_bytes:,} bytes cannot hold; "
            f"{_largest(filled.items())}"
        )
    computed = dict(model.named_non_persistent_buffers())
    if (size := sum(t.nbytes for t in computed.values())) > limits.MAX_BUFFER_BYTES:
        raise ValueError(
            f"{where}: the config makes {size:,} bytes of masks and position tables, and the limit is "
            f"{limits.MAX_BUFFER_BYTES:,}; {_largest(computed.items())}"
        )


def _largest(tensors: Iterable[tuple[str, Tensor]]) -> str:
    name, t = max(tensors, key=lambda item: item[1].numel())
    return f"{name} has shape {list(t.shape)}"
