"""What a layer is to its model. The model's structure says that, so no architecture has code of its own."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

TRANSFORMERS = "transformers.modeling_utils", "PreTrainedModel"
DIFFUSERS = "diffusers.models.modeling_utils", "ModelMixin"
HEAD = "the model's head"
ROUTER = "a router of experts"
HEAD_NAMES = ("lm_head", "score", "classifier", "qa_outputs", "value_head")


class Role(NamedTuple):
    what: str
    part: str  # the name of the module that has it: the layer, or one that holds the layer


def is_instance(module: nn.Module, library: str, name: str) -> bool:
    """It never imports the library: if nobody has, there is no such module."""
    return isinstance(module, getattr(sys.modules.get(library), name, ()))


def is_conv1d(module: nn.Module) -> bool:
    """Whether this is transformers' `Conv1D`: a linear layer whose weight is [K, N]."""
    return is_instance(module, "transformers.pytorch_utils", "Conv1D")


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def spared(model: nn.Module) -> dict[nn.Module, Role]:
    """The modules that stay in float unless they are asked for."""
    names = {module: name for name, module in model.named_modules()}
    vocabularies = {m.num_embeddings for m in names if isinstance(m, nn.Embedding)}
    roles: dict[nn.Module, Role] = {}
    for module, name in names.items():
        leaf, width = name.rpartition(".")[2], getattr(module, "out_features", None)
        is_head = leaf == "lm_head" or (leaf in HEAD_NAMES and is_linear(module))
        own = [(module, HEAD)] * (is_head or (leaf in ("head", "output") and width in vocabularies))
        for part, what in (*own, *_parts(module)):
            if isinstance(part, nn.Module) and part in names:
                for each in part.modules():
                    # A tower's own head belongs to the tower, but an adapter is one wherever it is.
                    if each not in roles or what != HEAD:
                        roles[each] = Role(what, names[part])
    return roles


def _parts(module: Any) -> Iterator[tuple[Any, str]]:
    """Those with a role that this module shows."""
    # transformers and timm have these methods.
    getters = (getattr(module, name, None) for name in ("get_output_embeddings", "get_classifier"))
    yield from ((get(), HEAD) for get in getters if callable(get))
    if is_instance(module, *TRANSFORMERS) or is_instance(module, *DIFFUSERS):
        yield from ((head, HEAD) for head in _heads(module))
    if is_instance(module, *TRANSFORMERS):
        yield from ((tower, "outside the language model") for tower in _towers(module))
    yield from ((router, ROUTER) for router in _routers(module))
    # These two lists of children are transformers' and PEFT's own.
    fragile = set(getattr(module, "_keep_in_fp32_modules", None) or ())
    for path, child in module.named_modules() if fragile else ():
        if path.rpartition(".")[2] in fragile:
            yield child, "marked by the model as needing float32"
    for path in getattr(module, "adapter_layer_names", ()):
        yield getattr(module, path, None), "part of an adapter"


def _routers(block: nn.Module) -> list[nn.Module]:
    """Those beside a block's experts that give scores: for each expert, or a few that no matrix takes.

    A shared expert may be as wide as the experts are many, but it comes back to the width of its input.
    """
    children = dict(block.named_children())
    counts = {child: n for name, child in children.items() if (n := _count_experts(name, child)) is not None}
    if not counts:
        return []
    shapes = {child: _matrices(child) for child in children.values()}
    taken = {k for each in shapes.values() for _, k in each}

    def gives_scores(own: list[tuple[int, int]]) -> bool:
        if len(own) > 1 and any(n == own[0][1] for n, _ in own):
            return False
        return any(n in counts.values() or (n < k and n not in taken) for n, k in own)

    return [child for child, own in shapes.items() if child not in counts and gives_scores(own)]


def _count_experts(name: str, module: nn.Module) -> int | None:
    """How many experts this module is, stacked or in a list. None if it is something else."""
    stacks = [w for w in module.parameters(recurse=False) if not nn.parameter.is_lazy(w) and w.ndim == 3]
    if stacks and "expert" in f"{name} {type(module).__name__}".lower():
        return len(stacks[0])
    if isinstance(module, nn.ModuleList | nn.ModuleDict) and "expert" in name:
        return len(module)
    return getattr(module, "num_experts", 0) if name == "experts" else None


def _matrices(module: nn.Module) -> list[tuple[int, int]]:
    """The outputs and inputs of each, in the order of their definition."""
    found = []
    for each in module.modules():
        for w in each.parameters(recurse=False):
            if not nn.parameter.is_lazy(w) and w.ndim >= 2:
                n, k = w.shape[-2:]
                found.append((k, n) if is_conv1d(each) else (n, k))
    return found


def _has_blocks(module: nn.Module) -> bool:
    lists = (each for each in module.modules() if isinstance(each, nn.ModuleList))
    blocks = (block for each in lists for block in each if not is_linear(block))
    return is_instance(module, *TRANSFORMERS) or any(any(map(is_linear, b.modules())) for b in blocks)


def _heads(model: Any) -> list[nn.Module]:
    """What a task adds to its base model, or else what follows the last blocks, as a pooler does."""
    children = list(model.children())
    bodies = [child for child in children if _has_blocks(child)]
    if not bodies:
        return []
    if getattr(model, "base_model", model) not in children:
        children = children[children.index(bodies[-1]) :]
    return [child for child in children if child not in bodies]


def _towers(model: Any) -> list[nn.Module]:
    """The encoders of images and sound around a language model, and their projections."""
    text = model.config.get_text_config(decoder=True)
    if type(text) is type(model.config) or model.config.is_encoder_decoder or not hasattr(text, "use_cache"):
        return []

    def speaks(module: Any) -> bool:
        return any(is_instance(m, *TRANSFORMERS) and type(m.config) is type(text) for m in module.modules())

    children = list(model.children())
    if not any(map(speaks, children)) or model.base_model in children:  # its base has them, if any does
        return []
    return [child for child in children if not speaks(child) and child is not model.get_output_embeddings()]
