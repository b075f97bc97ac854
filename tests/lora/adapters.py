"""Writes random adapters as PEFT would, and says what they should compute by merging them into the weights."""

import copy
import json

import torch
from safetensors.torch import save_file
from torch import nn

import qops
from qops.quantize.layers import is_conv1d


class Block(nn.Module):
    """Three layers that share an input, then one that sees its tokens flattened."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 64)
        self.q_proj, self.k_proj, self.v_proj = nn.Linear(64, 96), nn.Linear(64, 32), nn.Linear(64, 32, False)
        self.out = nn.Linear(160, 50)

    def forward(self, ids):
        x = self.embed(ids)
        h = torch.cat([self.q_proj(x), self.k_proj(x), self.v_proj(x)], -1).tanh()
        return self.out(h.flatten(0, -2)).view(*ids.shape, -1)


def _matrix(module):
    """The weight as [N, K]."""
    return module.weight.T if isinstance(module, nn.Embedding) or is_conv1d(module) else module.weight


def write(folder, model, layers=None, rank=4, dora=False, **config):
    """Saves an adapter for `layers` in `folder`, and returns a float copy of the model with it merged in."""
    merged, tensors = copy.deepcopy(model), {}
    qops.lora.attach.detach(merged)
    for name in layers or [name for name, _ in model.named_children()]:
        module = merged.get_submodule(name)
        w = module.weight
        module.weight = nn.Parameter(w.dequantize() if isinstance(w, qops.MarlinQTensor) else w.clone())
        w = _matrix(module).detach()
        a, b = torch.randn(rank, w.shape[1]) / rank**0.5, torch.randn(len(w), rank) * w.std().item() / 4
        keys = (
            ("embedding_A", "embedding_B") if isinstance(module, nn.Embedding) else ("A.weight", "B.weight")
        )
        tensors |= {f"{name}.lora_{keys[0]}": a, f"{name}.lora_{keys[1]}": b}
        w += 2 * (b @ a).to(w)
        if dora:
            gain = torch.rand(len(w)) + 0.5
            tensors[f"{name}.lora_magnitude_vector"] = w.float().norm(dim=1).cpu() * gain
            w *= gain[:, None].to(w)
    folder.mkdir(parents=True)
    save_file(
        {f"base_model.model.{key}": t for key, t in tensors.items()}, folder / "adapter_model.safetensors"
    )
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "use_dora": dora, **config}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return merged


def assert_near(actual, expected, limit=None):
    """Relative L2 error of each sequence. A GPU multiplies float32 in fewer bits."""
    limit = limit or (1e-5 if actual.is_cpu else 2e-2)
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu().double().flatten(1), expected.detach().cpu().double().flatten(1)
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert (errors < limit).all(), errors
