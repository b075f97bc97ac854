"""`qops bench quality`."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path
from typing import Annotated

import typer

from qops.bench import quality as contest
from qops.bench.quantizers import PEERS, Effort, Task, with_linear_layers
from qops.bench.scores import score
from qops.cli import options
from qops.cli.info import version
from qops.cli.text import FieldOption, WindowOption, read_windows, tokenizer_of, window_for
from qops.quantize.configs import IntegerConfig
from qops.quantize.layers import choose

_CONTENDERS = (*contest.OURS, *PEERS)
_DEFAULT = Effort()


def quality(
    model: Annotated[str, typer.Argument(help="A hub id or a folder, in float.")],
    text: Annotated[list[Path], typer.Option(help="A text or .jsonl file to score. Repeat it for more.")],
    calibration: Annotated[Path, typer.Option(help="Another, which every contender calibrates on.")],
    tokens: Annotated[int, typer.Option(min=2, help="The most tokens to score, of each text.")] = 16_384,
    tuning: Annotated[int, typer.Option(min=0, help="Tokens that begin each text, kept for tuning.")] = 4096,
    tune: Annotated[bool, typer.Option("--tune", help="Score those, and not the rest.")] = False,
    calibration_tokens: Annotated[int, typer.Option(min=2, help="The most to calibrate on.")] = 262_144,
    window: WindowOption = None,
    field: FieldOption = "text",
    scheme: Annotated[str, typer.Option(help="int4, int4-sym or int8.")] = "int4",
    group_size: Annotated[int, typer.Option(help="32, 64, 128, 256, or -1 for all inputs.")] = 64,
    contenders: Annotated[
        str | None, typer.Option(help=f"Any of {', '.join(_CONTENDERS)}.", show_default="those installed")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="AutoRound's, for each block.")] = _DEFAULT.steps,
    batch: Annotated[int, typer.Option(min=1, help="Windows in each of those steps.")] = _DEFAULT.batch,
    grid: Annotated[int, typer.Option(min=3, help="Exponents that AWQ tries.")] = _DEFAULT.grid,
    dtype: options.ModelDtypeOption = None,
    device: options.DeviceOption = None,
) -> None:
    """Compare the perplexity and KL divergence that qops and other quantizers leave, and their times."""
    from qops.checkpoints.claims import read_config  # transformers is an extra
    from qops.checkpoints.loading import is_quantized

    target, names, effort = options.use_device(device), _chosen(contenders), Effort(steps, batch, grid)
    config = options.config_named(scheme, group_size)
    if not isinstance(config, IntegerConfig) or config.activations:
        raise ValueError(f"the peers have no {scheme}: expected int4, int4-sym or int8")
    if is_quantized(model):
        raise ValueError(f"{model} is already quantized, and the contenders need a float model")
    tokenizer, window = tokenizer_of(model), window_for(read_config(model), window)
    data = read_windows(calibration, field, tokenizer, window, calibration_tokens)
    data = [each for each in data if each.shape == data[0].shape]  # AutoRound would drop a short one
    kept, texts = -(-tuning // window), {}
    for path in text:
        if path.samefile(calibration):
            raise ValueError(f"{path} is the calibration text too, so its scores would flatter")
        windows = read_windows(path, field, tokenizer, window, kept * window + tokens)
        texts[str(path)] = windows[:kept] if tune else windows[kept:][: -(-tokens // window)]
        if not texts[str(path)]:
            raise ValueError(f"--tuning {tuning} leaves nothing of {path} to score")

    network = options.load_as_it_is(model, dtype=options.model_dtype_on(target, dtype), device_map=target)
    options.check_causal(network, model, "perplexity")
    network = with_linear_layers(network)
    task = Task([layer.name for layer in choose(network, config)[0]], config, data, tokenizer)
    models, seconds, failed = [network], {}, []
    for name in names:
        print(f"Running {name}.", file=sys.stderr)
        try:
            result, seconds[name] = contest.quantized(name, network, task, effort)
            models.append(result)
        except Exception as error:  # the others may have taken hours
            failed.append(f"{name} failed with {type(error).__name__}: {error}")
    if seconds:
        scores = {path: score(models, windows) for path, windows in texts.items()}
        print(
            f"{model}, {scheme} in groups of {group_size}, {options.device_name(target)}"
            f"{' seconds' * (target.type == 'cpu')}. Calibrated on {sum(w.numel() for w in data):,} tokens, "
            f"and scored on {' + '.join(f'{int(each.predictions.sum()):,}' for each in scores.values())} "
            f"{'tuning' if tune else 'held-back'} ones.\n\n{contest.table(seconds, scores)}\n"
        )
        for package in dict.fromkeys(PEERS[name].package for name in seconds if name in PEERS):
            print(package, version(package))
        if effort != _DEFAULT:
            print(f"The peers ran with {effort}, and their own default is {_DEFAULT}.")
    if failed:
        raise RuntimeError("; ".join(failed))


def _chosen(contenders: str | None) -> list[str]:
    missing = [name for name, peer in PEERS.items() if importlib.util.find_spec(peer.module) is None]
    if contenders is None:
        for name in missing:
            print(f"Left out {name}: {PEERS[name].package} is not installed.", file=sys.stderr)
        return [name for name in _CONTENDERS if name not in missing]
    for name in (names := options.items(contenders)):
        if name not in _CONTENDERS:
            raise ValueError(f"unknown contender {name!r}: expected any of {', '.join(_CONTENDERS)}")
        if name in missing:
            raise ValueError(f"{name} needs the package {PEERS[name].package}")
    return names
