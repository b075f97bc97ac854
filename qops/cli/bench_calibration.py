"""`qops bench calibration`."""

from __future__ import annotations

from typing import Annotated

import typer

from qops.bench.shapes import model_named
from qops.bench.table import markdown
from qops.cli import options

# Random weights and tokens leave calibration little to gain, so the check allows for luck.
_ERROR_ALLOWED = 1.05


def bench_calibration(
    model: options.ShapeOption = "llama-3-8b",
    blocks: Annotated[int, typer.Option(min=2, help="Decoder layers to run. The rest are scaled.")] = 2,
    sequences: Annotated[int, typer.Option(min=1, help="Each is a batch of its own.")] = 128,
    window: Annotated[int, typer.Option(min=1, help="Tokens in a sequence.")] = 2048,
    scheme: Annotated[str, typer.Option(help=f"One of {options.SCHEME_NAMES}.")] = "int4",
    group_size: options.GroupSizeOption = None,
    offload: Annotated[bool, typer.Option("--offload", help="Keep the model in the CPU's memory.")] = False,
    dtype: options.DtypeOption = None,
    device: options.DeviceOption = None,
) -> None:
    """Measure the time and peak memory of calibrated quantization, on a few blocks with random weights."""
    from qops.bench.calibration import measure  # transformers is an extra

    target, sizes = options.use_device(device), model_named(model)
    config, activations = options.config_named(scheme, group_size), options.dtype_on(target, dtype)
    if blocks > sizes.num_hidden_layers:
        raise ValueError(f"{model} has only {sizes.num_hidden_layers} blocks, got --blocks {blocks}")
    outcome = measure(sizes, blocks, config, (sequences, window), target, activations, offload)

    costs = {f"{blocks}, measured": outcome.measured, f"{sizes.num_hidden_layers}, scaled": outcome.whole}
    lines = [
        [label, f"{seconds:.1f}", "-" if peak is None else f"{peak / 1e9:.2f}"]
        for label, (seconds, peak) in costs.items()
    ]
    print(
        f"{model}, {scheme}, {sequences} x {window} tokens, "
        f"{str(activations).removeprefix('torch.')}, {options.device_name(target)}"
        f"{', from the CPU' * offload}\n\n"
        f"{markdown(['Blocks', 'Seconds', 'Peak GB'], lines)}\n\n"
        f"Output error: {outcome.error:.4f}, and {outcome.uncalibrated_error:.4f} without calibration."
    )
    if not outcome.error <= _ERROR_ALLOWED * outcome.uncalibrated_error:
        raise RuntimeError("calibration made the result worse")
