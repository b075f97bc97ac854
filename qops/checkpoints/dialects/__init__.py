"""The families of checkpoints: what their settings mean, and how each is written."""
