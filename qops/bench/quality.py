"""qops and its peers quantize one model on the same data, and are scored on the same texts."""

from __future__ import annotations

import contextlib
import copy
import importlib
import math
import sys
import time
from collections.abc import Mapping
from typing import Any

import torch

from qops import quantize_
from qops.bench.quantizers import PEERS, Effort, Task, check_grid
from qops.bench.scores import Estimate, Scores, per_token
from qops.bench.table import markdown
from qops.quantize.model import dequantize_model
from qops.quantize.sampling import SELF

OURS = ("qops-thorough", "qops", "qops-self-thorough", "qops-self", "qops-no-data")


def quantized(name: str, model: Any, task: Task, effort: Effort) -> tuple[Any, float]:
    """A copy of `model` with that contender's weights, in float, and the seconds that it took."""
    trial = copy.deepcopy(model)
    if name in OURS:
        data = None if "no-data" in name else SELF if "self" in name else task.windows
        began = _now(model.device)
        quantize_(
            trial,
            task.config,
            lambda _, layer: layer in task.layers,
            calibration=data,
            thorough="thorough" in name,
        )
        seconds = _now(model.device) - began
        dequantize_model(trial)
        return trial, seconds
    with contextlib.redirect_stdout(sys.stderr):  # where their logs go
        importlib.import_module(PEERS[name].module)
        began = _now(model.device)
        state = PEERS[name].quantize(trial, task, effort).state_dict()
        seconds = _now(model.device) - began
    # Only the tensors are taken, and none of the peer's hooks or wrappers.
    trial = copy.deepcopy(model)
    trial.load_state_dict({key: state[key] for key in model.state_dict()})
    check_grid(trial, task, name)
    return trial, seconds


def _now(device: torch.device) -> float:
    """On a CPU, the process's own time, which other work on the machine does not add to."""
    if device.type == "cpu":
        return time.process_time()
    torch.cuda.synchronize(device)
    return time.perf_counter()


def table(seconds: Mapping[str, float], texts: Mapping[str, Scores]) -> str:
    """The scores' first model is the float one, and the others are those of `seconds`."""
    predictions, _, divergences = (torch.cat(parts, dim=-1) for parts in zip(*texts.values(), strict=True))
    first = next(iter(seconds))
    headings = [f"{measure}, {text}" for text in texts for measure in ("Perplexity", "KL")]
    lines = []
    for i, name in enumerate(["float", *seconds]):
        line = [name, f"{seconds[name]:.0f}" if i else "-"]
        for each in texts.values():
            line.append(_format(per_token(each.losses[i], each.predictions).exp(), 2))
            line.append(_format(per_token(each.divergences[i], each.predictions), 4) if i else "-")
        # Window by window, so that what makes a window hard for both cancels.
        gap = per_token(divergences[i] - divergences[1], predictions)
        lines.append([*line, _format(gap, 4, "+") if i > 1 else "-"])
    return markdown(["", "Seconds", *headings, f"KL above {first}"], lines)


def _format(estimate: Estimate, digits: int, sign: str = "") -> str:
    value, error = estimate
    return f"{value:{sign}.{digits}f}" + ("" if math.isnan(error) else f" ± {error:.{digits}f}")
