"""What qops registers with other libraries, each once the user has imported it."""

from qops.integrations.imports import import_after

import_after("torchao", "qops.integrations.torchao")
import_after("torch.distributed.tensor", "qops.integrations.dtensor")
