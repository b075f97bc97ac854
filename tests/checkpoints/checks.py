import json

import torch

import qops

INPUT_IDS = torch.arange(3, 23).view(2, 10)


def logits(model, input_ids=INPUT_IDS):
    with torch.no_grad():
        return model(input_ids.to(model.device)).logits.float().cpu()


def relative_error(got, expected):
    return float((got - expected).norm() / expected.norm())


def quantized_weights(model):
    """The exact float32 value of each quantized weight, by layer."""
    return {
        name.removesuffix(".weight"): w.float().dequantize().cpu()
        for name, w in model.named_parameters()
        if isinstance(w, qops.MarlinQTensor)
    }


def assert_identical(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def assert_round_trip(model, folder, **options):
    """Saves, loads and saves again: the weights and the files must not change by a bit."""
    first, second = folder / "first", folder / "second"
    model.save_pretrained(first, **options)
    loaded = qops.from_pretrained(first, device_map=model.device)
    assert_identical(quantized_weights(loaded), quantized_weights(model))
    loaded.save_pretrained(second, **options)
    assert settings_of(second) == settings_of(first)
    for path in first.glob("*.safetensors"):
        assert (second / path.name).read_bytes() == path.read_bytes()
    return loaded
