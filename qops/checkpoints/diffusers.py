"""qops as one of diffusers' quantizers. It reads and writes through the code that serves transformers."""

from __future__ import annotations

import os
import warnings
from types import SimpleNamespace
from typing import Any

import diffusers
import torch
from diffusers.quantizers import DiffusersQuantizer
from diffusers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from torch import Tensor, nn
from transformers.integrations.accelerate import get_device

from qops.checkpoints.dialects import WRITERS, parse
from qops.checkpoints.files import TensorFiles
from qops.checkpoints.key_map import KeyMap
from qops.checkpoints.marks import METHOD, adopt, unequip
from qops.checkpoints.plan import plan_layers
from qops.checkpoints.quantizer import Request
from qops.checkpoints.saving import encode
from qops.checkpoints.stand_in import StandIn, twin_of
from qops.quantize.configs import Config
from qops.quantize.layers import choose_layers
from qops.quantize.model import dequantize_model, quantize_model
from qops.quantize.offload import Homes, whole_state

_FORMAT = "compressed-tensors"


class DiffusersModel(nn.Module):
    """A model's layers, with the little that loading and saving ask of a transformers model."""

    base_model_prefix = ""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        tables = "_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"
        vars(self).update({name: vars(model)[name] for name in tables})
        self.all_tied_weights_keys: dict[str, str] = {}
        self.config = SimpleNamespace(architectures=[type(self).__name__])  # so no head may be missing

    def get_output_embeddings(self) -> None:
        return None

    def named_non_persistent_buffers(self) -> tuple:
        return ()


class _Settings(QuantizationConfigMixin):
    """What diffusers makes of a checkpoint's `quantization_config`."""

    def __init__(self, request: Request) -> None:
        self.quant_method, self.request = METHOD, request  # type: ignore[assignment]

    @classmethod
    def from_dict(cls, config_dict: dict, *_: Any, **__: Any) -> _Settings:  # type: ignore[override]
        return cls(Request(parse("config.json", config_dict)))

    def to_dict(self) -> dict[str, str]:
        return {"quant_method": str(METHOD)}

    to_diff_dict = to_dict


class QopsDiffusersQuantizer(DiffusersQuantizer):
    """It stays on the model, so once that is loaded it drops all that could not be pickled."""

    is_serializable = is_trainable = is_compileable = use_keep_in_fp32_modules = True  # type: ignore[assignment]
    supports_parallel_loading = False  # type: ignore[assignment]

    def __init__(self, quantization_config: Any = None, **kwargs: Any) -> None:
        super().__init__(_Settings(Request()), **kwargs)
        is_config = isinstance(quantization_config, Config)
        self.request = Request(config=quantization_config) if is_config else quantization_config.request

    def validate_environment(self, device_map: Any = None, **kwargs: Any) -> None:
        """diffusers calls this again once it has turned "auto" into a map."""
        self.device_map = device_map

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        """The plan needs the model, which comes next. So diffusers is given a list that we then correct."""
        self.files, self.keys = TensorFiles(list(map(str, checkpoint_files))), list(loaded_keys)
        return self.keys

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        request, view = self.request, DiffusersModel(model)
        chosen = [] if request.config is None else choose_layers(model, request.config, request.filter_fn)[0]
        self.layers = plan_layers(view, self.files, KeyMap(view, []), request.dialect, chosen)
        self.claimed = {key for layer in self.layers.values() for key in layer.keys}
        self.keys[:] = [*(key for key in self.keys if key not in self.claimed), *self.layers]
        self.model = model
        self.for_disk: dict[nn.Module, Tensor] = {}

    @torch.inference_mode(False)
    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Called for each shard. All of our layers are read with the first."""
        while self.layers:
            name, layer = self.layers.popitem()
            module, device = (
                self.model.get_submodule(name.rpartition(".")[0]),
                get_device(self.device_map, name),
            )
            module.weight = layer.load(self.files, module, "cpu" if device == "disk" else device)
            if device == "disk":
                self.for_disk[module] = module.weight
        return {key: t for key, t in state_dict.items() if key not in self.claimed}

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        homes = Homes(model)
        for module, w in self.for_disk.items():
            homes.write([(module, "weight")], w)
        if self.request.config is not None:  # any that the files hold under other names
            quantize_model(model, self.request.config, self.request.filter_fn)
        for name in "request", "files", "keys", "layers", "claimed", "model", "for_disk":
            delattr(self, name)
        _set_settings(model, None)
        adopt(model)

    def dequantize(self, model: Any) -> Any:
        dequantize_model(model)
        unequip(model)
        return model


class SavePretrained(StandIn):
    def __call__(
        self,
        save_directory: str | os.PathLike,
        is_main_process: bool = True,
        *,
        safe_serialization: bool = True,  # a pipeline passes on only the options that it sees here
        variant: str | None = None,
        max_shard_size: int | str = "10GB",
        **kwargs: Any,
    ) -> None:
        """diffusers' `save_pretrained`, with the tensors of compressed-tensors."""
        model = twin_of(self.owner())
        view, writer = DiffusersModel(model), WRITERS[_FORMAT]()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of what transformers and the engines would make of it
            tensors: dict[str, Tensor] = encode(view, whole_state(model), writer, rename=False)
        vars(model).update(state_dict=lambda: tensors, hf_quantizer=None)
        _set_settings(model, getattr(view.config, "quantization_config", None))
        kwargs |= {"safe_serialization": safe_serialization, "variant": variant}
        type(model).save_pretrained(
            model, save_directory, is_main_process, max_shard_size=max_shard_size, **kwargs
        )
        warnings.warn(
            "diffusers opens this checkpoint only through qops: call qops.enable() first", stacklevel=2
        )


def _set_settings(model: Any, settings: dict | None) -> None:
    config = {key: value for key, value in model.config.items() if key != "quantization_config"}
    model._internal_dict = type(model.config)(
        config | ({"quantization_config": settings} if settings else {})
    )


def equip(model: Any) -> None:
    """Gives a quantized model what its `save_pretrained` and `dequantize` need."""
    model.save_pretrained = SavePretrained(model)
    if getattr(model, "hf_quantizer", None) is None:
        model.hf_quantizer = QopsDiffusersQuantizer(_Settings(Request()))
        del model.hf_quantizer.request


def class_named(name: Any) -> Any:
    return getattr(diffusers, str(name), diffusers.AutoModel)


def load(kind: Any, path_or_id: str, request: Request, kwargs: dict[str, Any]) -> Any:
    settings = None if request.config is None else _Settings(request)
    return kind.from_pretrained(path_or_id, quantization_config=settings, **kwargs)


AUTO_QUANTIZER_MAPPING[METHOD] = QopsDiffusersQuantizer
# A pipeline's `quant_mapping` takes only the classes that are in this table.
AUTO_QUANTIZATION_CONFIG_MAPPING.update({METHOD: Config, _FORMAT: _Settings})
