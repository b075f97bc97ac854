"""The real SGLang's server, on a CPU, with `--quantization qops`."""

import contextlib
import os
import subprocess
import sys

import pytest

from tests.plugins.engines import TOLERANCE, distance, environment, expected, needs, server, staged

pytestmark = needs("sglang")
FLAGS = """
    --quantization qops --device cpu --attention-backend torch_native --sampling-backend pytorch --grammar-backend none
    --skip-tokenizer-init --skip-server-warmup --max-total-tokens 256 --max-running-requests 2 --context-length 64
    --disable-overlap-schedule --disable-radix-cache --admin-api-key test
"""


@contextlib.contextmanager
def started(folder, scratch):
    command = ["sglang.launch_server", "--model-path", staged(folder, scratch), *FLAGS.split()]
    with server(command, scratch, TORCHDYNAMO_DISABLE="1") as found:
        yield found


def error(post, prompts, reference):
    sampling = {"temperature": 0, "max_new_tokens": 2, "ignore_eos": True}
    tokens = list(range(reference.shape[-1]))
    answers = post(
        "/generate",
        input_ids=prompts,
        sampling_params=sampling,
        return_logprob=True,
        token_ids_logprob=tokens,
    )
    first = [answer["meta_info"]["output_token_ids_logprobs"][0] for answer in answers]
    return distance([[logprob for logprob, *_ in row] for row in first], reference)


@pytest.mark.parametrize(
    ("name", "dtype", "line"),
    [
        pytest.param(
            "checkpoints/gptq_dynamic",
            "float16",
            "8 linear layers (int4, int8), 2 with the gate fused. In float: a part of",
            marks=pytest.mark.brief,
        ),
        ("experts/ct_w4a16_qwen3_moe", "bfloat16", "4 linear layers and 2 blocks of experts (int4)"),
    ],
    ids=["mixed", "experts"],
)
def test_gives_the_fixtures_logits_before_and_after_a_reload(fixtures, tmp_path, name, dtype, line):
    folder = fixtures / name
    with started(folder, tmp_path) as (post, log):
        assert error(post, *expected(folder)) < TOLERANCE[dtype]
        admin = {"Authorization": "Bearer test"}
        assert post("/update_weights_from_disk", admin, model_path=str(tmp_path / folder.name))["success"]
        assert error(post, *expected(folder)) < TOLERANCE[dtype]
    assert log.read_text().count(f"qops runs {line}") == 1


def test_without_the_flag_qops_is_not_imported(fixtures, tmp_path):
    code = f"""
import sys
from sglang.srt.plugins import load_plugins
load_plugins()
from sglang.srt.configs.model_config import ModelConfig
config = ModelConfig({str(fixtures / "adapters/base")!r})
assert config.quantization is None and "qops_entry" in sys.modules and "qops" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], env=os.environ | environment(tmp_path), check=True)
