"""Experts as other tools store them, against float models that were given the same weights without qops."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import qops
from qops.formats.qqq import write_qqq
from qops.tensor import to_plain
from tests.checkpoints.checks import (
    assert_identical,
    assert_round_trip,
    logits,
    quantized_weights,
    relative_error,
)
from tests.checkpoints.test_bad_input import GPTQ, KINDS, assert_refused
from tests.support import writer
from tests.support.models import DECODER
from tests.support.moe import experts_of, mixture
from tests.support.work import Allocations, count_steps
from tests.support.writer import Edit, ct_config, ct_group

FIXTURES = [
    "ct_w4a16_qwen3_moe",
    "fp8_block_qwen3_moe",
    "gptq_mixtral_descact_g64",
    "modelopt_nvfp4_qwen3_moe",
    "mxfp4_gpt_oss",
]
LAYER = "model.layers.1.mlp.experts"
LEAVES = ("gate_proj", "up_proj", "down_proj")
pytestmark = pytest.mark.filterwarnings("ignore:this checkpoint asks for", "ignore:qops opens this")


@pytest.mark.parametrize("name", FIXTURES)
def test_what_the_tools_wrote(fixtures, name, device, tmp_path):
    folder = fixtures / "experts" / name
    expected = load_file(folder / "expected.safetensors")
    model, info = qops.from_pretrained(folder, device_map=device, output_loading_info=True)
    assert not any(info.values())
    stacks = [w for module in experts_of(model) for w in (module.gate_up_proj, module.down_proj)]
    assert stacks and all(isinstance(w, qops.MarlinQTensor) and w.device.type == device for w in stacks)

    for key in [key for key in expected if key.endswith(".weight")]:
        path, expert, leaf, _ = key.rsplit(".", 3)
        module, w = model.get_submodule(path), expected[key]
        got = (module.down_proj if leaf == "down_proj" else module.gate_up_proj)[int(expert)].dequantize()
        assert_identical(got[-len(w) :].cpu(), torch.cat([w[0::2], w[1::2]]) if leaf == "gate_up_proj" else w)

    # The tools' own 16-bit passes are off by 1e-3 and 9e-3. Two experts that change places give 0.2 or more.
    tolerance = {torch.float16: 3e-3, torch.bfloat16: 2e-2}[model.dtype]
    x, ids, weights = (
        expected[f"experts.{each}"].to(device) for each in ("input", "topk_ids", "topk_weights")
    )
    with torch.no_grad():
        y = experts_of(model)[-1](x.to(model.dtype), ids, weights)
    assert relative_error(y.float().cpu(), expected["experts.output"]) < tolerance
    assert relative_error(logits(model, expected["input_ids"]), expected["logits"]) < tolerance
    assert_identical(logits(assert_round_trip(model, tmp_path)), logits(model))

    # The expected logits are a float32 pass over the rounded weights, so this holds all of them to account.
    dense = model.dequantize().to("cpu", torch.float32)
    assert relative_error(logits(dense, expected["input_ids"]), expected["logits"]) < 1e-5


def write(folder, model, settings, layer, leaves=LEAVES, key="{layer}.{expert}.{leaf}"):
    """Saves `model` with `layer(name, n, k)` for each matrix of its experts, and gives it those weights.

    `leaves` has two names if gate and up are one matrix. A result of None leaves the matrix in float.
    """
    model.save_pretrained(folder, save_original_format=False)
    with Edit(folder) as files:
        files.config["quantization_config"] = settings
        for path, module in model.named_modules():
            if not path.endswith(".experts"):
                continue
            kind = type(module).__name__
            stacks = [w.data.mT if kind.startswith(("GptOss", "Llama4")) else w.data for w in (module.gate_up_proj, module.down_proj)]  # fmt: skip
            del files.tensors[f"{path}.gate_up_proj"], files.tensors[f"{path}.down_proj"]
            for expert, (gate_up, down) in enumerate(zip(*stacks, strict=True)):
                halves = (gate_up[0::2], gate_up[1::2]) if kind.startswith("GptOss") else gate_up.chunk(2)
                for leaf, w in zip(leaves, (*(halves if len(leaves) == 3 else [gate_up]), down), strict=True):
                    name = key.format(layer=path, expert=expert, leaf=leaf)
                    tensors, values = layer(name, *w.shape) or ({"weight": w.clone()}, w)
                    w.copy_(values)
                    files.tensors |= {f"{name}.{part}": t for part, t in tensors.items()}
    return model


def assert_loads_as(folder, reference, **options):
    model, info = qops.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(info.values())
    assert relative_error(logits(model), logits(reference)) < 1e-4
    stacks = quantized_weights(model)
    assert_identical(model.dequantize().state_dict(), reference.state_dict())
    return stacks


def gptq(name, n, k):
    return writer.gptq(n, k)


def vision_language():
    text = DECODER | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen3VLMoeConfig(
        text_config=text, vision_config=vision | {"deepstack_visual_indexes": []}
    )
    return transformers.Qwen3VLMoeForConditionalGeneration(config).eval()


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *(("qwen3_moe", kind) for kind in ("awq", "int")),
        *((family, "gptq") for family in ("deepseek_v3", "llama4_text", "gpt_oss")),
        *((family, "ct") for family in ("glm4_moe", "qwen3_next", "qwen3_vl_moe")),
    ],
)
def test_one_matrix_at_a_time(family, kind, tmp_path):
    """Gate and up share their input, and so a tool gives them one order."""
    settings, layer = KINDS[kind]
    settings = settings | {"modules_to_not_convert": ["gate"]} if kind == "awq" else settings

    def seeded(name, n, k):
        torch.manual_seed(sum(map(ord, name.replace("gate_proj", "up_proj"))))
        tensors, w = layer(n, k)
        scale = next(each for each in tensors if "scale" in each)
        return (tensors | {scale: tensors[scale] * 2}, w * 2) if "gate_proj" in name else (tensors, w)

    sizes = {"hidden_size": 128, "moe_intermediate_size": 96}
    model = vision_language() if family == "qwen3_vl_moe" else mixture(family, **sizes)
    stacks = assert_loads_as(tmp_path, write(tmp_path, model, settings, seeded))
    assert len(stacks) == 2 * len(experts_of(model))


def test_mixtrals_own_names_in_shards_that_split_a_layer(tmp_path):
    reference = write(tmp_path, mixture("mixtral"), GPTQ, gptq, ("w1", "w3", "w2"))
    tensors = load_file(tmp_path / "model.safetensors")
    tensors = {key.replace(".mlp.", ".block_sparse_moe."): t.clone() for key, t in tensors.items()}
    tensors |= {key.replace("qweight", "bias"): torch.zeros(t.shape[1]) for key, t in tensors.items() if "qweight" in key}  # fmt: skip
    (tmp_path / "model.safetensors").unlink()
    shards = {key: f"model-0000{i % 3 + 1}-of-00003.safetensors" for i, key in enumerate(sorted(tensors))}
    for shard in set(shards.values()):
        save_file({key: tensors[key] for key in shards if shards[key] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    assert len(assert_loads_as(tmp_path, reference)) == 4


@pytest.mark.parametrize("key", ["{layer}.{leaf}s.{expert}", "{layer}.{expert}.{leaf}"])
def test_gpt_oss_with_gate_and_up_as_one_matrix(key, tmp_path):
    reference = write(tmp_path, mixture("gpt_oss"), GPTQ, gptq, ("gate_up_proj", "down_proj"), key)
    with Edit(tmp_path) as files:
        for name in [name for name in files.tensors if name.endswith("proj_bias")]:
            path, leaf = name.removesuffix("_bias").rsplit(".", 1)
            for expert, bias in enumerate(files.tensors.pop(name)):
                files.tensors[f"{key.format(layer=path, expert=expert, leaf=leaf)}.bias"] = bias.clone()
    assert len(assert_loads_as(tmp_path, reference)) == 4


def stack_up(folder, key, change=lambda name, t: t):
    """Stacks what `write` wrote, under `key(layer, leaf, name)`. Gate and up join as llm-compressor joins them."""
    with Edit(folder) as files:
        lists = {}
        for each in sorted(each for each in files.tensors if each.count(".") > 5 and ".experts." in each):
            path, _, leaf, name = each.rsplit(".", 3)
            lists.setdefault((path, leaf, name), []).append(files.tensors.pop(each))
        for (path, leaf, name), own in lists.items():
            t = torch.stack(own)
            if leaf == "gate_proj":
                leaf, t = "gate_up_proj", torch.cat([t, torch.stack(lists[path, "up_proj", name])], dim=1)
            if leaf != "up_proj":
                files.tensors[key(path, leaf, name)] = change(name, t)


def nvfp4(n, k, second="weight_global_scale", codes="weight_packed"):
    values, scales = torch.randint(16, (n, k)), (torch.rand(n, k // 16) + 0.5).to(torch.float8_e4m3fn)
    scale = 2.0 ** -torch.randint(3, 8, (1,))
    w = writer.E2M1[values] * scales.float().repeat_interleave(16, dim=1) * scale
    tensors = {codes: writer.pack_rows(values, 4, 8).view(torch.uint8), "weight_scale": scales}
    return tensors | {second: 1 / scale if "global" in second else scale}, w


@pytest.mark.filterwarnings("ignore:joining quantized weights")
@pytest.mark.parametrize(("family", "kind"), [("qwen3_moe", "ct"), ("gpt_oss", "nvfp4"), ("gpt_oss", "ints")])
def test_stacked_by_llm_compressor(family, kind, tmp_path):
    settings, layer = {
        "ct": KINDS["ct"],
        "ints": (ct_config(ct_group(["re:.*experts.\\d+.*"], group_size=64)), writer.ct_int),
        "nvfp4": (ct_config(ct_group(type="float", group_size=16), format="nvfp4-pack-quantized"), nvfp4),
    }[kind]
    reference = write(tmp_path, mixture(family, hidden_size=128), settings, lambda _, n, k: layer(n, k))
    stack_up(tmp_path, lambda *parts: ".".join(parts))
    assert len(assert_loads_as(tmp_path, reference)) == 4


@pytest.mark.parametrize(("family", "transposed"), [("qwen3_vl_moe", True), ("qwen3_vl_moe", False), ("llama4_text", True)])  # fmt: skip
def test_stacked_beside_the_parameter(family, transposed, tmp_path):
    def layer(name, n, k):
        if family == "llama4_text":
            return nvfp4(n, k, "weight_scale_2", "weight")
        tensors, w = writer.ct_fp8(n, k, (32, 32))
        return {"weight": tensors["weight"], "scale_inv": tensors["weight_scale"]}, w

    model, settings = mixture("llama4_text"), {"quant_algo": "NVFP4"}
    if family == "qwen3_vl_moe":
        model, settings = vision_language(), {"quant_method": "fp8", "weight_block_size": [32, 32]}
    write(tmp_path, model, settings, layer, ("gate_up_proj", "down_proj"))
    stack_up(
        tmp_path,
        lambda path, leaf, name: f"{path}.{leaf}_{name}".removesuffix("_weight"),
        lambda name, t: t.mT if transposed and t.ndim == 3 else t,
    )
    assert len(assert_loads_as(tmp_path, model)) == 2 * len(experts_of(model))


def test_fp8_codes_that_llm_compressor_stacked_as_floats(tmp_path):
    """They lie as the model's own weights do, interleaved and transposed, and their scales do not."""
    settings, layer = KINDS["fp8"]
    reference = write(tmp_path, mixture("gpt_oss"), settings, lambda _, n, k: layer(n, k))
    stack_up(tmp_path, lambda path, leaf, name: f"{path}.{leaf}_{name}".replace("_weight", ""))
    with Edit(tmp_path) as files:
        for key in [key for key, t in files.tensors.items() if t.dtype == torch.float8_e4m3fn]:
            w = files.tensors[key].bfloat16()
            files.tensors[key] = (torch.stack(w.chunk(2, 1), 2).flatten(1, 2) if "gate_up" in key else w).mT
    assert len(assert_loads_as(tmp_path, reference)) == 4
    with Edit(tmp_path) as files:
        files.tensors[f"{LAYER}.down_proj"][2] *= 1.1
    assert_refused(tmp_path, rf"{LAYER}\.down_proj, expert 2: weight has dtype torch.bfloat16")


def test_gate_and_up_keep_their_own_global_scales(tmp_path):
    def layer(name, n, k):
        return nvfp4(n, k, "weight_scale_2", "weight")

    reference = write(tmp_path, mixture(), {"quant_algo": "NVFP4"}, layer)
    assert len(assert_loads_as(tmp_path, reference)) == 4
    with pytest.warns(UserWarning, match="global scales differ.*gate_proj"):
        assert_round_trip(qops.from_pretrained(tmp_path), tmp_path)


@pytest.mark.parametrize(
    ("rule", "overrides", "warning", "stacks"),
    [
        (r".*\.1\.mlp\.experts\.2\.up_proj", {"bits": 8}, r"experts\.2\.up_proj is int8, so that stack is widened", 4),
        (r".*\.1\.mlp\.experts\.2\..*", {"group_size": 32, "sym": False}, None, 4),
        (r".*\.1\.mlp\.experts\.2\..*", {"desc_act": True}, "grouped differently", 4),
        (r".*down_proj", {"bits": 8}, None, 4),
        (r".*\.1\.mlp\.experts\.2\.up_proj", None, r"experts\.2\.up_proj is in float, and 11 of that layer's 12", 2),
        (r".*\.1\.mlp\.experts.*", None, None, 2),
    ],
)  # fmt: skip
def test_experts_that_differ_within_a_layer(rule, overrides, warning, stacks, tmp_path, recwarn):
    def layer(name, n, k):
        if not re.match(rule, name):
            return writer.gptq(n, k)
        return overrides and writer.gptq(n, k, **overrides)

    settings = GPTQ | {"dynamic": {f"{'+' if overrides else '-'}:{rule}": overrides or {}}}
    reference = write(tmp_path, mixture("mixtral", hidden_size=128), settings, layer)
    assert len(assert_loads_as(tmp_path, reference)) == stacks
    said = [str(w.message) for w in recwarn if w.category is UserWarning]
    assert all(re.search(warning, each) for each in said) and said if warning else not said
    assert_round_trip(qops.from_pretrained(tmp_path), tmp_path)


def test_experts_for_8_bit_activations_run_weight_only(tmp_path):
    def layer(name, n, k):
        w = qops.MarlinQTensor.from_float(torch.randn(n, k) / 8, qops.qqq_w4a8(32))
        return write_qqq(to_plain(w)), w.dequantize()

    reference = write(
        tmp_path, mixture(moe_intermediate_size=64), {"quant_method": "qqq", "group_size": 32}, layer
    )
    with pytest.warns(UserWarning, match="int8 activations in experts .* weight-only"):
        assert len(assert_loads_as(tmp_path, reference)) == 4


def test_a_quantized_router(tmp_path):
    reference, name = write(tmp_path, mixture("deepseek_v3"), GPTQ, gptq), "model.layers.1.mlp.gate"
    with Edit(tmp_path) as files:
        tensors, reference.get_submodule(name).weight.data = writer.gptq(
            *files.tensors.pop(f"{name}.weight").shape
        )
        files.tensors |= {f"{name}.{part}": t for part, t in tensors.items()}
    with pytest.warns(UserWarning, match=f"routers such as {name} are quantized"):
        assert_loads_as(tmp_path, reference)


def test_a_layer_that_predicts_more_tokens(tmp_path):
    reference = write(tmp_path, mixture("glm4_moe"), GPTQ, gptq)
    with Edit(tmp_path) as files:
        files.tensors |= {k.replace("layers.1.", "layers.2."): t.clone() for k, t in files.tensors.items() if "layers.1." in k}  # fmt: skip
    with pytest.warns(UserWarning, match=r"qops ignores: .*layers\.2\."):
        assert relative_error(logits(qops.from_pretrained(tmp_path)), logits(reference)) < 1e-4


def without(start):
    return lambda tensors: [tensors.pop(key) for key in list(tensors) if key.startswith(f"{LAYER}.{start}")]


def adding(key, like):
    return lambda tensors: tensors.update(
        {f"{LAYER}.{key}": like(tensors[f"{LAYER}.0.up_proj.scales"].clone())}
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without("2."), rf"missing {LAYER}\.2\.\w+_proj: the model's config makes 4 experts"),
        (without("3.up_proj"), rf"missing {LAYER}\.3\.up_proj"),
        (without("1.down_proj.scales"), rf"missing {LAYER}\.1\.down_proj\.scales"),
        (without(""), rf"missing {LAYER}\.down_proj"),
        (adding("4.up_proj.scales", lambda t: t), rf"{LAYER}\.4\.up_proj\.scales is one too many"),
        (adding("0.w3.scales", lambda t: t), rf"{LAYER}\.0\.w3\.scales is a second copy"),
        (adding("down_proj", lambda t: t), rf"{LAYER}\.down_proj is a second copy"),
        (adding("2.up_proj.scales", lambda t: t[:, :8]), rf"{LAYER}\.2\.up_proj: scales has shape"),
        (adding("2.up_proj.scales", lambda t: t / 0), rf"{LAYER}\.2\.up_proj: .* not finite"),
        (adding("2.up_proj.bias", lambda t: t[0]), rf"{LAYER}\.2\.up_proj\.bias is not zero"),
        (adding("2.up_proj.pre_quant_scale", lambda t: t), rf"{LAYER}\.2\.up_proj\.pre_quant_scale changes"),
    ],
)
def test_damage_is_named(damage, message, tmp_path):
    write(tmp_path, mixture(), GPTQ, gptq)
    with Edit(tmp_path) as files:
        damage(files.tensors)
    assert_refused(tmp_path, message)


def test_a_missing_float_expert(tmp_path):
    mixture("mixtral").save_pretrained(tmp_path)
    with Edit(tmp_path) as files:
        del files.tensors["model.layers.0.block_sparse_moe.experts.1.w2.weight"]
    assert_refused(
        tmp_path, r"missing model\.layers\.0\.block_sparse_moe\.experts\.1\.w2", qops.marlin_int4()
    )


def test_offloaded_layers(fixtures, tmp_path):
    folder, places = fixtures / "experts/mxfp4_gpt_oss", {"model.layers.1": "disk", "lm_head": "cpu"}
    places |= {f"model.{name}": "cpu" for name in ("embed_tokens", "layers.0", "norm", "rotary_emb")}
    model = qops.from_pretrained(folder, device_map=places, offload_folder=tmp_path / "disk")
    assert experts_of(model)[1].down_proj.is_meta
    assert_identical(logits(model), logits(qops.from_pretrained(folder)))
    model.save_pretrained(tmp_path / "saved")
    assert_identical(*(load_file(each / "model.safetensors") for each in (tmp_path / "saved", folder)))


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "qwen3_vl_moe"])
def test_quantized_while_loading(family, tmp_path):
    reference = vision_language() if family == "qwen3_vl_moe" else mixture(family)
    reference.save_pretrained(tmp_path)
    if family == "qwen3_vl_moe":
        with Edit(tmp_path) as files:  # as the released files have them
            files.tensors |= {
                k: reference.get_parameter(k).data.mT for k in files.tensors if ".experts." in k
            }
    qops.quantize_(reference, config := qops.marlin_int4(32, search=False))
    model = qops.from_pretrained(tmp_path, config)
    assert_identical(quantized_weights(model), quantized_weights(reference))
    assert_identical(logits(model), logits(reference))


def test_many_experts_take_linear_work_and_are_never_float(tmp_path):
    sizes = {"num_hidden_layers": 1, "moe_intermediate_size": 128, "hidden_size": 128}
    for count in 2, 6, 18:
        write(tmp_path / str(count), mixture(num_experts=count, **sizes), GPTQ, gptq)
    with Allocations(limit=18 * 128 * 128 * 2):  # the down projections in 16 bits would be this large
        qops.from_pretrained(tmp_path / "18")
    few, more, most = (count_steps(lambda n=n: qops.from_pretrained(tmp_path / n)) for n in ("2", "6", "18"))
    assert (most - more) / 12 < 1.02 * (more - few) / 4
