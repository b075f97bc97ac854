"""What the two engines' quantization methods have in common: their weights, and their products."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qops.plugins.weights import Weight, hold
from qops.quantize.experts.form import Form
from qops.tensor.experts import experts
from qops.tensor.products import product


class Method:
    """It belongs to one layer."""

    weights: list[Weight]
    on_loaded: Callable[[Method], None] | None = None

    def __init__(self, name: str, settings: Any, *args: Any) -> None:
        super().__init__(*args)
        self.name, self.settings = name, settings

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        if self.on_loaded is None:
            raise ValueError(
                f"{self.name} was made by a loader that qops does not know: try another load format"
            )
        for weight in self.weights:
            weight.close()
            weight.check_whole()
        self.on_loaded(self)


class Linear(Method):
    gate = ""  # with one, the layer's two parts give gate(first) * second

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attrs: Any,
    ) -> None:
        shape = sum(output_partition_sizes), input_size_per_partition
        self.weights = [
            Weight(layer, "weight", self.name, shape, params_dtype, output_dim=0, input_dim=1, **attrs)
        ]

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        parts = layer.qops_weight
        if self.gate:
            return _gated(x, parts[0], parts[1], self.gate)
        if len(parts) == 1:
            return _linear(x, parts[0], bias)
        y = torch.cat([_linear(x, part, None) for part in parts], -1)
        return y if bias is None else y + bias


def _linear(x: Tensor, part: Any, bias: Tensor | None) -> Tensor:
    return F.linear(x, part.dense, bias) if part.scheme is None else product(x, part, True, bias)


def _gated(x: Tensor, gate: Any, up: Any, name: str) -> Tensor:
    def both(field: str) -> list[Tensor]:
        return [] if getattr(gate, field) is None else [getattr(gate, field), getattr(up, field)]

    tables = both("extent"), both("codes"), both("scales"), both("zeros") + both("offsets")
    return torch.ops._qops.linear_many(x, None, *tables, both("channel_scales"), [], gate.weight_type, name)[
        0
    ]


class Experts(Method):
    """Both engines call the gate's matrix w1, up's w3 and down's w2."""

    bias_suffix: str

    def create(
        self,
        layer: nn.Module,
        sizes: tuple[int, int, int],
        dtype: torch.dtype,
        attrs: dict[str, Any],
        form: Form,
        **options: Any,
    ) -> None:
        """`sizes` are this rank's E, H and I, `form` has the model's, and `options` are `qops.experts`'s."""
        count, hidden, width = sizes
        shapes = {"w13": (count, width * (1 + form.gated), hidden), "w2": (count, hidden, width)}
        self.form = form
        self.options: dict[str, Any] = options | {"weight_input": form.weight_input}
        self.weights = [
            Weight(layer, f"{name}_weight", f"{self.name}.{name}_weight", shape, dtype, **attrs)
            for name, shape in shapes.items()
        ]
        self.weights[0].arrange = lambda w: [self._gate_first(w)]
        self.biases = [name + self.bias_suffix for name in shapes] if form.has_bias else []
        for name, shape in zip(self.biases, shapes.values(), strict=False):
            bias = nn.Parameter(torch.zeros(shape[:2], dtype=dtype), requires_grad=False)
            vars(bias).update(attrs)
            layer.register_parameter(name, bias)
        layer.add_module("qops_biases", nn.ModuleList())

    def _gate_first(self, w: Tensor) -> Tensor:
        return w[self.form.gate_first(torch.arange(len(w), device=w.device))] if self.form.interleaved else w

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.biases:
            first, second = (getattr(layer, name) for name in self.biases)
            hold(
                layer.qops_biases, [self.form.gate_first(first.data).clone(), second.data.clone()], self.name
            )
        super().process_weights_after_loading(layer)

    def run(self, layer: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """`ids` are this rank's own numbers, and -1 for another's experts."""
        gate_up, down = layer.qops_w13_weight[0].whole, layer.qops_w2_weight[0].whole
        first, second = [part.dense for part in layer.qops_biases] or (None, None)
        return experts(x, gate_up, down, ids, weights, gate_up_bias=first, down_bias=second, **self.options)
