"""Layers whose rows are not the batch's sequences."""

import pytest
import torch
from torch import nn

from qops.lora import AdapterPool
from tests.lora.adapters import assert_near, write

transformers = pytest.importorskip("transformers")

TEXT = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2}
IMAGE, REFUSAL = 60, "cannot tell which sequence each row of"
PROJECTION = "model.language_model.layers.0.mlp.up_proj"


def prompts(*placeholders):
    ids = torch.randint(3, 50, (len(placeholders), 12))
    for row, count in zip(ids, placeholders, strict=True):
        row[1 : 1 + count] = IMAGE
    return ids


def qwen():
    """Its tower packs the patches of all images into one matrix."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen2_5_VLConfig(
        text_config=TEXT | {"rope_parameters": rope, "bos_token_id": 1, "eos_token_id": 2},
        vision_config=vision | {"patch_size": 2, "initializer_range": 0.2},
        image_token_id=IMAGE,
    )

    def inputs(*sizes):
        ids, grid = prompts(*(2 * size for size in sizes)), [[1, 4, 2 * size] for size in sizes if size]
        pixels = {"pixel_values": torch.randn(8 * sum(sizes), 24), "image_grid_thw": torch.tensor(grid)}
        return {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE).long(), **pixels}

    return (
        transformers.Qwen2_5_VLForConditionalGeneration(config),
        "model.visual.blocks.0.mlp.up_proj",
        inputs,
    )


def llava():
    """Its tower and its projector take a batch of images."""
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config=TEXT, vision_config=vision | {"image_size": 4, "patch_size": 2}, image_token_index=IMAGE
    )

    def inputs(*images):
        return {
            "input_ids": prompts(*(4 * n for n in images)),
            "pixel_values": torch.randn(sum(images), 3, 4, 4),
        }

    return transformers.LlavaForConditionalGeneration(config), "model.multi_modal_projector.linear_1", inputs


@pytest.mark.parametrize("make", [qwen, llava])
@torch.no_grad()
def test_images_get_their_sequences_adapter_or_an_error(make, device, tmp_path):
    model, layer, inputs = make()
    model.to(device).eval()
    merged = {
        "eyes": write(tmp_path / "eyes", model, [layer, PROJECTION]),
        "text": write(tmp_path / "text", model, [PROJECTION]),
    }
    pool = AdapterPool(model)
    for name in merged:
        pool.load(name, tmp_path / name)

    def check(names, *images):
        batch = {key: t.to(device) for key, t in inputs(*images).items()}
        expected = [merged.get(name, model)(**batch).logits[i] for i, name in enumerate(names)]
        with pool.use(names):
            assert_near(model(**batch).logits, torch.stack(expected))

    check([None, "eyes"], 1, 1)
    check(["eyes"] * 3, 2, 0, 2)
    check([None, "text", None], 2, 0, 2)
    with pytest.raises(ValueError, match=REFUSAL):
        check([None, "eyes"], 2, 0)


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.vision_proj, self.out = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, patches, x):
        return self.out(x + self.vision_proj(patches).view(len(x), -1, 8).mean(1))


@torch.no_grad()
def test_a_compiled_tower_takes_any_mix_that_it_can_attribute(tmp_path):
    model, patches, x = Captioner(), torch.randn(2, 3, 8), torch.randn(2, 8)
    outputs = {"a": write(tmp_path / "a", model)(patches, x), None: model(patches, x)}
    pool, compiled = AdapterPool(model), torch.compile(model, fullgraph=True, backend="eager")
    pool.load("a", tmp_path / "a")
    compiled(patches, x)
    for names in (["a", None], ["a", "a"], [None, None]):
        with pool.use(names), torch.compiler.set_stance("fail_on_recompile"):
            assert_near(compiled(patches, x), torch.stack([outputs[name][i] for i, name in enumerate(names)]))
    with pool.use(["a", None]), pytest.raises(ValueError, match=REFUSAL):
        model(patches.flatten(0, 1), x)


@torch.no_grad()
def test_a_sequence_first_layer_takes_one_adapter_at_a_time(tmp_path):
    model, x = nn.TransformerEncoderLayer(16, 2, 32).eval(), torch.randn(2, 2, 16)
    merged, pool = write(tmp_path / "a", model, ["linear1"]), AdapterPool(model)
    pool.load("a", tmp_path / "a")
    with pool.use(["a", "a"]):
        assert_near(model(x), merged(x))
    with pool.use(["a", None]), pytest.raises(ValueError, match=REFUSAL):
        model(x)
