"""qops as one of SGLang's quantization configs. Only the flag imports this."""

from __future__ import annotations

import logging
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe import get_moe_a2a_backend
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization import QUANTIZATION_METHODS
from sglang.srt.layers.quantization.base_config import (
    FusedMoEMethodBase,
    LinearMethodBase,
    QuantizationConfig,
)
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead
from sglang.srt.model_loader import loader
from sglang.srt.runtime_context import get_lora, get_parallel
from torch import nn

from qops.plugins import settings
from qops.plugins.entry import NAME
from qops.plugins.methods import Experts, Linear
from qops.plugins.model import adopt
from qops.quantize.experts.form import Form

_logger = logging.getLogger("sglang.qops")
_READ_BY_THE_MODEL = ("kv_b_proj", "fused_qkv_a_proj_with_mqa")  # DeepSeek's attention has kernels for them


def claim(model_config: Any) -> None:
    settings.claim(model_config.hf_config)
    model_config.hf_config.quantization_config |= {
        "path": model_config.model_path,
        "revision": model_config.revision,
    }


class QopsConfig(settings.Settings, QuantizationConfig):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QopsConfig:
        self = cls()
        self.read(config["path"], config["hf_config"], config["revision"])
        return self

    def get_scaled_act_names(self) -> list[str]:
        return []

    def can_fuse_shared_expert(self) -> bool:
        return False  # it may be quantized in another way than the routed ones

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if isinstance(layer, FusedMoE):
            return QopsExpertsMethod(prefix, self)
        if not isinstance(layer, LinearBase):
            return None
        return (
            UnquantizedLinearMethod()
            if prefix.endswith(_READ_BY_THE_MODEL)
            else QopsLinearMethod(prefix, self)
        )


class QopsLinearMethod(Linear, LinearMethodBase):
    pass


class QopsExpertsMethod(Experts, FusedMoEMethodBase):
    bias_suffix = "_weight_bias"

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        with_bias: bool = False,
        **attrs: Any,
    ) -> None:
        config = layer.moe_runner_config
        is_gpt_oss = config.activation == "silu" and config.gemm1_alpha is not None
        has_other_limit = config.gemm1_clamp_limit is not None and not is_gpt_oss
        if config.activation not in ("silu", "gelu", "relu2") or has_other_limit:
            raise ValueError(
                f"the activation {config.activation} of {self.name}, as set there, is not supported"
            )
        if config.no_combine or not get_moe_a2a_backend().is_none():
            raise ValueError(f"qops sums the experts of {self.name} itself, and takes no --moe-a2a-backend")
        options = {"limit": config.swiglu_limit}
        if is_gpt_oss:
            options = {"alpha": config.gemm1_alpha, "limit": config.gemm1_clamp_limit, "up_offset": 1.0}
        form = Form(
            layer.num_experts,
            hidden_size,
            attrs["moe_intermediate_size"],
            gated=config.is_gated,
            transposed=is_gpt_oss,
            interleaved=is_gpt_oss and config.gate_up_interleaved,
            has_bias=with_bias,
            weight_input=config.apply_router_weight_on_input,
        )
        sizes = num_experts, hidden_size, intermediate_size_per_partition
        self.create(layer, sizes, params_dtype, attrs, form, activation=config.activation, **options)

    def create_moe_runner(self, layer: nn.Module, moe_runner_config: Any) -> None:
        self.scale = moe_runner_config.routed_scaling_factor

    def apply(self, layer: nn.Module, dispatch_output: Any) -> Any:
        x, (weights, ids, *_) = dispatch_output.hidden_states, dispatch_output.topk_output
        if self.scale not in (None, 1) and x.is_cuda:  # elsewhere the model applies it
            weights = weights * self.scale
        return StandardCombineInput(hidden_states=self.run(layer, x, ids, weights))


_initialize = loader._initialize_model


def _on_ready(line: str, layout: str) -> None:
    if get_parallel().tp_rank == 0:
        _logger.info(line)


def _initialize_model(model_config: Any, load_config: Any, quant_config: Any = None) -> nn.Module:
    model = _initialize(model_config, load_config, quant_config)
    adopt(model, quant_config, bool(get_lora().enable_lora), (LinearBase, ParallelLMHead), _on_ready)
    return model


loader._initialize_model = _initialize_model
QUANTIZATION_METHODS[NAME] = QopsConfig
