"""What other libraries must be told of qops. Each hears it once the user has imported it."""

import functools

from qops.integrations.imports import import_after

import_after("torchao", "qops.integrations.torchao")
import_after("torch.distributed.tensor", "qops.integrations.dtensor")
import_after("torch.distributed.fsdp", "qops.integrations.fsdp")


@functools.cache
def allow_disk_offload() -> None:
    """accelerate is left alone until there is a quantized model."""
    import_after("accelerate.utils.offload", "qops.integrations.accelerate")
