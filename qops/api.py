"""The public calls that take a whole model."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from qops.checkpoints.marks import adopt, mark_smoothed
from qops.quantize.layers import Configs, Filter
from qops.quantize.model import quantize_model
from qops.quantize.report import Report


def quantize_(
    model: nn.Module,
    config: Configs,
    filter_fn: Filter | None = None,
    *,
    calibration: Iterable[Any] | None = None,
    device: torch.device | str | int | None = None,
    thorough: bool = False,
) -> Report:
    """Replaces the weights of `model`'s linear layers with `MarlinQTensor`s, in place, and reports on it.

    `config` is a config such as `marlin_int4()`, or a dict from name pattern to config (or None, to leave a
    layer in float) in which the first match wins. `filter_fn(module, name)` says which linear layers to take.
    A language model's head is taken only if the filter or a pattern asks for it, as in
    `{"lm_head": marlin_int8(), "*": marlin_int4()}`. An embedding that is tied to a head which a pattern
    names shares its quantized weight. If this raises `ValueError` or `TypeError`, the model is as it was.

    `calibration` gives inputs for the model, each a tensor, a tuple of arguments or a dict of keywords. GPTQ
    then rounds the weights so as to keep the layers' outputs on that data. With "self", a causal language
    model writes that data itself. Whatever stops it, an interrupt too, leaves the model as it was.
    `thorough` also runs the model backward, to round for its final output. That is better, and slower.

    `device` does the work for a model that it cannot hold: one layer or block at a time goes there, and the
    model stays where it is. If accelerate has offloaded the model, the default is the device that runs it.
    """
    report = quantize_model(model, config, filter_fn, calibration, mark_smoothed, device, thorough)
    adopt(model)
    return report


def generate(model: Any, input_ids: Tensor | None = None, **kwargs: Any) -> Any:
    """`model.generate(input_ids, **kwargs)` of transformers, with the same result, at the GPU's pace.

    The first call on a GPU compiles one block of the model, which `disable_compile=True` skips. A call that
    this cannot speed up, such as a beam search, goes to `model.generate` with a warning that says why.
    """
    if not hasattr(model, "generation_config"):
        raise TypeError(f"expected a model of transformers that can generate, got {type(model).__name__}")
    from qops.generation import loop  # transformers is an extra

    return loop.generate(model, input_ids, kwargs)
