"""The patterns and filters by which a user gives each weight its config."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase

from torch import nn

from qops.quantize.configs import Config
from qops.quantize.roles import Role

Configs = Config | Mapping[str, Config | None]
Filter = Callable[[nn.Module, str], bool]
FILTERED = "filter_fn left it out"


class Unforeseen(str):
    """A reason to leave a weight in float that whoever gave the config would not expect."""


def config_for(configs: Configs, names: list[str], role: Role | None) -> Config | str:
    """What the patterns give a weight that goes by these names, or why they give it nothing."""
    pattern = "*" if isinstance(configs, Config) else _first_match(configs, *names)
    if pattern is None:
        return "no pattern matches it"
    chosen = configs if isinstance(configs, Config) else configs[pattern]
    if chosen is None:
        return f"the pattern {pattern!r} leaves it out"
    if role and not (_singles_out(pattern, names[0]) or _singles_out(pattern, role.part)):
        return f"{role.what}; a pattern or filter_fn can ask for it"
    return chosen


def is_named(configs: Configs, name: str) -> bool:
    """Whether the pattern that decides on this module singles it out."""
    return not isinstance(configs, Config) and _singles_out(_first_match(configs, name) or "*", name)


def matches(pattern: str, name: str) -> bool:
    """A glob matches any run of the name's components. After "re:", a regular expression matches it all."""
    if pattern.startswith("re:"):
        return re.fullmatch(pattern[3:], name) is not None
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _singles_out(pattern: str, name: str) -> bool:
    """Whether a pattern that matches `name` would miss a sibling, as "*" and the parent's name would not."""
    return not matches(pattern, f"{name.rpartition('.')[0]}.sibling".lstrip("."))


def _first_match(configs: Mapping[str, Config | None], *names: str) -> str | None:
    return next((pattern for pattern in configs for name in names if matches(pattern, name)), None)


def check_configs(configs: object, names: list[str]) -> None:
    if isinstance(configs, Config):
        return
    if not isinstance(configs, Mapping):
        raise TypeError(f"expected a config such as marlin_int4(), or a dict of them, got {configs!r}")
    for pattern, config in configs.items():
        if not isinstance(pattern, str) or not isinstance(config, Config | None):
            raise TypeError(f"expected a name pattern and a config or None, got {pattern!r}: {config!r}")
        try:
            found = any(matches(pattern, name) for name in names)
        except re.error as error:
            raise ValueError(f"the pattern {pattern!r} is not a regular expression: {error}") from None
        if not found:
            raise ValueError(
                f"the pattern {pattern!r} matches no linear layer. Patterns are globs, or regular "
                f"expressions after 're:', and the first names are {names[:3]}"
            )
