"""An adapter's config, read as PEFT reads it: its types and defaults, and the layers that it selects."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from torch import nn

from qops.formats.rules import Rules
from qops.quantize.layers import is_linear

# PEFT turns on each of its variants with a `use_*` or a `*_config`, so the ones to come are refused too.
_UNSUPPORTED = re.compile(
    r"(?!use_(dora|rslora)$)use_.*|(?!(eva|loftq|corda|runtime)_config$).*_config|lora_bias"
    r"|layer_replication|trainable_token_indices|target_parameters|alora_invocation_tokens"
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_OF_EXPERTS = (
    ": a pool serves no adapter of experts or their routers. "
    'Over float experts, "all-linear" sets that, and over quantized ones it does not'
)
_DEFAULTS = {"lora_alpha": 8, "bias": "none"}
_SHORTENED_FROM = 20  # PEFT cuts a list of this many targets down to the tails of their names


def _each(*kinds: type) -> Callable[[Any], bool]:
    return lambda value: all(type(item) in kinds for item in (value if type(value) is list else [value]))


def _numbers_by_name(value: Any) -> bool:
    return value == [] or (type(value) is dict and all(type(each) in (int, float) for each in value.values()))


_TYPES: dict[str, tuple[str, Callable[[Any], bool]]] = {  # null passes too, and means "not set"
    "use_dora use_rslora fan_in_fan_out ensure_weight_tying": ("true or false", lambda v: v in (True, False)),
    "r lora_alpha": ("a number", lambda v: type(v) in (int, float)),
    "rank_pattern alpha_pattern": ("an object of numbers", _numbers_by_name),
    "target_modules exclude_modules layers_pattern": ("a string or a list of strings", _each(str)),
    "modules_to_save": ("a list of strings", lambda v: type(v) is list and _each(str)(v)),
    "layers_to_transform": ("an integer or a list of integers", _each(int)),
    "init_lora_weights": ("true, false or a string", lambda v: v in (True, False) or type(v) is str),
    "bias": ("'none', 'all' or 'lora_only'", lambda v: v in ("none", "all", "lora_only")),
}


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} holds a {type(config).__name__}, expected an object")
    for key, value in config.items():
        if (
            (key == "peft_type" and value != "LORA")
            or (key == "init_lora_weights" and str(value).lower().startswith(_CHANGES_THE_BASE))
            or (value and _UNSUPPORTED.fullmatch(key))
        ):
            hint = _OF_EXPERTS if key == "target_parameters" else ""
            raise ValueError(f"it sets {key} to {value!r}, which is not supported{hint}")
    for keys, (expected, fits) in _TYPES.items():
        for key in keys.split():
            if config.get(key) is not None and not fits(config[key]):
                raise ValueError(f"{key} is {config[key]!r}, expected {expected}")
    if isinstance(config.get("target_modules"), str) and config.get("layers_to_transform") not in (None, []):
        raise ValueError("it sets layers_to_transform, which needs target_modules to be a list")
    return _DEFAULTS | config


def by_layer(config: dict[str, Any], option: str, default: str) -> Callable[[str], Any]:
    """The first key of `config[option]` that matches a name, or a tail of it after a dot, decides."""
    rules = Rules(
        (key if re.fullmatch(r"[\w.]+", key) else _compile(option, key, r"(.*\.)?({})$"), value)
        for key, value in (config.get(option) or {}).items()
    )
    return lambda name: rules.get([name], config.get(default), _tails(name))


def saved_whole(config: dict[str, Any], name: str) -> bool:
    """Whether `name` is, or lies in, one of the `modules_to_save`."""
    return any(f".{module}." in f".{name}." for module in config.get("modules_to_save") or ())


def selection(config: dict[str, Any], model: Any) -> Callable[[str], bool]:
    """Whether PEFT builds a LoRA layer of that name. It drops the file's tensors for any other."""
    targets, is_excluded = config.get("target_modules"), _matcher(config, "exclude_modules")
    is_target, is_in_range = _matcher(config, "target_modules"), _in_range(config)
    modules = dict(model.named_modules())
    embedding, head = (_ask(model, f"get_{end}_embeddings") for end in ("input", "output"))
    if isinstance(targets, str) and targets.lower() == "all-linear":
        targets = {name for name, module in modules.items() if is_linear(module) and module is not head}
        is_target = targets.__contains__
    # The range of layers applies to the tails of names, and not to whole names.
    exempt: Collection[str] = targets if isinstance(targets, list) and len(targets) < _SHORTENED_FROM else ()

    def selects(name: str) -> bool:
        if config.get("ensure_weight_tying") and modules.get(name, ()) in (embedding, head):
            return True  # whichever of the two the config names
        if is_excluded(name) or saved_whole(config, name):
            return False
        if targets is None:  # PEFT would look up its default for the architecture, and always saves that
            return is_in_range(name)
        return is_target(name) and (name in exempt or is_in_range(name))

    return selects


def _ask(model: nn.Module, method: str) -> nn.Module | None:
    try:
        return getattr(model, method)()
    except (AttributeError, NotImplementedError):
        return None


def _matcher(config: dict[str, Any], option: str) -> Callable[[str], bool]:
    """A string is a regular expression for the whole name, and a list holds names or their tails."""
    if isinstance(value := config.get(option) or [], str):
        pattern = _compile(option, value, "{}")
        return lambda name: bool(pattern.fullmatch(name))
    names = set(value)
    return lambda name: name in names or not names.isdisjoint(_tails(name))


def _in_range(config: dict[str, Any]) -> Callable[[str], bool]:
    if (indexes := config.get("layers_to_transform")) in (None, []):
        return lambda _: True
    wanted, lists = set(_listed(indexes)), _listed(config.get("layers_pattern") or [])
    patterns = [_compile("layers_pattern", each, r"(?:^|.*?\.){}\.(?P<index>\d+)\.") for each in lists]
    patterns = patterns or [re.compile(r".*?\.[^.]*\.(?P<index>\d+)\.")]

    def is_in_range(name: str) -> bool:
        found = next(filter(None, (pattern.match(name) for pattern in patterns)), None)
        return found is not None and int(found["index"]) in wanted

    return is_in_range


def _listed(value: Any) -> list:
    return value if isinstance(value, list) else [value]


def _tails(name: str) -> Iterator[str]:
    return (name[i + 1 :] for i, letter in enumerate(name) if letter == ".")


def _compile(option: str, pattern: str, within: str) -> re.Pattern:
    try:
        return re.compile(within.format(pattern))
    except re.error as error:
        raise ValueError(f"{option} has {pattern!r}, which is no regular expression: {error}") from None
