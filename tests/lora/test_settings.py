"""Configs that were edited, or written by other tools, against what PEFT makes of them."""

import json
import shutil
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file

import qops
from qops.lora import AdapterPool
from tests.lora.adapters import assert_near
from tests.support.moe import mixture

peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")

IDS, GONE = torch.arange(4, 16).view(2, 6), object()
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 32, "num_key_value_heads": 2, "head_dim": 16}
MLP = ("gate_proj", "up_proj", "down_proj")
EDITS = {
    "tails": {"target_modules": ["q_proj", "mlp.up_proj", "proj"]},
    "regex": {"target_modules": r".*\.[02]\.self_attn\.._proj"},
    "all-linear": {"target_modules": "all-linear"},
    "excluded": {"exclude_modules": ["v_proj", "lm_head"]},
    "excluded regex": {"exclude_modules": ".*mlp.*"},
    "one layer": {"layers_to_transform": 0},
    "named list": {"layers_to_transform": [1, 2], "layers_pattern": ["h", "layers"]},
    "whole name": {"target_modules": ["model.layers.0.mlp.up_proj", "k_proj"], "layers_to_transform": [1]},
    "no alpha": {"lora_alpha": GONE},
    "nothing to save": {"bias": "all", "modules_to_save": ["classifier", "score"], "fan_in_fan_out": True},
}


def llama(**options):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT, **options)).eval()


def train(make, folder, **options):
    config = peft.LoraConfig(r=4, lora_alpha=32, init_lora_weights=False, **options)
    peft.get_peft_model(make(), config).save_pretrained(folder, save_embedding_layers=False)
    return folder


@torch.no_grad()
def assert_as_in_peft(make, folder):
    """Returns what the pool warned of."""
    model, expected = make(), peft.PeftModel.from_pretrained(make(), folder)(input_ids=IDS).logits
    assert not torch.allclose(model(input_ids=IDS).logits, expected, atol=1e-3)
    pool = AdapterPool(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pool.load("a", folder)
    with pool.use(["a", "a"]):
        assert_near(model(input_ids=IDS).logits, expected)
    return [str(warning.message) for warning in caught]


@pytest.fixture(scope="module")
def everywhere(tmp_path_factory):
    layers = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    return train(llama, tmp_path_factory.mktemp("adapter"), target_modules=[*layers, "lm_head"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_config(everywhere, edit, tmp_path):
    path = shutil.copytree(everywhere, tmp_path / "a") / "adapter_config.json"
    config = json.loads(path.read_text()) | EDITS[edit]
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not GONE}))
    warned = any("left out" in message for message in assert_as_in_peft(llama, path.parent))
    assert warned == (edit not in ("no alpha", "nothing to save"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["q_proj"], "bias": "all"},
        {"target_modules": ["q_proj"], "bias": "lora_only"},
    ],
    ids=str,
)
def test_tied_layers_and_biases_that_are_unchanged(options, tmp_path):
    def make():
        return llama(tie_word_embeddings=True, attention_bias=True)

    assert_as_in_peft(make, train(make, tmp_path, **options))


@pytest.mark.filterwarnings("ignore")
def test_the_names_of_an_earlier_transformers(tmp_path):
    def make():
        torch.manual_seed(0)
        vision = SIZES | {"image_size": 4, "patch_size": 2, "num_hidden_layers": 1}
        config = transformers.Gemma3Config(text_config=TEXT, vision_config=vision, mm_tokens_per_image=4)
        return transformers.Gemma3ForConditionalGeneration(config).eval()

    alphas = {"language_model.layers.1.self_attn.q_proj": 3}
    train(make, tmp_path, target_modules=r".*language_model.*\.[qv]_proj", alpha_pattern=alphas)
    path, names = tmp_path / "adapter_model.safetensors", ("model.language_model.", "language_model.model.")
    save_file({key.replace(*names): t.clone() for key, t in load_file(path).items()}, path)
    assert all(key.startswith("base_model.model.language_model.model.") for key in load_file(path))
    assert_as_in_peft(make, tmp_path)


def adapted_by_the_recipe(kind, folder):
    """The linear layers of a quantized mixture, those that "all-linear" adapts, and what it warned of."""

    def make():
        qops.quantize_(model := mixture(kind), qops.marlin_int4(32, search=False))
        return model

    with pytest.warns(UserWarning, match="not the quantized experts or their routers") as caught:
        train(make, folder, target_modules="all-linear")
    assert_as_in_peft(make, folder)
    linears = {name for name, m in make().model.named_modules() if type(m) is torch.nn.Linear}
    keys = load_file(folder / "adapter_model.safetensors")
    adapted = {key.removeprefix("base_model.model.model.").partition(".lora_")[0] for key in keys}
    assert len(keys) == 2 * len(adapted)
    return linears, adapted, " ".join(str(warning.message) for warning in caught)


@pytest.mark.filterwarnings("error:quantized experts become float")
@pytest.mark.parametrize("kind", ["deepseek_v3", "llama4_text"])
def test_the_docs_recipe_for_a_mixture_of_experts(kind, tmp_path):
    pytest.importorskip("peft", minversion="0.22")
    linears, adapted, warned = adapted_by_the_recipe(kind, tmp_path)
    assert adapted == linears
    assert "also leaves out" not in warned


@pytest.mark.filterwarnings("error:quantized experts become float")
def test_the_recipe_where_peft_takes_a_shared_expert_for_the_routed_ones(tmp_path, monkeypatch):
    def by_last_name(config, model, conversions):  # as PEFT 0.19 to 0.21 do
        moved = {target for target in config.target_modules if target.endswith(MLP)}
        config.target_modules = set(config.target_modules) - moved
        config.target_parameters = {"gate_up_proj", "down_proj"} if moved else set()

    conversion = pytest.importorskip("peft.utils.transformers_weight_conversion")
    monkeypatch.setattr(conversion, "convert_peft_config_for_transformers", by_last_name)
    linears, adapted, warned = adapted_by_the_recipe("deepseek_v3", tmp_path)
    assert adapted == {name for name in linears if not name.endswith(MLP)} != linears
    assert "shared_experts.down_proj" in warned
