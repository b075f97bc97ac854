"""Float weights to codes, scales and zero points: for one weight (`configs`) and for a model (`model`)."""
