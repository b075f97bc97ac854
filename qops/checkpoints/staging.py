"""Changes a checkpoint's files all at once or not at all, whatever ends the process.

    .qops-saving/     in the folder; beside it, as .NAME.qops-saving, if the folder is yet to be made
        lock          held while the writer lives
        new/          written first, while the folder stays as it was
        journal       the names in new/, once that is complete
        old/          what they displace

The *key* is the file without which no loader opens the folder. It leaves first and arrives last, so the
folder never loads as a mixture. A journal without a key means an exchange that was cut short, to be undone.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import threading
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import filelock

_SCRATCH = ".qops-saving"
_KEYS = ("config.json", "adapter_config.json")


@contextlib.contextmanager
def staging(folder: Path, stale: Callable[[Path], Collection[str]], wait: bool = True) -> Iterator[Path]:
    """An empty folder, whose files move into `folder` if the block ends well.

    Those that `stale(the full folder)` names then go, and all else stays. `stale` may refuse, by raising.
    """
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, and a checkpoint is a folder")
    target = folder.resolve()
    recover(target)
    scratch = _scratches(target)[target.exists()]
    made = [parent for parent in target.parents if not parent.exists()]
    with signals_as_interrupts():
        try:
            with _owning(scratch, target, wait):
                (scratch / "new").mkdir()
                yield scratch / "new"
                _exchange(scratch, target, stale(scratch / "new"))
        except filelock.Timeout:
            raise ValueError(f"another process is writing a checkpoint to {folder}") from None
        finally:
            for parent in made:
                with contextlib.suppress(OSError):  # it holds the checkpoint
                    parent.rmdir()


def recover(folder: Path) -> None:
    """Undoes and removes what a killed writer left."""
    target = folder.resolve()
    for scratch in filter(os.path.isdir, _scratches(target)):
        with contextlib.suppress(filelock.Timeout), _owning(scratch, target, wait=False):
            pass


def is_empty(folder: Path) -> bool:
    return all(path.name == _SCRATCH for path in folder.iterdir())


@contextlib.contextmanager
def signals_as_interrupts() -> Iterator[None]:
    """A SIGTERM or SIGHUP that would end the process unwinds the block first, as Ctrl-C does."""
    received: list[int] = []

    def interrupt(number: int, _: Any) -> None:
        received.append(number)
        if len(received) == 1:  # a terminal that closes sends two
            raise KeyboardInterrupt

    in_main = threading.current_thread() is threading.main_thread()
    ending = [number for number in signal.Signals if in_main and number.name in ("SIGTERM", "SIGHUP")]
    ours = [number for number in ending if signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in ours:
            signal.signal(number, interrupt)
        yield
    finally:
        for number in ours:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


def _scratches(target: Path) -> tuple[Path, Path]:
    return target.parent / f".{target.name}{_SCRATCH}", target / _SCRATCH


@contextlib.contextmanager
def _owning(scratch: Path, target: Path, wait: bool) -> Iterator[None]:
    """The only use of `scratch`, which is empty before and gone after."""
    # A folder from elsewhere could lead us to move and delete anything.
    if link := next(filter(os.path.islink, (scratch, *scratch.glob("*"))), None):
        raise ValueError(f"{link} is a link, which qops did not make: remove it")
    lock = filelock.FileLock(scratch / "lock", timeout=-1 if wait else 0)
    try:
        lock.acquire()
        _clear(scratch, target)
        yield
    finally:
        if lock.is_locked:
            try:
                _clear(scratch, target)
            except KeyboardInterrupt:  # deleting a large checkpoint takes a while
                _clear(scratch, target)
                raise
            finally:
                with contextlib.suppress(OSError):  # the next writer has come
                    (scratch / "lock").unlink()
                    scratch.rmdir()
                lock.release()


def _exchange(scratch: Path, target: Path, stale: Collection[str]) -> None:
    new, old = scratch / "new", scratch / "old"
    if not target.exists():
        new.rename(target)
        return
    incoming = _key_last(os.listdir(new))
    outgoing = [name for name in _key_last({*incoming, *stale}) if os.path.lexists(target / name)]
    for name in outgoing:
        if (target / name).is_dir() and name not in stale:
            raise ValueError(f"{target / name} is a folder, where the checkpoint has a file")
    for path in filter(Path.is_file, new.rglob("*")) if outgoing else ():
        with path.open("rb+") as file:
            os.fsync(file.fileno())  # or a power cut could take both checkpoints
    old.mkdir()
    (scratch / "journal").write_text("\n".join(incoming), "utf-8")
    for name in reversed(outgoing):
        (target / name).rename(old / name)
    for name in incoming:
        (new / name).rename(target / name)


def _clear(scratch: Path, target: Path) -> None:
    """It may itself be cut short at any step, and run again."""
    new, old, journal = scratch / "new", scratch / "old", scratch / "journal"
    incoming = journal.read_text("utf-8").splitlines() if journal.exists() else []
    if incoming and not os.path.lexists(target / incoming[-1]):
        for name in set(incoming).intersection(os.listdir(target)).difference(os.listdir(new)):
            (target / name).rename(new / name)
        for name in _key_last(os.listdir(old)):
            (old / name).rename(target / name)
    journal.unlink(missing_ok=True)
    for part in filter(Path.exists, (new, old)):
        shutil.rmtree(part)


def _key_last(names: Collection[str]) -> list[str]:
    return sorted(names, key=lambda name: (name in _KEYS, name))
