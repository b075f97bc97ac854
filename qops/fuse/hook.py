"""Makes the pass a part of Inductor's back end for each device.

Unlike a pattern, such a pass has a share in the keys of the FX-graph and AOTAutograd caches. Unlike the
custom passes of Inductor's config, it takes no place that is the user's, and it runs after theirs.
"""

from __future__ import annotations

import copy
import warnings
from pathlib import Path
from typing import Any

import torch
from torch._inductor.codegen.common import custom_backend_passes, init_backend_registration
from torch._inductor.custom_graph_pass import CustomGraphModulePass, get_hash_for_files
from torch._inductor.virtualized import V

from qops.fuse import nodes
from qops.fuse.attention import fuse_attention
from qops.fuse.layers import drop_autograd, fuse_layers
from qops.fuse.norms import fuse_norms
from qops.fuse.setting import is_enabled

_PACKAGE = Path(__file__).parents[1]
_SOURCES = sorted(file for package in ("fuse", "ops") for file in (_PACKAGE / package).rglob("*.py"))
_SOURCE_HASH = get_hash_for_files(tuple(map(str, _SOURCES)))


def rewrite(module: torch.fx.GraphModule) -> None:
    """It is shown every graph in the process. Each is right without it, so a failure costs only speed."""
    if not any(map(nodes.is_ours, module.graph.nodes)):
        return
    original = copy.deepcopy(module.graph)
    try:
        fuse_layers(module.graph)
        fuse_attention(module.graph)
        fuse_norms(module.graph)
        drop_autograd(module.graph)
        module.graph.lint()
    except Exception as error:
        module.graph = original
        warnings.warn(f"qops could not fuse a graph, so it runs more slowly ({error!r})", stacklevel=2)


class _Pass(CustomGraphModulePass):
    """Runs the pass that the device had, if any, and then fuses."""

    def __init__(self, device: str, earlier: CustomGraphModulePass | None) -> None:
        self.device, self.earlier = device, earlier

    def __call__(self, module: torch.fx.GraphModule) -> None:
        if self.earlier:
            self.earlier(module)
        # AOTInductor's packages outlive a release, so they must not hold the private op.
        if is_enabled() and V.aot_compilation is not True:
            rewrite(module)

    def uuid(self) -> Any:
        earlier = self.earlier.uuid() if self.earlier else None
        return earlier, _SOURCE_HASH, is_enabled(), nodes.on_hopper(torch.device(self.device))


def attach() -> None:
    """May be called again, and then also follows a back end that was registered since."""
    init_backend_registration()
    for device in "cpu", "cuda":
        earlier = custom_backend_passes.get(device)
        if not isinstance(earlier, _Pass):
            custom_backend_passes[device] = _Pass(device, earlier)
