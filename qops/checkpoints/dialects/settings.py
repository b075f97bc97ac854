"""The settings that several dialects share, because one tool writes them whichever format it exports."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

SPELLINGS = {
    "quant_method": ("method",),
    "bits": ("w_bit", "wbits"),
    "group_size": ("q_group_size",),
    "checkpoint_format": ("format",),
}


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These say how the codes were found, or which kernel the tool would take. No reader needs them.
HISTORY = words("""
    quant_method meta producer provider backend
    damp_percent damp_auto_increment true_sequential static_groups act_group_aware mse
    model_name_or_path model_file_base_name dataset tokenizer batch_size pad_token_id model_seqlen
    block_name_to_quantize module_name_preceding_first_block cache_block_outputs
    max_input_length use_cuda_fp16 use_exllama disable_exllama exllama_config
    autoround_version iters lr minmax_lr amp nsamples n_samples seqlen train_bs gradient_accumulate_steps
    enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input use_quant_input low_gpu_mem_usage
    quant_block_list to_quant_block_names scale_dtype
""")
# AutoRound's account of its scheme.
SCHEME = words("bits group_size sym data_type act_bits act_data_type act_group_size act_sym act_dynamic")
# Any of these asks for a quantized KV cache, and the others only describe it.
CACHE = words("kv_cache_scheme kv_cache_quant_algo static_kv_dtype static_attention_dtype")
CACHE_DETAILS = words("""
    kv_cache_quantized_layers kv_cache_schema_version kv_cache_deployment_supported
    static_kv_granularity static_attention_granularity attention_input_activations
""")
# The weights were multiplied by a matrix whose inverse must be applied to each input.
ROTATIONS = words("rotation rotation_config rotation_configs spinquant_config hadamard_config")


def respell(config: Mapping[str, Any]) -> dict[str, Any]:
    """`config` without nulls, and with one spelling for each key."""
    if isinstance(nested := config.get("quantization"), Mapping):  # ModelOpt's own file
        config = {"quant_method": "modelopt", **config, **nested, "quantization": None}
    config = {key: value for key, value in config.items() if value is not None}
    for key, others in SPELLINGS.items():
        for other in others:
            if other in config:
                config.setdefault(key, config[other])
    return config
