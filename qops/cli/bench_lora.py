"""`qops bench lora` and `qops bench lora-decode`."""

from __future__ import annotations

import csv
import re
from pathlib import Path
from typing import Annotated

import typer
from tqdm.auto import tqdm

from qops.bench import lora as suite
from qops.bench.floor import measure_floor
from qops.bench.shapes import model_named, shapes_named
from qops.cli import options


def lora(
    shapes: Annotated[str, typer.Option(help="Layers as KxN, or models.")] = "4096x4096,4096x14336",
    ranks: Annotated[str, typer.Option(help="The adapters' ranks.")] = "16,64",
    batches: Annotated[str, typer.Option(help="Each as TOKENS/ADAPTERS.")] = "1/1,32/8,32/32,256/32,4096/8",
    dtype: options.DtypeOption = None,
    device: options.DeviceOption = None,
    out: Annotated[Path, typer.Option(help="Folder for lora.md and lora.csv.")] = Path("qops-bench"),
) -> None:
    """Time the LoRA ops against plain PyTorch and the hardware's floor. A wrong result fails the run."""
    target = options.use_device(device)
    activations = options.dtype_on(target, dtype)
    cases = [
        suite.Case(*shape, _rank(rank.strip()), *_batch(batch.strip()))
        for name in shapes.split(",")
        for shape in shapes_named(name.strip())
        for rank in ranks.split(",")
        for batch in batches.split(",")
    ]
    out.mkdir(parents=True, exist_ok=True)
    floor = measure_floor(target, activations)
    rows = [
        list(suite.measure(case, floor, target, activations))
        for case in tqdm(cases, leave=False, disable=None)
    ]

    lines = [["K", "N", "rank", "tokens", "adapters", *(point.contender for point in rows[0])]]
    lines.append(["---:"] * len(lines[0]))
    lines += [
        [*map(str, row[0].case), *("WRONG" if p.us is None else f"{p.us:.1f}" for p in row)] for row in rows
    ]
    report = f"LoRA in us, {str(activations).removeprefix('torch.')}, {options.device_name(target)}\n\n"
    report += "".join(f"| {' | '.join(f'{cell:>10}' for cell in line)} |\n" for line in lines)
    report += f"\nThe floor reads memory at {floor.bytes_per_us / 1e3:,.0f} GB/s, as measured in this run.\n"
    print(report)
    (out / "lora.md").write_text(report, encoding="utf-8")
    points = [point for row in rows for point in row]
    with (out / "lora.csv").open("w", newline="") as file:
        header = [*suite.Case._fields, *suite.Point._fields[1:]]
        csv.writer(file).writerows([header, *([*point.case, *point[1:]] for point in points)])
    print(f"Wrote lora.md and lora.csv to {out}")
    if wrong := sorted({point.contender for point in points if point.us is None}):
        raise RuntimeError(f"wrong results from {', '.join(wrong)}")


def _rank(text: str) -> int:
    if not re.fullmatch(r"[1-9]\d*", text):
        raise ValueError(f"--ranks takes positive integers separated by commas, got {text!r}")
    return int(text)


def _batch(text: str) -> tuple[int, int]:
    sizes = re.fullmatch(r"([1-9]\d*)/([1-9]\d*)", text)
    if not sizes or int(sizes[1]) % int(sizes[2]):
        raise ValueError(f"--batches takes TOKENS/ADAPTERS, the first a multiple of the second, got {text!r}")
    return int(sizes[1]), int(sizes[2])


def lora_decode(
    model: options.ShapeOption = "llama-3-8b",
    blocks: options.BlocksOption = None,
    batch: Annotated[int, typer.Option(min=1, help="Sequences, each with an adapter of its own.")] = 32,
    rank: Annotated[int, typer.Option(min=1, max=256)] = 16,
    dora: Annotated[bool, typer.Option(help="Leave the pool ready for DoRA adapters.")] = True,
    compile: Annotated[bool, typer.Option(help="Compile the decoder layer.")] = True,
    dtype: options.DtypeOption = None,
    device: options.DeviceOption = None,
) -> None:
    """Time a decode step of an int4 model with random weights, without adapters and with them."""
    from qops.bench import lora_decode  # transformers is an extra

    target = options.use_device(device)
    network = lora_decode.build(model_named(model, blocks), target, options.dtype_on(target, dtype))
    outcome = lora_decode.measure(network, batch, rank, dora, compile)

    mode = "compiled" if compile else "eager"
    print(
        f"{model}, {len(network.model.layers)} blocks, batch {batch}, {mode}, {options.device_name(target)}"
    )
    print(outcome.pool)
    print(f"{'No pool':<28}{outcome.bare_us / 1e3:8.3f} ms")
    for label, us in {
        "No adapter in use": outcome.idle_us,
        f"{batch} adapters of rank {rank}": outcome.mixed_us,
    }.items():
        print(f"{label:<28}{us / 1e3:8.3f} ms ({(us - outcome.bare_us) / 1e3:+.3f})")
