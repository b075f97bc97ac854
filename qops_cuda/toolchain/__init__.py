"""What builds the CUDA library, and for which GPUs. It runs before qops exists, and is not installed."""


class Unavailable(Exception):
    """Why this machine cannot build the library. That fails an install only under QOPS_CUDA=ON."""
