"""The options of `qops bench` and its subcommands. The measuring is in `qops.bench`."""

from __future__ import annotations

import contextlib
import re
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from tqdm.auto import tqdm

from qops.backends import cpu_kernel, dispatch
from qops.bench import lora as lora_suite
from qops.bench import suite, workers
from qops.bench.contenders import Contender
from qops.bench.floor import measure_floor
from qops.bench.peers import A8_PEERS, PACKAGES, PEERS
from qops.bench.results import write_csv
from qops.bench.shapes import MODELS, Shape, model_named, shapes_named
from qops.bench.table import markdown, table
from qops.cli import options
from qops.cli.info import version

_DEFAULT_SHAPES = {"cuda": "llama-3-8b", "cpu": "smollm2-135m"}
_DEFAULT_TOKENS = {"cuda": "1,8,16,32,64,128,256,512,1024,4096", "cpu": "1,16,128"}
_MODEL_DEFAULTS = {  # of --model, --contenders, --cases and --modes
    "cuda": (
        "llama-3-8b",
        "bf16,tinygemm,qops,qops-head8",
        "decode-1,decode-8,decode-32,prefill-2048,quantize",
        "generate,compiled,reduce-overhead,static,plain,eager",
    ),
    "cpu": ("smollm2-135m", "bf16,qops,qops-head8", "decode-1,decode-8,prefill-128,quantize", "eager"),
}
# Random weights and tokens leave calibration little to gain, so the check allows for luck.
_ERROR_ALLOWED = 1.05
_CPU_SCHEMES = ("int4", "int4-sym", "int8", "fp8", "nvfp4", "mxfp4")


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
        typer.Option(
            help="Token counts (M), or sweeps such as 1-256 and 256-1500:4.",
            show_default="1 to 4096 on a GPU, 1 to 128 on a CPU",
        ),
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
    counts = token_counts(tokens or _DEFAULT_TOKENS[target.type])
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


def token_counts(text: str) -> list[int]:
    counts: set[int] = set()
    for item in options.items(text):
        parts = re.fullmatch(r"(\d+)(?:-(\d+)(?::0*([1-9]\d*))?)?", item)
        sweep = range(int(parts[1]), int(parts[2] or parts[1]) + 1, int(parts[3] or 1)) if parts else range(0)
        if not sweep or sweep[0] == 0:
            raise ValueError(
                f"--tokens takes positive integers separated by commas, or FIRST-LAST[:STEP], got {text!r}"
            )
        counts.update(sweep)
    return sorted(counts)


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


def _model_option(help: str, index: int) -> Any:
    return typer.Option(
        help=help, show_default="; on a CPU ".join(each[index] for each in _MODEL_DEFAULTS.values())
    )


def whole_model(
    model: Annotated[str | None, _model_option("Shapes, as in qops bench --shapes.", 0)] = None,
    blocks: options.BlocksOption = None,
    contenders: Annotated[
        str | None, _model_option("Who runs the linear layers. There is also qops-unfused.", 1)
    ] = None,
    cases: Annotated[str | None, _model_option("decode-BATCH, prefill-TOKENS or quantize.", 2)] = None,
    modes: Annotated[str | None, _model_option("How the model is called.", 3)] = None,
    whole: Annotated[
        str, typer.Option(help="The cases to compile as a whole model, or none. Others go by block.")
    ] = "decode-1",
    jobs: Annotated[int, typer.Option(min=1, help="Processes that compile at the same time.")] = 1,
    profile: Annotated[
        bool, typer.Option(help="Write the kernels of qops's first call in each case.")
    ] = False,
    device: options.DeviceOption = None,
    out: Annotated[Path, typer.Option(help="Folder for model.md and model.csv.")] = Path("qops-bench"),
) -> None:
    """Time a whole model with random weights in the calls that users make, against bf16 and tinygemm.

    Lists are separated by commas. Every result is checked, and a wrong one fails the run.
    """
    from qops.bench import model as model_suite  # transformers is an extra

    target = options.use_device(device)
    given = model, contenders, cases, modes
    model, contenders, cases, modes = (
        a or b for a, b in zip(given, _MODEL_DEFAULTS[target.type], strict=True)
    )
    benches = [model_suite.Bench(name, model_named(name, blocks), target) for name in options.items(model)]
    names = among(contenders, model_suite.CONTENDERS, "contender")
    if "tinygemm" in names and target.type != "cuda":
        raise ValueError("tinygemm needs a CUDA GPU")
    steps = [model_suite.Case(*_case(text)) for text in options.items(cases) if text != "quantize"]
    as_whole = [] if whole == "none" else [model_suite.Case(*_case(text)) for text in options.items(whole)]
    runs = model_suite.runs_of(among(modes, list(model_suite.CALLS), "mode"), steps, as_whole)
    work = [job for bench in benches for job in bench.jobs(names, runs)]
    work += [bench.quantize_job() for bench in benches if "quantize" in options.items(cases)]
    firsts = {run.case: run for run in reversed(runs)}
    work += [bench.profile_job(run) for bench in benches for run in reversed(firsts.values()) if profile]
    out.mkdir(parents=True, exist_ok=True)

    versions = ", ".join(f"{name} {version(name)}" for name in ("qops", "torch", "transformers"))
    report = model_suite.Report(benches, names, runs, options.device_name(target), [f"Versions: {versions}."])
    for result in workers.run(work, jobs):
        print(report.add(result), file=sys.stderr)
        report.write(out)  # a long run may be cut short
    print(f"{report}\nWrote model.md and model.csv to {out}")
    if report.failed:
        raise RuntimeError(f"wrong or missing results from {', '.join(sorted(report.failed))}")


def among(text: str, known: Sequence[str], kind: str) -> list[str]:
    for name in options.items(text):
        if name not in known:
            raise ValueError(f"unknown {kind} {name!r}: expected any of {', '.join(known)}")
    return options.items(text)


def _case(text: str) -> tuple[int, int]:
    """The batch, and the tokens of each sequence."""
    if not (match := re.fullmatch(r"(decode|prefill)-([1-9]\d*)", text)):
        raise ValueError(f"unknown case {text!r}: expected decode-BATCH or prefill-TOKENS")
    return (int(match[2]), 1) if match[1] == "decode" else (1, int(match[2]))


def cpu(
    model: Annotated[
        str, typer.Option("--model", "-m", help="A float model's hub id or folder.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    scheme: Annotated[str, typer.Option(help=f"Any of {', '.join(_CPU_SCHEMES)}.")] = "int4",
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

    from qops.bench import cpu as cpu_suite

    schemes, heads = options.items(scheme), [None, head] if head else [None]
    for name in filter(None, schemes + heads):
        if name not in _CPU_SCHEMES:
            raise ValueError(
                f"the CPU kernel has no scheme {name!r}: expected one of {', '.join(_CPU_SCHEMES)}"
            )
    configs = {
        f"{name} with {each} head" if each else name: options.configs_named(name, None, each)
        for name in schemes
        for each in heads
    }
    wanted = [cpu_kernel.check(path) for path in options.items(paths or cpu_kernel.chosen())]
    network = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype.value))

    contenders = [dense := cpu_suite.Contender(dtype.value, network, cpu_kernel.chosen())]
    for name, config in configs.items():
        twin = cpu_suite.quantized(network, config)
        contenders += [cpu_suite.Contender(f"{name}, {path}", twin, path) for path in wanted]
    torch.manual_seed(0)
    ids = torch.randint(network.config.vocab_size, (batch, prompt_tokens))
    cpu_suite.race(contenders, ids, rounds)

    lines, steps = [], {c.name: [ms for answer in c.rounds for ms in answer.steps_ms] for c in contenders}
    for each in contenders:
        if each is not dense and not (error := cpu_suite.error_of(each)) <= cpu_suite.tolerance(
            network.dtype
        ):
            raise RuntimeError(f"wrong results from {each.name}: its logits are off by {error:.2g}")
        best, prompt = min(steps[each.name]), min(answer.prompt_ms for answer in each.rounds)
        times = (f"{ms:.1f}" for ms in (best, statistics.median(steps[each.name]), prompt))
        lines.append(
            [each.name, f"{batch * 1e3 / best:.1f}", f"{min(steps[dense.name]) / best:.2f}x", *times]
        )
    print(f"{model}, batch {batch}, threads: {torch.get_num_threads()}, torch {version('torch')}\n")
    print(markdown(["", "tokens/s", "speed-up", "best step, ms", "median", "best prompt, ms"], lines))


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
        lora_suite.Case(*shape, _rank(rank.strip()), *_batch(batch.strip()))
        for name in shapes.split(",")
        for shape in shapes_named(name.strip())
        for rank in ranks.split(",")
        for batch in batches.split(",")
    ]
    out.mkdir(parents=True, exist_ok=True)
    floor = measure_floor(target, activations)
    rows = [
        list(lora_suite.measure(case, floor, target, activations))
        for case in tqdm(cases, leave=False, disable=None)
    ]

    header = ["K", "N", "rank", "tokens", "adapters", *(point.contender for point in rows[0])]
    lines = [
        [*map(str, row[0].case), *("WRONG" if p.us is None else f"{p.us:.1f}" for p in row)] for row in rows
    ]
    report = f"LoRA in us, {str(activations).removeprefix('torch.')}, {options.device_name(target)}\n\n"
    report += f"{markdown(header, lines)}\n"
    report += f"\nThe floor reads memory at {floor.bytes_per_us / 1e3:,.0f} GB/s, as measured in this run.\n"
    print(report)
    (out / "lora.md").write_text(report, encoding="utf-8")
    points = [point for row in rows for point in row]
    header = [*lora_suite.Case._fields, *lora_suite.Point._fields[1:]]
    write_csv(([*point.case, *point[1:]] for point in points), out / "lora.csv", header)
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
    print(f"{'No pool':<28}{outcome.bare_ms:8.3f} ms")
    for label, ms in {
        "No adapter in use": outcome.idle_ms,
        f"{batch} adapters of rank {rank}": outcome.mixed_ms,
    }.items():
        print(f"{label:<28}{ms:8.3f} ms ({ms - outcome.bare_ms:+.3f})")


def calibration(
    model: options.ShapeOption = "llama-3-8b",
    blocks: Annotated[int, typer.Option(min=2, help="Decoder layers to run. The rest are scaled.")] = 2,
    sequences: Annotated[int, typer.Option(min=1, help="Each is a batch of its own.")] = 128,
    window: Annotated[int, typer.Option(min=1, help="Tokens in a sequence.")] = 2048,
    scheme: Annotated[str, typer.Option(help=f"One of {options.SCHEME_NAMES}.")] = "int4",
    group_size: options.GroupSizeOption = None,
    offload: Annotated[bool, typer.Option("--offload", help="Keep the model in the CPU's memory.")] = False,
    writes: Annotated[bool, typer.Option("--self", help="Run all blocks, on the model's own text.")] = False,
    thorough: options.ThoroughOption = False,
    dtype: options.DtypeOption = None,
    device: options.DeviceOption = None,
) -> None:
    """Measure the time and peak memory of calibrated quantization, on a few blocks with random weights."""
    from qops.bench.calibration import measure  # transformers is an extra

    target, sizes = options.use_device(device), model_named(model)
    config, activations = options.config_named(scheme, group_size), options.dtype_on(target, dtype)
    if writes or thorough:  # the time of writing or of probing does not scale by the block
        blocks = sizes.num_hidden_layers
    if blocks > sizes.num_hidden_layers:
        raise ValueError(f"{model} has only {sizes.num_hidden_layers} blocks, got --blocks {blocks}")
    outcome = measure(
        sizes, blocks, config, (sequences, window), target, activations, offload, writes, thorough
    )

    costs = {f"{blocks}, measured": outcome.measured, f"{sizes.num_hidden_layers}, scaled": outcome.whole}
    lines = [
        [label, f"{seconds:.1f}", "-" if peak is None else f"{peak / 1e9:.2f}"]
        for label, (seconds, peak) in costs.items()
    ]
    print(
        f"{model}, {scheme}, {'its own text' if writes else f'{sequences} x {window} tokens'}, "
        f"{str(activations).removeprefix('torch.')}, {options.device_name(target)}"
        f"{', from the CPU' * offload}{', thorough' * thorough}\n\n"
        f"{markdown(['Blocks', 'Seconds', 'Peak GB'], lines)}\n\n"
        f"Output error: {outcome.error:.4f}, and {outcome.uncalibrated_error:.4f} without calibration."
    )
    if not outcome.error <= _ERROR_ALLOWED * outcome.uncalibrated_error:
        raise RuntimeError("calibration made the result worse")
