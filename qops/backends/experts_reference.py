"""A block of experts as one linear layer after another, on the rows that each expert got.

The layers are `linear`, so they run on the back end that serves it: on the CPU, the compiled kernel. The host
reads the routing, except while a CUDA graph is captured. A *row* is one slot of one token.
"""

from __future__ import annotations

import functools
import operator

import torch
import torch.nn.functional as F
from torch import Tensor

from qops.backends import dispatch
from qops.backends.experts_block import Block
from qops.layout import PackedWeight


def _sort_rows(ids: Tensor, count: int) -> tuple[Tensor, dict[int, int]]:
    """The rows that have an expert, in the experts' order, and how many each expert that is in use has."""
    ids = ids.flatten()
    rows = ((ids >= 0) & (ids < count)).nonzero()[:, 0]
    experts, order = ids[rows].sort(stable=True)
    used, sizes = experts.unique_consecutive(return_counts=True)
    return rows[order], dict(zip(used.tolist(), sizes.tolist(), strict=True))


def _is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def _grouped(x: Tensor, w: PackedWeight, sizes: dict[int, int]) -> Tensor:
    parts = zip(sizes, x.split(list(sizes.values())), strict=True)
    return torch.cat([_linear(rows, w.expert(expert)) for expert, rows in parts])


def _row_by_row(x: Tensor, w: PackedWeight, experts: Tensor) -> Tensor:
    """Each row copies its expert, by an index that only the device reads."""
    stacks = (w.map(operator.itemgetter(index)) for index in experts.split(1))
    return torch.cat([_linear(row, one.expert(0)) for row, one in zip(x.split(1), stacks, strict=True)])


def _linear(x: Tensor, w: PackedWeight) -> Tensor:
    return torch.ops.qops.linear.default(x, *w, None, None)


def experts(x: Tensor, ids: Tensor, weights: Tensor, block: Block) -> Tensor:
    (tokens, slots), ids = ids.shape, ids.flatten()
    if is_blind := _is_capturing(x):
        rows, expert_of_row = torch.arange(len(ids), device=x.device), ids.clamp(0, block.num_experts - 1)
        multiply = functools.partial(_row_by_row, experts=expert_of_row)
    else:
        rows, sizes = _sort_rows(ids, block.num_experts)
        expert_of_row, multiply = ids[rows], functools.partial(_grouped, sizes=sizes)
    if len(rows) == 0:
        return x.new_zeros(x.shape)
    weight_of_row = weights.flatten()[rows, None].float()

    sums = multiply(x.float()[rows // slots], block.gate_up)
    if block.weight_input:
        sums *= weight_of_row
    if block.gate_up_bias is not None:
        sums += block.gate_up_bias[expert_of_row]
    results = multiply(block.hidden(sums).to(x.dtype).float(), block.down)
    if block.down_bias is not None:
        results += block.down_bias[expert_of_row]
    if not block.weight_input:
        results *= weight_of_row
    if is_blind:
        results.masked_fill_((ids != expert_of_row)[:, None], 0)

    by_slot = results.new_zeros(len(ids), x.shape[1]).index_copy_(0, rows, results)
    y, *others = by_slot.view(tokens, slots, -1).unbind(1)
    for other in others:
        y += other
    return y.to(x.dtype).contiguous()


def gradients(grad_y: Tensor, x: Tensor, ids: Tensor, weights: Tensor, block: Block) -> list[Tensor]:
    """Those of x, the weights and each bias that exists. One expert at a time is decoded, and runs again."""
    (rows, sizes), decode = (
        _sort_rows(ids, block.num_experts),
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
