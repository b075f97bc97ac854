"""Methods that qops gives to one transformers model, and not to its class."""

from __future__ import annotations

import copy
import warnings
import weakref
from typing import Any

from qops.tensor import MarlinQTensor
from qops.tensor.errors import UnsupportedError


class StandIn:
    """Stands in one model's attributes, in front of its class's method."""

    def __init__(self, model: Any) -> None:
        # A strong reference would be a cycle, and keep the weights until the next garbage collection. But in
        # `from_pretrained(...).save_pretrained(...)` the model is gone before the call: then its twin serves.
        self.model, self.twin = weakref.ref(model), twin_of(model)

    def __getstate__(self) -> tuple:
        return self.model(), self.twin

    def __setstate__(self, state: tuple) -> None:
        model, self.twin = state
        self.model = weakref.ref(self.twin if model is None else model)

    def owner(self) -> Any:
        model = self.model()
        return self.twin if model is None else model


def twin_of(model: Any) -> Any:
    """A model with the same layers, whose attributes can be set without touching `model`."""
    twin = copy.copy(model)
    for name, attribute in vars(model).items():
        if isinstance(attribute, StandIn):
            del vars(twin)[name]
    return twin


class ResizeTokenEmbeddings(StandIn):
    """transformers replaces the embedding before it looks at the head, which may then refuse."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.owner()
        embedding, was_quantized = model.get_input_embeddings(), has_quantized_head(model)
        weight, count = embedding.weight, embedding.weight.shape[0]
        data = weight.data
        try:
            resized = type(model).resize_token_embeddings(model, *args, **kwargs)
        except (UnsupportedError, TypeError) as error:
            if not was_quantized:
                raise
            weight.data, embedding.num_embeddings = data, count
            model.set_input_embeddings(embedding)
            raise UnsupportedError(
                "the head is quantized, so resize the embeddings before quantizing it. The model is unchanged"
            ) from error
        if was_quantized and not has_quantized_head(model):
            warnings.warn("resizing has left the head in float: quantize_ it again", stacklevel=2)
        return resized


def has_quantized_head(model: Any) -> bool:
    return isinstance(getattr(model.get_output_embeddings(), "weight", None), MarlinQTensor)
