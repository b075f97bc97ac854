"""The config of a compressed-tensors checkpoint."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from qops.checkpoints.dialects import readers, w8a8
from qops.checkpoints.dialects.dialect import (
    Dialect,
    LayerFormat,
    Writer,
    check_bits,
    check_group_size,
    parse_block,
)
from qops.checkpoints.dialects.settings import words
from qops.formats.compressed_tensors import ALL_CHANNELS, Encoding, Peers, read_compressed, write_compressed
from qops.scheme import PER_CHANNEL, TOKEN_GROUP, WEIGHT_TYPES, PlainWeight

_TENSORS = (
    "weight_packed",
    "weight_scale",
    "weight_zero_point",
    "weight_shape",
    "weight_g_idx",
    "weight_global_scale",
    "weight_offset",
    "weight_channel_scale",
)
_ACTIVATION_TENSORS = tuple(
    f"{side}_{name}" for side in ("input", "output") for name in ("scale", "zero_point", "global_scale")
)
_FORMAT_OF = {
    "int4": "pack-quantized",
    "int8": "pack-quantized",
    "qqq": "pack-quantized",
    "fp8": "float-quantized",
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
}
_FORMATS = {*_FORMAT_OF.values(), "int-quantized", "mxfp8-quantized", "naive-quantized", "mixed-precision"}

# compressed-tensors refuses an unknown key among a group's `weights`. So a weight that it would misread
# carries this one, with a version.
_EXTENSION, _EXTENSION_VERSION = "qops_extension", 1
_WEIGHT_TYPE = "qops_weight_type"  # for "qqq", which the format has no words for
_TRUE_GROUP_SIZE = "qops_group_size"  # among `observer_kwargs`, which it passes over
_OR_SMALLER = "qops_group_size_or_smaller"  # likewise
# The activations that qops rounds itself, and the other scalings that W8A8 has for them.
_PER_TOKEN = {"num_bits": 8, "symmetric": True, "strategy": "token", "dynamic": True}
_SCALINGS = {
    "token": {"strategy": "token", "dynamic": True},
    "group": {"strategy": "group", "dynamic": True, "group_size": TOKEN_GROUP},
    "tensor": {"strategy": "tensor", "dynamic": True},
    "static": {"strategy": "tensor", "dynamic": False},
}
_GROUP_SETTINGS = words("targets weights input_activations output_activations format")
_ARGS_SETTINGS = words(f"""
    num_bits type symmetric strategy group_size block_structure dynamic actorder scale_dtype zp_dtype
    observer observer_kwargs {_EXTENSION} {_WEIGHT_TYPE}
""")


class CompressedTensors(Dialect):
    settings = words("""
        config_groups ignore checkpoint_format sparsity_config transform_config
        quantization_status global_compression_ratio version
    """)
    markers = frozenset(_TENSORS)

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        _refuse_extras(config)
        self.ignore = set(config.get("ignore") or ())
        self.targets: dict[str, tuple[Encoding, str, w8a8.Rounding | None]] = {}
        for group in (config.get("config_groups") or {}).values():
            self.review(group, _GROUP_SETTINGS, "config_groups.*.")
            for side in ("weights", "input_activations", "output_activations"):
                self.review(group.get(side) or {}, _ARGS_SETTINGS, f"config_groups.*.{side}.")
            inputs = group.get("input_activations")
            if group.get("weights"):
                encoding = _with_activations(_parse_weights(group["weights"]), inputs)
                stored_as = _format(group, config)
                scaling = _w8a8_scaling(encoding, inputs) if inputs else None
                rounding = self.rounding_for(_label(inputs), w8a8.Rounding(scaling)) if scaling else None
                self.targets |= dict.fromkeys(group["targets"], (encoding, stored_as, rounding))
                inputs = None if encoding.activations or scaling else inputs
            self.activations.update(map(_label, filter(None, (inputs, group.get("output_activations")))))
        # Several patterns may match a layer. compressed-tensors takes the first in sorted order.
        self.patterns = {t: re.compile(t[3:]) for t in sorted(self.targets) if t.startswith("re:")}
        self.ignored_patterns = [re.compile(t[3:]) for t in self.ignore if t.startswith("re:")]

    def layer(self, names: Sequence[str], module: nn.Module, present: Collection[str]) -> LayerFormat | None:
        classes = [*(cls.__name__ for cls in type(module).__mro__), "Linear"]
        if any(name in self.ignore for name in (*names, *classes)):
            return None
        if any(pattern.match(name) for pattern in self.ignored_patterns for name in names):
            return None
        matching = (target for target, pattern in self.patterns.items() if any(map(pattern.match, names)))
        target = next((t for t in (*names, *matching, *classes) if t in self.targets), None)
        if target is None:
            return None

        encoding, stored_as, rounding = self.targets[target]
        name = encoding.weight_type
        required = ["weight", "weight_scale"]
        if name != "fp8" and ("pack" in stored_as or "weight_packed" in present or name.endswith("fp4")):
            required = ["weight_packed", "weight_scale", *["weight_shape"] * WEIGHT_TYPES[name].integer]
        if not encoding.symmetric:
            required.append("weight_zero_point")
        if encoding.act_order:
            required.append("weight_g_idx")
        if name == "nvfp4" and "weight_channel_scale" not in present:
            required.append("weight_global_scale")
        if name == "qqq":
            required.append("weight_channel_scale")
        return LayerFormat(
            tuple(required),
            lambda tensors, n, k: read_compressed(tensors, encoding, n, k),
            _TENSORS + _ACTIVATION_TENSORS,
            rounding=rounding,
        )


def _word(args: Mapping[str, Any], key: str, default: str) -> str:
    return str(args.get(key) or default).lower()


def _label(activations: Mapping[str, Any]) -> str:
    kind = "FP" if _word(activations, "type", "int") == "float" else "int"
    return (
        f"{'asymmetric ' * (activations.get('symmetric') is False)}{kind}{activations.get('num_bits') or 8}"
    )


def _refuse_extras(config: Mapping[str, Any]) -> None:
    sparsity, transforms = config.get("sparsity_config"), config.get("transform_config")
    # A dense "sparsity" only describes the zeros of weights that are stored in full.
    if sparsity and sparsity.get("format") != "dense":
        raise ValueError(f"sparsity is not supported, and sparsity_config asks for {sparsity}")
    if transforms and any(transforms.values()):
        raise ValueError("transforms are not supported, and transform_config asks for them")


def _format(group: Mapping[str, Any], config: Mapping[str, Any]) -> str:
    stored_as = _word(group, "format", _word(config, "format", "mixed-precision"))
    if stored_as not in _FORMATS:
        raise ValueError(f"the format {stored_as!r} is not supported: expected one of {sorted(_FORMATS)}")
    return stored_as


def _with_activations(encoding: Encoding, args: Mapping[str, Any] | None) -> Encoding:
    """Adds the activations of W4A8."""
    if encoding.weight_type == "qqq":
        return replace(encoding, activations="int8")
    if not args or encoding.weight_type != "int4":
        return encoding
    given = {key: value for key, value in args.items() if value is not None}
    given = _PER_TOKEN | {"dynamic": False} | given
    if not encoding.symmetric or any(given[key] != _PER_TOKEN[key] for key in _PER_TOKEN):
        return encoding
    return replace(encoding, activations="int8" if _word(args, "type", "int") == "int" else "fp8")


def _w8a8_scaling(encoding: Encoding, args: Mapping[str, Any]) -> str | None:
    """The scaling of the activations `args`, if they and the weights make a W8A8 that qops has."""
    if (
        not encoding.symmetric
        or _label(args).lower() != encoding.weight_type
        or encoding.weight_type == "int4"
    ):
        return None
    size = args.get("group_size")
    given = {
        "strategy": _word(args, "strategy", "group" if size else "tensor"),
        "dynamic": args.get("dynamic") or False,
    }
    given |= {"group_size": size} if size else {}
    return next((name for name, settings in _SCALINGS.items() if settings == given), None)


def _parse_weights(args: Mapping[str, Any]) -> Encoding:
    bits, size, kind = args.get("num_bits") or 8, args.get("group_size") or None, _word(args, "type", "int")
    check_bits(bits)
    check_group_size(size)
    strategy = _word(args, "strategy", {None: "tensor", PER_CHANNEL: "channel"}.get(size, "group"))
    if strategy in ("tensor", "channel"):
        channels, size = ALL_CHANNELS if strategy == "tensor" else 1, PER_CHANNEL
    elif strategy in ("group", "tensor_group") and size:
        channels = 1
    elif strategy == "block" and (block := args.get("block_structure")):
        channels, size = parse_block("block_structure", block)
    else:
        raise ValueError(f"the strategy {strategy!r} is not supported, or lacks its group or block size")

    floats = "fp8" if bits == 8 else {16: "nvfp4", 32: "mxfp4"}.get(size)
    symmetric = args.get("symmetric") is not False
    name = {"int": f"int{bits}", "float": floats if symmetric else None}.get(kind)
    if name is None:
        shape = f"{'' if symmetric else 'asymmetric '}{bits}-bit {kind!r} weights with group size {size}"
        raise ValueError(f"{shape} are not supported")
    if args.get(_WEIGHT_TYPE) == "qqq":
        name = "qqq"
    if (version := args.get(_EXTENSION)) not in (None, _EXTENSION_VERSION):
        raise ValueError(f"{_EXTENSION} is {version}, and this qops reads {_EXTENSION_VERSION}: upgrade qops")
    notes = args.get("observer_kwargs") or {}
    true_size, or_smaller = notes.get(_TRUE_GROUP_SIZE), bool(notes.get(_OR_SMALLER))
    check_group_size(true_size)
    if true_size is not None and not (0 < size <= true_size and true_size % size == 0):
        raise ValueError(f"{_TRUE_GROUP_SIZE} is {true_size}, which is no multiple of group_size {size}")
    act_order = _word(args, "actorder", "") in ("group", "dynamic", "true") and size != PER_CHANNEL
    return Encoding(name, size, channels, symmetric, act_order, true_size, or_smaller, version is not None)


class CompressedTensorsWriter(Writer):
    def add_matrix(self, name: str, module: nn.Module, plain: PlainWeight, peers: Peers) -> dict[str, Tensor]:
        return self.add([name], module, plain, peers)

    def add(
        self, names: Sequence[str], module: nn.Module, plain: PlainWeight, peers: Peers = ()
    ) -> dict[str, Tensor]:
        tensors, encoding = write_compressed(plain, peers)
        # compressed-tensors passes over other classes, and would leave their weights random.
        if not isinstance(module, nn.Linear):
            encoding = replace(encoding, extended=True)
        self.record(names, encoding, readers.compressed_objections(encoding, plain.codes.shape[1]))
        return tensors

    def config(self, float_layers: Sequence[str], others: Sequence[str], head: str | None) -> dict[str, Any]:
        named, experts = self.abridged()
        layers: dict[Encoding, list[str]] = {each: [] for each in (*named.values(), *experts.values())}
        for name, encoding in named.items():
            layers[encoding].append(name)
        # The commonest scheme comes last and is the default for the class. vLLM finds a head by name alone.
        ranked = sorted(layers.items(), key=lambda item: len(item[1]))
        # transformers takes the experts' scheme from the first group that has a pattern for them.
        patterns: dict[Encoding, list[str]] = defaultdict(list)
        for pattern, encoding in experts.items() if len(ranked) > 1 else ():
            patterns[encoding].append(rf"re:{pattern}\.\d+\.\w+$")
        groups = {
            f"group_{i}": {
                "targets": patterns[encoding]
                + (names if i < len(ranked) - 1 else [*[head] * (head in names), "Linear"]),
                "weights": _weight_args(encoding),
                "input_activations": _activation_args(encoding),
                "output_activations": None,
                "format": _written_format(encoding),
            }
            for i, (encoding, names) in enumerate(ranked)
        }
        formats = {_written_format(encoding) for encoding in layers}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": groups,
            "ignore": [*float_layers, *(f"re:{pattern}" for pattern in others)],
            **(readers.STOPS_COMPRESSED if self.stops_transformers else {}),
            **({w8a8.SETTING: True} if any(encoding.is_w8a8 for encoding in layers) else {}),
        }


def _written_format(encoding: Encoding) -> str:
    if encoding.byte_scales:
        return "mxfp8-quantized"
    return "int-quantized" if encoding.unpacked else _FORMAT_OF[encoding.weight_type]


def _activation_args(encoding: Encoding) -> dict[str, Any] | None:
    if encoding.activations is None:
        return None
    return {
        "type": "int" if encoding.activations == "int8" else "float",
        **_PER_TOKEN,
        **_SCALINGS[encoding.scaling],
    }


def _weight_args(encoding: Encoding) -> dict[str, Any]:
    kind, per_channel = WEIGHT_TYPES[encoding.weight_type], encoding.group_size == PER_CHANNEL
    args: dict[str, Any] = {
        "num_bits": kind.bits,
        "type": "int" if kind.integer else "float",
        "symmetric": encoding.symmetric,
        "strategy": "channel" if per_channel else "group",
        "group_size": None if per_channel else encoding.group_size,
        "dynamic": False,
    }
    if encoding.weight_type == "nvfp4":
        args |= {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
    if encoding.channels > 1:
        block = [encoding.channels, encoding.group_size]
        args |= {"strategy": "block", "group_size": None, "block_structure": block}
    if encoding.weight_type == "mxfp4" or encoding.byte_scales:
        args["scale_dtype"] = "torch.uint8"
    if encoding.weight_type == "qqq":
        args[_WEIGHT_TYPE] = "qqq"
    if encoding.act_order:
        args["actorder"] = "group"
    if encoding.true_group_size:
        args["observer_kwargs"] = {_TRUE_GROUP_SIZE: encoding.true_group_size}
    if encoding.or_smaller:
        args["observer_kwargs"][_OR_SMALLER] = True
    if encoding.extended:
        args[_EXTENSION] = _EXTENSION_VERSION
    return args
