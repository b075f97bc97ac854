import pytest
import torch
import torch.nn.functional as F

from qops.compat import punica
from tests.compat.calls import assert_product, assert_replays, assert_same, traced

K, N, LAYERS, LAYER = 72, 200, 3, 1
SEGMENTS = [(0, 3), (3, 3), (3, 7), (9, 30)]  # one is empty, and rows 7 and 8 are in none


def bounds(device):
    return torch.tensor(SEGMENTS, dtype=torch.int32, device=device).T.contiguous()


def random(*shape, device):
    return torch.randn(shape, device=device).half()


def adapters(rank, device):
    """Factors for each segment, A as [layers, in, R]; then the two tables, with no adapter for segment 2."""
    a, b = random(4, LAYERS, K, rank, device=device) / 8, random(4, LAYERS, rank, N, device=device) / 8
    stored = torch.stack([punica.orient_for_rank(t, rank) for t in a.flatten(0, 1)]).unflatten(0, (4, -1))
    tables = [[t[0].data_ptr(), t[1].data_ptr(), 0, t[3].data_ptr()] for t in (stored, b)]
    return a, b, stored, *torch.tensor(tables, device=device)


@pytest.mark.parametrize("rank", [5, 8, 16, 128, 144])
def test_sgmv(device, rank):
    a, b, _alive, wa_ptr, wb_ptr = adapters(rank, device)
    x, y, (starts, ends) = (
        random(30, K, device=device),
        torch.zeros(30, N, device=device).half(),
        bounds(device),
    )
    shrink_tmp, expand_tmp = punica.get_tmp_tensors(4, rank, device)
    v = punica.lora_a_sgmv_cutlass(x, shrink_tmp, wa_ptr, starts, ends, LAYER, rank)
    punica.lora_b_sgmv_cutlass(y, v, expand_tmp, wb_ptr, starts, ends, LAYER)
    for i in (0, 3):
        rows = slice(*SEGMENTS[i])
        assert_product(v[rows], x[rows], a[i, LAYER])
        assert_product(y[rows], v[rows], b[i, LAYER])
    assert not v[3:9].any() and not y[3:9].any()

    total = torch.ones_like(y)
    traced(punica.add_lora_sgmv_cutlass)(total, x, wa_ptr, wb_ptr, starts, ends, LAYER, rank)
    torch.testing.assert_close(total, y + 1, rtol=2**-9, atol=2**-9)


def addresses(stack):
    return torch.tensor([t.data_ptr() for t in stack], device=stack.device)


@pytest.mark.parametrize("spell", [addresses, torch.clone], ids=["addresses", "stacks"])
def test_bgmv(device, spell):
    a, b = random(3, LAYERS, 12, K, device=device), random(3, LAYERS, N, 12, device=device)
    x, indices = random(4, K, device=device), torch.tensor([2, -1, 0, 2], device=device)
    v, y = x.new_zeros(4, 12), x.new_zeros(4, N)
    v[1] = y[1] = 7
    traced(punica.add_lora_a_bgmv)(v, x, spell(a), indices, LAYER)
    traced(punica.add_lora_b_bgmv)(y, v, spell(b), indicies=indices, layer_idx=LAYER)
    for row in (0, 2, 3):
        assert_product(v[row], x[row], a[indices[row], LAYER].T)
        assert_product(y[row], v[row], b[indices[row], LAYER].T)
    assert (v[1] == 7).all() and (y[1] == 7).all()

    once = v.clone()
    punica.add_lora_a_bgmv(v, x, spell(a), indices, LAYER)
    torch.testing.assert_close(v[0], 2 * once[0], rtol=2**-9, atol=1e-4)
    with pytest.raises(ValueError, match="layer_idx is 3, but wa_T_all has 3 layers"):
        punica.add_lora_a_bgmv(v, x, a, indices, LAYERS)


def test_segmented_matmul(device):
    w, b = list(random(4, N, K, device=device)), list(random(4, N, device=device))
    x, y = random(30, K, device=device), torch.full((30, N), 7.0, device=device).half()
    traced(punica.segmented_matmul)(y, x, w, b, *bounds(device))
    for i, (start, end) in enumerate(SEGMENTS):
        assert_product(y[start:end], F.pad(x[start:end], (0, 1), value=1), torch.cat([w[i].T, b[i][None]]))
    assert (y[7:9] == 7).all()


@pytest.mark.gpu
def test_sgmv_can_be_captured():
    *_alive, wa_ptr, wb_ptr = adapters(16, "cuda")
    starts, ends = bounds("cuda")

    def call(x):
        y = x.new_zeros(30, N)
        punica.add_lora_sgmv_cutlass(y, x, wa_ptr, wb_ptr, starts, ends, LAYER, 16)
        return y

    assert_replays(call, random(30, K, device="cuda"))


@pytest.mark.gpu
def test_bgmv_can_be_captured():
    a, b = random(3, LAYERS, 16, K, device="cuda"), random(3, LAYERS, N, 16, device="cuda")
    wa_ptr, wb_ptr, indices = addresses(a), addresses(b), torch.tensor([2, -1, 0, 2], device="cuda")

    def call(x):
        v, y = x.new_zeros(4, 16), x.new_zeros(4, N)
        punica.add_lora_a_bgmv(v, x, wa_ptr, indices, LAYER)
        punica.add_lora_b_bgmv(y, v, wb_ptr, indices, LAYER)
        return y

    assert_replays(call, random(4, K, device="cuda"))


@pytest.mark.parametrize(
    ("rank", "world_size", "padded"),
    [(1, 1, 8), (8, 1, 8), (9, 1, 16), (17, 1, 32), (32, 1, 32), (9, 4, 32), (24, 3, 24), (33, 4, 48)],
)
def test_pad_rank(rank, world_size, padded):
    t = torch.randn(3, rank)
    assert_same(punica.pad_rank(t, 1, world_size), F.pad(t, (0, padded - rank)))
    assert_same(punica.pad_rank(t.T, 0, world_size), F.pad(t, (0, padded - rank)).T)


def test_the_rules_of_rank():
    turned = [punica.orient_for_rank(torch.empty(1, 2), rank).shape == (2, 1) for rank in (15, 16, 128, 129)]
    assert turned == [False, True, True, False]
    assert punica.use_cutlass_shrink(15) and not punica.use_cutlass_shrink(16)
