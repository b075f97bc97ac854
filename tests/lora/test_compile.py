import random

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from qops.lora import AdapterPool
from tests.lora.adapters import Block, assert_near, write


def fifty_mixes(served, run):
    """Runs outside any block too, and swaps "c" and the DoRA adapter in and out of the same slot."""
    pool, choice = served.pool, random.Random(0)
    pool.unload("d")
    for _ in range(3):  # CUDA graphs are recorded on the second call
        assert_near(run(served.ids), served.expected([None] * 4))
    with torch.compiler.set_stance("fail_on_recompile"):
        for turn in range(50):
            guest = "cd"[turn % 2]
            pool.load(guest, served.folder / guest)
            names = choice.choices([*pool.names, None], k=4)
            with pool.use(names):
                assert_near(run(served.ids), served.expected(names))
            pool.unload(guest)
        assert_near(run(served.ids), served.expected([None] * 4))


@torch.no_grad()
def test_fifty_mixes_compile_once(served):
    """Elsewhere, a graph keeps the adapters it was captured with.

    https://github.com/sgl-project/sglang/issues/28371
    """
    mode = "reduce-overhead" if served.ids.is_cuda else None
    fifty_mixes(served, torch.compile(served.model, fullgraph=True, mode=mode))


def test_compiles_with_gradients_enabled(served):
    served.model.embed.requires_grad_()
    with served.pool.use(names := ["d", "a", None, "b"]):
        y = torch.compile(served.model, fullgraph=True, backend="aot_eager")(served.ids)
    assert_near(y, served.expected(names))


def test_dynamic_batches_share_one_graph_with_one_launch_for_q_k_and_v(served):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(served.model, fullgraph=True, dynamic=True, backend=counter)
    with served.pool.use(names := ["a", "b", None, "d"]):
        assert_near(compiled(served.ids), served.expected(names))
    with torch.compiler.set_stance("fail_on_recompile"):
        with served.pool.use(names := ["d", "a"]):
            assert_near(compiled(served.ids[:2].clone()), served.expected(names))
        assert_near(compiled(served.ids[:3].clone()), served.expected([None] * 3))
    calls = [node for node in counter.graphs[-1].graph.nodes if node.target is torch.ops.qops.lora]
    assert [len(node.args[0]) for node in calls] == [3, 1]


def test_a_graph_break_between_siblings(served):
    served.model.k_proj.register_forward_pre_hook(lambda *_: torch._dynamo.graph_break())
    compiled = torch.compile(served.model, backend="aot_eager")
    for names in (["a", "b", None, "d"], ["d", None, "a", "b"]):
        with served.pool.use(names):
            assert_near(compiled(served.ids), served.expected(names))


def test_compiled_code_refuses_a_batch_of_the_wrong_size(served):
    compiled = torch.compile(served.model, fullgraph=True, backend="eager")
    with served.pool.use(["a"] * 4):
        compiled(served.ids)
    for count in (1, 2, 3, 8):
        with served.pool.use(["a"] * count), pytest.raises(Exception, match="one entry for each sequence"):
            compiled(served.ids)


def test_a_pool_reaches_a_model_that_was_compiled_before_it(tmp_path):
    model, ids = Block().requires_grad_(False), torch.randint(50, (1, 3))
    merged = write(tmp_path / "a", model)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    bare = compiled(ids)
    pool = AdapterPool(compiled)
    pool.load("a", tmp_path / "a")
    with pool.use(["a"]):
        assert_near(compiled(ids), merged(ids))
    pool.close()
    assert torch.equal(compiled(ids), bare)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("captured_with", [["0"] * 8, None])
@torch.no_grad()
def test_a_graph_replays_with_eight_adapters_two_and_none(tmp_path, compiled, captured_with):
    """Elsewhere, a graph keeps the adapters it was captured with.

    https://github.com/sgl-project/sglang/issues/28371
    """
    model, ids = Block().cuda().half(), torch.randint(50, (8, 1), device="cuda")
    outputs = {str(i): write(tmp_path / str(i), model, rank=i + 1, dora=i == 7)(ids) for i in range(8)}
    outputs[None] = model(ids)
    pool, graph = AdapterPool(model, slots=8, max_rank=8), torch.cuda.CUDAGraph()
    run = torch.compile(model, fullgraph=True) if compiled else model
    pool.load("0", tmp_path / "0")
    with pool.use(captured_with) if captured_with else torch.no_grad():
        run(ids)
        with torch.cuda.graph(graph):
            y = run(ids)
    for name in "1234567":
        pool.load(name, tmp_path / name)

    for names in (list("76543210"), list("25252255"), [None] * 8, [*"7", *[None] * 6, *"1"]):
        with pool.use(names):
            graph.replay()
        assert_near(y, torch.stack([outputs[name][i] for i, name in enumerate(names)]))
    graph.replay()
    assert_near(y, outputs[None])
