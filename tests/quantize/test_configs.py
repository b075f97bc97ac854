import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from qops import MarlinQTensor, marlin_fp8, marlin_int4, marlin_int8, marlin_mxfp4, marlin_nvfp4
from qops.quantize import configs
from qops.scheme import E2M1_MAGNITUDES, scale_values
from qops.tensor import to_plain
from tests.support.weights import assert_linear

# name: (config, the relative error that its number of levels explains on normal weights)
CONFIGS = {
    "int4": (marlin_int4(), 0.11),
    "int4_sym_g32": (marlin_int4(32, symmetric=True), 0.1),
    "int4_g256_no_search": (marlin_int4(256, search=False), 0.12),
    "int4_sym_channel_no_search": (marlin_int4(-1, symmetric=True, search=False), 0.13),
    "int8": (marlin_int8(), 0.007),
    "int8_zeros_channel": (marlin_int8(-1, symmetric=False), 0.007),
    "fp8": (marlin_fp8(), 0.03),
    "fp8_g32": (marlin_fp8(32), 0.03),
    "fp8_tensor": (marlin_fp8(per="tensor"), 0.03),
    "fp8_block": (marlin_fp8(per="block"), 0.03),
    "nvfp4": (marlin_nvfp4(), 0.09),
    "nvfp4_no_search": (marlin_nvfp4(search=False), 0.1),
    "mxfp4": (marlin_mxfp4(), 0.12),
    "mxfp4_no_search": (marlin_mxfp4(search=False), 0.12),
}
DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def error(w, config):
    return MarlinQTensor.from_float(w, config).dequantize().double() - w.double()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CONFIGS)
def test_it_is_close_to_the_float_weight_and_runs(name, dtype, device):
    config, bound = CONFIGS[name]
    w = torch.randn(150, 300, device=device).mul(0.02).to(dtype)
    original = w.clone()
    q = MarlinQTensor.from_float(w, config)
    assert (q.shape, q.dtype, q.device) == (w.shape, w.dtype, w.device)
    assert torch.equal(w, original)
    assert (q.dequantize() - w).float().norm() < bound * w.float().norm()
    x = torch.randn(3, 300, device=device).to(dtype)
    rounded = torch.bfloat16 if (dtype, device) == (torch.float32, "cuda") else None
    assert_linear(F.linear(x, q), x, to_plain(q), compute_dtype=rounded)


@pytest.mark.parametrize("name", CONFIGS)
def test_neither_blocks_nor_strides_change_the_result(name, monkeypatch):
    w, config = torch.randn(200, 300).T, CONFIGS[name][0]
    whole = error(w.contiguous(), config)
    monkeypatch.setattr(configs, "_CPU_BLOCK", 9000)
    assert torch.equal(error(w, config), whole)


@given(
    n=st.integers(1, 70),
    k=st.integers(1, 300),
    make=st.sampled_from([marlin_int4, marlin_int8]),
    group_size=st.sampled_from(configs.GROUP_SIZES),
    symmetric=st.booleans(),
    search=st.booleans(),
)
def test_integer_codes_are_the_nearest_for_the_stored_scale(n, k, make, group_size, symmetric, search):
    w = torch.randn(n, k)
    plain = make(group_size, symmetric, search=search).quantize(w)
    assert (plain.zeros is None) == symmetric
    steps = (plain.dequantize() - w) / plain.scales[:, plain.input_groups()]
    top = (1 << plain.scheme.type.bits) - 1
    clipped = ((plain.codes == 0) & (steps > 0)) | ((plain.codes == top) & (steps < 0))
    assert (clipped | (steps.abs() <= 0.5001)).all()
    if not search:  # only the scale's rounding to bfloat16 can leave anything outside the range
        assert steps.abs().max() <= 0.5001 + top * 2**-8


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "mxfp4_no_search"])
def test_fp4_codes_are_the_nearest_for_the_stored_scale(name):
    w = torch.randn(20, 100)
    plain = CONFIGS[name][0].quantize(w)
    scales = scale_values(plain.scheme.weight_type, plain.scales)[:, plain.input_groups()]
    scales = scales * (1 if plain.channel_scales is None else plain.channel_scales[:, None])
    least = (w.abs()[..., None] - scales[..., None] * torch.tensor(E2M1_MAGNITUDES)).abs().amin(-1)
    torch.testing.assert_close((plain.dequantize() - w).abs(), least)


@pytest.mark.parametrize(
    "make",
    [
        lambda search: marlin_int4(32, search=search),
        lambda search: marlin_int4(32, symmetric=True, search=search),
        lambda search: marlin_int8(32, search=search),
        marlin_nvfp4,
        marlin_mxfp4,
    ],
)
def test_the_search_lowers_the_error_and_harms_no_group(make):
    w = torch.randn(64, 256)
    searched, plain = (error(w, make(search=s)).view(-1, 32).norm(dim=1) for s in (True, False))
    assert (searched <= plain * 1.0001).all()
    assert searched.norm() < 0.99 * plain.norm()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CONFIGS)
def test_awkward_groups(name, dtype, device):
    config, info = CONFIGS[name][0], torch.finfo(dtype)
    ramp = torch.linspace(-1, 1, 64, device=device)
    # Within one step of the coarsest grid: E2M1 clips at 6 what may reach 8.
    tolerance = 0.25 if "fp4" in name else 0.14 if "int4" in name else 0.07
    for size in info.max, info.max * 0.8, 1.0, 1e-3, 2e-5, max(info.tiny * info.eps * 3, 1e-30):
        rows = [ramp * 0, ramp * 0 + 1, ramp * 0 - 1, ramp, ramp.abs(), -ramp.abs(), (ramp == 1).float()]
        w = (torch.stack(rows) * size).to(dtype)
        off = error(w, config)
        assert off.abs().max() <= tolerance * w.max().item(), size
        assert not off[w == 0].any()


@pytest.mark.parametrize("symmetric", [False, True])
def test_a_constant_group_is_kept(symmetric):
    w = torch.tensor([[0.3], [-7.0]]).expand(2, 128)
    assert (error(w, marlin_int4(symmetric=symmetric)) / w).abs().max() <= 2**-8  # the scale's rounding


@pytest.mark.parametrize(("k", "size"), [(4096, 128), (576, 64), (96, 32), (200, 128), (1, 128)])
def test_the_default_group_size(k, size):
    assert MarlinQTensor.from_float(torch.randn(2, k), marlin_int4()).scheme.group_size == size


@pytest.mark.parametrize("dtype", DTYPES)
def test_bits_a_weight(dtype):
    w = MarlinQTensor.from_float(torch.randn(64, 1024).to(dtype), marlin_int4(128))
    assert 8 * w.nbytes / w.numel() == 4 + (16 + 8) / 128


def test_fp8_scales_are_shared_as_asked():
    w = torch.randn(300, 200)
    assert marlin_fp8().quantize(w).scales.shape == (300, 1)
    assert marlin_fp8(per="tensor").quantize(w).scales.unique().numel() == 1
    blocks = marlin_fp8(per="block").quantize(w).scales
    assert torch.equal(blocks, blocks[::128].repeat_interleave(128, 0)[:300])
    assert blocks[2 * 128, 1] == (w[256:, 128:].abs().max() / 448).bfloat16()


@pytest.mark.parametrize("size", [0, 16, 48, 512, -2, 128.0, "128", True])
@pytest.mark.parametrize("make", [marlin_int4, marlin_int8, marlin_fp8])
def test_an_unsupported_group_size_is_named(make, size):
    with pytest.raises(ValueError, match=f"got {size!r}"):
        make(size)


def test_contrary_fp8_options_are_refused():
    with pytest.raises(ValueError, match="got 'row'"):
        marlin_fp8(per="row")
    with pytest.raises(ValueError, match="not both"):
        marlin_fp8(64, per="block")


@pytest.mark.parametrize(
    ("w", "kind", "message"),
    [
        (torch.tensor([[1.0, float("nan")]]), ValueError, "not finite: it holds nan"),
        (torch.tensor([[1.0, -float("inf")]]), ValueError, "not finite"),
        (torch.ones(4), ValueError, r"shape \[4\]"),
        (torch.ones(4, 0), ValueError, r"shape \[4, 0\]"),
        (torch.ones(4, 4).double(), TypeError, "float64"),
        (torch.ones(4, 4).char(), TypeError, "int8"),
        ([[1.0]], TypeError, "got list"),
    ],
)
def test_a_bad_weight_is_refused(w, kind, message):
    with pytest.raises(kind, match=message):
        MarlinQTensor.from_float(w, marlin_int4())
