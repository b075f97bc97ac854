"""The classes of the recorded whole models. Pickles name them, so they keep their path and attributes.

They are our own, since a pickle of a transformers architecture seldom outlives its release of transformers.
"""

import torch
import transformers
from torch import nn

IDS = torch.tensor([[1, 5, 2], [7, 0, 3]])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(8, 32)
        self.q_proj, self.k_proj, self.v_proj = nn.Linear(32, 16), nn.Linear(32, 8), nn.Linear(32, 8, False)
        self.encoder = nn.TransformerEncoderLayer(32, 2, 16, dropout=0, batch_first=True)
        self.out = nn.Linear(32, 8)

    def forward(self, ids):
        x = self.embed(ids)
        return self.out(self.encoder(torch.cat([self.q_proj(x), self.k_proj(x), self.v_proj(x)], -1)))


class Generator(Block):
    """Has the two methods of transformers' models that a pool steps into."""

    @staticmethod
    def _expand_inputs_for_generation(expand_size, ids):
        return ids.repeat_interleave(expand_size, 0)

    def generate(self, ids, samples):
        return self(self._expand_inputs_for_generation(samples, ids))


class Pretrained(transformers.PreTrainedModel):
    config_class = transformers.LlamaConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed = nn.Embedding(config.vocab_size, config.hidden_size)
        self.proj = nn.Linear(config.hidden_size, 16)
        self.post_init()

    def forward(self, ids):
        return self.proj(self.embed(ids))
