"""`qops generate`."""

from __future__ import annotations

import functools
import sys
from typing import Annotated, Any

import typer

import qops
from qops.backends import dispatch
from qops.cli import options, text
from qops.lora.peft import read_adapter, renaming


def generate(
    prompt: Annotated[str, typer.Argument(help="What to ask.")] = "Explain gravity in three sentences.",
    model: Annotated[
        str, typer.Option("--model", "-m", help="A hub id or a folder, float or already quantized.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    scheme: options.SchemeOption = None,
    group_size: options.GroupSizeOption = None,
    head: options.HeadOption = None,
    adapter: Annotated[
        list[str] | None,
        typer.Option(help="A LoRA adapter's hub id or folder. Repeat it for an answer from each."),
    ] = None,
    max_new_tokens: Annotated[int, typer.Option("--max-new-tokens", "-n", min=1)] = 128,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.0,
    chat: Annotated[bool, typer.Option(help="Use the model's chat template, if it has one.")] = True,
    compile: Annotated[bool, typer.Option(help="On a GPU, compile a block of the model.")] = True,
    dtype: options.ModelDtypeOption = None,
    device: options.DeviceOption = None,
) -> None:
    """Quantize a language model and stream its answer, then show its size and speed."""
    from qops.checkpoints.claims import read_config  # transformers is an extra
    from qops.checkpoints.loading import AlreadyQuantizedError
    from qops.generation.stream import encode, room_for_answer, stream

    target = options.use_device(device)
    configs = options.configs_named(scheme, group_size, head)
    architecture = read_config(model)
    tokenizer = text.tokenizer_of(model)
    text.check_characters(prompt, "the prompt")
    inputs = encode(tokenizer, prompt, chat)
    max_new_tokens = room_for_answer(architecture, inputs, max_new_tokens)
    adapters = list(dict.fromkeys(adapter or ()))
    layers, rank = _needs(adapters)
    activations = options.model_dtype_on(target, dtype)
    try:
        network = qops.from_pretrained(model, configs, dtype=activations, device_map=target)
    except AlreadyQuantizedError:
        if (scheme, group_size, head) != (None, None, None):
            raise ValueError(
                f"{model} is already quantized, so it takes no --scheme, --group-size or --head"
            ) from None
        network = qops.from_pretrained(model, dtype=activations, device_map=target)
    options.check_causal(network, model, "an answer")

    if adapters:
        layers = set(map(renaming(network), layers))
        if strays := sorted(layers - dict(network.named_modules()).keys()):
            raise ValueError(f"an adapter is for another model: {model} has no layer {strays[0]}")
        pool = qops.lora.AdapterPool(network, len(adapters), rank, layers=lambda _, name: name in layers)
        for path in adapters:
            pool.load(path, path)

    compiled = compile and target.type == "cuda"
    if compiled:
        print("Compiling, which can take half a minute (--no-compile skips it).", file=sys.stderr)
    answer = functools.partial(stream, network, tokenizer, inputs, max_new_tokens, temperature, compiled)
    if not adapters:
        timings = answer()
    for path in adapters:
        if len(adapters) > 1:
            print(f"[{path}]")
        with pool.use([path]):
            timings = answer()

    rate = timings.tokens_per_second
    speed = "too few to time" if rate is None else f"{rate:.1f} tokens/s"
    mode = "compiled" if compiled else "eager"
    print(f"\nSize:    {_sizes(network)}")
    if adapters:
        print(f"LoRA:    {pool}")
    print(f"Speed:   {speed} ({timings.tokens} tokens, the first after {timings.first_token:.2f} s)")
    print(f"Warm-up: {timings.warm_up:.1f} s{' with compilation' if compiled else ''}, not counted above")
    print(f"Ran on:  {options.device_name(target)}, {dispatch.choose(target)[0]} back end, {mode}")


def _needs(adapters: list[str]) -> tuple[set[str], int]:
    """The layers and the rank that a pool must have room for. A bad adapter fails before the model loads."""
    layers: set[str] = set()
    rank = 1
    for path in adapters:
        try:
            updates = read_adapter(path).updates
        except ValueError as error:
            raise ValueError(f"cannot load the adapter {path}: {error}") from None
        layers.update(updates)
        rank = max(rank, *(len(update.a) for update in updates.values()))
    return layers, rank


def _sizes(model: Any) -> str:
    weights = list(model.parameters())
    before, after = sum(w.numel() * w.dtype.itemsize for w in weights), sum(w.nbytes for w in weights)
    layers = sum(isinstance(w, qops.MarlinQTensor) for w in weights)
    return (
        f"{before / 1e6:,.1f} MB in {str(model.dtype).removeprefix('torch.')} -> {after / 1e6:,.1f} MB, "
        f"with {layers} layers quantized"
    )
