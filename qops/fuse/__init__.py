"""The passes that fuse layers under `torch.compile`. They rest on Inductor's private names."""

import warnings

import torch

from qops.ops.define import ON_TRACE


def _install() -> None:
    try:
        from qops.fuse import inductor  # too slow for `import qops`

        inductor.install()
    except (ImportError, AttributeError) as error:
        ON_TRACE.remove(_install)
        warnings.warn(
            f"qops cannot hook into the compiler of torch {torch.__version__}, so compiled layers run "
            f"unfused, and more slowly ({error})",
            stacklevel=2,
        )


ON_TRACE.append(_install)
