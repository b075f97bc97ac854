"""The options and the report of `qops bench experts`. The measuring is in `qops.bench.experts`."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Annotated

import typer
from tqdm.auto import tqdm

from qops.backends import dispatch
from qops.bench import experts as suite
from qops.bench.floor import measure_floor
from qops.bench.results import FLOOR, OURS, write_csv
from qops.bench.table import markdown
from qops.cli import options
from qops.cli.bench import among, token_counts

_DEFAULTS = {  # of --shapes and --tokens
    "cuda": (",".join(suite.MODELS), "1,4,16,64,256,1024,4096"),
    "cpu": ("32x4x1024x512", "1,16,128"),
}
_COLUMNS = OURS, "grouped_mm", FLOOR


def experts(
    shapes: Annotated[
        str | None,
        typer.Option(
            help=f"Blocks as EXPERTSxTOP_KxHxI, or models: {', '.join(suite.MODELS)}.",
            show_default="all models on a GPU, 32x4x1024x512 on a CPU",
        ),
    ] = None,
    tokens: Annotated[
        str | None, typer.Option(help="Token counts.", show_default="1 to 4096 on a GPU, 1 to 128 on a CPU")
    ] = None,
    routing: Annotated[str, typer.Option(help=f"Any of {', '.join(suite.SKEWS)}.")] = "uniform,skewed",
    scheme: Annotated[str, typer.Option(help="A scheme with 16-bit activations.")] = "int4-sym",
    group_size: options.GroupSizeOption = None,
    backend: Annotated[str | None, typer.Option(help="The back end to force.")] = None,
    device: options.DeviceOption = None,
    out: Annotated[Path, typer.Option(help="Folder for experts.md and experts.csv.")] = Path("qops-bench"),
) -> None:
    """Time a whole block of routed experts against bfloat16 and the floor. A wrong result fails the run."""
    target = options.use_device(device)
    default_shapes, default_tokens = _DEFAULTS[target.type]
    blocks = {name: suite.shape_named(name) for name in options.items(shapes or default_shapes)}
    counts, skews = token_counts(tokens or default_tokens), among(routing, list(suite.SKEWS), "routing")
    config = options.config_named(scheme, group_size)
    with contextlib.nullcontext() if backend is None else dispatch.backend(backend):
        chosen, _ = dispatch.choose(target)
        out.mkdir(parents=True, exist_ok=True)
        floor = measure_floor(target, suite.DTYPE)
        rows = [
            (name, points)
            for name, shape in tqdm(blocks.items(), leave=False, disable=None)
            for points in suite.measure(shape, counts, skews, config, floor, target)
        ]

    table = markdown(["Shape", "Routing", "Tokens", *_COLUMNS, "Speed-up"], [_line(*row) for row in rows])
    report = (
        f"A block of experts in us, {scheme}, bfloat16, {options.device_name(target)}, {chosen} back end\n\n"
        f"{table}\n\nThe floor reads the experts in use at {floor.bytes_per_us / 1e3:,.0f} GB/s, "
        f"or multiplies at {floor.flops_per_us / 1e6:,.2f} TFLOP/s.\n"
    )
    print(report)
    (out / "experts.md").write_text(report, encoding="utf-8")
    records = [(*blocks[name], *point) for name, points in rows for point in points]
    write_csv(records, out / "experts.csv", [*suite.Shape._fields, *suite.Point._fields])
    print(f"Wrote experts.md and experts.csv to {out}")
    if wrong := sorted({point.contender for _, points in rows for point in points if point.us is None}):
        raise RuntimeError(f"wrong results from {', '.join(wrong)}")


def _line(shape: str, points: list[suite.Point]) -> list[str]:
    times = {point.contender: point.us for point in points}
    cells = {name: "WRONG" if us is None else f"{us:.1f}" for name, us in times.items()}
    ours, dense = times[OURS], times.get("grouped_mm")
    speedup = f"{dense / ours:.2f}x" if ours and dense else "-"
    return [
        shape,
        points[0].routing,
        str(points[0].tokens),
        *(cells.get(name, "-") for name in _COLUMNS),
        speedup,
    ]
