"""Back ends. Each is a module with `linear(x, w, bias, token_scales)` for a checked, non-empty [M, K] `x`.

Each has `quantize_tokens(x, dtype, scaling)` and `linear_a8(x, token_scales, w, bias)` too, for 8-bit x.
`lora_reference` and `triton.lora` serve the ops of `qops.ops.lora` instead, one output at a time.
`experts_reference` and `triton.experts` serve `qops.ops.experts`, whose operands are in `experts_block`.
All may borrow from `reference`. `dispatch` chooses among them, and sets `invariance` for all.
"""
