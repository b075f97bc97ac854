import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


def test_the_kernel_compiles_for_real_gpus_within_99_kb():
    result = subprocess.run(
        [sys.executable, "-m", "tests.backends.compile_lora_triton"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert max(map(int, result.stdout.split())) <= 99 * 1024, result.stdout
