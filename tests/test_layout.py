import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qops.layout import pack, pack_codes, unpack
from tests.support.weights import KINDS, random_plain

sizes = st.integers(1, 300)


@pytest.mark.parametrize("kind", KINDS)
@given(n=sizes, k=sizes)
def test_unpack_inverts_pack(kind, n, k):
    plain = random_plain(kind, n, k)
    packed = pack(plain, torch.bfloat16)
    packed.check()
    back = unpack(packed, plain.scheme)
    assert torch.equal(back.codes, plain.codes)
    assert torch.equal(back.dequantize(), plain.dequantize())
    assert torch.equal(unpack(packed).dequantize(), plain.dequantize())
    if "ragged" not in kind:
        assert torch.equal(back.scales, plain.scales)
        assert torch.equal(back.input_groups(), plain.input_groups())


@pytest.mark.parametrize("bits", [4, 8])
@given(channel=st.integers(0, 127), column=st.integers(0, 191))
def test_a_code_lies_where_the_docs_say(bits, channel, column):
    codes = torch.zeros(128, 192, dtype=torch.uint8)
    codes[channel, column] = 5
    chunk, span = divmod(column // (128 // bits), 2)
    register, t, half = column % (128 // bits) // 8, column % 8 // 2, column % 2
    lane = channel % 16 // 2 * 4 + t
    word = (channel % 64 // 16 * 32 + lane) * 4 + span * 2 + channel % 2
    words = pack_codes(codes, bits)
    assert words.nonzero().tolist() == [[channel // 64, chunk, word]]
    assert words[channel // 64, chunk, word] == 5 << (16 * half + bits * register)


@pytest.mark.parametrize("kind", KINDS)
@given(start=st.integers(0, 299), length=sizes)
def test_columns_cut_anywhere_pack_exactly(kind, start, length):
    plain, cut = random_plain(kind, 5, 300), slice(start, start + length)
    packed = pack(plain.inputs(cut), torch.float32)
    packed.check()
    assert torch.equal(unpack(packed).dequantize(), plain.dequantize()[:, cut])


def test_groups_in_the_models_order_need_no_gather():
    assert pack(random_plain("int4_g64", 8, 300).inputs(slice(128, None)), torch.float32).order is None


def test_a_group_index_out_of_range_is_refused():
    plain = dataclasses.replace(random_plain("int4_g64", 8, 128), group_index=torch.arange(128))
    with pytest.raises(ValueError, match="spans 0 to 127, with 2 groups"):
        pack(plain, torch.float32)
