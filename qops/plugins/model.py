"""Stands between an engine's model and its checkpoint, and finishes the model once all its layers are in."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import nn

from qops.fuse.setting import is_enabled
from qops.plugins.gates import fuse_gate
from qops.plugins.methods import Experts, Linear, Method
from qops.plugins.settings import Settings
from qops.plugins.stream import Stream, Weights
from qops.plugins.weights import layout_of
from qops.quantize.roles import HEAD_NAMES

OnReady = Callable[[str, str], None]  # takes the line for the log, and all that compiled code assumes
# An engine's model does not show its parts' roles, as transformers' does. Their names must do.
_SPARED = re.compile(
    rf"vis(ual|ion)|audio|projector|\b(gate|router|shared_expert_gate|{'|'.join(HEAD_NAMES)})\b"
)
_MIXTRAL = {".mlp.": ".block_sparse_moe.", ".gate_proj.": ".w1.", ".up_proj.": ".w3.", ".down_proj.": ".w2."}


def adopt(model: nn.Module, asked: Any, has_lora: bool, linear_types: tuple, on_ready: OnReady) -> None:
    """`asked` is the engine's quantization config. A draft model's layers may have another, or none."""
    found = (vars(module).get("quant_method") for module in model.modules())
    if methods := list(dict.fromkeys(method for method in found if isinstance(method, Method))):
        Served(model, methods, has_lora, linear_types, on_ready)
    elif isinstance(asked, Settings) and not asked.has_served:
        raise ValueError(
            f"{type(model).__name__} is not supported: the engine offers qops none of its layers"
        )


class Served:
    """One model on one rank. Every load and reload goes through its `load_weights`, which this replaces."""

    def __init__(
        self, model: Any, methods: list[Method], has_lora: bool, linear_types: tuple, on_ready: OnReady
    ) -> None:
        self.model, self.methods, self.linear_types, self.on_ready = model, methods, linear_types, on_ready
        self.settings = settings = methods[0].settings
        self.fuses_gates = is_enabled() and not has_lora  # an adapter adds to gate and up
        self.weights = [weight for method in self.methods for weight in method.weights]
        self.unloaded = set(self.methods)
        for method in self.methods:
            method.on_loaded = self._on_loaded
            for weight in method.weights:
                weight.dummy_config = None if _SPARED.search(method.name) else settings.config
                weight.config = None if settings.dialect else weight.dummy_config
        self.form = next((method.form for method in self.methods if isinstance(method, Experts)), None)
        self.stream = Stream(settings.dialect, self.weights[0].dtype, settings.transposed, self.form)
        children = {name.rpartition(".")[2] for name, _ in model.named_modules()}
        self.is_mixtral = "block_sparse_moe" in children and "mlp" not in children

        for inner in model.modules():  # a language model that was made on its own, within a larger one
            if hasattr(vars(inner).get("load_weights"), "served"):
                del inner.load_weights
        model.load_weights = functools.update_wrapper(
            functools.partial(self._load, model.load_weights), model.load_weights
        )
        model.load_weights.served = self

    def _load(self, load: Callable[..., Any], weights: Weights, *args: Any, **kwargs: Any) -> Any:
        is_first = bool(self.unloaded)
        for weight in self.weights:
            weight.open()
        if self.form and self.form.interleaved and not self.weights[0].is_ours:
            raise NotImplementedError("vLLM would lose a reload of gpt-oss's experts: start it again")
        weights = self.stream(weights, is_first)
        try:
            return load(_in_mixtrals_names(weights) if self.is_mixtral else weights, *args, **kwargs)
        except BaseException:
            self.stream.abandon()
            raise
        finally:
            for weight in self.weights:
                if weight.is_ours and not is_first:
                    weight.close()

    def _on_loaded(self, method: Method) -> None:
        if self.unloaded == {method}:
            for module in list(self.model.modules()) if self.fuses_gates else ():
                fuse_gate(module)
            self.on_ready(self._report(), self._layout())
        self.unloaded.discard(method)

    def _report(self) -> str:
        def schemes(method: Method) -> list[Any]:
            return [part.scheme for weight in method.weights for part in weight.parts]

        running = [method for method in self.methods if any(schemes(method))]
        if not running and not self.settings.has_served:
            raise ValueError("the checkpoint has no quantized layer that qops could run")
        self.settings.has_served = True
        floats = []
        for name, module in self.model.named_modules():
            method = getattr(module, "quant_method", None)
            if isinstance(method, Linear) and method in running:
                floats += [f"a part of {name}"] * (None in schemes(method))
            elif isinstance(module, self.linear_types) and method not in running:
                floats.append(name)
        stacks = sum(isinstance(method, Experts) for method in running)
        gates = sum(isinstance(method, Linear) and bool(method.gate) for method in running)
        kinds = ", ".join(sorted({s.weight_type for method in running for s in schemes(method) if s}))
        experts = f" and {stacks} blocks of experts" if stacks else ""
        kinds += "" if self.settings.dialect else ", quantized on loading"
        return (
            f"qops runs {len(running) - stacks} linear layers{experts} ({kinds}), "
            f"{gates} with the gate fused. In float: {_summary(floats) or 'none'}"
        )

    def _layout(self) -> str:
        held = ([part.whole for part in weight.parts] for weight in self.weights)
        return repr([*map(layout_of, held), *(getattr(method, "gate", "") for method in self.methods)])


def _in_mixtrals_names(weights: Weights) -> Weights:
    """GPTQModel saves such models under the names that transformers gives their modules."""
    for key, t in weights:
        for old, new in _MIXTRAL.items() if ".mlp." in key else ():
            key = key.replace(old, new)
        yield key, t


def _summary(names: list[str]) -> str:
    """Names that differ only in their numbers stand once."""
    patterns = {name: re.sub(r"\.\d+\b", ".*", name) for name in names}
    counts = Counter(patterns.values())
    shown = (name if counts[p] == 1 else f"{p} ({counts[p]})" for name, p in patterns.items())
    return ", ".join(dict.fromkeys(shown))
