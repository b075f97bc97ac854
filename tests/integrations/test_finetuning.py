"""Stock PEFT and transformers' Trainer over a quantized base, against the same base dequantized."""

import copy
import weakref

import pytest
import torch
from torch import nn

import qops
from qops.backends import cpu
from qops.tensor import UnsupportedError
from tests.lora.adapters import assert_near

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*pin_memory")

IDS = torch.randint(100, (4, 9), generator=torch.Generator().manual_seed(0))
WITH_HEAD = {"lm_head": qops.marlin_int8(), "*": qops.marlin_int4()}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()


def quantized(config=None, family="llama"):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 96}
    settings = transformers.AutoConfig.for_model(
        family, vocab_size=100, bos_token_id=0, eos_token_id=1, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(settings).eval()
    qops.quantize_(model, config or qops.marlin_int4())
    return model


def dequantized(model):
    model = copy.deepcopy(model)
    for name, w in list(model.named_parameters(remove_duplicate=False)):
        if isinstance(w, qops.MarlinQTensor):
            model.get_submodule(name.removesuffix(".weight")).weight = nn.Parameter(
                w.dequantize().contiguous()
            )
    return model


def adapted(model, **options):
    torch.manual_seed(1)
    options = {"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options
    return peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**options))


def train(model, folder, **options):
    """The loss at each of five steps."""
    options = {"max_steps": 5, "learning_rate": 0.01, "logging_steps": 1, "use_cpu": True} | options
    arguments = transformers.TrainingArguments(folder, report_to=[], disable_tqdm=True, **options)
    data = [{"input_ids": ids, "labels": ids} for ids in IDS]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def gradients(model, device="cpu"):
    x = torch.randn(4, 9, 64, generator=torch.Generator().manual_seed(2)).to(device).requires_grad_()
    loss = model(inputs_embeds=x, labels=IDS.to(device)).loss
    wanted = [x, *(p for p in model.parameters() if p.requires_grad)]
    return [g.view(1, -1) for g in torch.autograd.grad(loss, wanted)]


@pytest.mark.parametrize(
    ("config", "family", "options"),
    [
        (None, "llama", {}),
        (None, "gpt2", {}),
        (WITH_HEAD, "llama", {"target_modules": ["lm_head", "up_proj"]}),
        (qops.marlin_nvfp4(), "llama", {"use_dora": True}),
        (None, "gpt2", {"use_dora": True}),
    ],
)
def test_input_and_adapter_gradients_match(config, family, options):
    """Elsewhere, LoRA training or merging fails: https://github.com/huggingface/peft/issues/2848"""
    base = quantized(config, family)
    models = (adapted(m, init_lora_weights=False, **options).eval() for m in (base, dequantized(base)))
    for got, expected in zip(*map(gradients, models), strict=True):
        assert_near(got, expected, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("config", [qops.marlin_int4(), qops.qqq_w4a8(32)], ids=["int4", "w4a8"])
def test_gradients_match_on_a_gpu_under_autocast(config):
    base = quantized(config)
    models = [adapted(m, init_lora_weights=False).cuda() for m in (base, dequantized(base))]
    with torch.autocast("cuda", torch.bfloat16):
        got, expected = (torch.cat(gradients(model, "cuda"), 1) for model in models)
    assert_near(got, expected, 0.05)


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("quantize_", {}),
        ("quantize_", {"gradient_checkpointing_kwargs": {"use_reentrant": True}}),
        ("from_pretrained", {}),
        ("from_pretrained", {"torch_compile": True, "torch_compile_backend": "aot_eager"}),
    ],
    ids=["quantize_", "reentrant", "from_pretrained", "compiled"],
)
def test_trainer_lowers_the_loss_alike_and_a_pool_serves_the_result(source, options, tmp_path):
    """Elsewhere, LoRA training or merging fails: https://github.com/huggingface/peft/issues/2848"""
    base = quantized()
    expected = train(adapted(dequantized(base)), tmp_path / "float")
    if source == "from_pretrained":
        base.save_pretrained(tmp_path / "base")
        base = qops.from_pretrained(tmp_path / "base")
    model = adapted(base)
    losses = train(model, tmp_path, gradient_checkpointing=True, **options)
    assert losses == pytest.approx(expected, rel=1e-4)
    assert losses[-1] < losses[0] - 0.1

    with torch.no_grad():
        tuned, before = model.eval()(IDS).logits, base(IDS).logits
        pool = qops.lora.AdapterPool(base)
        pool.load("tuned", tmp_path / "checkpoint-5")
        with pool.use(["tuned", None] * 2):
            assert_near(base(IDS).logits, torch.stack([tuned[0], before[1], tuned[2], before[3]]))


def test_w4a8_trains_in_bfloat16_through_its_rounding(tmp_path):
    base = quantized(qops.qqq_w4a8(32)).bfloat16()
    models = (adapted(peft.prepare_model_for_kbit_training(m)) for m in (base, dequantized(base)))
    losses, expected = (train(model, tmp_path, bf16=True) for model in models)
    assert losses == pytest.approx(expected, abs=0.02)
    assert losses[-1] < losses[0] - 0.1


@pytest.mark.parametrize(
    ("config", "backend"),
    [(None, None), (qops.qqq_w4a8(32), None), (None, "inductor")],
    ids=["int4", "w4a8", "compiled"],
)
def test_a_weight_is_dense_only_for_its_own_step_of_the_backward_pass(config, backend, monkeypatch):
    layers = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4)))
    qops.quantize_(layers, config or qops.marlin_int4())
    model = adapted(layers, target_modules=["0", "2"], task_type=None)
    decode, storages, alive = cpu.dequantize, [], []

    def watched(*args):
        alive.append(sum(storage() is not None for storage in storages))
        w = decode(*args)
        storages.append(weakref.ref(w.untyped_storage()))
        return w

    monkeypatch.setattr(cpu, "dequantize", watched)
    y = (torch.compile(model, fullgraph=True) if backend else model)(torch.randn(5, 64, requires_grad=True))
    assert not storages
    y.sum().backward()
    assert alive == [0] * 4
    assert not any(storage() for storage in storages)


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("safe", [False, True])
@torch.no_grad()
def test_a_merge_refuses_until_the_weights_are_dense(safe, dora):
    """Elsewhere, LoRA training or merging fails: https://github.com/huggingface/peft/issues/2848"""
    model = adapted(quantized(), init_lora_weights=False, use_dora=dora)
    expected = model(IDS).logits
    for merge in model.merge_adapter, model.merge_and_unload:
        with pytest.raises((UnsupportedError, TypeError), match="quantized weight"):
            merge(safe_merge=safe)
        assert torch.equal(model(IDS).logits, expected)
    assert_near(dequantized(model).merge_and_unload(safe_merge=safe)(IDS).logits, expected, 1e-4)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@torch.no_grad()
def test_an_adapter_on_a_quantized_head_says_how_to_save_it(tmp_path):
    base = quantized(WITH_HEAD)
    model = adapted(base, target_modules=["lm_head", "embed_tokens"], init_lora_weights=False)
    with pytest.raises(TypeError, match="save_embedding_layers=False"):
        model.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    pool = qops.lora.AdapterPool(base)
    pool.load("a", tmp_path)
    with pool.use(["a"] * 4):
        assert_near(base(IDS).logits, model(IDS).logits)


def test_asking_to_train_a_quantized_weight_warns():
    with pytest.warns(UserWarning, match="gets no gradient"):
        adapted(quantized(WITH_HEAD), modules_to_save=["lm_head"])
