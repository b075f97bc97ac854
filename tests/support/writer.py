"""Writes random checkpoints as other tools do, in NumPy and with no help from qops.

Each layer function takes (n, k) and returns its tensors by name, and the float32 [N, K] weight they stand for.
"""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
Q = "model.layers.0.self_attn.q_proj"


def tiny(model_type="llama", dtype=torch.float16, hidden=128, inner=192, **options):
    sizes = {"hidden_size": hidden, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 96}
    if model_type != "gpt2":
        sizes |= {"intermediate_size": inner, "num_key_value_heads": 2}
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(model_type, **(sizes | tokens | options))
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def pack_rows(fields, bits, word_bits=32, order=None, minus=0):
    """Packs each row, lowest field first, and subtracts `minus` from each whole word."""
    count = word_bits // bits
    fields = np.pad(fields.numpy().astype(np.uint64), ((0, 0), (0, -fields.shape[1] % count)))
    fields = fields.reshape(len(fields), -1, count)[..., order or list(range(count))]
    words = (fields << np.arange(0, word_bits, bits, dtype=np.uint64)).sum(-1) - np.uint64(minus)
    return torch.from_numpy(words.astype(f"uint{word_bits}").view(f"int{word_bits}"))


def integers(n, k, bits, group_size, sym, shuffle=False):
    g_idx = torch.arange(k) // (k if group_size == -1 else group_size)
    table = n, int(g_idx.max()) + 1
    g_idx = g_idx[torch.randperm(k)] if shuffle else g_idx
    codes, scales = torch.randint(2**bits, (n, k)), ((torch.rand(table) + 0.5) * 0.1 / 2**bits).half()
    zeros = torch.full(table, 2 ** (bits - 1)) if sym else torch.randint(2**bits, table)
    return codes, scales, zeros, g_idx.int(), (codes - zeros[:, g_idx]) * scales[:, g_idx].float()


def gptq(n, k, bits=4, group_size=64, sym=True, desc_act=False, v2=False, word_bits=32):
    codes, scales, zeros, g_idx, w = integers(n, k, bits, group_size, sym, desc_act)
    ones = 0 if v2 else (2**word_bits - 1) // (2**bits - 1)
    qweight, qzeros = pack_rows(codes, bits, word_bits).T, pack_rows(zeros.T, bits, word_bits, minus=ones)
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T, "g_idx": g_idx}, w


def awq(n, k, group_size=64, zero_point=True):
    codes, scales, zeros, _, w = integers(n, k, 4, group_size, not zero_point)
    qweight, qzeros = (pack_rows(t.T, 4, order=[0, 2, 4, 6, 1, 3, 5, 7]) for t in (codes, zeros))
    return {"qweight": qweight, "scales": scales.T} | ({"qzeros": qzeros} if zero_point else {}), w


def marlin(n, k, group_size=128):
    codes, scales, _, _, w = integers(n, k, 4, group_size, True)
    t, u, lane, j, p = np.indices((k // 16, n // 64, 32, 4, 8))
    e = np.array([0, 2, 4, 6, 1, 3, 5, 7])[p]
    inputs = 16 * t + 2 * (lane % 4) + np.array([0, 1, 8, 9])[e % 4]
    fields = codes[64 * u + 16 * j + 8 * (e // 4) + lane // 4, inputs]
    if scales.shape[1] > 1:
        run = [8 * c + a for a in range(8) for c in range(8)]
    else:
        run = [2 * a + c % 2 + 8 * (c // 2) for a in range(4) for c in range(8)]
    s = scales.T.reshape(-1, len(run))[:, run].reshape(-1, n)
    return {"B": pack_rows(fields.reshape(k // 16, -1), 4), "s": s}, w


def ct_int(n, k, bits=4, group_size=64, sym=True, actorder=False, packed=True, packed_zeros=True):
    codes, scales, zeros, g_idx, w = integers(n, k, bits, group_size, sym, actorder)
    tensors = {"weight_scale": scales} | ({"weight_g_idx": g_idx} if actorder else {})
    if packed:
        tensors |= {"weight_packed": pack_rows(codes, bits), "weight_shape": torch.tensor([n, k])}
    else:
        tensors["weight"] = (codes - 2 ** (bits - 1)).to(torch.int8)
    if not sym:
        signed = (zeros - 2 ** (bits - 1)).to(torch.int8)
        tensors["weight_zero_point"] = pack_rows(zeros.T, bits).T if packed and packed_zeros else signed
    return tensors, w


def ct_fp8(n, k, block=(1, None), dtype=torch.float32):
    """`block` is the channels and inputs that share a scale, with None for all."""
    rows, columns = block[0] or n, block[1] or k
    weight = (torch.randn(n, k) * 50).to(torch.float8_e4m3fn)
    scales = ((torch.rand(-(-n // rows), -(-k // columns)) + 0.5) * 1e-3).to(dtype)
    w = weight.float() * scales[torch.arange(n) // rows][:, torch.arange(k) // columns]
    stored = scales.flatten() if block == (None, None) else scales
    return {"weight": weight, "weight_scale": stored, "input_scale": torch.ones(1)}, w


def ct_mxfp4(n, k):
    codes, scales = torch.randint(16, (n, k)), torch.randint(117, 122, (n, -(-k // 32)), dtype=torch.uint8)
    w = E2M1[codes] * 2.0 ** (scales.int() - 127)[:, torch.arange(k) // 32]
    return {"weight_packed": pack_rows(codes, 4, 8).view(torch.uint8), "weight_scale": scales}, w


def ct_group(targets=("Linear",), input_activations=None, **weights):
    weights = {"num_bits": 4, "type": "int", "symmetric": True} | weights
    return {"targets": list(targets), "weights": weights, "input_activations": input_activations}


def ct_config(*groups, format="pack-quantized", ignore=("lm_head",)):
    groups = {f"group_{i}": group for i, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups, "ignore": ignore}


def write(folder, model, settings, layer, head=False):
    """Saves `model` with `layer(name, n, k)` for each linear layer (None leaves it), and gives it those weights.

    Returns the float32 weights by layer.
    """
    model.save_pretrained(folder, save_original_format=False)
    weights = {}
    with Edit(folder) as files:
        files.config["quantization_config"] = settings
        for name, module in model.named_modules():
            conv = isinstance(module, Conv1D)
            if not (conv or isinstance(module, torch.nn.Linear)) or (name == "lm_head" and not head):
                continue
            if result := layer(name, *module.weight.shape[:: -1 if conv else 1]):
                files.tensors.pop(f"{name}.weight", None)
                files.tensors |= {f"{name}.{part}": t for part, t in result[0].items()}
                weights[name] = result[1].T if conv else result[1]
                module.weight = torch.nn.Parameter(weights[name].to(model.dtype))
    return weights


class Edit:
    """Within it, changes to `config` and `tensors` are changes to a folder's files."""

    def __init__(self, folder):
        self.config_path, self.weights_path = Path(folder, "config.json"), Path(folder, "model.safetensors")

    def __enter__(self):
        self.config = json.loads(self.config_path.read_text())
        self.settings = self.config.get("quantization_config")
        self.tensors = {key: t.clone() for key, t in load_file(self.weights_path).items()}
        return self

    def __exit__(self, *error):
        self.config_path.write_text(json.dumps(self.config))
        tensors = {key: t.contiguous() for key, t in self.tensors.items()}
        save_file(tensors, self.weights_path, metadata={"format": "pt"})
