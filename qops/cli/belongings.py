"""What a checkpoint has beside the model that transformers builds from it: more tensors, and side files."""

from __future__ import annotations

import filecmp
import json
import os
import re
import shutil
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub
from torch import Tensor

from qops.checkpoints import contents
from qops.checkpoints.dialects import QUANTIZED_TENSORS
from qops.checkpoints.files import Source, TensorFiles

# The float model over again, for other frameworks, and the state of its training.
_COPIES = re.compile(
    r"(pytorch_model|model|tf_model|flax_model|rust_model|openvino_model|consolidated|optimizer)([-._].*)?"
    r"\.(bin|safetensors|h5|msgpack|ot|xml|pt|pth|index\.json)|.*\.(onnx|onnx_data|gguf|tflite|mlmodel|nemo)"
)


def unloaded_tensors(model: Any, converts: bool) -> tuple[dict[str, Tensor], list[str]]:
    """Those that the model has no place for: the ones to carry over, and the names of any that cannot be."""
    paths, keys = model._qops_unloaded
    # A quantized layer's tensors would be misread under the new settings.
    stuck = {
        key.rpartition(".")[0] for key in keys if converts and key.rpartition(".")[2] in QUANTIZED_TENSORS
    }
    files, left = TensorFiles(paths), [key for key in keys if key.rpartition(".")[0] in stuck]
    carried = {key: files.read(key).clone() for key in keys if key.rpartition(".")[0] not in stuck}
    return carried, list(dict.fromkeys(re.sub(r"(?<=\.experts\.)\d+", "*", key) for key in left))


def copy_side_files(model: str, new: Path, out: Path) -> list[str]:
    """Copies them into `new`, whose files are to move into `out`. Gives the names of those that it left."""
    source = Source(model, {})
    root = Path(source.file("config.json") or model).parent
    preprocessing = contents.preprocessing_files(out) if out.is_dir() else set()
    superseded, modules = contents.model_files(root), _module_folders(source)
    entries: dict[str, list[str]] = {}  # the files, by their first component
    for name in _listing(model, root, out):
        if name not in superseded and not any(part.startswith(".") for part in PurePosixPath(name).parts):
            entries.setdefault(name.partition("/")[0], []).append(name)

    left = []
    for entry, names in entries.items():
        if (new / entry).exists():
            continue
        if entry not in modules and any(_COPIES.fullmatch(PurePosixPath(name).name) for name in names):
            left.append(entry)
            continue
        paths = {name: Path(source.file(name) or root / name) for name in names}
        if entry not in contents.preprocessing_files(root) and not all(
            _lies_in(p, root) for p in paths.values()
        ):
            left.append(f"{entry} (a link out of the folder)")
        elif entry in preprocessing or not os.path.lexists(out / entry):
            for name, path in paths.items():
                (new / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, new / name)
        elif not all((out / name).is_file() and filecmp.cmp(out / name, p) for name, p in paths.items()):
            left.append(f"{entry} ({out} has its own)")
    return left


def _listing(model: str, root: Path, out: Path) -> list[str]:
    if not os.path.isdir(model) and not hub.is_offline_mode():
        return hub.list_repo_files(model)
    names = (Path(folder, name) for folder, _, files in os.walk(root) for name in files)
    links = (path for path in root.iterdir() if path.is_symlink() and path.is_dir())
    inside = out.resolve() if root.resolve() in out.resolve().parents else None
    kept = (path for path in (*names, *links) if not (inside and path.resolve().is_relative_to(inside)))
    return sorted(path.relative_to(root).as_posix() for path in kept)


def _module_folders(source: Source) -> set[str]:
    """sentence-transformers keeps its later layers in folders, under the names of a whole model's files."""
    path = source.file("modules.json")
    return {str(module.get("path")) for module in json.loads(Path(path).read_bytes())} if path else set()


def _lies_in(path: Path, root: Path) -> bool:
    """A folder from elsewhere may link to any file of the user's. The hub's cache links to its blobs."""
    home = root.resolve()
    home = home.parents[1] if home.parent.name == "snapshots" else home
    return path.is_file() and path.resolve().is_relative_to(home)
