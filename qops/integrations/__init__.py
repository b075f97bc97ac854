"""What other libraries must be told of qops. Each hears it once the user has imported it."""

import functools

from qops.integrations.imports import import_after
from qops.tensor.core import ON_NEW_WEIGHT

import_after("torchao", "qops.integrations.torchao")
import_after("torch.distributed.tensor", "qops.integrations.dtensor")
import_after("torch.distributed.fsdp", "qops.integrations.fsdp")


@functools.cache
def allow_disk_offload() -> None:
    """accelerate is left alone until there is a quantized model."""
    import_after("accelerate.utils.offload", "qops.integrations.accelerate")


@functools.cache
def _tell_of_experts() -> None:
    """Not before there is a quantized weight, which may also come from a pickle."""
    import_after("peft.tuners.tuners_utils", "qops.integrations.peft")
    import_after("transformers.integrations.moe", "qops.integrations.state_dicts")


ON_NEW_WEIGHT.append(_tell_of_experts)
