"""The cost model's choices. They need the CUDA library, but no GPU."""

import pytest
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st

from qops.backends import cuda

H100 = (132, 66, 39, 30, 22, 17, 15, 15)
# The SMs, and the shared memory of one in KB.
WITHOUT_CLUSTERS = {
    "sm_80": (108, 164),
    "sm_86": (82, 100),
    "sm_89": (128, 100),
    "sm_90": (132, 228),
    "sm_120": (170, 100),
}

pytestmark = pytest.mark.skipif(isinstance(cuda.library(), str), reason=str(cuda.library()))


def portable(arch):
    sms, shared_kb = WITHOUT_CLUSTERS[arch]
    return (sms, *[0] * 7), shared_kb


def choices(loop, *gpu):
    shapes = ((4096, 4096), (4096, 28672), (14336, 4096), (576, 1536))
    return "\n".join(
        f"{k}x{n}, m={m}: {cuda.describe_plan(loop, m, n, k, *gpu)}"
        for k, n in shapes
        for m in (1, 24, 100, 512, 4096)
    )


def test_choices_on_hopper():
    assert_expected_inline(
        choices("wgmma", H100),
        """\
4096x4096, m=1: 8x64x512, split 2, 4 stages
4096x4096, m=24: 24x64x256, split 2, 5 stages
4096x4096, m=100: 112x64x128, split 1, 4 stages, paired, streamed
4096x4096, m=512: 128x128x128, split 1, 4 stages, paired
4096x4096, m=4096: 256x128x64, split 1, 4 stages, paired
4096x28672, m=1: 8x256x128, split 1, 7 stages, streamed
4096x28672, m=24: 24x256x128, split 1, 6 stages, paired, streamed
4096x28672, m=100: 112x128x128, split 1, 4 stages, paired, streamed
4096x28672, m=512: 256x128x64, split 1, 4 stages, paired, streamed
4096x28672, m=4096: 256x128x64, split 1, 4 stages, paired; then 4 of 128x64x128, split 1, 4 stages, paired
14336x4096, m=1: 8x64x512, split 2, 4 stages
14336x4096, m=24: 24x128x128, split 4, 8 stages, paired, by mail
14336x4096, m=100: 112x128x128, split 4, 4 stages, paired, by mail
14336x4096, m=512: 256x128x64, split 2, 4 stages, paired, by mail
14336x4096, m=4096: 256x128x64, split 1, 4 stages, paired
576x1536, m=1: 16x128x128, split 5, 6 stages
576x1536, m=24: 16x128x128, split 3, 6 stages
576x1536, m=100: 24x64x256, split 1, 5 stages, paired
576x1536, m=512: 48x128x128, split 1, 5 stages, paired
576x1536, m=4096: 192x128x64, split 1, 4 stages, paired""",
    )


def test_choices_of_the_portable_loop_on_an_a100():
    assert_expected_inline(
        choices("mma", *portable("sm_80")),
        """\
4096x4096, m=1: 16x128x256, split 6, 3 stages
4096x4096, m=24: 32x128x128, split 3, 5 stages
4096x4096, m=100: 64x128x128, split 3, 3 stages
4096x4096, m=512: 64x128x128, split 1, 3 stages
4096x4096, m=4096: 64x128x128, split 1, 3 stages
4096x28672, m=1: 16x128x256, split 2, 3 stages
4096x28672, m=24: 32x128x128, split 1, 5 stages
4096x28672, m=100: 64x128x128, split 1, 3 stages
4096x28672, m=512: 64x128x128, split 1, 3 stages
4096x28672, m=4096: 64x128x128, split 1, 3 stages
14336x4096, m=1: 16x128x256, split 6, 3 stages
14336x4096, m=24: 32x128x128, split 3, 5 stages
14336x4096, m=100: 64x128x128, split 3, 3 stages
14336x4096, m=512: 64x128x128, split 2, 3 stages
14336x4096, m=4096: 64x128x128, split 1, 3 stages
576x1536, m=1: 8x32x512, split 1, 5 stages
576x1536, m=24: 64x64x128, split 1, 4 stages
576x1536, m=100: 64x64x128, split 1, 4 stages
576x1536, m=512: 64x128x128, split 1, 3 stages
576x1536, m=4096: 128x128x128, split 1, 2 stages""",
    )


def test_choices_of_the_portable_loop_on_an_rtx_3090():
    assert_expected_inline(
        choices("mma", *portable("sm_86")),
        """\
4096x4096, m=1: 16x128x256, split 2, 3 stages
4096x4096, m=24: 64x64x128, split 1, 4 stages
4096x4096, m=100: 64x128x128, split 1, 3 stages
4096x4096, m=512: 128x128x128, split 1, 2 stages
4096x4096, m=4096: 128x128x128, split 1, 2 stages
4096x28672, m=1: 16x128x256, split 1, 3 stages
4096x28672, m=24: 32x128x128, split 1, 5 stages
4096x28672, m=100: 128x128x128, split 1, 2 stages
4096x28672, m=512: 128x128x128, split 1, 2 stages
4096x28672, m=4096: 128x128x128, split 1, 2 stages
14336x4096, m=1: 16x128x256, split 5, 3 stages
14336x4096, m=24: 32x128x128, split 5, 5 stages
14336x4096, m=100: 128x128x128, split 5, 2 stages
14336x4096, m=512: 128x128x128, split 1, 2 stages
14336x4096, m=4096: 128x128x128, split 1, 2 stages
576x1536, m=1: 8x32x512, split 1, 5 stages
576x1536, m=24: 64x64x128, split 1, 4 stages
576x1536, m=100: 64x64x128, split 1, 4 stages
576x1536, m=512: 128x128x128, split 1, 2 stages
576x1536, m=4096: 128x128x128, split 1, 2 stages""",
    )


def test_choices_of_the_portable_loop_on_an_rtx_4090():
    assert_expected_inline(
        choices("mma", *portable("sm_89")),
        """\
4096x4096, m=1: 8x32x512, split 1, 5 stages
4096x4096, m=24: 32x128x128, split 4, 5 stages
4096x4096, m=100: 64x64x128, split 1, 4 stages
4096x4096, m=512: 128x128x128, split 1, 2 stages
4096x4096, m=4096: 128x128x128, split 1, 2 stages
4096x28672, m=1: 16x128x256, split 1, 3 stages
4096x28672, m=24: 32x128x128, split 1, 5 stages
4096x28672, m=100: 128x128x128, split 1, 2 stages
4096x28672, m=512: 128x128x128, split 1, 2 stages
4096x28672, m=4096: 128x128x128, split 1, 2 stages
14336x4096, m=1: 8x32x512, split 1, 5 stages
14336x4096, m=24: 32x128x128, split 4, 5 stages
14336x4096, m=100: 128x128x128, split 4, 2 stages
14336x4096, m=512: 128x128x128, split 1, 2 stages
14336x4096, m=4096: 128x128x128, split 1, 2 stages
576x1536, m=1: 8x32x512, split 1, 5 stages
576x1536, m=24: 64x64x128, split 1, 4 stages
576x1536, m=100: 64x64x128, split 1, 4 stages
576x1536, m=512: 64x128x128, split 1, 3 stages
576x1536, m=4096: 128x128x128, split 1, 2 stages""",
    )


def test_choices_of_the_portable_loop_on_an_h100():
    assert_expected_inline(
        choices("mma", *portable("sm_90")),
        """\
4096x4096, m=1: 8x32x512, split 1, 5 stages
4096x4096, m=24: 32x128x128, split 8, 5 stages
4096x4096, m=100: 64x64x128, split 1, 4 stages
4096x4096, m=512: 64x128x128, split 1, 3 stages
4096x4096, m=4096: 128x128x128, split 1, 2 stages
4096x28672, m=1: 16x128x256, split 1, 3 stages
4096x28672, m=24: 32x128x128, split 1, 5 stages
4096x28672, m=100: 128x128x128, split 1, 2 stages
4096x28672, m=512: 128x128x128, split 1, 2 stages
4096x28672, m=4096: 128x128x128, split 1, 2 stages
14336x4096, m=1: 8x32x512, split 1, 5 stages
14336x4096, m=24: 32x128x128, split 8, 5 stages
14336x4096, m=100: 128x128x128, split 8, 2 stages
14336x4096, m=512: 128x128x128, split 2, 2 stages
14336x4096, m=4096: 128x128x128, split 1, 2 stages
576x1536, m=1: 8x32x512, split 1, 5 stages
576x1536, m=24: 8x32x512, split 1, 5 stages
576x1536, m=100: 64x64x128, split 1, 4 stages
576x1536, m=512: 64x64x128, split 1, 4 stages
576x1536, m=4096: 128x128x128, split 1, 2 stages""",
    )


def test_choices_of_the_portable_loop_on_an_rtx_5090():
    assert_expected_inline(
        choices("mma", *portable("sm_120")),
        """\
4096x4096, m=1: 8x32x512, split 1, 5 stages
4096x4096, m=24: 32x128x128, split 5, 5 stages
4096x4096, m=100: 64x64x128, split 1, 4 stages
4096x4096, m=512: 128x128x128, split 1, 2 stages
4096x4096, m=4096: 128x128x128, split 1, 2 stages
4096x28672, m=1: 16x128x256, split 2, 3 stages
4096x28672, m=24: 32x128x128, split 1, 5 stages
4096x28672, m=100: 64x128x128, split 1, 3 stages
4096x28672, m=512: 128x128x128, split 1, 2 stages
4096x28672, m=4096: 128x128x128, split 1, 2 stages
14336x4096, m=1: 16x128x256, split 5, 3 stages
14336x4096, m=24: 32x128x128, split 5, 5 stages
14336x4096, m=100: 128x128x128, split 5, 2 stages
14336x4096, m=512: 128x128x128, split 1, 2 stages
14336x4096, m=4096: 128x128x128, split 1, 2 stages
576x1536, m=1: 8x32x512, split 1, 5 stages
576x1536, m=24: 8x32x512, split 1, 5 stages
576x1536, m=100: 64x64x128, split 1, 4 stages
576x1536, m=512: 64x128x128, split 1, 3 stages
576x1536, m=4096: 64x128x128, split 1, 3 stages""",
    )


@pytest.mark.parametrize(
    ("loop", "gpu"),
    [
        ("wgmma", (H100,)),
        ("wgmma", ((16, 8, 5, 4, 3, 2, 2, 0),)),
        ("mma", portable("sm_80")),
        ("mma", portable("sm_86")),
    ],
)
@given(m=st.integers(1, 2**24), n=st.integers(1, 2**18), blocks=st.integers(1, 2**12))
def test_every_shape_has_a_plan_that_gives_each_split_some_inputs(loop, gpu, m, n, blocks):
    tile, split = cuda.describe_plan(loop, m, n, 64 * blocks, *gpu).split(", ")[:2]
    assert (int(split.removeprefix("split ")) - 1) * int(tile.split("x")[2]) < 64 * blocks


def test_choices_for_experts():
    shapes = {"qwen3": ((128, 2048, 768), 8), "mixtral": ((8, 4096, 14336), 2)}
    lines = (
        f"{loop}, {name}, {tokens}: {cuda.describe_experts_plan(loop, tokens * top_k, sizes, *gpu)}"
        for loop, gpu in (("wgmma", [H100]), ("mma", portable("sm_89")))
        for name, (sizes, top_k) in shapes.items()
        for tokens in (1, 64, 4096)
    )
    assert_expected_inline(
        "\n".join(lines),
        """\
wgmma, qwen3, 1: 8x256x128, split 2, 4 stages; 8x256x128, split 2, 7 stages
wgmma, qwen3, 64: 8x256x128, split 1, 4 stages; 8x256x128, split 1, 4 stages
wgmma, qwen3, 4096: 128x256x128, split 1, 3 stages; 128x256x128, split 1, 3 stages
wgmma, mixtral, 1: 8x256x128, split 1, 4 stages; 8x256x128, split 3, 7 stages
wgmma, mixtral, 64: 32x256x128, split 1, 6 stages; 32x256x128, split 1, 6 stages
wgmma, mixtral, 4096: 128x256x128, split 1, 3 stages; 128x256x128, split 1, 3 stages
mma, qwen3, 1: 32x128x128, split 1, 5 stages; 32x128x128, split 1, 5 stages
mma, qwen3, 64: 32x128x128, split 1, 5 stages; 32x128x128, split 1, 5 stages
mma, qwen3, 4096: 64x128x128, split 1, 3 stages; 64x128x128, split 1, 3 stages
mma, mixtral, 1: 8x32x512, split 1, 5 stages; 8x32x512, split 1, 5 stages
mma, mixtral, 64: 32x128x128, split 1, 5 stages; 32x128x128, split 1, 5 stages
mma, mixtral, 4096: 64x128x128, split 1, 3 stages; 64x128x128, split 1, 3 stages""",
    )
