"""Imports a module of ours after another library, whether that comes before `import qops` or after it.

Those libraries take seconds to import and discover no plugins, so qops can neither load them nor be found.
"""

from __future__ import annotations

import copy
import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def import_after(library: str, follower: str) -> None:
    if sys.modules.get(library) is None:
        sys.meta_path.insert(0, _Watcher(library, follower))
    else:
        importlib.import_module(follower)


class _Watcher:
    """Finds and loads one library by the usual means, and then its follower."""

    def __init__(self, library: str, follower: str) -> None:
        self.library, self.follower, self.is_asking = library, follower, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.library or self.is_asking:
            return None
        self.is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_asking = False
        if spec is None or spec.loader is None:
            return spec
        spec = copy.copy(spec)
        spec.loader = _Loader(spec.loader, self.follower)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, follower: str) -> None:
        self.loader, self.follower = loader, follower

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self.loader  # the library sees no trace of this
        self.loader.exec_module(module)
        importlib.import_module(self.follower)
