"""The calls that existing servers make, as thin adapters over `qops.ops`. See docs/reference/compat.md."""

from qops.compat import gptq_marlin, machete, marlin, punica, qqq, sglang, vllm

__all__ = ["gptq_marlin", "machete", "marlin", "punica", "qqq", "sglang", "vllm"]
