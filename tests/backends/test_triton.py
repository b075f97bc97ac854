import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

# Between them these take every branch of the kernels, and each batch tile at its largest.
CASES = [
    "80,int4_g128,bfloat16,1",
    "80,nvfp4,float16,1024",
    "80,mxfp4,bfloat16,64",
    "80,fp8_f32_g128,float16,1",
    "90,int8_offsets,float32,1024",
    "90,int8_g32,bfloat16,1024",
    "80,qqq_g32,float16,1",
    "90,qqq_g128,bfloat16,1024",
    "90,qqq_channel,float32,64",
    "80,w8a8_int8,float16,1",
    "80,w8a8_fp8_g128,bfloat16,1",
    "80,tokens,bfloat16,1",
    "80,int4_act_order,bfloat16,0",
    "90,nvfp4,float16,0",
    "80,experts:int4_act_order,bfloat16,1",
    "90,experts:int8_offsets,float32,1024",
    "80,experts:sum,float16,1",
]


def test_the_kernels_compile_for_real_gpus_within_99_kb():
    result = subprocess.run(
        [sys.executable, "-m", "tests.backends.compile_triton", *CASES],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    shared_bytes = dict(zip(CASES, map(int, result.stdout.split()), strict=True))
    assert max(shared_bytes.values()) <= 99 * 1024, shared_bytes
