"""Small language models with random weights, whose greedy answers vary."""

import torch
import transformers

import qops

VOCABULARY = 100
FAMILIES = {
    "llama": {},
    "qwen3": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 32},
    "gemma3_text": {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt2": {},
}


def tiny(family="llama", device="cpu", dtype=torch.float32, **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "initializer_range": 0.2}
    sizes |= {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0, "tie_word_embeddings": False}
    config = transformers.AutoConfig.for_model(family, **sizes | FAMILIES.get(family, {}) | settings)
    attention = {"attn_implementation": "eager"} if family == "gemma2" else {}  # SDPA has no soft cap
    model = transformers.AutoModelForCausalLM.from_config(config, **attention).to(device, dtype).eval()
    qops.quantize_(model, qops.marlin_int4(search=False))
    return model


def prompts(*lengths, device="cpu", seed=0):
    """A batch that is padded on the left."""
    generator = torch.Generator().manual_seed(seed)  # not the global one, which threads would share
    ids = torch.randint(3, VOCABULARY, (len(lengths), max(lengths)), generator=generator)
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}


def assert_same_answer(model, seed=1, **arguments):
    """Returns it."""
    torch.manual_seed(seed)
    expected = model.generate(**arguments)
    torch.manual_seed(seed)
    assert qops.generate(model, **arguments).tolist() == expected.tolist()
    return expected


def assert_right_logits(model, inputs, tokens=12, **arguments):
    """Holds each step's logits to those of one pass over the whole answer. Rounding may change a token."""
    options = {"max_new_tokens": tokens, "return_dict_in_generate": True, "output_logits": True}
    answer = qops.generate(model, **inputs, **options, **arguments)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, tokens - 1), value=1)
    with torch.no_grad():
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        expected = model(answer.sequences[:, :-1], attention_mask=mask, position_ids=positions).logits
    got, expected = torch.stack(answer.logits, 1), expected[:, -tokens:].float()
    errors = (got - expected).norm(dim=-1) / expected.norm(dim=-1)
    # A GPU multiplies float32 activations as bfloat16.
    bound = (
        1e-4
        if model.device.type == "cpu" and model.dtype == torch.float32
        else 8 * torch.finfo(torch.bfloat16).eps
    )
    assert errors.max() < bound
    return answer
