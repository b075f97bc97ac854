"""Which files of a folder are its checkpoint's. No other file is ever ours to delete."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from qops.checkpoints.dialects import QUANTIZED_TENSORS
from qops.checkpoints.files import Source

_SETTINGS = {
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "quant_config.json",
    "quantize_config.json",
}
_PREPROCESSING = {
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tekken.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
    "vocab.json",
    "vocab.txt",
}
_TEMPLATES = "additional_chat_templates"
_VARIANT, _SHARD = r"(?:\.([^.]+?))?", r"(?:-\d{5}-of-\d{5})?"
_WEIGHTS = re.compile(
    rf"model{_VARIANT}{_SHARD}\.safetensors|pytorch_model{_VARIANT}{_SHARD}\.bin"
    rf"|(?:model\.safetensors|pytorch_model\.bin)\.index{_VARIANT}\.json"
)


def holds_checkpoint(folder: Path) -> bool:
    return isinstance(_json(folder, "config.json").get("model_type"), str) and bool(weight_files(folder))


def weight_files(folder: Path, variant: str | None = None) -> set[str]:
    """All that some loader would read as the weights, under any of the names that they go by."""
    names = {name for name, each in _variants(folder).items() if each == variant}
    if variant is None and (config := _json(folder, "config.json")):
        names.add(str(config.get("transformers_weights")))
        base_name = _json(folder, "quantize_config.json").get("model_file_base_name")
        with contextlib.suppress(ValueError):  # none, or several to choose from
            names.add(str(Source(str(folder), {}).unusual_weights_file(base_name, QUANTIZED_TENSORS)))
    for index in [name for name in names if name.endswith(".json")]:
        shards = _json(folder, index).get("weight_map")
        names.update(map(str, shards.values()) if isinstance(shards, dict) else ())
    suffixes = ".safetensors", ".bin", ".json"
    return {name for name in names if name.endswith(suffixes) and os.path.isfile(folder / name)}


def model_files(folder: Path, variant: str | None = None) -> set[str]:
    """What a newly saved model supersedes. Shards in other folders may be another model's too, and stay."""
    if (folder / "adapter_config.json").exists():
        raise ValueError(
            f"{folder} holds an adapter, which loaders would put on the new model: name another folder"
        )
    return (_SETTINGS | weight_files(folder, variant)) & _files(folder)


def preprocessing_files(folder: Path) -> set[str]:
    """The tokenizer's and the processor's."""
    templates = list(folder.glob(f"{_TEMPLATES}/*"))
    ours = templates and all(path.suffix == ".jinja" for path in templates)
    return _PREPROCESSING & _files(folder) | ({_TEMPLATES} if ours else set())


def check_variants(folder: Path, new: Path, variant: str | None) -> None:
    """Variants share one config, and under another's settings their tensors would mean other weights."""
    others = sorted(name for name, each in _variants(folder).items() if each != variant)
    before, after = (_json(each, "config.json") for each in (folder, new))
    if others and before and before.get("quantization_config") != after.get("quantization_config"):
        raise ValueError(
            f"{folder / others[0]} needs the config.json that is there, and these weights need other "
            "quantization settings: name another folder"
        )


def _files(folder: Path) -> set[str]:
    return {path.name for path in folder.glob("*") if not path.is_dir()}


def _variants(folder: Path) -> dict[str, str | None]:
    matches = filter(None, map(_WEIGHTS.fullmatch, _files(folder)))
    return {match[0]: next(filter(None, match.groups()), None) for match in matches}


def _json(folder: Path, name: str) -> dict[str, Any]:
    """A broken file says nothing: it is about to be replaced."""
    with contextlib.suppress(ValueError):
        if os.path.isfile(folder / name):
            return Source(str(folder), {}).json(name) or {}
    return {}
