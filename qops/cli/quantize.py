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
from qops.quantize.configs import Config
from qops.quantize.layers import Configs
from qops.quantize.model import model_bytes
from qops.quantize.sampling import SELF


class Format(enum.Enum):
    compressed_tensors = "compressed-tensors"
    gptq = "gptq"
    gptq_v2 = "gptq_v2"
    mxfp4 = "mxfp4"
    qqq = "qqq"


# The schemes that a format can hold, by how their names begin.
_HOLDS = {Format.gptq: "int", Format.gptq_v2: "int", Format.mxfp4: "mxfp4", Format.qqq: "qqq"}
_ROOM = 0.7  # the share of a GPU's free memory that a float model may take, and leave enough to calibrate


def quantize(
    model: Annotated[str, typer.Argument(help="A hub id or a folder, float or already quantized.")],
    out: Annotated[Path, typer.Argument(help="The folder to write.")],
    scheme: options.SchemeOption = None,
    group_size: options.GroupSizeOption = None,
    head: options.HeadOption = None,
    skip: Annotated[
        list[str] | None, typer.Option(help="A pattern of layers to leave in float. Repeat it for more.")
    ] = None,
    calibration: Annotated[
        str | None,
        typer.Option(help="A text or .jsonl file to calibrate on, or self for text that the model writes."),
    ] = None,
    thorough: options.ThoroughOption = False,
    tokens: Annotated[int, typer.Option(min=2, help="The most tokens to take from that file.")] = 262_144,
    window: text.WindowOption = None,
    field: text.FieldOption = "text",
    smooth: Annotated[
        bool, typer.Option(help="For W4A8 and w8a8-int8, let calibration smooth the activations.")
    ] = True,
    format: Annotated[
        Format | None,
        typer.Option(show_default="qqq or mxfp4 for a model that is all theirs, or else compressed-tensors"),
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
    from qops.cli import belongings
    from qops.cli.folders import replacing

    target, float_type = options.use_device(device), dtype.value if dtype else "auto"
    converts = is_quantized(model)
    if converts and (scheme, group_size, head, skip or None, calibration) != (None,) * 5:
        raise ValueError(
            f"{model} is already quantized, so it takes no --scheme, --group-size, --head, --skip "
            "or --calibration"
        )
    if thorough and calibration is None:
        raise ValueError("--thorough is a way to calibrate: add --calibration self, or a text file")
    configs = None if converts else _configs(scheme or "int4", group_size, head, smooth, format)
    if configs is not None and skip:
        configs = dict.fromkeys(skip) | ({"*": configs} if isinstance(configs, Config) else dict(configs))
    batches, text_file = [], None if calibration is None or calibration == SELF else Path(calibration)
    if text_file is not None:
        tokenizer, window = text.tokenizer_of(model), text.window_for(read_config(model), window)
        batches = text.read_windows(text_file, field, tokenizer, window, tokens)

    try:
        with replacing(out, overwrite, model, text_file) as folder:
            if configs is not None and calibration is not None:
                network = options.load_as_it_is(model, dtype=float_type)
                _calibrate(network, configs, batches, target, thorough)
            else:
                network = qops.from_pretrained(model, configs, dtype=float_type, device_map=target)
            if not (layers := sum(isinstance(w, qops.MarlinQTensor) for w in network.parameters())):
                raise ValueError(f"{model} has no layer that qops can quantize")
            carried, left_tensors = belongings.unloaded_tensors(network, converts)
            try:
                state = network.state_dict() | carried
                network.save_pretrained(folder, state_dict=state, format=format and format.value)
                left_files = belongings.copy_side_files(model, folder, out)
            except Exception as error:  # each library has its own type for a full disk
                raise OSError(f"could not write the checkpoint, and {out} is as it was: {error}") from error
            size = sum(file.stat().st_size for file in folder.rglob("*"))
    except KeyboardInterrupt:
        print(f"qops: interrupted; no part of a checkpoint is left in {out}", file=sys.stderr)
        raise
    print(f"Wrote {out}: {size / 1e6:,.1f} MB, with {layers} layers quantized")
    for kind, names in ("tensors", left_tensors), ("files", left_files):
        if names:
            print(f"Left out these {kind}: {', '.join(names)}", file=sys.stderr)


def _configs(
    scheme: str, group_size: int | None, head: str | None, smooth: bool, format: Format | None
) -> Configs:
    configs = options.configs_named(scheme, group_size, head, smooth)
    for name in filter(None, (scheme, head)):
        if format in _HOLDS and not name.startswith(_HOLDS[format]):
            raise ValueError(f"the {format.value} format cannot hold {name}: use compressed-tensors")
    return configs


def _calibrate(
    model: Any, configs: Configs, batches: list[Tensor], device: torch.device, thorough: bool
) -> None:
    """With no batches, the model writes its own."""
    if model.main_input_name != "input_ids":
        raise ValueError(
            f"{type(model).__name__} takes {model.main_input_name}, and --calibration gives text: "
            "pass such inputs to qops.quantize_(..., calibration=)"
        )
    keys = ("input_ids", "decoder_input_ids")[: 1 + model.config.is_encoder_decoder]
    if batches:
        print(f"Calibrating on {sum(batch.numel() for batch in batches):,} tokens.", file=sys.stderr)
    elif device.type == "cuda" and model_bytes(model) < _ROOM * torch.cuda.mem_get_info(device)[0]:
        model.to(device)  # or every block would travel there for each token that it writes
    # Most CPUs multiply bfloat16 slowly. Float32 holds it exactly, and gets bfloat16 scales too.
    widens = device.type == "cpu" and model.dtype == torch.bfloat16
    dtypes = {name: w.dtype for name, w in model.named_parameters()} if widens else {}
    for name in dtypes:
        _cast(model, name, torch.float32)
    data = [dict.fromkeys(keys, ids) for ids in batches] or SELF
    report = qops.quantize_(model, configs, calibration=data, device=device, thorough=thorough)
    for name, dtype in dtypes.items():
        _cast(model, name, dtype)
    for note in dict.fromkeys(report.notes.values()):
        names = [name for name in report.notes if report.notes[name] == note]
        print(f"{names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)}: {note}", file=sys.stderr)


def _cast(model: Any, name: str, dtype: torch.dtype) -> None:
    w = model.get_parameter(name)
    w.data = w.data.to(dtype)
