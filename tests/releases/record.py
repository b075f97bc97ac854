"""Saves small files with this version, for later ones to open: `python -m tests.releases.record`."""

import json
import re
from pathlib import Path

import torch
import transformers

import qops

HERE = Path(__file__).parent
INT4 = qops.marlin_int4(32)
MIXED = {
    "q_proj": qops.marlin_fp8(),
    "k_proj": qops.marlin_nvfp4(),
    "v_proj": qops.marlin_mxfp4(),
    "o_proj": qops.marlin_int8(),
    "gate_proj": qops.w4a8_fp8(32),
    "up_proj": qops.qqq_w4a8(32),
    "down_proj": INT4,  # with a short last group
}
CHECKPOINTS = {
    "compressed-tensors": MIXED,
    "gptq": {"down_proj": INT4, "o_proj": qops.marlin_int8(), "*": qops.marlin_int4(-1, symmetric=True)},
    "qqq": {"down_proj": qops.qqq_w4a8(32), "*": qops.qqq_w4a8(-1)},
}


def fingerprint(w):
    """A few float64 sums that every element, and its place, has a part in. Far smaller than the weight."""
    w = (w.float().dequantize() if isinstance(w, qops.MarlinQTensor) else w).detach().double().flatten()
    return torch.arange(1, 5, dtype=torch.float64).outer(torch.arange(len(w)).double()).add(1).sin() @ w


def describe(tensors):
    """The fingerprint and the meaning of each tensor."""
    return {
        name: {
            "shape": list(w.shape),
            "dtype": str(w.dtype),
            "scheme": [w.scheme.weight_type, w.scheme.group_size, w.scheme.activations]
            if isinstance(w, qops.MarlinQTensor)
            else None,
            "sums": fingerprint(w).tolist(),
        }
        for name, w in tensors.items()
    }


def llama(inner, kv_heads):
    sizes = {"vocab_size": 4, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.LlamaConfig(intermediate_size=inner, num_key_value_heads=kv_heads, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)


def version():
    return re.search(r'^version = "(.*)"', (HERE.parents[1] / "pyproject.toml").read_text(), re.MULTILINE)[1]


def record(folder):
    folder.mkdir()
    torch.manual_seed(0)
    state = torch.load(HERE / "0.1.0/state_dict.pt", weights_only=True)  # one weight of each kind
    torch.save(state, folder / "state_dict.pt")
    expected = {"state_dict.pt": describe(state)}
    for format, configs in CHECKPOINTS.items():
        model = llama(inner=64, kv_heads=4) if format == "qqq" else llama(inner=48, kv_heads=1)
        qops.quantize_(model, configs)
        model.save_pretrained(folder / format, format=format)
        (folder / format / "generation_config.json").unlink()
        expected[format] = describe(model.state_dict())
    lines = (
        f'"{name}/{key}": {json.dumps(facts)}'
        for name, each in expected.items()
        for key, facts in each.items()
    )
    (folder / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record(HERE / version())
