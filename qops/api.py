"""`quantize_`: the core's work on a model, and then what other libraries need to save and train it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn

from qops.checkpoints.marks import make_savable, mark_smoothed
from qops.integrations.ddp import exempt_quantized_weights
from qops.quantize.layers import Configs, Filter
from qops.quantize.model import quantize_model
from qops.quantize.report import Report


def quantize_(
    model: nn.Module,
    config: Configs,
    filter_fn: Filter | None = None,
    *,
    calibration: Iterable[Any] | None = None,
) -> Report:
    """Replaces the weights of `model`'s linear layers with `MarlinQTensor`s, in place, and reports on it.

    `config` is a config such as `marlin_int4()`, or a dict from name pattern to config (or None, to leave a
    layer in float) in which the first match wins. `filter_fn(module, name)` says which linear layers to take.
    A language model's head is taken only if the filter or a pattern asks for it, as in
    `{"lm_head": marlin_int8(), "*": marlin_int4()}`. An embedding that is tied to a head which a pattern
    names shares its quantized weight. If this raises `ValueError` or `TypeError`, the model is as it was.

    `calibration` gives inputs for the model, each a tensor, a tuple of arguments or a dict of keywords. GPTQ
    then rounds the weights so as to keep the layers' outputs on that data. Whatever stops it, an interrupt
    too, leaves the model as it was.
    """
    report = quantize_model(model, config, filter_fn, calibration, when_smoothed=mark_smoothed)
    make_savable(model)
    exempt_quantized_weights(model)
    return report
