"""Which adapter each row of a batch uses, as the LoRA ops and their back ends pass it around."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Routing(NamedTuple):
    """Rows `starts[i]` to `ends[i]` use `slots[i]`. With no segments, the slots share the rows evenly."""

    slots: Tensor
    starts: Tensor | None = None
    ends: Tensor | None = None

    def slot_of_rows(self, m: int) -> Tensor:
        """The slot of each of `m` rows, or -1 for one that lies in no segment."""
        slots = self.slots.reshape(-1)
        if self.starts is None or self.ends is None:
            return slots.repeat_interleave(m // len(slots))
        rows = torch.arange(m, device=slots.device)[:, None]
        return torch.where((self.starts <= rows) & (rows < self.ends), slots, -1).amax(1)
