"""A plugin that runs vLLM's ordinary wheel on a CPU, with attention in PyTorch. All else is vLLM's own Python."""

import itertools

import torch


def platform():
    return "vllm.platforms.cpu.CpuPlatform"


def store(key, value, key_cache, value_cache, slots, *_, **__):
    """The caches are [blocks, heads, positions, size]."""
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            block, position = divmod(slot, key_cache.shape[2])
            key_cache[block, :, position], value_cache[block, :, position] = key[token], value[token]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, scale, **options):
    window, sinks = options["sliding_window"], options["s_aux"]
    window = window[0] + 1 if isinstance(window, tuple) else window
    for i, (start, stop) in enumerate(itertools.pairwise(query_start_loc.tolist())):
        positions = torch.arange(seq_lens[i])
        places = block_table[i, positions // key_cache.shape[2]], slice(None), positions % key_cache.shape[2]
        group = query.shape[1] // key_cache.shape[1]
        keys, values = (
            cache[places].repeat_interleave(group, 1).float() for cache in (key_cache, value_cache)
        )
        age = positions[start - stop :, None] - positions
        is_hidden = (age < 0) | (age >= (window if window > 0 else len(positions)))
        scores = torch.einsum("qhd,khd->hqk", query[start:stop].float() * scale, keys).masked_fill(
            is_hidden, -torch.inf
        )
        total = scores.logsumexp(-1, keepdim=True)
        total = total if sinks is None else total.logaddexp(sinks.float()[:, None, None])
        output[start:stop] = torch.einsum("hqk,khd->qhd", (scores - total).exp(), values)


def replace_compiled_code():
    from vllm.model_executor.models import registry
    from vllm.v1.attention.backends.cpu_attn import ops

    torch.ops._C.init_cpu_memory_env = ops.cpu_attn_get_scheduler_metadata = lambda *_, **__: None
    ops.cpu_attn_reshape_and_cache, ops.cpu_attention_with_kv_cache = store, attend
    registry._run_in_subprocess = lambda inspect: inspect()  # it would import all of vLLM again


class Inspection:
    """Methods for each worker."""

    def layers(self):
        """For each layer that vLLM could quantize: its method, and the weight types that it holds for qops."""
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase

        found = {}
        for name, layer in self.get_model().named_modules():
            if isinstance(layer, LinearBase | RoutedExperts):
                parts = [
                    part for weight in getattr(layer.quant_method, "weights", ()) for part in weight.parts
                ]
                kinds = [part.scheme.weight_type if part.scheme else "float" for part in parts]
                found[name.removesuffix(".base_layer")] = type(layer.quant_method).__name__, kinds
        return found

    def addresses(self):
        return {name: p.data_ptr() for name, p in self.get_model().named_parameters()}

    def forget(self):
        """As a deep sleep does, which vLLM has only on a GPU."""
        for p in self.get_model().parameters():
            p.data.zero_()
