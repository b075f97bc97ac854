"""How a quantized weight refuses an operation."""


class UnsupportedError(NotImplementedError):
    """An operation that a quantized weight cannot do exactly."""


def unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(f"MarlinQTensor does not support {what}; dequantize() gives a dense copy")
