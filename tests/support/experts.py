"""Random blocks of experts, and the float64 reference that all back ends are held to."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

import qops
from qops.tensor import from_plain
from tests.support.weights import assert_within, exact_terms, random_plain

ROUTINGS = ("uniform", "skewed", "one_expert", "repeats", "strays", "none")
OPTIONS = {
    "default": {},
    "gpt_oss": {"bias": True, "alpha": 1.702, "limit": 1.0, "up_offset": 1.0},  # a limit that is often met
    "llama4": {"weight_input": True},
    "gelu": {"activation": "gelu", "bias": True, "weight_input": True},
    "gelu_tanh": {"activation": "gelu_tanh"},
    "relu": {"activation": "relu", "gated": False, "bias": True, "limit": 1.0},
    "relu2": {"activation": "relu2", "gated": False},
}


def random_routing(routing, tokens, count, top_k, device="cpu"):
    """Ids and weights. Only "repeats" and "one_expert" give a token an expert twice, unless there are too few."""
    scores = torch.rand(tokens, count, device=device)
    if routing == "skewed":  # Zipf's law, which leaves late experts empty
        scores = scores.log() * torch.arange(1, count + 1, device=device) ** 2
    ids = scores.argsort(1, descending=True)[:, torch.arange(top_k, device=device) % count]
    weights = torch.rand(tokens, top_k, device=device) + 0.1
    if routing == "one_expert":
        ids = torch.full_like(ids, count - 1)
    elif routing == "repeats":
        ids = torch.randint_like(ids, min(count, 2))
    elif routing in ("strays", "none"):
        strays = torch.tensor([-1, count, count + 64, -(2**31), 2**31 - 1], device=device)
        is_stray = torch.rand_like(weights) < (0.4 if routing == "strays" else 2)
        ids = torch.where(is_stray, strays[torch.randint_like(ids, len(strays))], ids)
        weights = weights.masked_fill(is_stray, math.nan)
    return ids, weights


@dataclass(frozen=True)
class Case:
    """The arguments of `qops.experts`, and each expert's weights in the plain form."""

    x: torch.Tensor
    gate_up: qops.MarlinQTensor
    down: qops.MarlinQTensor
    ids: torch.Tensor
    weights: torch.Tensor
    options: dict
    plains: tuple

    def run(self, experts=qops.experts):
        return experts(self.x, self.gate_up, self.down, self.ids, self.weights, **self.options)

    def with_tokens(self, index):
        return replace(self, x=self.x[index], ids=self.ids[index], weights=self.weights[index])

    def exact(self, compute_dtype=None):
        """The float64 result, which autograd can follow, and how far rounding may move each element.

        Each product is allowed what `assert_linear` allows it. The first one's errors reach the hidden vector
        through the activation, and with that vector's own rounding they add up like a random walk in the second.
        """
        x, option = self.x.double().flatten(0, -2), self.options.get
        ids, weights = self.ids.flatten(0, -2), self.weights.double().flatten(0, -2)
        info, u = torch.finfo(self.x.dtype), torch.finfo(compute_dtype or self.x.dtype).eps / 2
        floor = info.smallest_normal * info.eps

        def product(inputs, plain, bias):
            w, size = exact_terms(plain)
            result, norm = inputs @ w.T + bias, (inputs.square() @ size.square().T).sqrt()
            error = (4 * u + 2**-23 * w.shape[1] ** 0.5) * norm + 2 * u * (result.abs() + abs(bias))
            # A weight may be subnormal, and so may the result, which each slot rounds for itself.
            return result, error + floor * (inputs.abs().sum(1, keepdim=True) + 0.5), size

        y, bound = torch.zeros_like(x), torch.zeros_like(x)
        for e in sorted(set(ids.flatten().tolist()) & set(range(len(self.down)))):
            tokens, slots = (ids == e).nonzero().unbind(1)
            weight = weights[tokens, slots, None]
            before, after = (weight, 1) if option("weight_input") else (1, weight)
            biases = [
                0 if b is None else b[e].double() for b in (option("gate_up_bias"), option("down_bias"))
            ]
            sums, slack, _ = product(x[tokens] * before, self.plains[0][e], biases[0])
            hidden = self._hidden(sums)
            result, error, size = product(hidden, self.plains[1][e], biases[1])

            signs = torch.where(torch.arange(sums.shape[1], device=x.device) < hidden.shape[1], 1, -1)
            corners = torch.stack([self._hidden(sums + slack * s) for s in (1, -1, signs, -signs)])
            # An activation is itself off by a few float32 roundings of its argument.
            gate, up = self._factors(sums)
            moved = (corners - hidden).abs().amax(0) + 4 * u * hidden.abs() + 2**-22 * abs(gate * up) + floor
            error = error + (moved.square() @ size.square().T).sqrt()
            y = y.index_add(0, tokens, result * after)
            bound = bound.index_add(0, tokens, error * abs(after))
        return y.view(self.x.shape), (bound + info.eps * y.abs() + floor).detach().view(self.x.shape)

    def _factors(self, sums):
        width, limit = self.down.shape[2], self.options.get("limit") or math.inf
        gate, up = sums[:, :width].clamp(max=limit), sums[:, width:].clamp(-limit, limit)
        return gate, up + self.options.get("up_offset", 0) if up.shape[1] else 1

    def _hidden(self, sums):
        v, up = self._factors(sums)
        functions = {
            "silu": lambda: v / (1 + (-self.options.get("alpha", 1) * v).exp()),
            "gelu": lambda: v * torch.special.ndtr(v),
            "gelu_tanh": lambda: F.gelu(v, approximate="tanh"),
            "relu": lambda: v * (v > 0),
            "relu2": lambda: v * v * (v > 0),
        }
        return functions[self.options.get("activation", "silu")]() * up

    def check(self, y, compute_dtype=None):
        """`compute_dtype` is what a back end multiplies float32 activations as, if that is less."""
        assert_within(y, *self.exact(compute_dtype), self.x.dtype)


def random_case(
    kind="int4_g64",
    tokens=5,
    count=4,
    top_k=2,
    size=128,
    width=96,
    dtype=torch.bfloat16,
    device="cpu",
    routing="uniform",
    gated=True,
    bias=False,
    **options,
):
    """`count` experts of a kind in `KINDS`, with H = `size` and I = `width`. Each has its own act-order."""
    shapes = (width * (1 + gated), size), (size, width)
    plains = tuple([random_plain(kind, n, k, dtype, device) for _ in range(count)] for n, k in shapes)
    gate_up, down = (torch.stack([from_plain(plain, dtype) for plain in layer]) for layer in plains)
    # Sums of about 1 meet the activations where they bend, and keep float16 in range.
    norm = exact_terms(plains[0][0])[0].square().sum(1).mean().sqrt().clamp(min=1e-2)
    x = (torch.randn(tokens, size, device=device) / norm).to(dtype)
    if bias:
        for name, (n, _) in zip(("gate_up_bias", "down_bias"), shapes, strict=True):
            options[name] = torch.randn(count, n, device=device).to(dtype)
    return Case(x, gate_up, down, *random_routing(routing, tokens, count, top_k, device), options, plains)
