"""`qops quantize`."""

from __future__ import annotations

import enum
import sys
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

import qops
from qops.cli import options, text
from qops.quantize.layers import Configs


class Format(enum.Enum):
    compressed_tensors = "compressed-tensors"
    gptq = "gptq"
    gptq_v2 = "gptq_v2"
    qqq = "qqq"


# The schemes that a format can hold, by how their names begin.
_HOLDS = {Format.gptq: "int", Format.gptq_v2: "int", Format.qqq: "qqq"}


def quantize(
    model: Annotated[str, typer.Argument(help="A hub id or a folder, float or already quantized.")],
    out: Annotated[Path, typer.Argument(help="The folder to write.")],
    scheme: options.SchemeOption = None,
    group_size: options.GroupSizeOption = None,
    head: options.HeadOption = None,
    calibration: Annotated[Path | None, typer.Option(help="A text or .jsonl file to calibrate on.")] = None,
    tokens: Annotated[int, typer.Option(min=2, help="The most tokens to take from that file.")] = 262_144,
    window: text.WindowOption = None,
    field: text.FieldOption = "text",
    smooth: Annotated[bool, typer.Option(help="For W4A8, let calibration smooth the activations.")] = True,
    format: Annotated[
        Format | None, typer.Option(show_default="qqq for the qqq schemes, or else compressed-tensors")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a checkpoint in OUT.")] = False,
    dtype: Annotated[
        options.Dtype | None, typer.Option(help="Of what stays in float.", show_default="the model's")
    ] = None,
    device: options.DeviceOption = None,
) -> None:
    """Quantize a model and save it, or convert a quantized checkpoint to another format."""
    from qops.checkpoints.claims import read_config  # transformers is an extra
    from qops.checkpoints.loading import is_quantized
    from qops.cli.folders import replacing

    placing: dict[str, Any] = {
        "dtype": dtype.value if dtype else "auto",
        "device_map": options.use_device(device),
    }
    converts = is_quantized(model)
    if converts and (scheme, group_size, head, calibration) != (None,) * 4:
        raise ValueError(
            f"{model} is already quantized, so it takes no --scheme, --group-size, --head or --calibration"
        )
    configs = None if converts else _configs(scheme or "int4", group_size, head, smooth, format)
    tokenizer = text.tokenizer_of(model, required=calibration is not None)
    batches = []
    if calibration is not None:
        window = text.window_for(read_config(model), window)
        batches = text.read_windows(calibration, field, tokenizer, window, tokens)

    try:
        with replacing(out, overwrite, model, calibration) as folder:
            if configs is not None and batches:
                network = options.load_as_it_is(model, **placing)
                _calibrate(network, configs, batches)
            else:
                network = qops.from_pretrained(model, configs, **placing)
            if not (layers := sum(isinstance(w, qops.MarlinQTensor) for w in network.parameters())):
                raise ValueError(f"{model} has no layer that qops can quantize")
            try:
                network.save_pretrained(folder, format=format and format.value)
                if tokenizer is not None:
                    tokenizer.save_pretrained(folder)
            except Exception as error:  # each library has its own type for a full disk
                raise OSError(f"could not write the checkpoint, and {out} is as it was: {error}") from error
            size = sum(file.stat().st_size for file in folder.iterdir())
    except KeyboardInterrupt:
        print(f"qops: interrupted; no part of a checkpoint is left in {out}", file=sys.stderr)
        raise
    print(f"Wrote {out}: {size / 1e6:,.1f} MB, with {layers} layers quantized")


def _configs(
    scheme: str, group_size: int | None, head: str | None, smooth: bool, format: Format | None
) -> Configs:
    configs = options.configs_named(scheme, group_size, head, smooth)
    for name in filter(None, (scheme, head)):
        if format in _HOLDS and not name.startswith(_HOLDS[format]):
            raise ValueError(f"the {format.value} format cannot hold {name}: use compressed-tensors")
    return configs


def _calibrate(model: Any, configs: Configs, batches: list[Tensor]) -> None:
    print(f"Calibrating on {sum(batch.numel() for batch in batches):,} tokens.", file=sys.stderr)
    # Most CPUs multiply bfloat16 slowly. Float32 holds it exactly, and gets bfloat16 scales too.
    widens = model.device.type == "cpu" and model.dtype == torch.bfloat16
    dtypes = {name: w.dtype for name, w in model.named_parameters()} if widens else {}
    for name in dtypes:
        _cast(model, name, torch.float32)
    report = qops.quantize_(model, configs, calibration=batches)
    for name, dtype in dtypes.items():
        _cast(model, name, dtype)
    for note in dict.fromkeys(report.notes.values()):
        names = [name for name in report.notes if report.notes[name] == note]
        print(f"{names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)}: {note}", file=sys.stderr)


def _cast(model: Any, name: str, dtype: torch.dtype) -> None:
    w = model.get_parameter(name)
    w.data = w.data.to(dtype)
