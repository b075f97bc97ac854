"""Many LoRA adapters in one batch, over one base model. See docs/guide/lora.md."""

from qops.lora.pool import AdapterPool

__all__ = ["AdapterPool"]
