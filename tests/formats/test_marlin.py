import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from qops.formats.marlin import permute_scales, read_marlin, tile_codes, untile_codes


@pytest.mark.parametrize("name", ["marlin_g128", "marlin_channelwise"])
def test_marlins_own_tensors_read_and_write_bit_for_bit(fixtures, name):
    v = load_file(fixtures / "layouts" / f"{name}.safetensors")
    plain = read_marlin(v["B"], v["s"])
    assert torch.equal(plain.codes.T, v["q"])
    assert torch.equal(plain.scales.T, v["scales"])
    assert torch.equal(plain.dequantize(torch.float16).T, v["w_ref"])
    assert torch.equal(tile_codes(v["q"].T, 4), v["B"])
    assert torch.equal(permute_scales(v["scales"]), v["s"])


@given(bits=st.sampled_from([4, 8]), tiles=st.integers(1, 3), steps=st.integers(1, 5))
def test_tiling_round_trips(bits, tiles, steps):
    codes = torch.randint(1 << bits, (64 * tiles, 16 * steps), dtype=torch.uint8)
    assert torch.equal(untile_codes(tile_codes(codes, bits), bits), codes)


@pytest.mark.parametrize(
    ("k", "rows", "size"),
    [(48, 1, 48), (256, 8, 32), (576, 5, 128), (192, 2, 128), (64, 4, 16), (384, 4, 96)],
)
def test_the_group_size_follows_from_the_shapes(k, rows, size):
    plain = read_marlin(torch.zeros(k // 16, 128, dtype=torch.int32), torch.ones(rows, 64))
    assert torch.equal(plain.input_groups(), torch.arange(k) // size)


@pytest.mark.parametrize(
    ("b_shape", "s_shape", "message"),
    [
        ((8, 256), (1, 64), r"B has shape \[8, 256\], expected \[8, 128\]"),
        ((8, 128), (64,), "must be matrices"),
        ((8, 128), (3, 64), "3 rows of scales cannot share out 128 inputs"),
        ((8, 128), (0, 64), "no rows"),
        ((8, 64), (1, 32), "N = 32"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(b_shape, s_shape, message):
    with pytest.raises(ValueError, match=message):
        read_marlin(torch.zeros(b_shape, dtype=torch.int32), torch.ones(s_shape))
