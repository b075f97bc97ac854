"""Steps into a module's method, and leaves the module's class, children and state as they are.

A hook would not do: torch.compile does not notice a new one, and would go on running the bare model.
"""

from __future__ import annotations

import inspect
from typing import Any

from torch import nn

from qops.lora.routes import Routes


class Override:
    """Once installed, its `run` stands in for one method of one module."""

    method = "forward"

    def __init__(self, module: nn.Module, routes: Routes) -> None:
        self.module, self.routes = module, routes
        self.previous = vars(module).get(self.method)  # another library's override

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self.base(*args, **kwargs)

    def base(self, *args: Any, **kwargs: Any) -> Any:
        """The method as it was."""
        if self.previous is None:
            return getattr(type(self.module), self.method)(self.module, *args, **kwargs)
        return self.previous(*args, **kwargs)

    def install(self) -> None:
        # torch.compile guards a callable object by identity, but lets like methods share their code.
        setattr(self.module, self.method, self.run)

    def remove(self) -> None:
        if self.previous is None:
            delattr(self.module, self.method)
        else:
            setattr(self.module, self.method, self.previous)


def overrides(model: nn.Module) -> list[Override]:
    methods = [value for m in model.modules() for value in vars(m).values() if inspect.ismethod(value)]
    return [method.__self__ for method in methods if isinstance(method.__self__, Override)]
