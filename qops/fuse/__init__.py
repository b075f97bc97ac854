"""The passes that fuse layers under `torch.compile`."""

from qops.ops.define import ON_TRACE


def _install() -> None:
    from qops.fuse import inductor  # too slow for `import qops`

    inductor.install()


ON_TRACE.append(_install)
