"""qops as one of transformers' quantizers.

transformers builds the model, places it and loads what stays in float. qops reads each quantized layer
itself, one at a time, so that neither the checkpoint nor the float model is ever in memory.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.integrations.accelerate import get_device
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from qops.checkpoints import marks
from qops.checkpoints.claims import check_config
from qops.checkpoints.classes import task_head
from qops.checkpoints.dialects.dialect import Dialect
from qops.checkpoints.files import TensorFiles, check_inside
from qops.checkpoints.key_map import KeyMap, usual_conversions
from qops.checkpoints.plan import FloatLayer, StoredLayer, plan_layers
from qops.checkpoints.plan_experts import FloatExperts, PlannedExperts, QuantizedExperts
from qops.checkpoints.saving import SavePretrained
from qops.checkpoints.stand_in import ResizeTokenEmbeddings, has_quantized_head
from qops.quantize.configs import Config
from qops.quantize.layers import Configs, Filter, Unforeseen, choose
from qops.quantize.model import quantize_model
from qops.quantize.offload import Homes
from qops.tensor import MarlinQTensor

METHOD = str(marks.METHOD)


@register_quantization_config(METHOD)
class QopsConfig(QuantizationConfigMixin):
    """What a loaded model's config says. Each weight knows its own scheme, and saving writes those."""

    def __init__(self, **_: Any) -> None:
        self.quant_method = METHOD  # type: ignore[assignment]


@dataclass(frozen=True)
class Request:
    """The `quantization_config` for one load: how the checkpoint is quantized, or how to quantize it."""

    dialect: Dialect | None = None
    config: Configs | None = None
    filter_fn: Filter | None = None
    resizes_head: bool = False  # transformers' `ignore_mismatched_sizes`, of which a quantizer is not told
    quant_method = METHOD

    def to_dict(self) -> dict[str, str]:
        return {"quant_method": METHOD}

    def __deepcopy__(self, memo: dict) -> Request:
        return self  # transformers copies its config freely, and `filter_fn` is the user's


@register_quantizer(METHOD)
class QopsQuantizer(HfQuantizer):
    """It stays on the model, so once that is loaded it drops all that could not be pickled."""

    is_trainable = True
    is_compileable = True

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        # `pre_quantized` would have transformers read ahead on threads, and cast FP8 codes to float.
        super().__init__(QopsConfig(), pre_quantized=False)
        if isinstance(quantization_config, Config):
            quantization_config = Request(config=quantization_config)
        if not isinstance(quantization_config, Request):
            raise ValueError("this config was taken from a loaded qops model: save it with save_pretrained")
        self.request, self.device_map = quantization_config, None

    def is_serializable(self) -> bool:
        return True

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        marks.dequantize(model, dtype)
        return model

    def update_tp_plan(self, config: Any) -> Any:
        """The one hook that is given the config before a model is built from it."""
        check_config(config.name_or_path, config.to_dict())
        return config

    update_attn_implementation = update_tp_plan  # which takes its place in later releases

    def validate_environment(self, device_map: Any = None, **kwargs: Any) -> None:
        """transformers calls this again once it has turned "auto" into a map."""
        self.device_map = device_map

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if not kwargs["checkpoint_files"]:
            raise ValueError("qops loads from files: call quantize_ on a model made from a state_dict")
        self.model, self.paths = model, kwargs["checkpoint_files"]
        # Under transformers' own `from_pretrained`, this is the first that qops sees of an index.
        if os.path.isdir(folder := model.config.name_or_path):
            for path in self.paths:
                check_inside(folder, os.path.relpath(path, folder))

    def update_weight_conversions(self, weight_conversions: list, model: Any = None) -> list:
        if "model" not in vars(self):  # transformers asks again for each adapter
            return weight_conversions
        self.load = _Load(self, vars(self).pop("model"), TensorFiles(self.paths), weight_conversions)
        return [self.load, *weight_conversions]

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """For device maps."""
        layer = self.load.layers.get(param_name) if "load" in vars(self) else None
        if isinstance(layer, StoredLayer | QuantizedExperts):
            return sum(self.load.files.entries[key].nbytes for key in layer.keys) / param.numel()
        if isinstance(layer, FloatLayer):
            shape = param.shape[::-1] if layer.layer.transposed else param.shape
            return _element_size(layer.layer.config, shape, param.dtype)
        if isinstance(layer, FloatExperts) and layer.stack:
            return _element_size(layer.stack.config, param.shape[1:], param.dtype)
        return param.element_size()

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        request, load = vars(self).pop("request"), vars(self).pop("load")
        model._qops_unloaded = self.paths, load.unloaded  # for `qops quantize` to carry over
        homes = Homes(model)
        for name in load.for_disk:
            path, _, attribute = name.rpartition(".")
            module = model.get_submodule(path)
            homes.write([(module, attribute)], load.read(name, module, "cpu"))
        for name, w in model.named_parameters():
            if w.shape != (shape := load.shapes.get(name, w.shape)):
                raise ValueError(
                    f"{self.paths[0]}: the tensors that make {name} give it the shape {list(w.shape)}, not "
                    f"{list(shape)}: one is missing or contradicts the config"
                )
        if request.config is not None:
            # This finds the few layers that transformers had to assemble from other tensors.
            quantize_model(model, request.config, request.filter_fn)
            *_, reasons = choose(model, request.config, request.filter_fn)
            if unasked := {name: why for name, why in reasons.items() if isinstance(why, Unforeseen)}:
                name, why = next(iter(unasked.items()))
                warnings.warn(f"{len(unasked)} weights stay in float, such as {name}: {why}", stacklevel=2)
        if any(isinstance(layer, PlannedExperts) for layer in load.layers.values()):
            # transformers keeps only the conversions that it ran, and a dequantized model is saved by those.
            model._weight_conversions = usual_conversions(model)
        vars(model.config).pop("transformers_weights", None)
        if not any(isinstance(w, MarlinQTensor) for w in model.parameters()):
            self.remove_quantization_config(model)
        marks.adopt(model)


def equip(model: Any) -> None:
    """Gives a quantized model what its `save_pretrained` and `dequantize` need."""
    model.save_pretrained = SavePretrained(model)
    if has_quantized_head(model):
        model.resize_token_embeddings = ResizeTokenEmbeddings(model)
    if getattr(model, "hf_quantizer", None) is None:
        model.hf_quantizer = QopsQuantizer(Request())
        del model.hf_quantizer.request


@functools.cache
def _element_size(config: Config, shape: torch.Size, dtype: torch.dtype) -> float:
    return MarlinQTensor.from_float(torch.empty(shape, dtype=dtype, device="meta"), config).element_size()


class _Unchanged(ConversionOps):
    """A converter must have an operation."""

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        return input_dict


class _Load(WeightConverter):
    """Claims the keys of every layer that qops reads, and gives transformers a finished weight for each.

    A `ConversionOps` would not do: transformers maps and casts its inputs first, and swallows its errors.
    """

    def __init__(self, quantizer: QopsQuantizer, model: Any, files: TensorFiles, transforms: list) -> None:
        super().__init__(METHOD, METHOD, [_Unchanged()])
        request, keys = quantizer.request, KeyMap(model, transforms)
        chosen, stacks, _ = (
            ([], [], {}) if request.config is None else choose(model, request.config, request.filter_fn)
        )
        resized = _resized_head(model, files, keys) if request.resizes_head else {}
        for key, name in resized.items():  # so that the plan passes them
            files.entries[key] = replace(files.entries[key], shape=tuple(keys.targets[name].shape))
        self.files, self.layers = files, plan_layers(model, files, keys, request.dialect, chosen, stacks)
        self.claims = {keys.renamed(key): name for name, layer in self.layers.items() for key in layer.keys}
        self.claims |= {keys.renamed(key): name for key, name in resized.items()}
        claimed = {key for layer in self.layers.values() for key in layer.keys}
        self.unloaded = [key for key in files.entries if key not in claimed and not keys.resolve(key)[0]]
        self.shapes = {name: w.shape for name, w in model.named_parameters()}
        # Largest first: a layer's temporaries then fit in the memory that later layers have yet to take.
        self.pending = sorted([*self.layers, *resized.values()], key=lambda name: keys.targets[name].numel())
        self.for_disk: list[str] = []  # transformers cannot write these there, so they wait for accelerate

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return (self.claims[source_key], METHOD) if source_key in self.claims else (source_key, None)

    def __deepcopy__(self, memo: dict) -> _Load:
        return self  # transformers would copy it for each key

    def add_tensor(self, *args: Any, **kwargs: Any) -> None:
        pass

    def convert(self, layer_name: str, model: Any = None, hf_quantizer: Any = None, **kwargs: Any) -> dict:  # type: ignore[override]
        """Called once for each layer. It answers with whichever comes next in our own order."""
        if (name := self.pending.pop()) not in self.layers:
            return {}  # a head of another size: it stays missing, and so is initialized
        if (device := get_device(hf_quantizer.device_map, name)) != "disk":
            return {name: self.read(name, model.get_submodule(name.rpartition(".")[0]), device)}
        self.for_disk.append(name)
        kwargs["loading_info"].missing_keys.discard(name)
        return {}

    # A model that was loaded under inference mode must still be able to load weights and train adapters.
    @torch.inference_mode(False)
    def read(self, name: str, module: nn.Module, device: Any) -> Tensor:
        w = self.layers[name].load(self.files, module, device)
        if w.is_cpu:
            _release_freed_memory()
        return w


def _resized_head(model: Any, files: TensorFiles, keys: KeyMap) -> dict[str, str]:
    """The keys that do not fit the head, with the tensors that they would fill."""
    head, targets = task_head(model), {key: keys.resolve(key)[0] for key in files.entries}
    return {
        key: name
        for key, names in targets.items()
        for name in head.intersection(names)
        if files.entries[key].shape != keys.targets[name].shape
    }


def _release_freed_memory() -> None:
    """glibc would keep the holes that temporaries leave between weights: over half the model's size."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
