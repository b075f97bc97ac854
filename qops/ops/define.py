"""How an op is registered, and how a call that a library refused is explained."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from qops.backends import cuda, dispatch
from qops.ops.derivatives import autograd_kernel

# Called by the fakes of the layers' ops, and so before a compilation looks in any cache.
ON_TRACE: list[Callable[[], None]] = []

_LIBRARIES = {namespace: torch.library.Library(namespace, "FRAGMENT") for namespace in ("qops", "_qops")}


def announce_trace() -> None:
    for callback in tuple(ON_TRACE):  # one may remove itself
        callback()


def define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any] | None = None,
    *,
    hands_back: bool = False,
    strides: torch.Tag = torch.Tag.needs_exact_strides,  # Inductor must not pad or permute a packed tensor
    tags: tuple[torch.Tag, ...] = (),
    backward: Callable[..., Any] | None = None,
    setup_context: Callable[..., None] | None = None,
) -> Any:
    """The op of `schema`, as in "qops::name(Tensor x) -> Tensor", which `run` serves on every device.

    A library may register a faster kernel. If that `hands_back` the calls that it cannot serve, it does so
    through `_qops::name_in_python`, and with a `backward` it also serves `_qops::name`, which has none.
    """
    qualified, bracket, signature = schema.partition("(")
    namespace, _, name = qualified.partition("::")
    library = _LIBRARIES[namespace]
    library.define(name + bracket + signature, tags=(torch.Tag.pt2_compliant_tag, strides, *tags))
    op = getattr(getattr(torch.ops, namespace), name).default
    library.impl(name, run, "CompositeExplicitAutograd")
    if fake:
        torch.library.register_fake(qualified, fake, lib=library)
    if backward:
        library.impl(name, autograd_kernel(op, backward, setup_context), "Autograd", with_keyset=True)
    elif namespace == "_qops":
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    if hands_back and backward:
        define(f"_qops::{name}({signature}", run, fake, strides=strides)
    if hands_back:
        define(f"_qops::{name}_in_python({signature}", run, fake, strides=strides)
    return op


def skip_autograd(name: str) -> None:
    """Makes the results of `qops::name` constants, even where its inputs require a gradient."""
    _LIBRARIES["qops"].impl(name, torch.library.fallthrough_kernel, "Autograd")


def explain(refusal: Exception, check: Callable[..., object], x: torch.Tensor, *rest: Any) -> NoReturn:
    """Raises the best error for a call that failed.

    A C++ kernel refuses tersely. Explaining only afterwards keeps `check` off the path of a good call.
    """
    check(x, *rest)
    dispatch.choose(x.device)
    raise cuda.typed(refusal)
