"""Generates tokens from a transformers model. Its modules import transformers, so they load late."""
