import pytest
import torch
import torch.nn.functional as F

from qops import MarlinQTensor, QuantizedTokens
from qops.compat.qqq import marlin_qqq_gemm, marlin_qqq_workspace, pack_to_marlin_qqq, unpack_from_marlin_qqq
from qops.formats.qqq import write_qqq
from tests.compat.calls import assert_same, traced
from tests.support.weights import assert_linear_a8, random_plain, random_tokens

K, N = 256, 128
each_vector = pytest.mark.parametrize(
    ("name", "group_size"), [("g128", 128), ("channelwise", -1), ("channelwise", K)]
)


def tables(v, suffix=""):
    return v.get(f"s_group{suffix}", torch.empty(0).half()).to(v["B"].device), v[f"s_channel{suffix}"]


@each_vector
def test_packs_as_torchao_did(vector, name, group_size):
    v = vector(f"qqq_{name}")
    packed = pack_to_marlin_qqq(v["q"], *tables(v), 4, group_size)
    assert_same(packed, (v["B"], *tables(v, "_packed")))
    assert_same(unpack_from_marlin_qqq(*packed, (K, N), 4, group_size), (v["q"].int() & 15, *tables(v)))


@each_vector
def test_multiplies_as_torchao_did(vector, name, group_size):
    v = vector(f"qqq_{name}")
    s_group, s_channel = tables(v, "_packed")
    y = marlin_qqq_gemm(v["x_q"], v["B"], v["x_scale"], s_channel, s_group, marlin_qqq_workspace(N), 5, N, K)
    # Its reference rounds each weight to float16, and 0.07% of its int8 values are a step from the file's.
    assert (y - v["y"]).float().norm() < 1e-3 * v["y"].float().norm()

    w = MarlinQTensor.from_qqq(v["B"], s_channel, s_group)
    assert (v["w_ref"] != w.dequantize().T).float().mean() <= (1e-3 if name == "g128" else 0)
    assert_same(F.linear(QuantizedTokens(v["x_q"], v["x_scale"]), w), y)


@pytest.mark.parametrize("m", [0, 17])
@pytest.mark.parametrize("kind", ["qqq_g32", "qqq_g64", "qqq_g128", "qqq_channel"])
def test_beyond_the_old_limits_and_compiled(device, kind, m):
    plain = random_plain(kind, 64, 208, device=device)
    (q, scales), t = random_tokens(plain, m), write_qqq(plain)
    arguments = q, t["B"], scales[:, None], t["s_channel"], t.get("s_group"), None, m, 64, 208
    y = marlin_qqq_gemm(*arguments)
    assert_linear_a8(y, q, scales, plain, torch.float16)
    if m and kind in ("qqq_g128", "qqq_channel"):
        assert_same(traced(marlin_qqq_gemm)(*arguments), y)


def test_workspace():
    assert_same(marlin_qqq_workspace(256).cpu(), torch.zeros(64, dtype=torch.int32))


def test_bad_input():
    B, s_channel, s_group = write_qqq(random_plain("qqq_g128", N, K)).values()
    codes, x, s_tok = torch.zeros(K, N).int(), torch.zeros(1, K).char(), torch.ones(1, 1)
    for call, error, message in [
        (lambda: pack_to_marlin_qqq(codes, s_group, s_channel, 8, 128), ValueError, "4 bits"),
        (lambda: pack_to_marlin_qqq(codes - 1, s_group, s_channel, 4, 128), ValueError, "spans -1"),
        (lambda: pack_to_marlin_qqq(codes, s_group, s_channel, 4, 64), ValueError, "s_group has shape"),
        (lambda: pack_to_marlin_qqq(codes[:, :32], s_group, s_channel, 4, 128), ValueError, "N = 32"),
        (lambda: unpack_from_marlin_qqq(B, s_group, s_channel, (N, K), 4, 128), ValueError, "q_w .* has shape"),
        (lambda: marlin_qqq_gemm(x.half(), B, s_tok, s_channel, s_group, None, 1, N, K), TypeError, "x has dtype"),
        (lambda: marlin_qqq_gemm(x, B, s_tok, s_channel, s_group, None, 1, 64, K), ValueError, "N = 64"),
        (lambda: MarlinQTensor.from_qqq(B, s_group, s_channel), ValueError, "s_channel has shape"),
        (lambda: MarlinQTensor.from_qqq(B, s_channel / 0, s_group), ValueError, "s_channel .* not finite"),
        (lambda: MarlinQTensor.from_qqq(B, s_channel, s_group * 1000), ValueError, "s_group reaches"),
        (lambda: MarlinQTensor.from_qqq(B, s_channel, s_group * torch.nan), ValueError, "s_group reaches nan"),
    ]:  # fmt: skip
        with pytest.raises(error, match=message):
            call()
