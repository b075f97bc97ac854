"""Back ends. Each is a module with `linear(x, w, bias, token_scales)` for a checked, non-empty [M, K] `x`.

They know nothing of each other; `qops.dispatch` chooses among them.
"""
