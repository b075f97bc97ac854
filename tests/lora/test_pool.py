import copy
import io
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import qops
from qops.lora import AdapterPool
from tests.lora.adapters import Block, assert_near, write

MIX = ["d", None, "a", "b"]


def assert_serves(served, names):
    assert_near(served.model(served.ids), served.expected(names))


def test_a_mixed_batch_leaves_base_rows_their_bits(served):
    bare = served.model(served.ids)
    with served.pool.use(MIX), torch.inference_mode():
        assert_serves(served, MIX)
        assert torch.equal(served.model(served.ids)[1], bare[1])


@pytest.mark.parametrize("shape", [(), (1,), (300,), (2, 3), (0,)], ids=str)
def test_sequences_of_any_shape(device, tmp_path, shape):
    model = nn.Sequential(nn.Linear(40, 24)).to(device)
    merged = write(tmp_path / "a", model, dora=True)
    x = torch.randn(2, *shape, 80, device=device)[..., ::2]
    expected = torch.stack([model(x[0]), merged(x[1])])
    pool = AdapterPool(model)
    pool.load("a", tmp_path / "a")
    with pool.use([None, "a"]):
        torch.testing.assert_close(model(x), expected, rtol=0, atol=1e-5 if device == "cpu" else 2e-2)
    with pool.use(["a"]):
        torch.testing.assert_close(
            model(x[1]) if not shape else model(x[1:])[0], expected[1], rtol=0, atol=2e-2
        )


def test_the_update_sees_the_input_of_a_w4a8_layer_unquantized(device, tmp_path):
    model = nn.Sequential(nn.Linear(128, 64)).to(device)
    qops.quantize_(model, qops.qqq_w4a8())
    merged, x = write(tmp_path / "a", model), torch.randn(2, 5, 128, device=device)
    expected = model(x) + x @ (merged[0].weight - model[0].weight.dequantize()).T
    pool = AdapterPool(model)
    pool.load("a", tmp_path / "a")
    with pool.use(["a", "a"]):
        assert_near(model(x), expected)


def test_siblings_with_other_inputs_or_called_alone(tmp_path):
    class CrossAttention(Block):
        def forward(self, x, memory):
            return torch.cat([self.k_proj(memory), self.q_proj(x), self.v_proj(memory), self.v_proj(x)], -1)

    model, (x, memory) = CrossAttention(), torch.randn(2, 1, 3, 64)
    merged, bare = write(tmp_path / "a", model), model.q_proj(memory)
    pool = AdapterPool(model)
    pool.load("a", tmp_path / "a")
    with pool.use(["a"]):
        assert_near(model(x, memory), merged(x, memory))
        assert_near(model.v_proj(input=x), merged.v_proj(x))
    assert torch.equal(model.q_proj(memory), bare)


def test_pytorchs_encoder_layer_keeps_off_its_fast_path(tmp_path):
    model, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), torch.randn(1, 3, 16)
    merged = write(tmp_path / "a", model, ["linear1"])
    pool = AdapterPool(model)
    pool.load("a", tmp_path / "a")
    with pool.use(["a"]), torch.no_grad():
        assert_near(model(x), merged(x))


def test_blocks_nest_and_unwind_after_an_exception(served):
    with served.pool.use(MIX):
        with pytest.raises(KeyError), served.pool.use(["b"] * 4):
            assert_serves(served, ["b"] * 4)
            with pytest.raises(ValueError, match="'d' is in use"):
                served.pool.unload("d")
            raise KeyError
        with pytest.raises(ValueError, match="unknown adapter 'z'"), served.pool.use(["a", "z", None, None]):
            pass
        assert_serves(served, MIX)
    assert_serves(served, [None] * 4)
    served.pool.unload("d")


def test_threads_take_turns(served):
    results = {}

    def request(name):
        with served.pool.use([name] * 4):
            results[name] = served.model(served.ids)

    threads = [threading.Thread(target=request, args=(name,)) for name in "ab"]
    with served.pool.use(MIX):
        for thread in threads:
            thread.start()
            thread.join(0.05)
        assert_serves(served, MIX)
    for name, thread in zip("ab", threads, strict=True):
        thread.join()
        assert_near(results[name], served.expected([name] * 4))


def test_a_slot_keeps_no_trace_of_its_last_tenant(served):
    stale = served.pool.use(["d"] * 4)
    served.pool.unload("d")
    served.pool.load("c", served.folder / "c")
    with pytest.raises(ValueError, match="unknown adapter 'd'"), stale:
        pass
    with served.pool.use(["c", "a", "c", "b"]):
        served.pool.load("d", served.folder / "d")
        assert_serves(served, ["c", "a", "c", "b"])


@pytest.mark.parametrize("count", [1, 2, 3, 8, 12])
def test_the_batch_must_match_the_names(served, count):
    message = f"has {count} where embed got a batch of 4"
    with served.pool.use(["a"] * count), pytest.raises(ValueError, match=message):
        served.model(served.ids)


def test_misuse_is_refused(served):
    pool = served.pool
    with pytest.raises(ValueError, match="'a' is already loaded"):
        pool.load("a", served.folder / "c")
    pool.load("c", served.folder / "c")
    with pytest.raises(ValueError, match="the pool is full"):
        pool.load("e", served.folder / "c")
    with pytest.raises(ValueError, match="unknown adapter 'e'"):
        pool.unload("e")
    with pytest.raises(TypeError, match="expected a list"), pool.use("abcd"):
        pass
    with pytest.raises(ValueError, match="got 0"), pool.use([]):
        pass
    with pytest.raises(ValueError, match="already has an AdapterPool"):
        AdapterPool(served.model)
    with pool.use(list("abcd")):
        with pytest.raises(ValueError, match="in use"):
            pool.close()
        assert_serves(served, "abcd")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"slots": 0}, "slots must be 1 or more"),
        ({"slots": 2.0}, "slots must be an integer"),
        ({"max_rank": 257}, "from 1 to 256"),
        ({"layers": ["q_proj", "typo"]}, "'typo' matches no layer"),
        ({"layers": lambda module, name: False}, "no linear layer"),
    ],
)
def test_bad_settings(options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        AdapterPool(Block(), **options)


def test_memory_is_for_the_covered_layers_alone():
    def nbytes(**options):
        return AdapterPool(Block(), slots=3, max_rank=16, dora=False, **options).nbytes

    factors, rank_and_scale = 3 * 16 * (160 + 50) * 4, 3 * 8
    assert nbytes(layers=["q_proj", "out"]) - nbytes(layers="q_proj") == factors + rank_and_scale
    assert repr(AdapterPool(Block())) == "AdapterPool(0 of 8 slots taken, max_rank=16, 5 layers, 422kB)"


def test_the_model_looks_the_same_and_close_gives_it_back():
    model = Block()
    before = repr(model), list(model.state_dict()), [set(vars(m)) for m in model.modules()]
    pool = AdapterPool(model)
    assert (repr(model), list(model.state_dict())) == before[:2]
    pool.close()
    assert [set(vars(m)) for m in model.modules()] == before[2]
    with pytest.raises(ValueError, match="closed"), pool.use([None]):
        pass
    AdapterPool(model)


def test_a_copy_of_the_model_is_apart_from_the_pool(served):
    file = io.BytesIO()
    torch.save(served.model, file)
    for twin in (copy.deepcopy(served.model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        with served.pool.use(MIX):
            assert_near(twin(served.ids), served.expected([None] * 4))
        pool = AdapterPool(twin)
        pool.load("c", served.folder / "c")
        with pool.use(["c"] * 4):
            assert_near(twin(served.ids), served.expected(["c"] * 4))


def test_autocast_and_a_cast_model_work_and_a_moved_one_is_refused(served, device):
    with served.pool.use(MIX):
        with torch.autocast(device, torch.float16):
            assert_near(served.model(served.ids), served.expected(MIX), 1e-2)
        assert_near(served.model.half()(served.ids), served.expected(MIX), 1e-2)
        with pytest.raises(ValueError, match="embed has moved to meta"):
            served.model.to("meta")(served.ids.to("meta"))


def test_gradients_pass_outside_a_block_and_are_refused_inside(served):
    served.model.embed.requires_grad_()
    served.model(served.ids).sum().backward()
    assert served.model.embed.weight.grad.any()
    with served.pool.use(MIX), pytest.raises(RuntimeError, match="for inference"):
        served.model(served.ids).sum().backward()


def test_importing_qops_imports_no_extra():
    extras = "{'safetensors', 'huggingface_hub', 'transformers', 'peft'}"
    subprocess.run(
        [sys.executable, "-c", f"import qops, sys; assert not {extras} & set(sys.modules)"], check=True
    )


def test_the_example_in_the_docs(fixtures, tmp_path, monkeypatch, capsys):
    pytest.importorskip("transformers")
    folders = {"base": "base", "sql": "r8_qv", "poetry": "r16_all_linear", "legal": "dora"}
    for name, folder in folders.items():
        (tmp_path / name).symlink_to(fixtures / "adapters" / folder)
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs/guide/lora.md").read_text(encoding="utf-8")
    example, scope = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {}
    exec(example, scope)
    assert len({tuple(answer) for answer in scope["answers"].tolist()}) == 3
    assert scope["pool"].names == ["sql", "legal"]
    assert "2 of 8 slots taken" in capsys.readouterr().out
