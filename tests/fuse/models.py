"""Small quantized layers and models for the tests of fusion."""

import re

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table

from qops import marlin_int4, quantize_
from qops.fuse.layers import fuse_layers
from qops.fuse.norms import fuse_norms
from qops.tensor import from_plain
from tests.support.weights import random_plain

K, BF16 = 256, torch.bfloat16


def layer(n=64, kind="int4_g128", bias=False, device="cpu", dtype=BF16, k=K):
    linear = nn.Linear(k, n, bias, device, dtype)
    linear.weight = nn.Parameter(from_plain(random_plain(kind, n, k, dtype, device), dtype), False)
    return linear


class Model(nn.Module):
    """`formula(x, *layers)`."""

    def __init__(self, formula, *layers):
        super().__init__()
        self.formula, self.layers = formula, nn.ModuleList(layers)

    def forward(self, x):
        return self.formula(x, *self.layers)


def each(x, *layers):
    return [one(x) for one in layers]


def tokens(*shape, device="cpu"):
    return torch.randn(*shape, K, dtype=BF16, device=device)


def decoder(family, device="cpu", blocks=1):
    transformers = pytest.importorskip("transformers")
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=100, hidden_size=K, intermediate_size=384, num_hidden_layers=blocks, **heads
    )
    model = transformers.AutoModel.from_config(config).to(device, BF16).eval()
    quantize_(model, marlin_int4())
    return model


def calls_in(code):
    """The ops of qops in Inductor's code, in their order."""
    return " ".join(re.findall(r"^ +(?:\w+ = )?torch\.ops\._?qops\.(\w+)", code, re.MULTILINE))


def assert_same(got, expected):
    """The CPU runs the same code either way. A GPU may split the sums of a wider launch in another way."""
    for y, ref in zip(got, expected, strict=True):
        step = torch.finfo(ref.dtype).eps if ref.is_cuda else 0
        torch.testing.assert_close(y, ref, rtol=step, atol=step * ref.abs().max().item() / 64)


def assert_near(y, ref):
    """For results that differ in where they were rounded to bfloat16."""
    assert (y.shape, y.dtype) == (ref.shape, ref.dtype)
    assert (y.float() - ref.float()).norm() < 2 * torch.finfo(BF16).eps * ref.float().norm()


def describe(node):
    if node.target is torch.ops._qops.rms_norm.default:
        return "add_norm" if node.args[1] else "norm"
    if node.target is torch.ops._qops.linear_many.default:
        return f"{node.args[-1] or 'many'}{[int(extent.meta['val'].shape[0]) for extent in node.args[2]]}"
    return node.target._opname


@torch.no_grad()
def fused(model, x, check=assert_same, dynamic=False):
    """The layers and norms of the rewritten graph, once its results have been held to the eager ones."""
    calls = []

    def rewrite(module, inputs):
        fuse_layers(module.graph)
        fuse_norms(module.graph)
        module.graph.lint()
        module.recompile()
        calls.extend(
            describe(node)
            for node in module.graph.nodes
            if re.search(r"qops\.(linear|rms)", str(node.target))
        )
        return module

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=rewrite, decompositions=select_decomp_table())
    check(torch.compile(model, fullgraph=True, backend=backend, dynamic=dynamic)(x.clone()), model(x.clone()))
    return " ".join(calls)
