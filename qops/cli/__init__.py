"""The `qops` command. Each subcommand is a module here."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

import typer

from qops.cli import bench
from qops.cli.bench_experts import experts
from qops.cli.bench_quality import quality
from qops.cli.eval import evaluate
from qops.cli.generate import generate
from qops.cli.info import info
from qops.cli.quantize import quantize

_EXTRAS = {"transformers": "hf", "accelerate": "hf", "safetensors": "hf", "matplotlib": "bench"}

app = typer.Typer(
    help="Fast 4- and 8-bit linear layers for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (info, generate, quantize):
    app.command()(command)
app.command("eval")(evaluate)
benchmarks = typer.Typer(callback=bench.bench, invoke_without_command=True)
benchmarks.command("model")(bench.whole_model)
for benchmark in (bench.calibration, bench.cpu, experts, bench.lora, bench.lora_decode, quality):
    benchmarks.command()(benchmark)
app.add_typer(benchmarks, name="bench")


def main(args: Sequence[str] | None = None) -> None:
    """Runs a command and exits. An error is one line, unless QOPS_DEBUG asks for its traceback."""
    try:
        app(args, prog_name="qops")
    except Exception as error:
        if os.environ.get("QOPS_DEBUG"):
            raise
        print(f"qops: error: {_one_line(error)}", file=sys.stderr)
        sys.exit(1)


def _one_line(error: Exception) -> str:
    package = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else None
    if package in _EXTRAS:
        extra = _EXTRAS[package]
        return (
            f'this needs {package}, from the {extra} extra: run pip install ".[{extra}]" in a clone of qops'
        )
    message = " ".join(str(error).split())
    is_refusal = isinstance(error, ValueError | TypeError | OSError | RuntimeError)
    return message if is_refusal and message else f"{type(error).__name__}: {message}"
