"""The largest things that qops takes. docs/reference/limits.md gives each in this order, with its reason."""

from __future__ import annotations

MAX_FEATURES = 2**24  # a weight's channels, its inputs with their padding, and a group's inputs
MAX_EXACT_INPUTS = 2**17 - 1  # a product of two int8 values is at most 2**14, and an int32 holds this many
MAX_RANK = 256
MAX_SLOTS = 4096

# Calibration data that has no length, and so perhaps no end; and a line of a JSON Lines file.
MAX_STREAM_BATCHES = 2**16
MAX_STREAM_BYTES = 2**32
MAX_RECORD_CHARACTERS = 2**27

# What a checkpoint's config may claim.
MAX_LAYERS = 4096
MAX_EXPERTS = 2**16
MAX_LABELS = 2**20
MAX_SIZE = 2**30
MAX_BUFFER_BYTES = 2**32


def check_experts(count: int) -> None:
    if count > MAX_EXPERTS:
        raise ValueError(f"a stack has {count:,} experts; the limit is {MAX_EXPERTS:,}")


def check_features(name: str, n: int, k: int) -> None:
    if n > MAX_FEATURES or k > MAX_FEATURES:
        raise ValueError(f"{name} has {n:,} channels and {k:,} inputs; the limit is {MAX_FEATURES:,} of each")
