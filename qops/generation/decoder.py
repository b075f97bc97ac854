"""A model as a decode step needs it: with our attention, and with one compilation for all its blocks.

Nothing stays on the model. Each change is an entry in the `__dict__` of a module or a config, which is there
only while the model's Python runs a step.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from qops.generation.cache import ATTENTION, Declined, Rings, cache_keyword, expand

# A block's first module. A wrong guess costs time, and changes no result.
_FIRST_NORMS = "input_layernorm", "ln_1"
_ABSENT = object()
_Change = tuple[dict[str, Any], str, Any]


def block_compiler() -> Callable:
    """Dynamo counts its compilations by code object, so each model gets its own."""
    return torch.compile(types.FunctionType(_run_block.__code__.replace(), globals()), dynamic=False)


def _run_block(forward: Callable, next_norm: Callable | None, args: tuple, kwargs: dict) -> tuple:
    """A block ends in a residual add. Running the next one's norm here lets that take the add for free."""
    y = forward(*args, **kwargs)
    return y, next_norm(y) if next_norm is not None and isinstance(y, Tensor) else None


class _Ahead:
    """A block's first norm, whose result the block before has computed."""

    def __init__(self, norm: nn.Module) -> None:
        self.norm, self.stock = norm, norm.forward
        self.x: Any = None
        self.y: Any = None

    def forward(self, x: Tensor) -> Tensor:
        return self.y if x is self.x else self.stock(x)


class Decoder:
    """Runs one token of each row through `model`, which has that many `layers` in its cache."""

    def __init__(self, model: Any, layers: int) -> None:
        self.owner, self.blocks = _blocks_of(model, layers)
        # The user may have compiled the whole of it, for caches other than ours.
        self.forward = inspect.unwrap(
            model.forward, stop=lambda f: not hasattr(f, "_torchdynamo_orig_callable")
        )
        self.keyword = cache_keyword(model)
        modules: list[Any] = list(self.owner.modules())
        configs = {id(m.config): m.config for m in modules if "config" in vars(m)}
        self.changes: list[_Change] = [
            (vars(config), "_attn_implementation_internal", ATTENTION) for config in configs.values()
        ]
        self.changes += [
            (vars(m), "expand_kv", functools.partial(expand, m.expand_kv))
            for m in modules
            if hasattr(m, "expand_kv")
        ]
        # Within its trained length, such an embedding is a plain one. It would ask the GPU for the length.
        for rotary in filter(stretches, modules):
            self.changes.append((vars(rotary), "rope_type", "default"))
            self.changes.append((rotary._buffers, "inv_freq", rotary.original_inv_freq.to(model.device)))

    def __call__(self, tokens: Tensor, positions: Tensor, cache: Rings, compiled: Callable | None) -> Tensor:
        """The float32 logits, [rows, vocabulary]."""
        with _changed(self.changes + (self._compiling(cache, compiled) if compiled else [])):
            given = {self.keyword: cache, "use_cache": True, "return_dict": True}
            # Without a mask, some models look for padding on the host.
            given["attention_mask"] = torch.ones_like(tokens)
            return self.forward(input_ids=tokens, position_ids=positions, **given).logits[:, -1].float()

    def _compiling(self, cache: Rings, compiled: Callable) -> list[_Change]:
        """One compilation serves all blocks if none knows its place, so each is handed its own ring."""
        norms = [next((getattr(b, n) for n in _FIRST_NORMS if hasattr(b, n)), None) for b in self.blocks]
        aheads = [_Ahead(norm) for norm in norms] if all(isinstance(n, nn.Module) for n in norms) else []  # type: ignore[arg-type]

        def run(index: int, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
            args = tuple(cache.part(index) if a is cache else a for a in args)
            kwargs = {name: cache.part(index) if a is cache else a for name, a in kwargs.items()}
            mine = following = None
            if aheads and args:  # the last block runs the first one's norm, in vain, to stay like the others
                mine, following = aheads[index], aheads[(index + 1) % len(aheads)]
                if mine.x is not args[0]:
                    mine.x, mine.y = args[0], mine.stock(args[0])
            for t in tree_leaves((args, kwargs, mine and mine.y, getattr(cache.part(index), "spans", None))):
                if isinstance(t, Tensor) and t.ndim > 1 and len(t) == len(cache.spans):
                    torch._dynamo.maybe_mark_dynamic(t, 0)
            y, normalized = compiled(forward, following and following.stock, args, kwargs)
            if mine and following:
                mine.x = mine.y = None
                following.x, following.y = y, normalized
            return y

        changes: list[_Change] = [(vars(ahead.norm), "forward", ahead.forward) for ahead in aheads]
        recurrent = (module for index in cache.states for module in self.blocks[index].modules())
        changes += [(vars(module), "layer_idx", 0) for module in recurrent if "layer_idx" in vars(module)]
        return changes + [
            (vars(block), "forward", functools.partial(run, index, block.forward))
            for index, block in enumerate(self.blocks)
        ]


def stretches(module: nn.Module) -> bool:
    """Whether this is a rotary embedding whose frequencies depend on the length of the sequence."""
    kind = vars(module).get("rope_type", "")
    return any(name in str(kind) for name in ("dynamic", "longrope"))


def _blocks_of(model: nn.Module, count: int) -> tuple[nn.Module, nn.ModuleList]:
    """The list in which block i uses layer i of the cache, and the module that holds it."""

    def places(block: nn.Module) -> set[Any]:
        return {vars(module).get("layer_idx") for module in block.modules()} - {None}

    for owner in model.modules():
        for blocks in owner.children():
            is_stack = isinstance(blocks, nn.ModuleList) and len(blocks) == count
            if is_stack and all(places(block) == {i} for i, block in enumerate(blocks.children())):
                return owner, blocks  # type: ignore[return-value]
    raise Declined("its blocks do not each have one layer of the cache")


@contextlib.contextmanager
def _changed(changes: list[_Change]) -> Iterator[None]:
    before = [(holder, name, holder.get(name, _ABSENT)) for holder, name, _ in changes]
    try:
        for holder, name, value in changes:
            holder[name] = value
        yield
    finally:
        for holder, name, value in before:
            if value is _ABSENT:
                holder.pop(name, None)
            else:
                holder[name] = value
