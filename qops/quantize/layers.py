"""Which weights of a model are quantized, and why the others are not. No weight's values are read."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from qops.quantize.configs import Config, marlin_int4
from qops.quantize.roles import is_conv1d, is_linear, spared
from qops.tensor import MarlinQTensor, UnsupportedError

Configs = Config | Mapping[str, Config | None]
Filter = Callable[[nn.Module, str], bool]


@dataclass(frozen=True)
class Layer:
    """One weight to quantize. Several modules hold it if it is tied."""

    modules: dict[str, nn.Module]  # by name
    config: Config
    transposed: bool  # the modules hold it as [K, N]

    @property
    def name(self) -> str:
        return next(iter(self.modules))

    @property
    def module(self) -> nn.Module:
        return self.modules[self.name]

    @property
    def weight(self) -> Tensor:
        """As the modules hold it."""
        return self.module.get_parameter("weight")

    def check(self, w: Tensor, name: str) -> None:
        """Refuses a weight, as the modules would hold it, that the config cannot quantize."""
        self.config.check(w.t() if self.transposed else w, name)


class Unforeseen(str):
    """A reason to leave a weight in float that whoever gave the config would not expect."""


def _is_lookup(module: nn.Module) -> bool:
    """Whether this is an embedding that never writes to its weight."""
    return isinstance(module, nn.Embedding) and module.max_norm is None


def choose_layers(
    model: nn.Module, config: Configs, filter_fn: Filter | None = None
) -> tuple[list[Layer], dict[str, str]]:
    """The weights to quantize, and the reason for each float matrix that is not among them.

    Reasons go by the module's name, or the parameter's where that is not `weight`. The model may be on the
    meta device.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    _check_configs(config, [name for name, module in modules.items() if is_linear(module)])
    roles = spared(model)

    def verdict(name: str, module: nn.Module, attribute: str, w: Tensor) -> Config | str:
        if attribute != "weight" or not is_linear(module):
            return _describe(module, attribute, w)
        if filter_fn is not None and not filter_fn(module, name):
            return "filter_fn left it out"
        pattern = "*" if isinstance(config, Config) else _first_match(config, name)
        if pattern is None:
            return "no pattern matches it"
        chosen = config if isinstance(config, Config) else config[pattern]
        if chosen is None:
            return f"the pattern {pattern!r} leaves it out"
        role = roles.get(module) if filter_fn is None else None
        if role and not (_singles_out(pattern, name) or _singles_out(pattern, role.part)):
            return f"{role.what}; a pattern or filter_fn can ask for it"
        return _obstacle(module, w) or chosen

    # A tied weight has several holders, and one module may go by several names.
    holders: dict[int, dict[str, tuple[nn.Module, Config | str]]] = {}
    for name, module in modules.items():
        for attribute, w in module.named_parameters(recurse=False, remove_duplicate=False):
            is_matrix = attribute == "weight" if nn.parameter.is_lazy(w) else w.ndim >= 2
            if is_matrix and not isinstance(w, MarlinQTensor):
                label = name if attribute == "weight" else f"{name}.{attribute}".lstrip(".")
                holders.setdefault(id(w), {})[label] = module, verdict(name, module, attribute, w)

    def is_named(name: str) -> bool:
        return not isinstance(config, Config) and _singles_out(_first_match(config, name) or "*", name)

    layers: list[Layer] = []
    reasons: dict[str, str] = {}
    for tied in holders.values():
        # An embedding follows its head, if a pattern names that. A filter's yes may be a blanket one.
        if named := [use for name, (_, use) in tied.items() if isinstance(use, Config) and is_named(name)]:
            tied |= {name: (module, named[0]) for name, (module, _) in tied.items() if _is_lookup(module)}
        uses = {name: (outcome, is_conv1d(module)) for name, (module, outcome) in tied.items()}
        outcome, transposed = next(iter(uses.values()))
        if isinstance(outcome, Config) and len(set(uses.values())) == 1:
            layers.append(Layer({name: module for name, (module, _) in tied.items()}, outcome, transposed))
            continue
        for name, use in uses.items():
            if isinstance(use[0], str):
                reasons[name] = use[0]
            else:
                other = next(other for other in uses if uses[other] != use)
                reasons[name] = Unforeseen(f"tied to {other}, which is not to be quantized in the same way")
                if _is_lookup(tied[other][0]) and not named:
                    reasons[name] = Unforeseen(
                        f"tied to {other}; a pattern that names this layer quantizes both"
                    )
    return layers, reasons


def matches(pattern: str, name: str) -> bool:
    """A glob matches any run of the name's components. After "re:", a regular expression matches it all."""
    if pattern.startswith("re:"):
        return re.fullmatch(pattern[3:], name) is not None
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _singles_out(pattern: str, name: str) -> bool:
    """Whether a pattern that matches `name` would miss a sibling, as "*" and the parent's name would not."""
    return not matches(pattern, f"{name.rpartition('.')[0]}.sibling".lstrip("."))


def _first_match(configs: Mapping[str, Config | None], name: str) -> str | None:
    return next((pattern for pattern in configs if matches(pattern, name)), None)


def _check_configs(configs: object, names: list[str]) -> None:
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


def _obstacle(module: nn.Module, w: Tensor) -> str | None:
    if nn.parameter.is_lazy(w) or w.numel() == 0:
        return "it has no weights"
    if w.ndim != 2:
        return f"its weight has {w.ndim} dimensions"
    if type(w) is not nn.Parameter:
        return f"its weight is a {type(w).__name__}"
    if _needs_dense_weight(module):
        return f"{type(module).__name__}.forward does more with the weight than multiply by it"
    return None


def _needs_dense_weight(module: nn.Module) -> bool:
    """Tries a subclass's own `forward` on a copy whose tensors are on the meta device."""
    has_own_forward = isinstance(module, nn.Linear) and type(module).forward is not nn.Linear.forward
    if not has_own_forward or any(module.children()):  # the copy would share its children
        return False
    trial: Any = copy.copy(module)
    trial._parameters = {name: p if p is None else p.to("meta") for name, p in module._parameters.items()}
    trial._buffers = {name: b if b is None else b.to("meta") for name, b in module._buffers.items()}
    try:
        x = trial.weight.new_empty(2, trial.weight.shape[1])
        w = MarlinQTensor.from_float(trial.weight, marlin_int4(search=False))
        trial._parameters["weight"] = nn.Parameter(w, requires_grad=False)
        type(module).forward(trial, x)
    except Exception as error:  # any other failure is the trial's own, such as an argument that it lacks
        return isinstance(error, UnsupportedError)
    return False


def _describe(module: nn.Module, attribute: str, w: Tensor) -> str:
    if isinstance(module, nn.Embedding):
        return "an embedding"
    if is_linear(module) or isinstance(module, nn.utils.parametrize.ParametrizationList):
        return "the layer computes its weight from it"
    if not nn.parameter.is_lazy(w) and w.ndim == 3 and not isinstance(module, nn.modules.conv._ConvNd):
        return Unforeseen(f"a 3-D weight of {type(module).__name__}, such as stacked experts")
    return f"{type(module).__name__} is not a linear layer"
