"""Writes a checkpoint's folder whole or not at all."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path


@contextlib.contextmanager
def replacing(out: Path, overwrite: bool, inputs: Sequence[Path]) -> Iterator[Path]:
    """A temporary folder beside `out`, which takes its place if the block ends well."""
    target = out.resolve()
    _check(out, target, overwrite, inputs)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        yield new
        _check(out, target, overwrite, inputs)  # that was long ago
        try:
            if target.exists():
                target.rename(old)
            new.rename(target)
        finally:
            if old.exists() and new.exists():
                old.rename(target)


def _check(out: Path, target: Path, overwrite: bool, inputs: Sequence[Path]) -> None:
    if not target.exists():
        return
    if not target.is_dir():
        raise ValueError(f"{out} is a file, and a checkpoint is a folder")
    if os.path.ismount(target):
        raise ValueError(f"{out} is a mount point, which cannot be replaced: name a folder inside it")
    for path in (*inputs, Path.cwd()):
        if path.exists() and path.resolve().is_relative_to(target):
            raise ValueError(f"writing to {out} would replace {path}, which is in use: name another folder")
    if not any(target.iterdir()):
        return
    if not (target / "config.json").is_file():
        raise ValueError(f"{out} is not empty and holds no checkpoint, so not even --overwrite replaces it")
    if not overwrite:
        raise ValueError(f"{out} already holds a checkpoint: pass --overwrite to replace the whole folder")
