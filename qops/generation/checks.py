"""Which calls of `generate` the loop can take. Each check raises `Declined`, with a reason for the user."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

from qops.generation.cache import Declined
from qops.generation.decoder import stretches

# transformers keeps these from a custom loop, or acts on them before it.
_OWN_LOOPS = "assistant_model", "custom_generate", "synced_gpus"
_OWN_SETTINGS = "output_attentions", "output_hidden_states", "prefill_chunk_size", "token_healing"
_CACHE_LAYERS = {DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer}
_STEP_ARGUMENTS = {"input_ids", "position_ids", "attention_mask", "use_cache", "logits_to_keep"}


def check_call(model: Any, arguments: dict[str, Any], setting: Any) -> None:
    """`model` is as the user gave it, perhaps within a wrapper. `setting(name)` is what the call will use."""
    for name in _OWN_LOOPS:
        if arguments.get(name):
            raise Declined(f"{name} is given")
    for name in _OWN_SETTINGS:
        if setting(name):
            raise Declined(f"{name} is set")
    if (setting("guidance_scale") or 1) != 1:
        raise Declined("guidance_scale runs the model a second time")
    if setting("cache_implementation") not in (None, "dynamic", "static", "hybrid"):
        raise Declined(f"cache_implementation is {setting('cache_implementation')!r}")
    if model.config.is_encoder_decoder:
        raise Declined("the model has an encoder")
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise Declined("the adapter adds virtual tokens")


def check_model(model: Any, settings: Any, cache: Any, end: int) -> None:
    """`end` is the length that a sequence may reach."""
    if (mode := settings.get_generation_mode().value) not in ("greedy_search", "sample"):
        raise Declined(f"the mode is {mode.replace('_', ' ')}")
    if model.training and _trains_otherwise(model):
        raise Declined("the model is in training mode; call model.eval()")
    devices = {t.device for t in itertools.chain(model.parameters(), model.buffers())}
    if len(devices) > 1 or model.device.type not in ("cpu", "cuda"):
        raise Declined(f"the model is on {', '.join(sorted(map(str, devices)))}")
    if torch.is_autocast_enabled(model.device.type):
        raise Declined("autocast is on")
    for name, module in model.named_modules():
        hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        # transformers leaves its own behind once it has recorded hidden states, and they then do nothing.
        if any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks):
            raise Declined(f"{name or 'the model'} has a hook, which a replayed step would not call")
        if stretches(module) and (isinstance(module.rope_type, dict) or end > _trained_length(module.config)):
            raise Declined("the rotary embedding may stretch within this answer")

    config = model.config.get_text_config(decoder=True)
    if hasattr(config, "original_max_position_embeddings") and end > config.original_max_position_embeddings:
        raise Declined(f"the model reads all again after {config.original_max_position_embeddings} tokens")
    if type(cache) is not DynamicCache or cache.offloading:
        raise Declined(
            f"the cache is {'offloaded' if getattr(cache, 'offloading', 0) else type(cache).__name__}"
        )
    layers = (*cache.layers, *DynamicCache(config=model.config).layers)
    if odd := {type(layer) for layer in layers} - _CACHE_LAYERS:
        raise Declined(f"its cache has a {odd.pop().__name__}")
    if any(getattr(layer, "record_past", False) for layer in cache.layers):
        raise Declined("the cache records its past states")
    if getattr(config, "attention_chunk_size", None) and not getattr(config, "layer_types", None):
        raise Declined("its attention is chunked, and its config does not say in which layers")


def _trains_otherwise(model: Any) -> bool:
    """Whether training mode adds noise to a step, or takes its cache away."""
    settings = vars(model.config.get_text_config(decoder=True))
    noises = [value for name, value in settings.items() if "drop" in name or "jitter" in name]
    noises += [module.p for module in model.modules() if isinstance(module, torch.nn.Dropout)]
    return any(noises) or model.is_gradient_checkpointing


def _trained_length(config: Any) -> int:
    is_long = config.rope_parameters["rope_type"] == "longrope"
    return (
        config.rope_parameters["original_max_position_embeddings"]
        if is_long
        else config.max_position_embeddings
    )


def check_step(arguments: dict[str, Any], cache: Any) -> None:
    """`arguments` are what transformers would give the model for a token after the first."""
    for name, value in arguments.items():
        if name not in _STEP_ARGUMENTS and value is not cache and (isinstance(value, Tensor) or value):
            raise Declined(f"each step would need {name}")


def padding_of(mask: Tensor) -> Tensor:
    """How many positions each row skips at its start."""
    seen = mask.bool()
    if (seen[:, :-1] & ~seen[:, 1:]).any():
        raise Declined("attention_mask has zeros after ones; pad on the left")
    return (~seen).sum(1)
