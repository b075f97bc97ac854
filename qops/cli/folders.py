"""What `qops quantize` may replace: a checkpoint, when asked to, and nothing that it reads."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from qops.checkpoints import contents
from qops.checkpoints.files import Source
from qops.checkpoints.staging import is_empty, recover, staging


@contextlib.contextmanager
def replacing(out: Path, overwrite: bool, model: str, text: Path | None) -> Iterator[Path]:
    """A folder to write in, whose files take the place of the checkpoint in `out` if the block ends well."""

    def stale(_: Path | None = None) -> set[str]:
        if not out.is_dir() or is_empty(out):
            return set()
        for path in (*_files_of(model), *filter(None, [text])):
            if _leads_into(path, out):
                raise ValueError(
                    f"writing to {out} would replace {path}, which is in use: name another folder"
                )
        if not contents.holds_checkpoint(out):
            raise ValueError(
                f"{out} is not empty and holds no checkpoint (a model's config.json and its weights), "
                "so not even --overwrite writes there"
            )
        names = contents.model_files(out) | contents.preprocessing_files(out)
        if not overwrite:
            raise ValueError(f"{out} already holds a checkpoint: pass --overwrite to replace it")
        return names

    recover(out)
    stale()  # it refuses before the long work, and is asked again after it
    with staging(out, stale, wait=False) as folder:
        yield folder


def _files_of(model: str) -> list[Path]:
    folder = Path(Source(model, {}).file("config.json") or model).parent  # for a hub id, in the cache
    names = contents.weight_files(folder) | contents.preprocessing_files(folder)
    files = [path for path in folder.iterdir() if not path.is_dir()]
    return [folder / "config.json", *files, *(folder / name for name in sorted(names))]


def _leads_into(path: Path, folder: Path) -> bool:
    """Whether the file or a link on the way to it is in `folder`, under any name that a mount gives that."""
    while path.exists():
        place = path.parent.resolve()
        if any(map(folder.samefile, (place, *place.parents))):
            return True
        if not path.is_symlink():
            break
        path = place / os.readlink(path)
    return False
