"""Tiny mixtures of experts from transformers, in float."""

import torch
import transformers as T

from tests.support.models import DECODER

_LATENT = {
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 32,
}
_GROUPED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
_LINEAR |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
# Where a class holds its experts transposed, one parameter is square: no shape would show a mistake in that.
MIXTURES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4},
    "qwen3_next": _LINEAR
    | {"num_experts": 4, "shared_expert_intermediate_size": 32}
    | {"layer_types": ["linear_attention", "full_attention"]},
    "deepseek_v3": _GROUPED | _LATENT | {"head_dim": 16},
    "glm4_moe": _GROUPED,
    "gpt_oss": {"num_local_experts": 4, "sliding_window": 5, "swiglu_limit": 1.5},
    "llama4_text": {"num_local_experts": 4, "intermediate_size": 32, "intermediate_size_mlp": 64}
    | {"no_rope_layers": [1, 0]},
}


def mixture(family="qwen3_moe", **settings):
    torch.manual_seed(0)
    sizes = DECODER | {"num_hidden_layers": 2, "moe_intermediate_size": 32, "num_experts_per_tok": 2}
    sizes |= {"initializer_range": 0.2, "eos_token_id": None, "bos_token_id": 1}
    config = T.AutoConfig.for_model(family, **sizes | MIXTURES.get(family, {}) | settings)
    model = T.AutoModelForCausalLM.from_config(config).eval()
    for name, w in model.named_parameters():
        if name.endswith("proj_bias") or (w.ndim >= 2 and not w.is_meta and not w.any()):
            w.data.normal_(std=0.2)
    return model


def experts_of(model):
    """Each module of stacked experts."""
    return [module for name, module in model.named_modules() if name.endswith(".experts")]
