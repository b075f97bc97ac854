"""`save_pretrained` for a model with quantized weights."""

from __future__ import annotations

import contextlib
import copy
import json
import os
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from qops.checkpoints import contents, saving_experts
from qops.checkpoints.dialects import WRITERS, readers
from qops.checkpoints.dialects.dialect import Writer
from qops.checkpoints.key_map import usual_conversions
from qops.checkpoints.staging import staging
from qops.checkpoints.stand_in import StandIn, twin_of
from qops.formats import qqq
from qops.quantize.layers import is_conv1d, is_linear
from qops.quantize.offload import whole_state
from qops.tensor import MarlinQTensor, to_plain


class SavePretrained(StandIn):
    """transformers' own hook for saving is given no options, and must edit the live config."""

    def __call__(
        self,
        save_directory: str | os.PathLike,
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        *,
        format: str | None = None,
        save_original_format: bool = True,
        **kwargs: Any,
    ) -> None:
        """transformers' `save_pretrained`, with a `format`: compressed-tensors, gptq, gptq_v2, mxfp4 or qqq.

        The default is "qqq" if the quantized weights are all QQQ's, "mxfp4" if they are all gpt-oss's
        experts in MXFP4, and else "compressed-tensors".
        """
        if format is not None and format not in WRITERS:
            raise ValueError(f"unknown format {format!r}: expected one of {', '.join(sorted(WRITERS))}")
        model = twin_of(self.owner())
        model.config, model.hf_quantizer = copy.deepcopy(model.config), None
        for config in (model.config, model.config.get_text_config()):
            vars(config).pop("quantization_config", None)

        # With adapters loaded, transformers saves those alone.
        if not getattr(model, "_hf_peft_config_loaded", False):
            state_dict = state_dict or whole_state(model)
            format = format or _default_format(model, state_dict)
            state_dict = encode(model, state_dict, WRITERS[format](), save_original_format)
        if kwargs.get("push_to_hub"):
            kwargs.setdefault("repo_id", Path(save_directory).name)
        writes = model.should_save_on_this_rank(is_main_process)
        with _folder_for(Path(save_directory), writes, kwargs.get("variant")) as folder:
            type(model).save_pretrained(
                model, folder, is_main_process, state_dict, save_original_format=False, **kwargs
            )
            settings = getattr(model.config, "quantization_config", None)
            if settings and format in ("gptq", "gptq_v2", "qqq") and writes:
                (folder / "quantize_config.json").write_text(json.dumps(settings, indent=2) + "\n")


@contextlib.contextmanager
def _folder_for(target: Path, writes: bool, variant: str | None) -> Iterator[Path]:
    """transformers writes in place, and leaves an older checkpoint's files for loaders to prefer."""

    def stale(new: Path) -> set[str]:
        if not (new / "config.json").exists():  # adapters alone
            return set()
        contents.check_variants(target, new, variant)
        return contents.model_files(target, variant)

    with staging(target, stale) if writes else contextlib.nullcontext(target) as folder:
        yield folder


def _default_format(model: Any, state: dict[str, Tensor]) -> str:
    if any(isinstance(w, MarlinQTensor) and w.ndim == 3 for w in state.values()):
        return "mxfp4" if saving_experts.fits_mxfp4(model, state) else "compressed-tensors"
    weights = (to_plain(w) for w in state.values() if isinstance(w, MarlinQTensor))
    # A 16-bit scale for each channel fits QQQ too, but can only have come from compressed-tensors.
    native = (
        qqq.obstacle(w) is None and (w.scheme.weight_type == "qqq" or w.scales.dtype == torch.float32)
        for w in weights
    )
    return "qqq" if all(native) else "compressed-tensors"


def encode(model: Any, state: dict[str, Tensor], writer: Writer, rename: bool) -> dict[str, Tensor]:
    """The tensors to write, under the keys to write. Sets `model.config` to describe them."""
    stacks = saving_experts.stacked_modules(model)
    file_keys = _original_keys(model, state, stacks) if rename else {}
    linears = {name: m for name, m in model.named_modules(remove_duplicate=False) if is_linear(m)}

    def names(name: str) -> list[str]:
        """vLLM looks a layer up in the config by its name in the file, and transformers by the model's."""
        in_file = file_keys.get(f"{name}.weight", name).removesuffix(".weight")
        return [name] if in_file == name else [in_file, name]

    quantized = {key: w for key, w in state.items() if isinstance(w, MarlinQTensor)}
    # Other loaders know no quantized embedding, so one that shares the head's weight is written out in float.
    lookups = [name for name, m in model.named_modules(remove_duplicate=False) if isinstance(m, nn.Embedding)]
    for key in quantized.keys() & {f"{name}.weight" for name in lookups}:
        state = state | {key: quantized.pop(key).dequantize().cpu()}
    floats = remove_tied_weights_from_state_dict(
        {k: t for k, t in state.items() if k not in quantized}, model
    )
    experts = saving_experts.ExpertsSaver(model, state, writer, file_keys, stacks)
    tensors = {file_keys.get(key, key): t for key, t in floats.items() if key not in experts.replaced}
    tensors |= experts.tensors
    for key, w in quantized.items():
        if key in experts.replaced:
            continue
        name = key.removesuffix(".weight")
        try:
            if name not in linears or w.transposed != is_conv1d(linears[name]):
                raise ValueError("checkpoints hold only the quantized weights of linear layers, as [N, K]")
            parts = writer.add(names(name), linears[name], to_plain(w))
        except ValueError as error:
            raise ValueError(f"cannot save {name}: {error}") from None
        for part, t in parts.items():
            tensors[f"{names(name)[0]}.{part}"] = t.to(
                "cpu", memory_format=torch.contiguous_format, copy=True
            )

    if quantized:
        output = model.get_output_embeddings()
        head = next((name for name, module in linears.items() if module is output), None)
        left = [each for name in linears if f"{name}.weight" not in quantized for each in names(name)]
        # The engines also build layers that transformers has no place for, such as a drafter of tokens.
        spare = floats.keys() - model.state_dict().keys()
        spare = {
            key for key in spare if floats[key].ndim == 2 and ".experts." not in key
        }  # those get a pattern
        left += sorted(key.removesuffix(".weight") for key in spare)
        packed = [name for name in linears if f"{names(name)[0]}.weight_packed" in tensors]
        writer.objections |= readers.initializing_objections(model, packed)
        writer.objections |= readers.fusing_objections(dict.fromkeys(left) | writer.schemes, tensors)
        model.config.quantization_config = writer.config(left, experts.float_patterns(), head)
        if f"{head}.weight" in quantized:
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    if writer.objections:
        lines = (f"\n- {objection} (first at {where})" for objection, where in writer.objections.items())
        warnings.warn(f"qops opens this checkpoint, but not every reader will:{''.join(lines)}", stacklevel=3)
    return tensors


def _original_keys(model: Any, state: dict[str, Tensor], stacks: Collection[str]) -> dict[str, str]:
    """The key of each tensor in this architecture's checkpoints, or nothing if that takes more than renaming.

    Packed tensors cannot be split or merged, and transformers cannot stack float experts again once they are
    in a compressed-tensors file. So the modules in `stacks` are only renamed.
    """
    # Under another name, a stack passes all converters by.
    hidden = {
        key: f"{path}.stack_{i}" for i, key in enumerate(state) if (path := key.rpartition(".")[0]) in stacks
    }
    stand_ins = {hidden.get(key, key): torch.empty(t.shape, device="meta") for key, t in state.items()}
    if stacks:
        model = twin_of(model)
        model._weight_conversions = usual_conversions(model)
    key_of = {id(t): key for key, t in revert_weight_conversion(model, dict(stand_ins)).items()}
    keys = {key: key_of.get(id(stand_ins[hidden.get(key, key)]), "") for key in state}
    keys |= {key: f"{keys[key].rpartition('.')[0]}.{key.rpartition('.')[2]}" for key in hidden}
    same_kind = all(new and new.endswith(".weight") == key.endswith(".weight") for key, new in keys.items())
    return keys if same_kind else {}
