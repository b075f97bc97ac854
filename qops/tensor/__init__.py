"""The weight tensor: `core` holds the class, `products` multiplies by it, and `handlers` does all else."""

from qops.tensor import assignment as assignment  # these five register what they do
from qops.tensor import batches as batches
from qops.tensor import collectives as collectives
from qops.tensor import handlers as handlers
from qops.tensor import joins as joins
from qops.tensor.core import MarlinQTensor, from_plain, to_plain
from qops.tensor.errors import UnsupportedError
from qops.tensor.tokens import QuantizedTokens

__all__ = ["MarlinQTensor", "QuantizedTokens", "UnsupportedError", "from_plain", "to_plain"]
