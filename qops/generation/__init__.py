"""`qops.generate`: the `loop` around a `step` of the model. It imports transformers, so it loads late."""
