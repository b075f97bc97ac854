"""Has other tools write the folders here: `python record.py NAME...`, with those tools installed.

Each is the same random one-layer Llama. `logits.safetensors` holds what it computes in float32, with the
weights that the tool itself decodes and with activations left alone. qops plays no part.

Recorded on a CPU with AutoRound 0.16.1, ModelOpt 0.49.0, GPTQModel 7.7.0, Quark 0.13,
compressed-tensors 0.21.0 and transformers 5.27.1. GPTQModel needs `os.cpu_count()` to be 3 or more.
"""

import copy
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

INPUT_IDS = torch.arange(3, 23).view(2, 10)
KEPT = ("config.json", "hf_quant_config.json", "model.safetensors")


def float_model(dtype=torch.float16):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, initializer_range=0.1, **sizes)
    config.architectures = ["LlamaForCausalLM"]
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def saved_float_model(folder):
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({str(i): i for i in range(32)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")
    tokenizer.save_pretrained(folder / "float")
    float_model().save_pretrained(folder / "float")
    return str(folder / "float")


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


# Each of these writes into a folder, and returns the decoded [N, K] weights by layer.


def auto_round(folder, format="auto_round", **options):
    from auto_round import AutoRound

    tool = partial(AutoRound, saved_float_model(folder), iters=0, disable_opt_rtn=True, group_size=32)
    model, _ = tool(**copy.deepcopy(options)).quantize()
    weights = {name: m.weight.detach() for name, m in projections(model).items()}
    tool(**options).quantize_and_save(str(folder / "saved"), format=format)
    (found,) = (folder / "saved").rglob("config.json")
    shutil.copytree(found.parent, folder, dirs_exist_ok=True)
    return weights


def modelopt(folder, presets, cache=False):
    """`presets` names one of the tool's configs for each pattern of layers."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization import qtensor

    rules = [{"quantizer_name": "*", "enable": False}]
    for pattern, preset in presets.items():
        for rule in copy.deepcopy(getattr(mtq, preset)["quant_cfg"]):
            if rule["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
                if -2 in (rule.get("cfg") or {}).get("block_sizes", {}):
                    rule["cfg"]["block_sizes"] = {-1: 32, -2: 32}
                rules.append(rule | {"quantizer_name": f"*{pattern}{rule['quantizer_name']}"})
    rules += mtq.FP8_KV_CFG["quant_cfg"] * cache
    model = float_model(torch.bfloat16)
    shapes = {name: m.weight.shape for name, m in projections(model).items()}
    mtq.quantize(model, {"quant_cfg": rules, "algorithm": "max"}, lambda m: m(INPUT_IDS))
    for module in model.modules():  # the export runs the model, and FP4's simulation needs a GPU
        if isinstance(module, mtq.nn.TensorQuantizer):
            module.disable_quant()
    export_hf_checkpoint(model, export_dir=folder)

    tensors, weights = load_file(folder / "model.safetensors"), {}
    for name, shape in shapes.items():
        w, scale = tensors[f"{name}.weight"], tensors[f"{name}.weight_scale"]
        kind, options = qtensor.FP8QTensor, {}
        if (second := tensors.get(f"{name}.weight_scale_2")) is not None:
            kind, options = qtensor.NVFP4QTensor, {"double_scale": second, "block_sizes": {-1: 16}}
        elif w.dtype == torch.uint8:
            kind, scale, options = qtensor.MXFP4QTensor, scale.view(-1, 1), {"block_sizes": {-1: 32}}
        elif scale.dtype == torch.uint8:
            kind = qtensor.MXFP8QTensor
        elif scale.ndim > 1:
            scale, options = scale.view(shape[0] // 32, -1), {"block_sizes": {-1: 32, -2: 32}}
        else:
            kind, scale = qtensor.INT8QTensor if w.dtype == torch.int8 else kind, scale.view(-1, 1)
        weights[name] = kind(shape, torch.float32, w).dequantize(scale=scale, **options)
    return weights


def gptqmodel(folder, kind, **options):
    from gptqmodel import BACKEND, GPTQModel
    from gptqmodel.quantization import config

    settings = getattr(config, kind)(offload_to_disk=False, pack_impl="original", **options)
    tool = GPTQModel.load(saved_float_model(folder), settings)
    samples = [{"input_ids": ids, "attention_mask": [1] * 64} for ids in torch.randint(32, (8, 64)).tolist()]
    backend = BACKEND.GPTQ_TORCH if kind == "GPTQConfig" else BACKEND.AUTO
    tool.quantize(samples if kind == "GPTQConfig" else None, backend=backend)
    tool.save(str(folder))
    loaded = GPTQModel.load(str(folder), backend=backend, device="cpu", dtype=torch.float16)
    return {name: m.dequantize_weight().T for name, m in projections(loaded.model).items()}


def quark(folder, dtype, pack_method):
    from quark.torch import ModelQuantizer, export_safetensors
    from quark.torch.quantization.config import config

    kind = {"int4": config.Int4PerGroupSpec, "uint4": config.Uint4PerGroupSpec}[dtype]
    layer = config.QLayerConfig(
        weight=kind(ch_axis=1, is_dynamic=False, group_size=32).to_quantization_spec()
    )
    model = ModelQuantizer(config.QConfig(layer, exclude=["lm_head"])).quantize_model(float_model())
    model.quant_config.algo_config = [config.AWQConfig()]  # its search would change values, and no layout
    export_safetensors(model, folder, custom_mode="awq", pack_method=pack_method)
    return unpacked_by_quark(folder, dtype, pack_method)


def unpacked_by_quark(folder, dtype, pack_method):
    from quark.torch.utils.pack import Pack_4_bits

    unpack = partial(Pack_4_bits("per_group", dtype).unpack, reorder=pack_method == "reorder")
    tensors, weights = load_file(folder / "model.safetensors"), {}
    for name in projections(float_model()):
        codes, zeros = (unpack(tensors[f"{name}.{part}"]).float() for part in ("qweight", "qzeros"))
        groups = torch.arange(codes.shape[1]) // 32
        weights[name] = (codes - zeros[:, groups]) * tensors[f"{name}.scales"].T[:, groups]
    return weights


def fine_grained_fp8(folder, **options):
    """transformers runs these two steps itself only on a GPU."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
    from transformers.quantizers import AutoHfQuantizer

    model, settings = float_model(torch.bfloat16), transformers.FineGrainedFP8Config(**options)
    quantizer, tensors, weights = AutoHfQuantizer.from_config(settings), model.state_dict(), {}
    for name, module in projections(model).items():
        tensors |= (parts := Fp8Quantize(quantizer).convert({f"{name}.weight": module.weight.detach()}))
        weights[name] = Fp8Dequantize(quantizer)._dequantize_one(*parts.values(), torch.float32)
    model.config.quantization_config = settings
    model.config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return weights


def compressed_mxfp8(folder):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    model = float_model(torch.bfloat16)
    settings = quantization.QuantizationConfig(config_groups={"MXFP8": ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, settings)
    for module in projections(model).values():
        groups = module.weight.detach().unflatten(1, (-1, 32))
        scales, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), module.quantization_scheme.weights)
        module.weight_scale.data.copy_(scales)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: m.weight.detach() for name, m in projections(model).items()}


WIDTHS = {"q_proj": {"bits": 2}, "k_proj": {"bits": 3}, "v_proj": {"bits": 16}, "o_proj": {"bits": 8}}
RECIPES = {
    "auto_round_sym": partial(auto_round, layer_config=WIDTHS | {"up_proj": {"group_size": -1}}),
    "auto_round_asym": partial(auto_round, sym=False, layer_config=WIDTHS | {"o_proj": {"group_size": 64}}),
    "auto_round_awq": partial(auto_round, format="auto_round:auto_awq", sym=False),
    "auto_round_as_gptq": partial(auto_round, format="auto_gptq", bits=3),
    "modelopt_nvfp4": partial(modelopt, presets={"_proj": "NVFP4_DEFAULT_CFG"}, cache=True),
    "modelopt_mixed_fp8": partial(
        modelopt,
        presets={
            "[qkv]_proj": "FP8_DEFAULT_CFG",
            "o_proj": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
            "mlp": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
        },
    ),
    "modelopt_mixed_mx": partial(
        modelopt,
        presets={
            "[qkv]_proj": "MXFP8_DEFAULT_CFG",
            "o_proj": "INT8_WEIGHT_ONLY_CFG",
            "mlp": "MXFP4_DEFAULT_CFG",
        },
    ),
    "gptqmodel_2_and_3_bits": partial(
        gptqmodel, kind="GPTQConfig", bits=3, group_size=32, sym=False, dynamic={".*attn": {"bits": 2}}
    ),
    "gptqmodel_fp8": partial(gptqmodel, kind="FP8Config"),
    "quark_signed": partial(quark, dtype="int4", pack_method="reorder"),
    "quark_in_order": partial(quark, dtype="uint4", pack_method="order"),
    "fp8_blocks": partial(fine_grained_fp8, weight_block_size=(16, 32)),
    "fp8_byte_scales": partial(fine_grained_fp8, weight_block_size=(32, 32), scale_fmt="ue8m0"),
    "compressed_mxfp8": compressed_mxfp8,
}


def record(name):
    target = Path(__file__).parent / name
    with tempfile.TemporaryDirectory() as scratch:
        weights = RECIPES[name](Path(scratch))
        target.mkdir(exist_ok=True)
        for path in filter(Path.exists, (Path(scratch, file) for file in KEPT)):
            shutil.copyfile(path, target / path.name)
    model, stored = float_model().float(), load_file(target / "model.safetensors")
    stored = {key.replace("qweight", "weight"): t for key, t in stored.items()}  # Quark's float tensors
    stored |= {f"{layer}.weight": w for layer, w in weights.items()}
    model.load_state_dict({key: stored[key] for key in model.state_dict()})
    save_file({"logits": model(INPUT_IDS).logits.detach()}, target / "logits.safetensors")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        record(name)
