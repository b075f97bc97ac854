"""Writes stacked experts under the names that other readers look for, and tells them which are float."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from qops.checkpoints.dialects import readers
from qops.checkpoints.dialects.compressed_tensors import CompressedTensorsWriter
from qops.checkpoints.dialects.dialect import Writer, under_any_prefix
from qops.checkpoints.experts import linear_stand_in
from qops.checkpoints.key_map import KeyMap, usual_conversions
from qops.quantize.experts import Experts, find_experts
from qops.quantize.experts.form import DOWN, Form
from qops.quantize.roles import is_linear
from qops.scheme import PlainWeight
from qops.tensor import MarlinQTensor, to_plain

_USUAL, _MIXTRALS = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
_Tensors = Iterator[tuple[str, Tensor]]  # with their keys in the file


def stacked_modules(model: Any) -> list[str]:
    """The names of all that hold stacks of experts, whether or not qops can run them."""
    found = find_experts(model)
    return [
        name
        for name, module in model.named_modules()
        if name in found or (name.endswith(".experts") and any(w.ndim == 3 for w in module.parameters(False)))
    ]


def fits_mxfp4(model: Any, state: Mapping[str, Tensor]) -> bool:
    """Whether all experts are gpt-oss's in whole groups of MXFP4, and no other weight is quantized."""
    keys = {key for each in _runnable(model) if _is_gpt_oss(each.form) for key in _keys(each)}
    quantized = {key: w for key, w in state.items() if isinstance(w, MarlinQTensor)}
    return quantized.keys() == keys and all(
        w.scheme.weight_type == "mxfp4" and w.shape[-1] % w.scheme.group_size == 0 for w in quantized.values()
    )


def _runnable(model: Any) -> list[Experts]:
    return [each for each in find_experts(model).values() if isinstance(each, Experts)]


def _keys(experts: Experts) -> list[str]:
    return [f"{experts.name}.{name}" for name in experts.form.names]


def _is_gpt_oss(form: Form) -> bool:
    return form.interleaved and form.has_bias


def _plain(stack: Any, expert: int) -> PlainWeight:
    """Without the empty groups that even an expert out with the others."""
    plain = to_plain(stack[expert])
    return plain if plain.group_index is None else plain.inputs(slice(None))


def _rows(form: Form) -> list[tuple[int, slice]]:
    """For an expert's gate, up and down: which of its two weights has it, and where."""
    return [(0, slice(form.width)), *[(0, slice(form.width, None))] * form.gated, (1, slice(None))]


class ExpertsSaver:
    """Making one writes a model's experts: `tensors` take the place of the keys `replaced` of `state`.

    `file_keys` has the keys in the file by the model's, and `stacks` are what `stacked_modules` gave.
    """

    def __init__(
        self,
        model: Any,
        state: Mapping[str, Tensor],
        writer: Writer,
        file_keys: Mapping[str, str],
        stacks: Sequence[str],
    ) -> None:
        self.model, self.state, self.writer, self.stacks = model, state, writer, stacks
        # A module's name in the file is that of its matrices: a router's bias may lie elsewhere.
        matrices = [key for key in file_keys if state[key].ndim >= 2]
        self.renamed = {key.rpartition(".")[0]: file_keys[key].rpartition(".")[0] for key in matrices}
        self.quantized = [key for key, w in state.items() if isinstance(w, MarlinQTensor)]
        self.tensors: dict[str, Tensor] = {}
        self.replaced: set[str] = set()
        self.schemes: set[Any] = set()  # of all matrices so far
        if not (stacks and self.quantized):
            return
        self.keys = KeyMap(model, usual_conversions(model))
        if writer.stacks_experts and not fits_mxfp4(model, state):
            raise ValueError(
                "cannot save as mxfp4, which holds gpt-oss with all its experts in MXFP4 and all else in "
                "float: use compressed-tensors"
            )
        for experts in _runnable(model):
            if all(key in state for key in _keys(experts)):
                try:
                    own = dict(self._layer(experts, [state[key] for key in _keys(experts)]))
                except ValueError as error:
                    raise ValueError(f"cannot save {experts.name}: {error}") from None
                self.tensors |= own
                self.replaced.update(_keys(experts) if own else ())

    def _layer(self, experts: Experts, weights: list) -> _Tensors:
        layer, (leaves, route) = self.renamed.get(experts.name, experts.name), self._route(experts)
        leaves, kinds = leaves[not experts.form.gated :], {isinstance(w, MarlinQTensor) for w in weights}
        if len(kinds) > 1:
            raise ValueError("one of its two weights is in float: quantize both, or neither")
        if False in kinds:
            tensors = self._float(layer, leaves, route, experts.form, weights)
        elif self.writer.stacks_experts:
            tensors = self._stacked(layer, experts.form, weights)
        else:
            tensors = self._one_by_one(layer, leaves, route, experts.form, weights)
        for key, t in tensors:
            yield key, t.to("cpu", memory_format=torch.contiguous_format, copy=True)

    def _route(self, experts: Experts) -> tuple[Sequence[str], readers.Route]:
        """The names of an expert's gate, up and down, and what transformers does with such tensors."""
        patch: Any = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(experts.module).__name__, {})
        if "compressed-tensors" in patch.get("quantization_methods", ()):
            return _USUAL, readers.Route.KEEPS_APART
        for leaves in _USUAL, _MIXTRALS:
            key = f"{self.renamed.get(experts.name, experts.name)}.0.{leaves[-1]}.weight"
            if self.keys.resolve(key) == ([f"{experts.name}.{DOWN}"], True):
                return leaves, readers.Route.STACKS
        return _USUAL, readers.Route.NONE

    def _one_by_one(
        self,
        layer: str,
        leaves: Sequence[str],
        route: readers.Route,
        form: Form,
        weights: list[MarlinQTensor],
    ) -> _Tensors:
        writer, linear = self.writer, linear_stand_in(weights[0].dtype)
        names, peers = (
            writer.experts.setdefault(layer, []),
            [(w.shape[-1], w.scheme.group_size) for w in weights],
        )
        for expert in range(form.count):
            plains = [_plain(w, expert) for w in weights]
            for leaf, (which, rows) in zip(leaves, _rows(form), strict=True):
                names.append(name := f"{layer}.{expert}.{leaf}")
                for part, t in writer.add_matrix(name, linear, plains[which].channels(rows), peers).items():
                    yield f"{name}.{part}", t
        own = {writer.schemes[name] for name in names}
        self.schemes |= own
        said, misreads = readers.stacking_objections(self.schemes, route)
        writer.stops_transformers |= misreads
        for objection in (*said, *readers.experts_objections(own, _is_gpt_oss(form))):
            writer.objections.setdefault(objection, layer)

    def _stacked(self, layer: str, form: Form, weights: list[MarlinQTensor]) -> _Tensors:
        """In the model's own order of channels."""
        for name, w in zip(form.names, weights, strict=True):
            rows = form.from_qops(name, torch.arange(w.shape[1], device=w.device)[:, None]).flatten()
            plains = (_plain(w, expert).channels(rows) for expert in range(form.count))
            parts = defaultdict(list)
            for plain in plains:
                for part, t in self.writer.add_matrix(
                    f"{layer}.{name}", linear_stand_in(), plain, ()
                ).items():
                    parts[part].append(t)
            yield from ((f"{layer}.{name}_{part}", torch.stack(ts)) for part, ts in parts.items())

    def _float(
        self, layer: str, leaves: Sequence[str], route: readers.Route, form: Form, weights: list[Tensor]
    ) -> _Tensors:
        """Nothing, if they can stay stacked. In compressed-tensors, transformers stacks no float ones."""
        is_compressed = isinstance(self.writer, CompressedTensorsWriter)
        if route is readers.Route.KEEPS_APART:  # and vLLM takes all of Llama-4's layers in one way
            splits = is_compressed or any(self.state[key].ndim == 3 for key in self.quantized)
        elif (splits := leaves[-1] == _MIXTRALS[-1]) and is_compressed:
            self.writer.objections.setdefault(readers.FLOAT_STACKS, layer)
            return
        for expert in range(form.count) if splits else ():
            own = [form.to_qops(name, w[expert]) for name, w in zip(form.names, weights, strict=True)]
            for leaf, (which, rows) in zip(leaves, _rows(form), strict=True):
                yield f"{layer}.{expert}.{leaf}.weight", own[which][rows]

    def float_patterns(self) -> list[str]:
        """For float experts and routers. The engines take them for linear layers, under other prefixes."""
        holders = {key.rpartition(".")[0] for key in self.quantized}
        names: list[str] = []
        for parent in (stack.rpartition(".")[0] for stack in self.stacks):
            names += (
                name
                for leaf, child in self.model.get_submodule(parent).named_children()
                if (name := f"{parent}.{leaf}") not in holders
                and not is_linear(child)
                and any(w.ndim >= 2 for w in child.parameters(recurse=False))
            )
        # The engines also build blocks that transformers has no place for, such as a drafter's.
        spare = self.state.keys() - self.model.state_dict().keys()
        names += sorted(match[0] for key in spare if (match := re.match(r".*\.experts\b", key)))
        taken = {part for key in self.quantized for part in key.split(".")}
        patterns = (
            under_any_prefix(each, holders) if (leaf := each.rpartition(".")[2]) in taken else rf".*\.{leaf}"
            for name in dict.fromkeys(names)
            for each in (self.renamed.get(name, name), name)
        )
        return [rf"{pattern}(\..*)?$" for pattern in dict.fromkeys(patterns)]
