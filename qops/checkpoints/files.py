"""Finds a checkpoint's files, and reads one tensor at a time from them."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import utils

from qops.formats.pickles import load_tensors

_USUAL_NAMES = (
    utils.SAFE_WEIGHTS_NAME,
    utils.SAFE_WEIGHTS_INDEX_NAME,
    utils.WEIGHTS_NAME,
    utils.WEIGHTS_INDEX_NAME,
)
_SHARD = re.compile(r"(.+)-\d{5}-of-(?P<count>\d{5})(\.safetensors|\.bin)")


@dataclass(frozen=True)
class Source:
    """A folder or a repository on the hub."""

    path_or_id: str
    hub_options: dict[str, Any]

    def file(self, name: str) -> str | None:
        check_inside(self.path_or_id, name)
        return utils.cached_file(
            self.path_or_id,
            name,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
            **self.hub_options,
        )

    def json(self, name: str) -> dict[str, Any] | None:
        if (path := self.file(name)) is None:
            return None
        try:
            content = json.loads(Path(path).read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path} holds a {type(content).__name__}, expected an object")
        return content

    def check_indexes(self, weights_file: str | None, variant: str | None) -> None:
        """Refuses an index that transformers might read, unless it lists files within the folder."""
        if weights_file:
            check_inside(self.path_or_id, weights_file)
        suffix = ".json" if variant is None else f".{variant}.json"
        usual = [name.removesuffix(".json") + suffix for name in _USUAL_NAMES if name.endswith(".json")]
        for name in [weights_file] if weights_file else usual:
            if name.endswith(".json") and (index := self.json(name)) is not None:
                where, shards = f"{self.path_or_id}/{name}", index.get("weight_map")
                if not (shards and isinstance(shards, dict) and isinstance(index.get("metadata"), dict)):
                    raise ValueError(f"{where} is no index: it needs the objects metadata and weight_map")
                for shard in {repr(shard): shard for shard in shards.values()}.values():  # each file once
                    check_inside(where, shard)

    def check_shards(self) -> None:
        """Without their index, loaders find no weights, or take one shard for all."""
        folder = Path(self.path_or_id, self.hub_options.get("subfolder") or "")
        files = [path.name for path in folder.glob("*")]
        shards = sorted(name for name in files if (m := _SHARD.fullmatch(name)) and int(m["count"]) > 1)
        if shards and not any(name in _USUAL_NAMES or name.endswith(".index.json") for name in files):
            index = _SHARD.sub(r"\1\3.index.json", shards[0])
            raise ValueError(f"{folder} has shards, such as {shards[0]}, but not their index, {index}")

    def unusual_weights_file(self, base_name: str | None, markers: Collection[str]) -> str | None:
        """The safetensors file or index with tensors named in `markers`, if no file has a usual name."""
        if any(map(self.file, _USUAL_NAMES)):
            return None
        for name in (f"{base_name}.safetensors", f"{base_name}.safetensors.index.json") if base_name else ():
            if self.file(name):
                return name

        options = dict(self.hub_options)
        subfolder, root = options.pop("subfolder", None) or "", self.path_or_id
        options.pop("proxies", None)
        if not os.path.isdir(root):
            root = snapshot_download(
                root, allow_patterns=os.path.join(subfolder, "*.safetensors*"), **options
            )
        folder = Path(root, subfolder)
        found = sorted(folder.glob("*.safetensors.index.json")) or [
            path
            for path in sorted(folder.glob("*.safetensors"))
            if any(key.rpartition(".")[2] in markers for key in TensorFiles([str(path)]).entries)
        ]
        if len(found) > 1:
            names = ", ".join(path.name for path in found)
            raise ValueError(f"{self.path_or_id} has no index for {names}: choose one with weights_file=")
        if not found:
            raise ValueError(f"{self.path_or_id} has no safetensors file with quantized weights")
        return found[0].name


def check_inside(where: str, name: Any) -> None:
    """Links are followed, since the hub's cache consists of them."""
    path = PureWindowsPath(name) if isinstance(name, str) else None  # it knows both kinds of slash
    if path is None or path.anchor or ".." in path.parts:
        raise ValueError(f"{where}: {name!r} is not a file inside the checkpoint's folder")


@dataclass(frozen=True)
class Entry:
    """What a file's header says of one tensor."""

    path: str
    shape: tuple[int, ...]
    bits: int
    floating: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.bits // 8


class TensorFiles:
    """A checkpoint's tensors. Opening reads headers alone, and finds any truncated or missing file."""

    def __init__(self, paths: list[str]) -> None:
        self.paths = paths
        self.entries: dict[str, Entry] = {}
        self._readers: dict[str, Any] = {}
        for path in paths:
            if not os.path.isfile(path):
                raise ValueError(f"the shard {path} is missing, though the checkpoint's index lists it")
            try:
                (self._open_safetensors if path.endswith(".safetensors") else self._open_pickle)(path)
            except (SafetensorError, OSError) as error:
                raise ValueError(f"{path} is truncated or corrupt: {error}") from None

    def _open_safetensors(self, path: str) -> None:
        # Not mmap: the pages of every weight read so far would stay resident.
        file = safe_open(path, framework="pt", backend="pread")
        self._readers[path] = file.get_tensor
        for key in file.keys():  # noqa: SIM118
            header = file.get_slice(key)
            dtype = header.get_dtype()
            bits = re.search(r"\d+", dtype)
            self.entries[key] = Entry(
                path, tuple(header.get_shape()), int(bits[0]) if bits else 8, dtype.startswith(("F", "BF"))
            )

    def _open_pickle(self, path: str) -> None:
        tensors = load_tensors(path)
        self._readers[path] = tensors.__getitem__
        for key, t in tensors.items():
            self.entries[key] = Entry(path, tuple(t.shape), 8 * t.element_size(), t.is_floating_point())

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries.values())

    def read(self, key: str) -> Tensor:
        return self._readers[self.entries[key].path](key)
