"""Other tools' tensors, to and from the plain form."""
