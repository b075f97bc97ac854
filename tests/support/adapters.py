"""Random batches over stacks of adapters, and the float64 reference that the LoRA ops are held to."""

from dataclasses import dataclass

import torch

import qops  # noqa: F401  (registers the ops)

ops = torch.ops.qops


def bits(t):
    return t.contiguous().view({2: torch.int16, 4: torch.int32}[t.element_size()])


def assert_update(y, old, update, error, changed):
    """Holds y to old + update within `error` and its own rounding, and to its old bits where not `changed`."""
    changed = changed.expand_as(y)
    assert torch.equal(bits(y)[~changed], bits(old)[~changed]), "an element without an adapter changed"
    finfo, ref = torch.finfo(y.dtype), old.double() + update
    bound = error + finfo.eps * (ref.abs() + finfo.smallest_normal)
    wrong = changed & ~((y.double() - ref).abs() <= bound)
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {y.numel()} wrong, first at {wrong.nonzero()[0].tolist()}: "
        f"{y[wrong][0].item()} against {ref[wrong][0].item()} +- {bound[wrong][0].item()}"
    )


def product(x, w, u=0.0):
    """x @ w.T in float64, and the error allowed to it if each term is off by a unit roundoff `u`.

    Such errors add up like a random walk, so five times u times the terms' 2-norm is over 6 standard
    deviations. Float32 accumulation adds a walk of sqrt(K) steps.
    """
    x, w = x.double(), w.double()
    return x @ w.T, (5 * u + 2**-22 * (4 + x.shape[1] ** 0.5)) * (x.square() @ w.square().T).sqrt()


@dataclass
class Adapters:
    """The stacks of the outputs that share an input. Whatever lies past a slot's rank is NaN."""

    a: list
    b: list
    ranks: torch.Tensor
    scales: torch.Tensor

    @classmethod
    def random(cls, ranks, k, widths, dtype, device, max_rank=None):
        """Each further output has the ranks rotated by one slot."""
        max_rank = max_rank or -(-max(*ranks, 1) // 8) * 8
        table = torch.stack([torch.tensor(ranks, dtype=torch.int32).roll(i) for i in range(len(widths))])
        a, b = [], []
        for row, n in zip(table, widths, strict=True):
            unused = torch.where(torch.arange(max_rank) < row[:, None], 0, torch.nan)
            a.append(torch.randn(len(ranks), max_rank, k) / k**0.5 + unused[:, :, None])
            b.append(torch.randn(len(ranks), n, max_rank) / row[:, None, None] ** 0.5 + unused[:, None])
        a, b = ([t.to(device, dtype) for t in stacks] for stacks in (a, b))
        return cls(a, b, table.to(device), (torch.rand(table.shape) + 0.5).to(device))

    def batch(self, *rows):
        """x, and outputs in which every other element of a row is -0.0."""
        like = {"dtype": self.a[0].dtype, "device": self.a[0].device}
        y = [torch.randn(*rows, b.shape[1], **like) for b in self.b]
        for t in y:
            t[..., ::2] = -0.0
        return torch.randn(*rows, self.a[0].shape[2], **like), y

    def apply(self, y, x, slots, *segments):
        ops.lora(y, x, self.a, self.b, slots, self.ranks, self.scales, *segments)

    def _in_use(self, i, slot_of_rows):
        for slot, rank in enumerate(self.ranks[i].tolist()):
            if rank > 0:
                yield slot, rank, slot_of_rows.flatten() == slot

    def assert_shrunk(self, v, old, x, slot_of_rows):
        x = x.flatten(0, -2)
        for i, a in enumerate(self.a):
            update, error = x.new_zeros(2, len(x), a.shape[1], dtype=torch.float64)
            changed = torch.zeros_like(update, dtype=torch.bool)
            for slot, rank, rows in self._in_use(i, slot_of_rows):
                update[rows, :rank], error[rows, :rank] = product(x[rows], a[slot, :rank])
                changed[rows, :rank] = True
            assert_update(v[i].reshape(update.shape), old[i].reshape(update.shape), update, error, changed)

    def assert_expanded(self, y, old, v, slot_of_rows, v_errors=None):
        for i, b in enumerate(self.b):
            rank_vectors = v[i].flatten(0, -2)
            update, error = b.new_zeros(2, len(rank_vectors), b.shape[1], dtype=torch.float64)
            changed = torch.zeros_like(update[:, :1], dtype=torch.bool)
            for slot, rank, rows in self._in_use(i, slot_of_rows):
                w = b[slot, :, :rank].double() * self.scales[i, slot]
                update[rows], error[rows] = product(
                    rank_vectors[rows, :rank], w, torch.finfo(b.dtype).eps / 2
                )
                if v_errors:
                    error[rows] += v_errors[i][rows, :rank] @ w.abs().T
                changed[rows] = True
            assert_update(y[i].reshape(update.shape), old[i].reshape(update.shape), update, error, changed)

    def assert_applied(self, y, old, x, slot_of_rows):
        x = x.flatten(0, -2)
        v, errors = zip(
            *(x.new_zeros(2, len(x), a.shape[1], dtype=torch.float64) for a in self.a), strict=True
        )
        for i, a in enumerate(self.a):
            for slot, rank, rows in self._in_use(i, slot_of_rows):
                v[i][rows, :rank], errors[i][rows, :rank] = product(x[rows], a[slot, :rank])
        self.assert_expanded(y, old, v, slot_of_rows, errors)

    def check(self, slots):
        """Runs `lora` on a new batch with a slot for each row."""
        x, old = self.batch(*slots.shape)
        y = [t.clone() for t in old]
        self.apply(y, x, slots)
        self.assert_applied(y, old, x, slots)
