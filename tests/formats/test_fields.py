import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from qops.formats.awq import read_awq
from qops.formats.fields import pack_fields, unpack_fields
from qops.formats.gptq import read_gptq


@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    bits=st.sampled_from([4, 8]),
    axis=st.sampled_from([0, 1]),
    interleave=st.booleans(),
    dtype=st.sampled_from([torch.int16, torch.int32, torch.int64]),
)
def test_unpack_inverts_pack(shape, bits, axis, interleave, dtype):
    fields = torch.randint(2**bits, shape, dtype=torch.uint8)
    words = pack_fields(fields, bits, axis, interleave, dtype)
    assert torch.equal(unpack_fields(words, bits, axis, interleave).narrow(axis, 0, shape[axis]), fields)


def test_field_order():
    fields = torch.arange(8)[None]
    assert pack_fields(fields, 4, axis=1).item() == 0x76543210
    assert pack_fields(fields, 4, axis=1, interleave=True).item() == 0x75316420


def test_a_gptq_zero_point_of_0_borrows_from_its_neighbour():
    qzeros = torch.tensor([[0x8556885F - 2**32]], dtype=torch.int32)
    plain = read_gptq(torch.zeros(4, 8, dtype=torch.int32), qzeros, torch.ones(1, 8))
    assert plain.zeros.flatten().tolist() == [0, 7, 9, 9, 7, 6, 6, 9]


def test_an_ambiguous_group_size_is_not_guessed():
    qweight, scales = torch.zeros(192 // 8, 8, dtype=torch.int32), torch.ones(2, 8)
    with pytest.raises(ValueError, match="give group_size"):
        read_gptq(qweight, None, scales)  # 96 and 96, or 128 and 64


@pytest.mark.parametrize(("name", "bits"), [("u4_zp_g64", 4), ("u4_zp_channelwise", 4), ("u8_zp_g128", 8)])
def test_awq_as_vllm_packs_it(fixtures, name, bits):
    v = load_file(fixtures / f"layouts/gptq_marlin_{name}.safetensors")
    plain = read_awq(v["awq_qweight"], v["awq_qzeros"], v["scales"], bits=bits)
    assert torch.equal(plain.dequantize(v["w_ref"].dtype).T, v["w_ref"])
