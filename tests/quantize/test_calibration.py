import copy
import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn

import qops
from qops import MarlinQTensor, limits, marlin_int4, marlin_int8, quantize_
from qops.quantize import stage
from qops.quantize.hessian import Hessian
from tests.quantize.test_gptq import CONFIGS, correlated
from tests.quantize.test_model import language_model, quantized_names

K = 64


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate, self.up, self.down = nn.LayerNorm(K), *(nn.Linear(K, K) for _ in range(3))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        h = self.norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Tower(nn.Module):
    def __init__(self, step=lambda block, x: block(x), blocks=4):
        super().__init__()
        self.step, self.blocks = step, nn.ModuleList(Block() for _ in range(blocks))

    def forward(self, x, attention_mask=None):
        for block in self.blocks:
            x = self.step(block, x)
        return x


def quantized(model, config, data):
    model = copy.deepcopy(model)
    quantize_(model, config, calibration=data)
    return model


@torch.no_grad()
def error_ratio(model, config, data, test, output=lambda y: y):
    """The error with calibration, over that without."""
    exact = output(model(test)).float()
    ours, plain = ((output(quantized(model, config, each)(test)) - exact).norm() for each in (data, None))
    return ours / plain


def same_weights(a, b):
    return all(torch.equal(x, y) for x, y in zip(a.parameters(), b.parameters(), strict=True))


def snapshot(model):
    """All that calibration touches for a while."""
    return (
        [(id(p), type(p), p.detach().sum().item()) for p in model.parameters()],
        [
            (m.training, "forward" in vars(m), [*m._forward_hooks, *m._forward_pre_hooks])
            for m in model.modules()
        ],
    )


@pytest.fixture
def hessians(monkeypatch):
    """The sums of each Hessian, in the order in which they are factored."""
    seen, factor = [], Hessian.factor
    monkeypatch.setattr(Hessian, "factor", lambda self: seen.append(self.sums.tril()) or factor(self))
    return seen


@pytest.mark.parametrize("name", CONFIGS)
def test_every_scheme_gains_on_other_data(name):
    assert (
        error_ratio(Tower(blocks=2), CONFIGS[name], correlated(1024, K).split(256), correlated(256, K)) < 0.8
    )


@pytest.mark.parametrize("name", ["int4", "qqq"])
def test_a_bfloat16_model_gains_from_data_that_is_on_the_cpu(name, device):
    model, data = Tower(blocks=2).to(device, torch.bfloat16), correlated(1024, K).bfloat16().split(256)
    assert error_ratio(model, CONFIGS[name], data, correlated(256, K).to(device, torch.bfloat16)) < 0.8


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("gemma3_text", {"sliding_window": 8, "head_dim": 32}),
        ("opt", {"ffn_dim": 96}),
    ],
)
def test_language_models_gain_and_can_be_saved(family, options, tmp_path):
    model, ids = language_model(family, tie_word_embeddings=True, **options), torch.randint(2, 100, (20, 48))
    assert error_ratio(model, marlin_int4(), ids[4:].split(8), ids[:4], lambda y: y.logits) < 0.9
    report = quantize_(model, marlin_int4(), calibration=ids)
    assert all(scheme.endswith(", calibrated") for scheme in report.quantized.values())
    assert model.lm_head.weight is model.get_input_embeddings().weight
    model.save_pretrained(tmp_path)
    assert same_weights(qops.from_pretrained(tmp_path), model)


def test_an_encoder_and_a_decoder_are_both_calibrated():
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(
        vocab_size=300, d_model=K, d_kv=16, d_ff=96, num_layers=3, num_decoder_layers=3, num_heads=4
    )
    model, ids = transformers.T5Model(config), torch.randint(300, (2, 8, 40))
    report = quantize_(model, marlin_int4(), calibration=[{"input_ids": ids[0], "decoder_input_ids": ids[1]}])
    assert [scheme.endswith(", calibrated") for scheme in report.quantized.values()] == [True] * 3 * (5 + 9)


def test_each_block_runs_twice_and_sees_the_quantized_ones_before_it(hessians):
    model, x = Tower(), correlated(256, K)
    quantize_(model, marlin_int4(), calibration=x.split(64))
    assert [block.calls for block in model.blocks] == [8, 8, 8, 4]
    assert len(hessians) == 2 * 4  # gate and up share theirs
    for block, seen in zip(model.blocks, hessians[::2], strict=True):
        h = block.norm(x).detach()
        torch.testing.assert_close(seen, (h.T @ h).tril(), rtol=1e-4, atol=1e-2)
        x = block(x)


@pytest.mark.parametrize(
    "step", [lambda block, x: x + block(x), lambda block, x: block(x).mul_(0.5)], ids=["skips", "in place"]
)
def test_code_between_blocks_is_followed(step, hessians):
    model, x = Tower(step), correlated(256, K)
    quantize_(model, marlin_int8(), calibration=[x])
    for block, seen in zip(model.blocks, hessians[::2], strict=True):
        h = block.norm(x).detach()
        assert (seen - (h.T @ h).tril()).norm() < 0.003 * seen.norm()
        x = step(block, x)


@pytest.mark.parametrize("budget", [1 << 30, 1])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Linear(K, 32),
        lambda: nn.Sequential(nn.Linear(K, 100), nn.ReLU(inplace=True), nn.Linear(100, K)),
        lambda: nn.Sequential(nn.Linear(K, K), Tower(blocks=2), nn.Linear(K, K)),
    ],
    ids=["a layer", "no blocks", "layers around blocks"],
)
def test_layers_outside_blocks_are_calibrated(make, budget, monkeypatch):
    monkeypatch.setattr(stage, "_BUDGET", budget)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".* could not be calibrated")
        assert error_ratio(make(), marlin_int4(), correlated(1024, K).split(512), correlated(256, K)) < 0.8


def test_a_tied_weight_counts_all_its_uses_and_stays_tied(hessians):
    model, x = Tower(blocks=2), correlated(256, K)
    first, second = model.blocks
    second.down.weight, inputs = first.down.weight, []
    twin = copy.deepcopy(model)
    for block in twin.blocks:
        block.down.register_forward_pre_hook(lambda _, args: inputs.append(args[0].detach()))
    twin(x)
    quantize_(model, marlin_int4(), calibration=[x])
    assert isinstance(first.down.weight, MarlinQTensor)
    assert second.down.weight is first.down.weight
    torch.testing.assert_close(hessians[1], sum(h.T @ h for h in inputs).tril(), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("tied", [False, True])
def test_a_head_is_calibrated_unless_the_embedding_shares_it(tied):
    model = language_model("llama", tie_word_embeddings=tied)
    configs = {"lm_head": marlin_int8(), "*": marlin_int4()}
    report = quantize_(model, configs, calibration=torch.randint(100, (8, 48)))
    assert report.quantized["lm_head"].endswith(", calibrated") != tied
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied


def test_all_forms_of_the_same_data_agree():
    model, x = Tower(blocks=2), correlated(256, K)

    def refilled():
        buffer = torch.empty(128, K)
        yield from (buffer.copy_(part) for part in x.split(128))

    expected = quantized(model, marlin_int4(), x.split(128))
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), batch_size=128)
    for data in refilled(), loader, ({"x": part} for part in x.split(128)), [x[:0], *x.split(128)]:
        assert same_weights(quantized(model, marlin_int4(), data), expected)
    with torch.inference_mode():
        quantize_(model, marlin_int4(), calibration=(part + 0 for part in x.split(128)))
    assert same_weights(model, expected)
    assert not any(p.is_inference() for p in model.parameters())


@pytest.mark.parametrize("family", ["llama", "opt"])  # OPT flattens its tokens
def test_padding_has_no_effect(family):
    model, ids = language_model(family), torch.randint(100, (8, 48))
    mask = (torch.arange(48) < torch.randint(24, 48, (8, 1))).long()
    one, other = (
        quantized(model, marlin_int4(), [{"input_ids": ids.where(mask == 1, pad), "attention_mask": mask}])
        for pad in (0, 7)
    )
    assert same_weights(one, other)


@pytest.mark.filterwarnings("ignore:.*(nested tensors|never reached)")
def test_pytorchs_own_encoder_is_calibrated():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(K, 2, 96, batch_first=True), 3)
    batch = {"src": torch.randn(8, 32, K), "src_key_padding_mask": (torch.arange(32) > 25).expand(8, 32)}
    report = quantize_(model, marlin_int4(), calibration=[batch])
    assert list(report.notes) == [f"layers.{i}.self_attn.out_proj" for i in range(3)]


def test_a_compiled_model_runs_eagerly():
    model, x, graphs = Tower(blocks=2), correlated(256, K), []
    expected = quantized(model, marlin_int4(), [x])
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    quantize_(compiled, marlin_int4(), calibration=[x])
    assert same_weights(model, expected)
    assert not graphs


def test_a_model_in_training_runs_as_in_inference():
    model = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(K), nn.Linear(K, K))
    x = correlated(256, K)
    trained, evaluated = quantized(model, marlin_int4(), [x]), quantized(model.eval(), marlin_int4(), [x])
    assert same_weights(trained, evaluated)
    assert trained[0].training
    assert not trained[1].running_mean.any()


@pytest.mark.parametrize(("tokens", "repeats"), [(64, 1), (64, 50), (200, 1), (256, 1), (400, 1)])
def test_little_data_is_no_worse_than_none(tokens, repeats):
    layer = nn.Linear(256, 256)
    assert error_ratio(layer, marlin_int4(), [correlated(tokens, 256)] * repeats, correlated(512, 256)) < 1
    # Independent inputs leave nothing to learn, and all to overfit.
    assert (
        error_ratio(layer, marlin_int4(), [torch.randn(tokens, 256)] * repeats, torch.randn(512, 256)) < 1.005
    )


@pytest.mark.parametrize("config", [qops.marlin_int4(), qops.qqq_w4a8()], ids=["int4", "qqq"])
def test_inputs_of_any_size_calibrate_alike_or_say_why_not(config):
    model, x = nn.Sequential(nn.Linear(128, 16)), torch.randn(600, 128) @ torch.randn(128, 128) / 11
    usual = quantized(model, config, [x])
    for power in -50, 58:
        assert same_weights(quantized(model, config, [x * 2.0**power]), usual)
    for size in 1e-20, 1e-25:
        with pytest.warns(UserWarning, match="too small to square"):
            assert same_weights(quantized(model, config, [x * size]), quantized(model, config, None))


@pytest.mark.parametrize("batch", [torch.empty(0, K), torch.ones(200, K)], ids=["batches", "bytes"])
def test_data_without_an_end_is_refused(batch, monkeypatch):
    (
        monkeypatch.setattr(limits, "MAX_STREAM_BATCHES", 50),
        monkeypatch.setattr(limits, "MAX_STREAM_BYTES", 1000),
    )
    with pytest.raises(ValueError, match=f"has not ended after {1 if len(batch) else 51} batches"):
        quantized(Tower(blocks=1), qops.marlin_int4(), itertools.repeat(batch))


@pytest.mark.parametrize("x", [torch.randn(5, K), torch.ones(500, K), torch.zeros(500, K)])
def test_next_to_no_data_gives_the_uncalibrated_weights(x):
    model = Tower(blocks=2)
    with pytest.warns(
        UserWarning, match="6 of 6 layers .* 'blocks.0.gate': it saw under 64 distinct"
    ) as caught:
        calibrated = quantized(model, qops.qqq_w4a8(), [x])
    assert caught[-1].filename == __file__
    assert same_weights(calibrated, quantized(model, qops.qqq_w4a8(), None))


def test_the_report_says_where_the_data_fell_short():
    model = Tower(blocks=2)
    model.spare, model.blocks[1].spare = nn.Linear(K, K), nn.Linear(K, K)
    with torch.no_grad():
        model.blocks[0].norm.weight[3] = 0
    with pytest.warns(UserWarning, match="2 of 8 layers .* 'blocks.1.spare': the data never reached it"):
        report = quantize_(model, marlin_int4(), calibration=[correlated(256, K)])
    assert len(quantized_names(model)) == 8
    assert_expected_inline(
        str(report).partition("Calibration:\n")[2],
        """\
  blocks.0.gate    2.24kB  its Hessian was singular, and is damped: more varied data would do better
  blocks.0.up      2.24kB  its Hessian was singular, and is damped: more varied data would do better
  blocks.1.spare   2.24kB  the data never reached it, so it is rounded to nearest
  spare            2.24kB  the data never reached it, so it is rounded to nearest""",
    )


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ([], ValueError, "calibration data is empty"),
        (iter([torch.empty(0, K)]), ValueError, "calibration data is empty"),
        ([{"x": torch.ones(1, 2, K), "attention_mask": torch.zeros(1, 2)}], ValueError, "is empty"),
        (["some text"], TypeError, "batch 0 is a str with no tensor in it"),
        (7, TypeError, "iterable of model inputs, got int"),
        ([torch.ones(2, K), torch.full((2, K), torch.nan)], ValueError, "'blocks.0.gate' is not finite"),
        ([torch.ones(2, K), torch.ones(2, 5)], RuntimeError, "normalized_shape"),
    ],
)
def test_bad_data_changes_nothing(data, error, message):
    model = Tower()
    before = snapshot(model)
    with pytest.raises(error, match=message):
        quantize_(model, marlin_int4(), calibration=data)
    assert snapshot(model) == before


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_a_stop_in_the_last_block_changes_nothing(error):
    def stop(*_):
        raise error

    model = Tower()
    with torch.no_grad():
        model.blocks[0].norm.weight[5] = 100  # so that there is smoothing to undo
    model.blocks[-1].down.register_forward_pre_hook(stop)
    before = snapshot(model)
    with pytest.raises(error):
        quantize_(model, qops.qqq_w4a8(), calibration=[correlated(256, K)])
    assert snapshot(model) == before


def test_an_interrupt_as_the_weights_go_in_lets_all_of_them_in():
    model, x, names = Tower(blocks=2), correlated(256, K), []
    expected = quantized(model, marlin_int4(), [x])

    def interrupt_the_third(module, name, parameter):
        names.append(name)
        if len(names) == 3:
            raise KeyboardInterrupt

    hook = nn.modules.module.register_module_parameter_registration_hook(interrupt_the_third)
    with hook, pytest.raises(KeyboardInterrupt):
        quantize_(model, marlin_int4(), calibration=[x])
    assert same_weights(model, expected)
