"""qops as one of vLLM's quantization configs. Only the flag imports this, and then every process does."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import utils as loading

from qops.fuse.setting import is_enabled
from qops.plugins.methods import Experts, Linear
from qops.plugins.model import adopt
from qops.plugins.settings import Settings
from qops.plugins.settings import claim as claim
from qops.quantize.experts.form import Form

_logger = init_logger("vllm.qops")  # vLLM shows only the loggers beneath its own
_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2")


class QopsConfig(Settings, QuantizationConfig):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QopsConfig:
        return cls()

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        self.read(model_name, hf_config, revision)

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if not isinstance(layer, RoutedExperts):
            return QopsLinearMethod(prefix, self) if isinstance(layer, LinearBase) else None
        lora = get_current_vllm_config().lora_config
        if lora and "experts" in (lora.target_modules or ["experts"]):
            raise ValueError(
                f"qops takes no adapter on {prefix}: name other layers with --lora-target-modules"
            )
        return QopsExpertsMethod(prefix, self, layer.moe_config)


class QopsLinearMethod(Linear, LinearMethodBase):
    pass


class QopsExpertsMethod(Experts, FusedMoEMethodBase):
    bias_suffix = "_bias"

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attrs: Any,
    ) -> None:
        name = layer.activation.value.removesuffix("_no_mul")
        options: dict[str, Any]
        if name == "swigluoai":
            options = {"alpha": 1.702, "limit": 7.0, "up_offset": 1.0}
        elif name == "swigluoai_uninterleave":
            options = {
                "alpha": layer.swiglu_alpha,
                "limit": layer.swiglu_limit,
                "up_offset": layer.swiglu_beta,
            }
        elif name in _ACTIVATIONS:
            options = {"activation": name, "limit": layer.swiglu_limit if name == "silu" else None}
        else:
            raise ValueError(f"the activation {name} of {self.name} is not supported")
        form = Form(
            self.moe.num_logical_experts,
            hidden_size,
            self.moe.intermediate_size,
            gated=layer.activation.is_gated,
            transposed=name == "swigluoai",
            interleaved=name == "swigluoai",
            has_bias=self.moe.has_bias,
            weight_input=layer.apply_router_weight_on_input,
        )
        sizes = num_experts, hidden_size, intermediate_size_per_partition
        given = {key: value for key, value in options.items() if value is not None}
        self.create(layer, sizes, params_dtype, attrs, form, **given)

    def maybe_roundup_sizes(self, hidden_size: int, width: int, *_: Any, **__: Any) -> tuple[int, int]:
        return hidden_size, width

    def maybe_make_prepare_finalize(self, *_: Any, **__: Any) -> None:
        """Without one, vLLM itself gathers the ranks' tokens and sums their results."""

    def get_fused_moe_quant_config(self, layer: nn.Module) -> None:
        return None

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Tensor:
        if layer.expert_map is not None:  # padding's id is -1
            topk_ids = layer.expert_map[topk_ids].where(topk_ids >= 0, -1)
        return self.run(layer, x, topk_ids, topk_weights)


_SOURCE = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
_layouts: list[str] = []  # of the engine's model, and of its draft
_record = loading.record_metadata_for_reloading


def _compile_key() -> str:
    """vLLM drops a graph's guards, so its cache's key must hold all that they would check."""
    return hashlib.sha256(_SOURCE + repr((is_enabled(), _layouts)).encode()).hexdigest()


def _on_ready(line: str, layout: str) -> None:
    _layouts.append(layout)
    if get_tensor_model_parallel_rank() == 0:
        _logger.info(line)


def _on_new_model(model: nn.Module) -> None:
    """Every loader calls this just after it has made a model."""
    _record(model)
    config = get_current_vllm_config()
    if not getattr(config.quant_config, "has_served", False):
        _layouts.clear()
    adopt(model, config.quant_config, bool(config.lora_config), (LinearBase, ParallelLMHead), _on_ready)


loading.record_metadata_for_reloading = _on_new_model
envs.environment_variables["QOPS_KERNELS"] = _compile_key  # the key covers this table
