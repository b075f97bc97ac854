"""`qops bench cpu`."""

from __future__ import annotations

import statistics
from typing import Annotated

import torch
import typer

from qops.backends import cpu_kernel
from qops.bench.table import markdown
from qops.cli import options
from qops.cli.info import version

_SCHEMES = ("int4", "int4-sym", "int8", "fp8", "nvfp4", "mxfp4")


def bench_cpu(
    model: Annotated[
        str, typer.Option("--model", "-m", help="A float model's hub id or folder.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    scheme: Annotated[str, typer.Option(help=f"Any of {', '.join(_SCHEMES)}.")] = "int4",
    head: Annotated[
        str | None, typer.Option(help="Also time each scheme with a head of this one, such as int8.")
    ] = None,
    paths: Annotated[
        str | None, typer.Option(help=f"Any of {', '.join(cpu_kernel.PATHS)}.", show_default="the best")
    ] = None,
    dtype: Annotated[options.Dtype, typer.Option(help="Of the float model.")] = options.Dtype.float32,
    batch: Annotated[int, typer.Option(min=1, help="Sequences.")] = 1,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="Of each sequence.")] = 32,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each contender gets.")] = 12,
) -> None:
    """Time decoding on the CPU, in float and quantized, with PyTorch's number of threads.

    Lists are separated by commas. Every result is checked, and a wrong one fails the run.
    """
    from transformers import AutoModelForCausalLM  # an extra

    from qops.bench import cpu as suite

    schemes, heads = options.items(scheme), [None, head] if head else [None]
    for name in filter(None, schemes + heads):
        if name not in _SCHEMES:
            raise ValueError(f"the CPU kernel has no scheme {name!r}: expected one of {', '.join(_SCHEMES)}")
    configs = {
        f"{name} with {each} head" if each else name: options.configs_named(name, None, each)
        for name in schemes
        for each in heads
    }
    wanted = [cpu_kernel.check(path) for path in options.items(paths or cpu_kernel.chosen())]
    network = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype.value))

    contenders = [dense := suite.Contender(dtype.value, network, cpu_kernel.chosen())]
    for name, config in configs.items():
        twin = suite.quantized(network, config)
        contenders += [suite.Contender(f"{name}, {path}", twin, path) for path in wanted]
    torch.manual_seed(0)
    ids = torch.randint(network.config.vocab_size, (batch, prompt_tokens + suite.STEPS))
    suite.race(contenders, ids, rounds)

    lines = []
    for each in contenders:
        if each is not dense and not (error := suite.error_of(each, ids)) <= suite.tolerance(network.dtype):
            raise RuntimeError(f"wrong results from {each.name}: its logits are off by {error:.2g}")
        best = min(each.steps_ms)
        times = (f"{ms:.1f}" for ms in (best, statistics.median(each.steps_ms), min(each.prefills_ms)))
        lines.append([each.name, f"{batch * 1e3 / best:.1f}", f"{min(dense.steps_ms) / best:.2f}x", *times])
    print(f"{model}, batch {batch}, threads: {torch.get_num_threads()}, torch {version('torch')}\n")
    print(markdown(["", "tokens/s", "speed-up", "best step, ms", "median", "best prompt, ms"], lines))
