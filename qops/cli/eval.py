"""`qops eval`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from qops.bench.scores import per_token, score
from qops.cli import options
from qops.cli.text import FieldOption, WindowOption, read_windows, tokenizer_of, window_for


def evaluate(
    model: Annotated[str, typer.Argument(help="A hub id or a folder, quantized or float.")],
    text: Annotated[Path, typer.Option(help="A text or .jsonl file that calibration has not seen.")],
    reference: Annotated[str | None, typer.Option(help="The float model, to compare with.")] = None,
    tokens: Annotated[
        int | None, typer.Option(min=2, help="The most tokens to take from the file.", show_default="all")
    ] = None,
    window: WindowOption = None,
    field: FieldOption = "text",
    dtype: options.ModelDtypeOption = None,
    device: options.DeviceOption = None,
) -> None:
    """Show a model's perplexity on a text, and its KL divergence from a float model."""
    from qops.checkpoints.claims import read_config  # transformers is an extra

    target = options.use_device(device)
    activations = options.model_dtype_on(target, dtype)
    architecture = read_config(model)
    if reference is not None:
        ours, theirs = (c.get_text_config().vocab_size for c in (architecture, read_config(reference)))
        if ours != theirs:
            raise ValueError(f"{model} has a vocabulary of {ours} tokens, but {reference} has {theirs}")
    window = window_for(architecture, window)
    windows = read_windows(text, field, tokenizer_of(model), window, tokens)

    def load(name: str) -> Any:
        network = options.load_as_it_is(name, dtype=activations, device_map=target)
        options.check_causal(network, name, "perplexity")
        return network

    predictions, losses, divergences = score([load(name) for name in (reference, model) if name], windows)
    perplexities = [per_token(sums, predictions).exp().value for sums in losses]
    print(f"Text:        {int(predictions.sum()):,} tokens predicted, in windows of {window}")
    print(f"Perplexity:  {perplexities[-1]:.2f}")
    if reference:
        print(f"Reference:   {perplexities[0]:.2f}")
        print(f"Ratio:       {perplexities[1] / perplexities[0]:.3f}x")
        print(f"KL:          {per_token(divergences[1], predictions).value:.4f} nats a token")
