"""Whose block a call is in: across threads, tasks, generators and copies of the model."""

import asyncio
import contextlib
import contextvars
import copy
import gc
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch

from qops.lora.pool import routing_of
from tests.lora.adapters import assert_near

on_the_cpu = pytest.mark.parametrize("device", ["cpu"])


def in_a_thread(job):
    with ThreadPoolExecutor(1) as worker:
        return worker.submit(job).result(120)


def check(served, name, count=4, model=None):
    model = served.model if model is None else model
    assert_near(model(served.ids[:count].clone()), served.expected([name] * count))


def stream(served, name, count=4, model=None):
    with served.pool.use([name] * count):
        while True:
            yield check(served, name, count, model)


@on_the_cpu
def test_tasks_keep_their_blocks_and_hand_them_on(served):
    async def child(name):
        check(served, name)

    async def request(name):
        with served.pool.use([name] * 4):
            await asyncio.sleep(0)
            check(served, name)
            await asyncio.gather(child(name), asyncio.to_thread(check, served, name))
            late = asyncio.create_task(child(name))
        with pytest.raises(RuntimeError, match="has ended"):
            await late

    async def serve():
        await asyncio.gather(*map(request, ["a", "b", None, "d"]))
        check(served, None)

    asyncio.run(serve())


@on_the_cpu
def test_a_generator_keeps_its_block_wherever_it_runs(served):
    a, b = stream(served, "a"), stream(served, "b")
    for steps in (a, b, a, b):
        next(steps)
    in_a_thread(lambda: next(a))
    with served.pool.use(["d"] * 4):
        next(a)
        check(served, "d")
    with pytest.raises(RuntimeError, match="outside use"):
        check(served, None)
    in_a_thread(a.close)
    next(b)
    del b, steps
    gc.collect()
    check(served, None)
    served.pool.close()


@on_the_cpu
def test_asynchronous_generators_in_one_task(served):
    async def tokens(name):
        with served.pool.use([name] * 4):
            for _ in range(2):
                await asyncio.sleep(0)
                yield check(served, name)

    async def serve():
        a, b = tokens("a"), tokens("b")
        for steps in (a, b, a, b):
            await anext(steps)
        with pytest.raises(RuntimeError, match="the generator's or its consumer's"):
            await asyncio.to_thread(check, served, "b")
        await a.aclose(), await b.aclose()
        await asyncio.to_thread(check, served, None)

    asyncio.run(serve())


@on_the_cpu
def test_a_block_within_a_context_manager_or_a_decorator_is_its_callers(served):
    @contextlib.contextmanager
    def tenant(name):
        with contextlib.ExitStack() as stack:
            yield stack.enter_context(served.pool.use([name] * 4))

    @contextlib.asynccontextmanager
    async def later(name):
        with tenant(name):
            yield

    async def request():
        async with later("b"):
            await asyncio.to_thread(check, served, "b")

    with tenant("a"):
        check(served, "a")
        asyncio.run(request())
        served.pool.use(["d"] * 4)(check)(served, "d")


@on_the_cpu
def test_a_thread_needs_a_block_or_a_context_and_never_hangs(served):
    with served.pool.use(["a"] * 4):
        with pytest.raises(RuntimeError, match="outside use"):
            in_a_thread(lambda: check(served, None))
        context = contextvars.copy_context()
        in_a_thread(lambda: context.run(check, served, "a"))
        in_a_thread(lambda: next(stream(served, "b")))
        check(served, "a")


@on_the_cpu
def test_a_thread_waits_for_a_block_that_is_at_work(served, monkeypatch):
    monkeypatch.setattr("qops.lora.routes.IDLE_SECONDS", 60)
    with ThreadPoolExecutor(1) as worker:
        with served.pool.use(["a"] * 4):
            other = worker.submit(next, stream(served, "b"))
            wait([other], 0.1)
            assert not other.done()
        other.result(120)


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("compiled", [False, True])
def test_calls_that_overlap(served, compiled):
    """Both threads are within the model at once, between siblings that got the very same tensor."""
    meeting = threading.Barrier(1)

    def meet(graph, _):
        return lambda *args: (meeting.wait(), graph(*args), meeting.wait())[1]

    model = torch.compile(served.model, fullgraph=True, backend=meet) if compiled else served.model
    if compiled:
        # Here, since without a GPU torch 2.11 can crash once a thread that compiled has ended.
        check(served, None, 4, model)
    else:
        x = served.model.embed(served.ids)
        served.model.embed.register_forward_hook(lambda *_: x)
        expected = {}
        for name in "ab":
            with served.pool.use([name] * 4):
                expected[name] = model(served.ids)
        served.expected = lambda names: expected[names[0]]
        served.model.k_proj.register_forward_pre_hook(lambda *_: (meeting.wait(), None)[1])
    meeting = threading.Barrier(2, timeout=120)
    with ThreadPoolExecutor(2) as workers:
        list(workers.map(lambda name: next(stream(served, name, 4, model)), "ab"))


def test_compiled_code_follows_the_caller_and_compiles_once(served):
    model = torch.compile(served.model, fullgraph=True, dynamic=True, backend="eager")
    check(served, None, 4, model)
    with torch.compiler.set_stance("fail_on_recompile"):
        a, b = stream(served, "a", 2, model), stream(served, "b", 3, model)
        for steps in (a, b, a, b):
            next(steps)
    for _ in range(9):  # which is more often than a function may be compiled
        with pytest.raises(RuntimeError, match="outside use"):
            check(served, None, 3, model)
    with torch.compiler.set_stance("fail_on_recompile"):
        in_a_thread(lambda: next(a))
        a.close(), b.close()
        check(served, None, 3, model)


@on_the_cpu
def test_a_compiled_function_may_open_a_block(served):
    @torch.compile(backend="eager")
    def answer(names):
        with served.pool.use(names):
            return served.model(served.ids)

    for name in "ab":
        assert_near(answer([name] * 4), served.expected([name] * 4))
    check(served, None)


@on_the_cpu
def test_a_copy_that_is_made_in_a_block_is_in_none(served):
    with served.pool.use(["a"] * 4):
        twin = copy.deepcopy(served.model)
        check(served, None, model=twin)
    check(served, None, 2, twin)


@on_the_cpu
def test_threads_that_take_turns_read_one_address(served):
    """Otherwise `mode="reduce-overhead"` would record a graph for each."""
    check(served, None)
    in_a_thread(lambda: next(stream(served, "a")))
    check(served, None)
    assert len(served.pool._routes.tables) == 1


@on_the_cpu
def test_graphs_read_the_mix_of_whoever_holds_the_routing(served):
    held, (table,) = routing_of(served.model.q_proj), served.pool._routes.replayed.buffers.values()

    def slots(name):
        with served.pool.use([name, None]):
            while True:
                with held():
                    seen = table[:2].tolist()
                yield seen

    a, b = slots("a"), slots("b")
    assert [next(steps) for steps in (a, b, a)] == [[0, -1], [1, -1], [0, -1]]
    assert table[0] == 1
    a.close(), b.close()
    served.pool.close()
    assert table[0] == -1 and routing_of(served.model) is None


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.usefixtures("impatient")
@torch.no_grad()
def test_reduce_overhead_follows_the_caller(served):
    model = torch.compile(served.model, fullgraph=True, mode="reduce-overhead")
    a, b = stream(served, "a", 4, model), stream(served, "d", 4, model)
    for steps in (a, b) * 4:
        next(steps)
    a.close(), b.close()
    check(served, None, 4, model)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("is_held", [False, True])
def test_blocks_overlap_unless_a_graph_is_replayed_by_hand(served, is_held):
    held, graph = routing_of(served.model), torch.cuda.CUDAGraph()
    served.model(served.ids)
    with held() if is_held else contextlib.nullcontext(), torch.cuda.graph(graph):
        y = served.model(served.ids)

    def replay(_):
        with held():
            graph.replay()
        return y

    a, b = stream(served, "a", 4, replay), stream(served, "d", 4, replay)
    next(a)
    with contextlib.nullcontext() if is_held else pytest.raises(RuntimeError, match="A replay cannot tell"):
        next(b)
    next(a)
    a.close(), b.close()
