"""Which of transformers' classes a checkpoint is for, and what another class adds to it."""

from __future__ import annotations

from typing import Any

import transformers
from transformers import PreTrainedModel

from qops.quantize.roles import HEAD, spared

# For a config that names no class of today's: the first that takes it, with whether it has an encoder.
_GUESSES = (
    ("AutoModelForImageTextToText", None),
    ("AutoModelForSpeechSeq2Seq", True),
    ("AutoModelForSeq2SeqLM", True),
    ("AutoModelForCausalLM", None),
)


def class_for(config: Any, trust_remote_code: bool | None = None) -> Any:
    """The class that the config names, or an auto class that leads to it."""
    name = next(iter(config.architectures or ()), None)
    own = getattr(transformers, name, None) if isinstance(name, str) else None
    fits = isinstance(own, type) and issubclass(own, PreTrainedModel) and own.config_class is type(config)
    if trust_remote_code or not fits:
        for auto, target in (getattr(config, "auto_map", None) or {}).items():
            if (
                auto.startswith("AutoModel")
                and str(target).endswith(f".{name}")
                and hasattr(transformers, auto)
            ):
                return getattr(transformers, auto)
    if fits:
        return own
    for auto, has_encoder in _GUESSES:
        guess = getattr(transformers, auto)
        if has_encoder in (None, config.is_encoder_decoder) and type(config) in guess._model_mapping:
            return guess
    is_remote = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ())
    return transformers.AutoModelForCausalLM if is_remote else transformers.AutoModel


def task_head(model: Any) -> set[str]:
    """The tensors of heads that a fine-tuning may start afresh. A vocabulary's weight is not among them."""
    roles, vocabulary = spared(model), model.get_output_embeddings()
    return {
        f"{path}.{name}"
        for path, module in model.named_modules(remove_duplicate=False)
        if module in roles and roles[module].what == HEAD
        for name in (*module._parameters, *module._buffers)
        if not (module is vocabulary and name == "weight")
    }


def is_repurposed(model: Any) -> bool:
    """Whether the checkpoint was saved from another class, so that it may well lack this one's head."""
    return type(model).__name__ not in (model.config.architectures or ())
