"""`QOPS_FUSION`, which the engines' plugins obey too. Reading it does not import the compiler."""

import os


def is_enabled() -> bool:
    setting = os.environ.get("QOPS_FUSION") or "1"
    if setting not in ("0", "1"):
        raise ValueError(f"QOPS_FUSION must be 0 or 1, got {setting!r}")
    return setting == "1"
