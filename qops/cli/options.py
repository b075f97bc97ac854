"""Options that several commands share, and what they stand for."""

from __future__ import annotations

import dataclasses
import enum
import functools
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import torch
import typer

import qops
from qops.bench.shapes import MODELS
from qops.quantize.configs import Config
from qops.quantize.layers import Configs

_SCHEMES: dict[str, Callable[..., Config]] = {
    "int4": qops.marlin_int4,
    "int4-sym": functools.partial(qops.marlin_int4, symmetric=True),
    "int8": qops.marlin_int8,
    "fp8": qops.marlin_fp8,
    "nvfp4": qops.marlin_nvfp4,
    "mxfp4": qops.marlin_mxfp4,
    "qqq": qops.qqq_w4a8,
    "qqq-channel": functools.partial(qops.qqq_w4a8, -1),
    "w4a8-fp8": qops.w4a8_fp8,
    "w8a8-fp8": qops.w8a8_fp8,
    "w8a8-fp8-block": functools.partial(qops.w8a8_fp8, "block"),
    "w8a8-int8": qops.w8a8_int8,
}
SCHEME_NAMES = ", ".join(_SCHEMES)


class Dtype(enum.Enum):
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


DeviceOption = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="the GPU, if there is one")
]
DtypeOption = Annotated[
    Dtype | None, typer.Option(help="Of the activations.", show_default="bfloat16 on a GPU, float32 on a CPU")
]
GroupSizeOption = Annotated[
    int | None,
    typer.Option(help="Inputs to a scale: 32, 64, 128, 256, or -1 for all.", show_default="the scheme's own"),
]
ModelDtypeOption = Annotated[
    Dtype | None,
    typer.Option(help="Of the activations.", show_default="the model's on a GPU, float32 on a CPU"),
]
SchemeOption = Annotated[
    str | None, typer.Option(help=f"For a float model: {SCHEME_NAMES}.", show_default="int4")
]
HeadOption = Annotated[
    str | None, typer.Option(help="A scheme for the head, such as int8.", show_default="float")
]
ShapeOption = Annotated[str, typer.Option(help=f"The shape: {', '.join(MODELS)}.")]
BlocksOption = Annotated[int | None, typer.Option(min=1, help="Decoder layers.", show_default="all")]
ThoroughOption = Annotated[
    bool, typer.Option("--thorough", help="Calibrate with gradients too, which is better and slower.")
]


def items(text: str) -> list[str]:
    """A list as the command line gives it."""
    return list(dict.fromkeys(item.strip() for item in text.split(",")))


def config_named(scheme: str, group_size: int | None) -> Config:
    if scheme not in _SCHEMES:
        raise ValueError(f"unknown scheme {scheme!r}: expected one of {SCHEME_NAMES}")
    if group_size is None:
        return _SCHEMES[scheme]()
    if scheme in ("nvfp4", "mxfp4", "qqq-channel") or scheme.startswith("w8a8"):
        raise ValueError(f"{scheme} fixes its own group size, so it takes no --group-size")
    return _SCHEMES[scheme](group_size=group_size)


def configs_named(
    scheme: str | None, group_size: int | None, head: str | None, smooth: bool = True
) -> Configs:
    def named(name: str, size: int | None) -> Config:
        config: Any = config_named(name, size)
        return dataclasses.replace(config, smooth=smooth) if config.smooths_for else config

    config = named(scheme or "int4", group_size)
    return config if head is None else {"lm_head": named(head, None), "*": config}


def devices() -> list[torch.device]:
    """All that qops can run on here, best first."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [*(torch.device("cuda", index) for index in range(gpus)), torch.device("cpu")]


def use_device(name: str | None) -> torch.device:
    """The device of that name, or the best one. A GPU becomes the current device."""
    present = {str(device): device for device in devices()}
    device = devices()[0] if name is None else present.get("cuda:0" if name == "cuda" else name)
    if device is None:
        raise ValueError(f"there is no device {name!r} here, only {', '.join(present)}")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def device_name(device: torch.device) -> str:
    return "CPU" if device.type == "cpu" else torch.cuda.get_device_name(device)


def model_dtype_on(device: torch.device, choice: Dtype | None) -> torch.dtype | str:
    return "auto" if choice is None and device.type == "cuda" else dtype_on(device, choice)


def dtype_on(device: torch.device, choice: Dtype | None) -> torch.dtype:
    if choice is not None:
        return getattr(torch, choice.value)
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def load_as_it_is(model: str, **options: Any) -> Any:
    """A quantized checkpoint, or a float one that is meant to stay so."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is not quantized and no config was given")
        return qops.from_pretrained(model, **options)


def check_causal(network: Any, name: str, purpose: str) -> None:
    if not network.can_generate() or network.config.is_encoder_decoder:
        raise ValueError(f"{name} is a {type(network).__name__}, and {purpose} needs a causal language model")
