"""The weight tensor: `core` holds the class and its products, and `handlers` all else that it can do."""

from qops.tensor import handlers as handlers  # registers them
from qops.tensor.core import MarlinQTensor, UnsupportedError, from_plain, to_plain

__all__ = ["MarlinQTensor", "UnsupportedError", "from_plain", "to_plain"]
