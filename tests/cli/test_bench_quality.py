import random
import re

import pytest
import torch

import qops
from qops.bench import quantizers
from qops.bench.scores import per_token
from tests.cli.conftest import CONTEXT, WORDS
from tests.quantize.test_model import language_model

transformers = pytest.importorskip("transformers")


@pytest.fixture
def ids():
    return torch.tensor(random.Random(1).choices(range(len(WORDS)), k=6 * CONTEXT))


@pytest.fixture
def command(folder, prose, ids, tmp_path):
    (text := tmp_path / "news.txt").write_text(" ".join(WORDS[i] for i in ids))
    sizes = "--tuning", 2 * CONTEXT, "--tokens", 3 * CONTEXT, "--calibration-tokens", 200
    return "bench", "quality", folder, "--text", text, "--calibration", prose, *sizes, "--device", "cpu"


def rows(out):
    """Each line's figures, but for its seconds."""
    cells = re.findall(r"^\| ([\w-]+) +\|[^|]*\|(.*)", out, re.MULTILINE)
    return {name: [float(each) for each in re.findall(r"[-+]?[\d.]+", rest)] for name, rest in cells}


def add_peer(monkeypatch, name, quantize, module="json"):
    monkeypatch.setitem(quantizers.PEERS, name, quantizers.Peer(module, module, quantize))


@pytest.mark.parametrize(("flags", "part"), [((), slice(2, 5)), (("--tune",), slice(2))])
@torch.no_grad()
def test_it_matches_the_definitions_on_the_right_part(run, command, folder, ids, flags, part):
    windows = ids.view(-1, CONTEXT)[part]
    p, q = (
        model(windows).logits[:, :-1].double().log_softmax(-1)
        for model in (
            transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
            qops.from_pretrained(folder, qops.marlin_int4(64), dtype=torch.float32),
        )
    )
    losses, kls = -q.gather(2, windows[:, 1:, None]).mean((1, 2)), (p.exp() * (p - q)).sum(2).mean(1)
    perplexity, root = losses.mean().exp(), len(windows) ** 0.5
    expected = torch.stack([perplexity, perplexity * losses.std() / root, kls.mean(), kls.std() / root])

    code, out, err = run(*command, *flags, "--contenders", "qops-no-data")
    assert code == 0, err
    assert rows(out)["qops-no-data"] == pytest.approx(expected.tolist(), rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("ours", ["qops", "qops-thorough"])
def test_a_peer_gets_the_same_task_and_is_scored_by_its_weights(run, command, ours, monkeypatch):
    def twin(model, task, effort):
        assert (len(task.layers), len(task.windows), effort.steps) == (7, 200 // CONTEXT, 5)
        qops.quantize_(model, task.config, calibration=task.windows, thorough=ours != "qops")
        qops.quantize.model.dequantize_model(model)
        return model

    add_peer(monkeypatch, "gptq", twin)
    code, out, err = run(*command, "--contenders", f"{ours},gptq,qops-no-data", "--steps", 5)
    assert code == 0, err
    table = rows(out)
    assert table["gptq"] == [*table[ours], 0, 0]
    assert table["qops-no-data"][4] == pytest.approx(table["qops-no-data"][2] - table[ours][2], abs=2e-4)
    assert "The peers ran with Effort(steps=5" in out


def test_a_peer_that_leaves_floats_fails_the_run_and_the_rest_are_shown(run, command, monkeypatch):
    add_peer(monkeypatch, "awq", lambda model, *_: model)
    code, out, err = run(*command, "--contenders", "awq,qops-no-data")
    assert code == 1
    assert "different values in a group of layer 'model.layers.0.self_attn.q_proj'" in err
    assert list(rows(out)) == ["float", "qops-no-data"]


def test_bad_input_is_refused_before_any_work(refused, command, prose, monkeypatch):
    add_peer(monkeypatch, "awq", None, module="no_such_package")
    command = *command, "--contenders", "qops"
    assert "awq needs the package no_such_package" in refused(*command, "--contenders", "awq")
    assert "unknown contender 'hqq'" in refused(*command, "--contenders", "hqq")
    assert "the peers have no fp8" in refused(*command, "--scheme", "fp8")
    assert "is the calibration text too" in refused(*command, "--text", prose)
    assert "--tuning 999 leaves nothing of" in refused(*command, "--tuning", 999)


def test_windows_count_by_their_length():
    assert per_token(torch.tensor([30.0, 2.0]), torch.tensor([10, 6])) == pytest.approx((2, 1.25))


@torch.no_grad()
def test_gpt2_computes_the_same_with_linear_layers():
    model, ids = language_model("gpt2"), torch.randint(100, (2, 9))
    expected = model(ids).logits
    assert isinstance(quantizers.with_linear_layers(model).transformer.h[0].mlp.c_fc, torch.nn.Linear)
    torch.testing.assert_close(model(ids).logits, expected)
