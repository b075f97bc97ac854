"""The real vLLM, on a CPU, with `quantization="qops"`."""

import contextlib
import gc
import json
import logging
import os
import runpy
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import qops
from tests.checkpoints.checks import INPUT_IDS, logits
from tests.plugins.engines import SITE, TOLERANCE, distance, environment, expected, needs, server, staged

pytestmark = needs("vllm")
PUBLISHED = Path(__file__).parents[1] / "checkpoints/published"
OPTIONS = {
    "max_model_len": 64,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 64,
    "max_logprobs": -1,
    "kv_cache_memory_bytes": 1 << 24,
    "gpu_memory_utilization": 0.1,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}
INT4 = {("QopsLinearMethod", "int4"): 6, ("QopsLinearMethod", "int4+int4"): 2}  # gate and up lie apart


class Engine:
    def __init__(self, llm, log):
        self.llm, self.log = llm, log

    def call(self, method, **kwargs):
        return self.llm.collective_rpc(method, kwargs=kwargs)

    def kernels(self):
        """On each rank, how many layers have each method and weight type."""
        return [
            Counter((method, "+".join(kinds)) for method, kinds in each.values())
            for each in self.call("layers")
        ]

    def error(self, prompts, reference, **options):
        from vllm import SamplingParams

        sampling = SamplingParams(temperature=0, max_tokens=2, logprobs=-1, detokenize=False, ignore_eos=True)
        outputs = self.llm.generate(
            [{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False, **options
        )
        first = [output.outputs[0].logprobs[0] for output in outputs]
        return distance([[row[token].logprob for token in sorted(row)] for row in first], reference)

    @property
    def tolerance(self):
        return TOLERANCE[str(self.llm.model_config.dtype).removeprefix("torch.")]


@pytest.fixture(scope="module")
def _vllm(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment(tmp_path_factory.mktemp("cache")).items():
            patch.setenv(name, value)
        patch.syspath_prepend(SITE)
        patch.setattr("sys.meta_path", [*sys.meta_path])
        runpy.run_path(SITE / "sitecustomize.py")
        yield
    gc.unfreeze()


@pytest.fixture
def start(_vllm, tmp_path_factory):
    @contextlib.contextmanager
    def started(folder, is_staged=False, **options):
        from vllm import LLM

        gc.freeze()  # vLLM collects several times as it starts, through all of its modules
        log = []
        logging.getLogger("vllm.qops").filters[:] = [lambda record: log.append(record.getMessage())]
        options = {"quantization": "qops", "enforce_eager": True, **OPTIONS, **options}
        llm = LLM(
            str(folder) if is_staged else staged(folder, tmp_path_factory.mktemp("model")),
            skip_tokenizer_init=True,
            enable_prefix_caching=False,
            worker_extension_cls="vllm_on_cpu.Inspection",
            **json.loads(json.dumps(options)),
        )
        try:
            yield Engine(llm, log)
        finally:
            llm.llm_engine.engine_core.shutdown()

    return started


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("gptq_w4_sym_g128", "int4"),
        ("gptq_w4_asym_g32", "int4"),
        ("gptq_v2_w4_asym_g128", "int4"),
        ("gptq_w4_descact_g64", "int4"),
        ("gptq_w4_channelwise", "int4"),
        ("gptq_w8_sym_g128", "int8"),
        ("gptq_autogptq_legacy", "int4"),
        ("awq_gemm_g128", "int4"),
        ("ct_w4a16_sym", "int4"),
        ("ct_w4a16_asym", "int4"),
        ("ct_w4a16_actorder_group", "int4"),
        ("ct_w8a16_sharded", "int8"),
        ("ct_nvfp4a16", "nvfp4"),
        ("ct_mxfp4a16", "mxfp4"),
    ],
)
def test_gives_the_fixtures_logits(start, fixtures, name, kind):
    with start(folder := fixtures / "checkpoints" / name) as engine:
        assert engine.error(*expected(folder)) < engine.tolerance
        gated = 0 if "descact" in name or "actorder" in name else 2
        assert engine.kernels() == [
            +Counter({("QopsLinearMethod", kind): 8 - gated, ("QopsLinearMethod", f"{kind}+{kind}"): gated})
        ]
        assert engine.log == [
            f"qops runs 8 linear layers ({kind}), {gated} with the gate fused. In float: lm_head"
        ]


def test_a_fused_layer_may_mix_precisions(start, fixtures):
    with start(folder := fixtures / "checkpoints/gptq_dynamic") as engine:
        assert engine.error(*expected(folder)) < engine.tolerance
        assert engine.call("layers")[0]["model.layers.0.self_attn.qkv_proj"] == (
            "QopsLinearMethod",
            ["int4", "int8", "float"],
        )
        assert engine.log[0].endswith("In float: a part of model.layers.0.self_attn.qkv_proj, lm_head")


def own_logits(folder, config=None, dtype="auto"):
    """The prompts, and what qops gives through transformers."""
    return INPUT_IDS.tolist(), logits(qops.from_pretrained(folder, config, dtype=dtype))[:, -1]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("qqq_w4a8_g128", "qqq"),
        ("qqq_w4a8_channelwise", "int4"),
        ("ct_w4a8_ignore", "int4"),
        ("ct_fp8_dynamic", "fp8"),
    ],
)
def test_8_bit_activations(start, fixtures, name, kind):
    """Roundings that flip make the target loose: the fixtures' README has 2% for int8 and 5% for FP8."""
    with start(folder := fixtures / "checkpoints" / name) as engine:
        assert engine.error(*expected(folder)) < (0.07 if kind == "fp8" else 0.03)
        kinds = {kind for _, kinds in engine.call("layers")[0].values() for kind in kinds}
        assert kinds == ({kind, "float"} if "ignore" in name else {kind})
        assert ("model.layers.0.self_attn.o_proj" in engine.log[0]) == ("ignore" in name)


@pytest.mark.parametrize("folder", sorted(PUBLISHED.glob("*/config.json")), ids=lambda path: path.parent.name)
def test_other_tools_checkpoints(start, folder):
    with start(folder.parent) as engine:
        assert engine.error(*own_logits(folder.parent)) < engine.tolerance
        assert engine.log[0].startswith("qops runs 4 linear layers")


@pytest.mark.parametrize(
    ("scheme", "config"), [("", qops.marlin_int4()), ("int8", qops.marlin_int8())], ids=["int4", "int8"]
)
def test_a_float_checkpoint_is_quantized_as_it_loads(start, fixtures, monkeypatch, scheme, config):
    monkeypatch.setenv("QOPS_SCHEME", scheme)
    with start(folder := fixtures / "adapters/base") as engine:
        assert engine.error(*own_logits(folder, config)) < engine.tolerance
        assert engine.log[0].startswith(
            f"qops runs 8 linear layers ({scheme or 'int4'}, quantized on loading)"
        )


def test_dummy_weights_are_quantized(start, fixtures):
    with start(fixtures / "checkpoints/gptq_w4_sym_g128", load_format="dummy") as engine:
        assert engine.kernels() == [INT4]


EXPERTS = {
    "ct_w4a16_qwen3_moe": "int4",
    "gptq_mixtral_descact_g64": "int4",
    "modelopt_nvfp4_qwen3_moe": "nvfp4",
    "fp8_block_qwen3_moe": "fp8",
    "mxfp4_gpt_oss": "mxfp4",
}


@pytest.mark.parametrize(("name", "kind"), EXPERTS.items())
def test_experts_give_the_fixtures_logits(start, fixtures, name, kind):
    with start(folder := fixtures / "experts" / name) as engine:
        assert engine.error(*expected(folder)) < engine.tolerance
        blocks = engine.llm.model_config.hf_config.num_hidden_layers
        assert engine.kernels()[0]["QopsExpertsMethod", f"{kind}+{kind}"] == blocks
        assert f"{blocks} blocks of experts" in engine.log[0]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("checkpoints/gptq_w4_descact_g64", {"tensor_parallel_size": 2}),
        ("checkpoints/gptq_w4_sym_g128", {"pipeline_parallel_size": 2}),
        ("experts/ct_w4a16_qwen3_moe", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
    ],
    ids=["tensor", "pipeline", "expert"],
)
def test_two_ranks(start, fixtures, name, options):
    with start(folder := fixtures / name, **options) as engine:
        assert engine.error(*expected(folder)) < engine.tolerance
        kernels = engine.kernels()
        assert len(kernels) == 2 and kernels[0] == kernels[1]
        quantized = {method for method, kinds in kernels[0] if "4" in kinds}
        assert quantized == {"QopsLinearMethod", *["QopsExpertsMethod"] * name.startswith("experts")}


@pytest.mark.parametrize(
    "name", ["checkpoints/gptq_w4_asym_g32", "checkpoints/gptq_dynamic", "experts/ct_w4a16_qwen3_moe"]
)
def test_a_reload_fills_the_old_addresses(start, fixtures, name):
    with start(folder := fixtures / name) as engine:
        before = engine.call("addresses"), engine.kernels()
        engine.call("forget")
        engine.call("reload_weights")
        assert engine.error(*expected(folder)) < engine.tolerance
        assert (engine.call("addresses"), engine.kernels()) == before
        assert before[1][0]["QopsLinearMethod", "int4"] >= 4


def test_a_reload_cannot_change_the_format(start, fixtures, tmp_path):
    other = staged(fixtures / "adapters/base", tmp_path)
    with (
        start(fixtures / "checkpoints/gptq_w4_sym_g128") as engine,
        pytest.raises(ValueError, match=r"a reload must keep each layer's format, but model\.layers"),
    ):
        engine.call("reload_weights", weights_path=other)


@pytest.mark.parametrize("name", ["r8_qv", "r16_all_linear"])
def test_an_adapter(start, fixtures, name):
    from vllm.lora.request import LoRARequest

    with start(folder := fixtures / "checkpoints/gptq_w4_sym_g128", enable_lora=True) as engine:
        request = LoRARequest(name, 1, str(adapter := fixtures / "adapters" / name))
        assert (
            engine.error(*expected(adapter, "logits_quantized_base"), lora_request=request) < engine.tolerance
        )
        assert engine.error(*expected(folder)) < engine.tolerance
        assert engine.kernels() == [{("QopsLinearMethod", "int4"): 8}]


def test_compiled_graphs_are_not_shared_between_formats(start, fixtures, tmp_path):
    """The path and the model's config are the same, so vLLM's own key is too. The third start uses the cache."""
    for name in "gptq_w4_sym_g128", "qqq_w4a8_g128", "gptq_w4_sym_g128":
        shutil.rmtree(tmp_path / "model", ignore_errors=True)
        Path(staged(folder := fixtures / "checkpoints" / name, tmp_path)).rename(tmp_path / "model")
        with start(tmp_path / "model", is_staged=True, enforce_eager=False) as engine:
            assert engine.error(*expected(folder)) < (0.03 if "qqq" in name else engine.tolerance)
            assert engine.kernels() == [{("QopsLinearMethod", "qqq"): 8} if "qqq" in name else INT4]


def test_without_the_flag_qops_is_not_imported(fixtures, tmp_path):
    code = f"""
import sys
from vllm import EngineArgs
config = EngineArgs({staged(fixtures / "checkpoints/gptq_w4_sym_g128", tmp_path)!r}, skip_tokenizer_init=True).create_engine_config()
assert type(config.quant_config).__name__ == "AutoGPTQConfig" and config.model_config.hf_config.quantization_config["bits"] == 4
assert "qops_entry" in sys.modules and "qops" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], env=os.environ | environment(tmp_path), check=True)


def test_a_checkpoint_that_qops_cannot_read_stops_the_start(start, fixtures, tmp_path):
    folder = Path(staged(fixtures / "checkpoints/awq_gemm_g128", tmp_path))
    config = (folder / "config.json").read_text()
    (folder / "config.json").write_text(config.replace('"gemm"', '"gemv"'))
    with (
        pytest.raises(ValueError, match=r"config.json: AWQ's 'gemv' \(GEMV\) layout is not supported"),
        start(folder),
    ):
        pass


@pytest.mark.brief
def test_vllm_serve_answers_a_completion(fixtures, tmp_path):
    folder = fixtures / "checkpoints/gptq_w4_asym_g32"
    flags = [f"--{name.replace('_', '-')}={json.dumps(value)}" for name, value in OPTIONS.items()]
    command = [
        "vllm.entrypoints.cli.main",
        "serve",
        model := staged(folder, tmp_path),
        "--quantization",
        "qops",
    ]
    with server([*command, *flags, "--skip-tokenizer-init", "--enforce-eager"], tmp_path) as (post, log):
        prompts, reference = expected(folder)
        answer = post(
            "/v1/completions", model=model, prompt=prompts, max_tokens=2, temperature=0, return_token_ids=True
        )
    assert [choice["token_ids"][0] for choice in answer["choices"]] == reference.argmax(-1).tolist()
    assert log.read_text().count("qops runs 8 linear layers (int4), 2 with the gate fused") == 1
