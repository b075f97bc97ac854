"""`qops bench`."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import torch
import typer

from qops.backends import dispatch
from qops.bench import suite
from qops.bench.contenders import Contender
from qops.bench.peers import A8_PEERS, PACKAGES, PEERS
from qops.bench.results import write_csv
from qops.bench.shapes import MODELS, Shape, shapes_named
from qops.bench.table import table
from qops.cli import options
from qops.cli.info import version

_DEFAULT_SHAPES = {"cuda": "llama-3-8b", "cpu": "smollm2-135m"}
_DEFAULT_TOKENS = {"cuda": "1,8,16,32,64,128,256,512,1024,4096", "cpu": "1,16,128"}


def bench(
    context: typer.Context,
    shapes: Annotated[
        str | None,
        typer.Option(
            help=f"Layers as KxN (inputs by outputs), or models: {', '.join(MODELS)}.",
            show_default="llama-3-8b on a GPU, smollm2-135m on a CPU",
        ),
    ] = None,
    tokens: Annotated[
        str | None,
        typer.Option(help="Token counts (M).", show_default="1 to 4096 on a GPU, 1 to 128 on a CPU"),
    ] = None,
    scheme: Annotated[str, typer.Option(help=f"Any of {options.SCHEME_NAMES}.")] = "int4-sym,int4",
    group_size: options.GroupSizeOption = None,
    peers: Annotated[
        str | None,
        typer.Option(
            help=f"Any of {', '.join(PEERS | A8_PEERS)}, or none.",
            show_default="on a GPU, all with 16-bit activations",
        ),
    ] = None,
    backend: Annotated[str | None, typer.Option(help=f"Force one of {', '.join(dispatch.BACKENDS)}.")] = None,
    between: Annotated[
        bool, typer.Option("--between", help="Put an elementwise kernel before each GEMM, as a model does.")
    ] = False,
    dtype: options.DtypeOption = None,
    device: options.DeviceOption = None,
    out: Annotated[Path, typer.Option(help="Folder for bench.md, .csv and .png.")] = Path("qops-bench"),
) -> None:
    """Time real models' layers against the dense layer, the hardware's floor and other int4 kernels.

    Lists are separated by commas. Every result is checked, and a wrong one fails the run.
    """
    if name := context.invoked_subcommand:
        if any(getattr(context.get_parameter_source(p), "name", "") != "DEFAULT" for p in context.params):
            raise ValueError(f"the options of {name} go after its name")
        return
    from qops.bench.plot import plot  # matplotlib is an extra

    target = options.use_device(device)
    activations = options.dtype_on(target, dtype)
    names = options.items(shapes or _DEFAULT_SHAPES[target.type])
    layers = list(dict.fromkeys(shape for name in names for shape in shapes_named(name)))
    counts = _token_counts(tokens or _DEFAULT_TOKENS[target.type])
    configs = {name: options.config_named(name, group_size) for name in options.items(scheme)}
    rivals = _peers_named(peers, target)
    with contextlib.nullcontext() if backend is None else dispatch.backend(backend):
        chosen, _ = dispatch.choose(target)
        out.mkdir(parents=True, exist_ok=True)
        outcome = suite.run(layers, counts, configs, rivals, target, activations, group_size, between)

    title = f"{' + '.join(names)}, {str(activations).removeprefix('torch.')}, {options.device_name(target)}"
    title += ", with an elementwise kernel before each GEMM" * between
    summary = _summary(outcome, layers, title, chosen)
    details = [table([row for row in outcome.rows if (row.k, row.n) == s], f"Layer {s}") for s in layers]
    print(summary)
    (out / "bench.md").write_text("\n".join([summary, *details]), encoding="utf-8")
    write_csv(outcome.rows, out / "bench.csv")
    plot(outcome.rows, title).savefig(out / "bench.png")
    print(f"Wrote bench.md, bench.csv and bench.png to {out}")
    if outcome.wrong:
        raise RuntimeError(f"wrong results from {', '.join(sorted({r.contender for r in outcome.wrong}))}")


def _token_counts(text: str) -> list[int]:
    if not all(item.isdecimal() and int(item) > 0 for item in options.items(text)):
        raise ValueError(f"--tokens takes positive integers separated by commas, got {text!r}")
    return sorted({int(item) for item in options.items(text)})


def _peers_named(text: str | None, device: torch.device) -> dict[str, Contender]:
    if text is None:
        return PEERS if device.type == "cuda" else {}
    names, known = [] if text == "none" else options.items(text), PEERS | A8_PEERS
    for name in names:
        if name not in known:
            raise ValueError(f"unknown peer {name!r}: expected none, or any of {', '.join(known)}")
        if device.type != "cuda":
            raise ValueError(f"{name} needs a CUDA GPU")
    return {name: known[name] for name in names}


def _summary(outcome: suite.Outcome, layers: Sequence[Shape], title: str, backend: str) -> str:
    versions = {name: version(name) for name in ("qops", "torch", *PACKAGES)}
    lines = [
        f"Summed over the layers {', '.join(map(str, layers))} (K x N), with qops on its {backend} back end.",
        f"The floor is {outcome.floor}.",
        f"Versions: {', '.join(f'{name} {v}' for name, v in versions.items())}.",
        *(f"{peer}: {note}" for peer, note in outcome.notes.items()),
        *(f"WRONG: {r.contender} on {r.k}x{r.n} at M = {r.m}, error {r.error:.2g}" for r in outcome.wrong),
    ]
    return table(outcome.rows, title) + "".join(f"\n- {line}" for line in lines) + "\n"
