"""What other libraries must be told of qops. torchao and DTensor hear it once the user has imported them."""

from qops.integrations.imports import import_after

import_after("torchao", "qops.integrations.torchao")
import_after("torch.distributed.tensor", "qops.integrations.dtensor")
