"""transformers' own mapping from a checkpoint's names to a model's."""

from __future__ import annotations

import copy
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter, WeightRenaming, rename_source_key


class KeyMap:
    """Where transformers sends each key of a checkpoint, given its renamings and conversions."""

    def __init__(self, model: Any, transforms: list) -> None:
        self.prefix, self.targets = model.base_model_prefix, model.state_dict()
        transforms = copy.deepcopy(transforms)  # they remember having been used
        self.renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
        self.converters = [t for t in transforms if isinstance(t, WeightConverter)]

    def renamed(self, key: str) -> str:
        """The key as a converter sees it."""
        return rename_source_key(key, self.renamings, [])[0]

    def resolve(self, key: str) -> tuple[list[str], bool]:
        """The model's tensors that `key` fills, and whether it is merged, split or reshaped on the way."""
        target, pattern = rename_source_key(key, self.renamings, self.converters, self.prefix, self.targets)
        if target not in self.targets:
            return [key] if key in self.targets else [], False
        if pattern is None:
            return [target], False
        patterns = next(c.target_patterns for c in self.converters if pattern in c.source_patterns)
        return [target.replace(patterns[0], other) for other in patterns], True

    def operations(self, key: str) -> list[Any]:
        """What transformers does to the tensor on the way."""
        _, pattern = rename_source_key(key, self.renamings, self.converters)
        return next((c.operations for c in self.converters if pattern in c.source_patterns), [])


def usual_conversions(model: Any) -> list:
    """The architecture's, with any that loading added. The engines know Mixtral by its own names alone."""
    usual = get_model_conversion_mapping(model, add_legacy=False)
    usual = [each for each in usual if not isinstance(each, PrefixChange)]
    known = {(repr(each), each.scope_prefix) for each in usual}
    used = getattr(model, "_weight_conversions", None) or ()
    return [*(each for each in used if (repr(each), each.scope_prefix) not in known), *usual]
