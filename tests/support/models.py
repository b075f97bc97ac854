"""Tiny transformers models of each kind, with inputs for them."""

import torch
import transformers as T

TEXT = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pad_token_id": 0,
}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 32}
VISION = TEXT | {"image_size": 28, "patch_size": 14}
IDS = torch.arange(3, 11).view(1, 8)
SEQ2SEQ = {"input_ids": IDS, "decoder_input_ids": IDS}


def whisper():
    sizes = {f"{side}_{what}": size for side in ("encoder", "decoder") for what, size in _WHISPER.items()}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    config = T.WhisperConfig(vocab_size=96, d_model=64, max_source_positions=4, **sizes, **tokens)
    return T.WhisperForConditionalGeneration(config)


def gemma3():
    vision = VISION | {"vision_use_head": False}
    config = T.Gemma3Config(text_config=DECODER, vision_config=vision, mm_tokens_per_image=4)
    return T.Gemma3ForConditionalGeneration(config)


def t5():
    return T.T5ForConditionalGeneration(T.T5Config(vocab_size=96, d_model=64, d_ff=64, d_kv=8, num_layers=1))


_WHISPER = {"layers": 1, "ffn_dim": 64, "attention_heads": 2}
# Each with its inputs, and the parts whose linear layers stay in float.
KINDS = {
    "speech": (whisper, {"input_features": torch.ones(1, 80, 8), "decoder_input_ids": IDS}, ["proj_out"]),
    "vision-language": (gemma3, {"input_ids": IDS}, ["vision_tower", "lm_head"]),
    "encoder-decoder": (t5, SEQ2SEQ, [".wo", "lm_head"]),
    "encoder": (lambda: T.BertModel(T.BertConfig(**TEXT)), {"input_ids": IDS}, ["pooler"]),
    "masked": (lambda: T.BertForMaskedLM(T.BertConfig(**TEXT)), {"input_ids": IDS}, ["cls."]),
    "reward": (
        lambda: T.LlamaForSequenceClassification(T.LlamaConfig(**DECODER)),
        {"input_ids": IDS},
        ["score"],
    ),
    "two towers": (
        lambda: T.CLIPModel(T.CLIPConfig(text_config=TEXT, vision_config=VISION, projection_dim=32)),
        {"input_ids": IDS, "pixel_values": torch.ones(1, 3, 28, 28)},
        ["_projection"],
    ),
}


def llama(**options):
    return T.LlamaForCausalLM(T.LlamaConfig(**DECODER, **options)).eval()
