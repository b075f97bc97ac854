"""A block of experts as one linear layer after another, on the rows that each expert got.

The layers are `linear`, so they run on the back end that serves it: on the CPU, the compiled kernel. The host
reads the routing, which is free there and bars CUDA graphs elsewhere. A *row* is one slot of one token.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from qops.backends import dispatch
from qops.backends.experts_block import Block
from qops.layout import PackedWeight


def sort_rows(ids: Tensor, count: int) -> tuple[Tensor, dict[int, int]]:
    """The rows that have an expert, in the experts' order, and how many each expert that is in use has."""
    ids = ids.flatten()
    rows = ((ids >= 0) & (ids < count)).nonzero()[:, 0]
    experts, order = ids[rows].sort(stable=True)
    used, sizes = experts.unique_consecutive(return_counts=True)
    return rows[order], dict(zip(used.tolist(), sizes.tolist(), strict=True))


def _grouped(x: Tensor, w: PackedWeight, sizes: dict[int, int]) -> Tensor:
    linear, parts = torch.ops.qops.linear.default, zip(sizes, x.split(list(sizes.values())), strict=True)
    with torch._C._AutoDispatchBelowADInplaceOrView():  # autograd would cost more than a small expert
        return torch.cat([linear(rows, *w.expert(expert), None, None) for expert, rows in parts])


def experts(x: Tensor, ids: Tensor, weights: Tensor, block: Block) -> Tensor:
    (tokens, slots), (rows, sizes) = ids.shape, sort_rows(ids, block.num_experts)
    if not sizes:
        return torch.zeros_like(x, memory_format=torch.contiguous_format)
    expert_of_row, weight_of_row = ids.flatten()[rows], weights.flatten()[rows, None].float()

    sums = _grouped(x.float()[rows // slots], block.gate_up, sizes)
    if block.weight_input:
        sums *= weight_of_row
    if block.gate_up_bias is not None:
        sums += block.gate_up_bias[expert_of_row]

    results = _grouped(block.hidden(sums).to(x.dtype).float(), block.down, sizes)
    if block.down_bias is not None:
        results += block.down_bias[expert_of_row]
    if not block.weight_input:
        results *= weight_of_row
    by_slot = results.new_zeros(tokens * slots, x.shape[1]).index_copy_(0, rows, results)
    y, *others = by_slot.view(tokens, slots, -1).unbind(1)
    for other in others:
        y += other
    return y.to(x.dtype).contiguous()


def gradients(grad_y: Tensor, x: Tensor, ids: Tensor, weights: Tensor, block: Block) -> list[Tensor]:
    """Those of x, the weights and each bias that exists. One expert at a time is decoded, and runs again."""
    (rows, sizes), decode = (
        sort_rows(ids, block.num_experts),
        dispatch.dequantize_backend(x.device).dequantize,
    )
    inputs = x, weights.flatten(), block.gate_up_bias, block.down_bias
    totals = [x.new_zeros(() if t is None else t.shape, dtype=torch.float32) for t in inputs]
    grad_x, grad_weights, grad_gate_up_bias, grad_down_bias = totals
    dtype = torch.float32 if x.is_cpu else x.dtype  # few processors multiply 16-bit matrices well

    for expert, own in zip(sizes, rows.split(list(sizes.values())), strict=True):
        gate_up, down = decode(block.gate_up.expert(expert), dtype), decode(block.down.expert(expert), dtype)
        tokens, weight = own // ids.shape[1], weights.flatten()[own, None].float()
        before, after = (weight, 1.0) if block.weight_input else (1.0, weight)
        product, grad_result = F.linear(x[tokens].to(dtype), gate_up).float(), grad_y[tokens].to(dtype)
        sums = product * before + (0 if block.gate_up_bias is None else block.gate_up_bias[expert])
        grad_hidden = (grad_result @ down).float()  # but for the weight `after`
        grad_sums = block.hidden_backward(sums, grad_hidden * after)

        grad_x.index_put_((tokens,), ((grad_sums * before).to(dtype) @ gate_up).float(), accumulate=True)
        terms = grad_sums * product if block.weight_input else grad_hidden * block.hidden(sums)
        grad_weights[own] = terms.sum(1)
        if block.gate_up_bias is not None:
            grad_gate_up_bias[expert] = grad_sums.sum(0)
        if block.down_bias is not None:
            grad_down_bias[expert] = (grad_result.float() * after).sum(0)
            if not block.weight_input:
                grad_weights[own] += (grad_result.float() * block.down_bias[expert]).sum(1)
    return [total.to(t.dtype) for total, t in zip(totals, inputs, strict=True) if t is not None]
