"""`python -m toolchain FOLDER`, for CMake: prints nvcc and its architecture flags as one list.

If this machine cannot build the library, it prints why and exits with 3. FOLDER receives PyPI's toolkit.
"""

import os
import sys
from pathlib import Path

from . import Unavailable, gpus, nvcc

try:
    compiler = nvcc.of_system() or nvcc.of_pypi(Path(sys.argv[1]))
    targets = gpus.wanted(os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    print(compiler, *gpus.gencodes(targets, nvcc.architectures(compiler)), sep=";")
except Unavailable as reason:
    print(reason)
    sys.exit(3)
except ValueError as error:
    sys.exit(f"qops: {error}")
