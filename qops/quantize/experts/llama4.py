"""Llama-4's experts, which lack transformers' interface: its own forward sends each token through them all.

Pickled models name these classes. They keep the stock names, by which device maps and plans find modules.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from transformers.models.llama4 import modeling_llama4 as modeling

from qops.quantize.experts import routed


class Llama4TextExperts(modeling.Llama4TextExperts):
    stock = modeling.Llama4TextExperts

    def forward(
        self, hidden_states: Tensor, ids: Tensor | None = None, weights: Tensor | None = None
    ) -> Tensor:
        if ids is None or weights is None:
            return self.stock.forward(routed.as_float(self), hidden_states)
        return routed.run(self, hidden_states, ids, weights)


class Llama4TextMoe(modeling.Llama4TextMoe):
    stock = modeling.Llama4TextMoe

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        if not (isinstance(self.experts, Llama4TextExperts) and routed.stays_quantized(self.experts)):
            return super().forward(hidden_states)
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.top_k, dim=-1)  # the router has made all others zero
        return self.shared_expert(x) + self.experts(x, ids, weights), logits


def route(moe: Any) -> None:
    routed.become(moe, Llama4TextMoe)
    routed.become(moe.experts, Llama4TextExperts)


def unroute(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is Llama4TextMoe:
            routed.become(module, module.stock)
