"""How the tests start a real engine on a CPU. docs/contributing/testing.md says how to install them."""

import contextlib
import importlib.util
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoints.checks import relative_error

SITE = Path(__file__).with_name("site")
# What a 16-bit forward pass costs the fixtures' own tools is 1e-3 in float16, and up to 9e-3 in bfloat16.
TOLERANCE = {"float16": 3e-3, "bfloat16": 2e-2}


def needs(engine):
    absent = importlib.util.find_spec(engine) is None and "QOPS_TEST_ENGINES" not in os.environ
    return pytest.mark.skipif(absent, reason=f"needs {engine}: see tests/plugins/run")


def environment(scratch):
    """Nothing listens beyond this machine, or reports to anyone."""
    return {
        "PYTHONPATH": str(SITE),
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_INTERPRET": "1",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "DO_NOT_TRACK": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CACHE_ROOT": str(scratch / "vllm"),
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_CACHE_DIR": str(scratch / "sglang"),
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}/store",
    }


def staged(folder, scratch):
    """The engines load every safetensors file in a folder, so the expected values must stay behind."""
    ignore = shutil.ignore_patterns("expected*", "logits*")
    return str(shutil.copytree(folder, scratch / folder.name, ignore=ignore, copy_function=shutil.copyfile))


def expected(folder, name="logits"):
    """The prompts, and the logits after each."""
    tensors = load_file(folder / "expected.safetensors")
    return tensors["input_ids"].tolist(), tensors[name][:, -1]


def distance(logprobs, logits):
    """The two differ by a constant in each row."""
    return relative_error(*(t - t.mean(-1, keepdim=True) for t in (torch.as_tensor(logprobs), logits)))


@contextlib.contextmanager
def server(arguments, scratch, **variables):
    """Runs a module that takes --host and --port. Gives a function that posts to it, and the path of its log."""
    import requests

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", *arguments, "--host", "127.0.0.1", "--port", str(port)]
    log, session = scratch / "server.log", requests.Session()
    session.trust_env = False  # or a proxy would be asked

    def post(path, headers=None, **body):
        response = session.post(f"http://127.0.0.1:{port}{path}", json=body, headers=headers, timeout=600)
        assert response.ok, response.text + log.read_text()
        return response.json()

    def is_up():
        with contextlib.suppress(requests.ConnectionError):
            return session.get(f"http://127.0.0.1:{port}/v1/models", timeout=600).ok

    env = os.environ | environment(scratch) | variables
    with log.open("w") as file:
        process = subprocess.Popen(command, env=env, stdout=file, stderr=file, start_new_session=True)
    try:
        deadline = time.monotonic() + 900
        while not is_up():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        yield post, log
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its workers too
        process.wait()
