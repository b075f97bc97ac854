"""`qops bench model`."""

from __future__ import annotations

import csv
import math
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from qops.bench import turns
from qops.bench.shapes import model_named
from qops.bench.table import markdown
from qops.cli import options
from qops.cli.info import version

_DEFAULTS = {
    "cuda": (
        "llama-3-8b",
        "bf16,tinygemm,qops,qops-head8",
        "decode-1,decode-8,decode-32,prefill-2048,quantize",
        "compiled,eager",
    ),
    "cpu": ("smollm2-135m", "bf16,qops,qops-head8", "decode-1,decode-8,prefill-128,quantize", "eager"),
}
_RIVALS = ("bf16", "tinygemm")


def _option(help: str, index: int) -> Any:
    return typer.Option(
        help=help, show_default=f"{_DEFAULTS['cuda'][index]}; on a CPU {_DEFAULTS['cpu'][index]}"
    )


def bench_model(
    model: Annotated[str | None, _option("The shape, as in qops bench --shapes.", 0)] = None,
    blocks: options.BlocksOption = None,
    contenders: Annotated[
        str | None, _option("Who runs the linear layers. There is also qops-unfused.", 1)
    ] = None,
    cases: Annotated[str | None, _option("decode-BATCH, prefill-TOKENS or quantize.", 2)] = None,
    modes: Annotated[str | None, _option("compiled or eager.", 3)] = None,
    whole: Annotated[
        str, typer.Option(help="The cases to compile as a whole model, or none. Others go by block.")
    ] = "decode-1",
    jobs: Annotated[int, typer.Option(min=1, help="Processes that compile at the same time.")] = 1,
    profile: Annotated[
        bool, typer.Option(help="Write the kernels of the whole compiled qops model.")
    ] = False,
    device: options.DeviceOption = None,
    out: Annotated[Path, typer.Option(help="Folder for model.md and model.csv.")] = Path("qops-bench"),
) -> None:
    """Time decoding and prefill of a whole model with random weights, against bf16 and tinygemm.

    Lists are separated by commas. Every result is checked, and a wrong one fails the run.
    """
    from qops.bench import model as suite  # transformers is an extra

    target = options.use_device(device)
    given = model, contenders, cases, modes
    model, contenders, cases, modes = (a or b for a, b in zip(given, _DEFAULTS[target.type], strict=True))
    bench = suite.Bench(model_named(model, blocks), target)
    names = _among(contenders, suite.CONTENDERS, "contender")
    if "tinygemm" in names and target.type != "cuda":
        raise ValueError("tinygemm needs a CUDA GPU")
    steps = [suite.Case(*_case(text)) for text in options.items(cases) if text != "quantize"]
    as_whole = [] if whole == "none" else [_case(text) for text in options.items(whole)]
    runs = [
        (suite.EAGER if mode == "eager" else suite.WHOLE if case in as_whole else suite.BLOCKS, case)
        for mode in _among(modes, ("compiled", "eager"), "mode")
        for case in steps
    ]
    work = bench.jobs(names, runs) + [bench.quantize_job()] * ("quantize" in options.items(cases))
    work += [bench.profile_job(case) for mode, case in runs if profile and mode == suite.WHOLE]
    memory = torch.cuda.mem_get_info()[0] if target.type == "cuda" else math.inf
    out.mkdir(parents=True, exist_ok=True)

    title = f"{model}, {bench.sizes.num_hidden_layers} blocks, bfloat16, {options.device_name(target)}"
    notes = [f"Versions: {', '.join(f'{n} {version(n)}' for n in ('qops', 'torch', 'transformers'))}."]
    rows, failed, report, profiles = [], [], "", ""
    for result in turns.run(work, jobs, memory):
        if isinstance(result, suite.Row):
            label = f"{result.contender}, {result.mode}, {result.case}"
            print(f"{label}: {result.ms:.3f} ms, error {result.error:.2g}", file=sys.stderr)
            if result.error <= bench.tolerance:
                rows.append(result)
            else:
                failed.append(result.contender)
                notes.append(f"WRONG: {label}, error {result.error:.2g}")
        elif isinstance(result, turns.Crash):
            print(f"{result.job}: {result.cause}", file=sys.stderr)
            failed.append(result.job)
            notes.append(f"FAILED: {result.job}: {result.cause}")
        elif isinstance(result, suite.Profile):
            (out / "profile.txt").write_text(profiles := profiles + result.text, encoding="utf-8")
        else:
            extra = result.extra_bytes
            peak = "" if extra is None else f", and at most {extra / 1e6:,.0f} MB beyond the float model"
            notes.append(f"quantize_ with marlin_int4() took {result.seconds:.2f} s{peak}.")
        # A long run may be cut short, so the files are kept up to date.
        report = f"{title}\n\n{_table(rows, names, runs)}\n" + "".join(f"\n- {note}" for note in notes) + "\n"
        (out / "model.md").write_text(report, encoding="utf-8")
        with (out / "model.csv").open("w", newline="") as file:
            csv.writer(file).writerows([suite.Row._fields, *rows])
    print(f"{report}\nWrote model.md and model.csv to {out}")
    if failed:
        raise RuntimeError(f"wrong or missing results from {', '.join(sorted(set(failed)))}")


def _among(text: str, known: Sequence[str], kind: str) -> list[str]:
    for name in options.items(text):
        if name not in known:
            raise ValueError(f"unknown {kind} {name!r}: expected any of {', '.join(known)}")
    return options.items(text)


def _case(text: str) -> tuple[int, int]:
    """The batch, and the tokens of each sequence."""
    if not (match := re.fullmatch(r"(decode|prefill)-([1-9]\d*)", text)):
        raise ValueError(f"unknown case {text!r}: expected decode-BATCH or prefill-TOKENS")
    return (int(match[2]), 1) if match[1] == "decode" else (1, int(match[2]))


def _table(rows: Sequence[Any], names: Sequence[str], runs: Sequence[tuple[str, Any]]) -> str:
    """A line for each mode and case: every contender's milliseconds, then the speed-ups of qops."""
    rivals = [name for name in _RIVALS if name in names and "qops" in names]
    lines = []
    for mode, case in runs:
        ms = {row.contender: row.ms for row in rows if (row.mode, row.case) == (mode, case)}
        times = [f"{ms[name]:.3f}" if name in ms else "-" for name in names]
        gains = [f"{ms[name] / ms['qops']:.2f}x" if ms.keys() >= {name, "qops"} else "-" for name in rivals]
        lines.append([f"{case}, {mode}", *times, *gains])
    return markdown(["ms", *names, *(f"qops vs {name}" for name in rivals)], lines)
