"""Fusion under a plain `torch.compile`: its modes, its caches, and the user's own passes."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.codegen.common import custom_backend_passes, init_backend_registration
from torch._inductor.custom_graph_pass import CustomGraphModulePass, CustomGraphPass
from torch._inductor.utils import fresh_cache, run_and_get_code

import qops
from qops import fuse
from qops.fuse import hook, nodes
from qops.ops import define
from tests.fuse.models import BF16, Model, assert_near, assert_same, calls_in, decoder, each, layer, tokens
from tests.lora.adapters import write


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def qkv(device="cpu", **options):
    return Model(each, *(layer(n, device=device, **options) for n in (128, 72, 72)))


def ops_run(function, *args):
    """The ops of qops that a call starts, not counting those that they call in turn."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*args)
    ours = [event for event in profile.events() if "qops::" in event.name]
    return " ".join(event.name.split("::")[1] for event in ours if event.cpu_parent not in ours)


@torch.inference_mode()
def test_one_graph_with_a_gate_serves_every_m(device, as_on_hopper):
    def formula(x, gate, up, a, b):
        return F.silu(gate(x)) * up(x), a(x), b(x.flatten(0, 1))

    model = Model(formula, *(layer(device=device) for _ in range(4)))
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    _, (code,) = run_and_get_code(compiled, tokens(3, 5, device=device))
    assert_expected_inline(calls_in(code), """linear_many linear_many""")
    assert "'silu'" in code
    for m in 2, 17, 100:
        x = tokens(3, m, device=device)
        for y, ref in zip(compiled(x), model(x), strict=True):
            assert_near(y, ref)


def test_training(device):
    model, x = qkv(device, bias=True), tokens(5, device=device).requires_grad_()
    # From a warm cache, the backward pass's code comes too.
    got, (code, *_) = run_and_get_code(torch.compile(model, fullgraph=True), x)
    assert calls_in(code) == "linear_many"
    assert_same(got, model(x))
    grads = [torch.randn_like(y) for y in got]
    inputs = x, *(one.bias for one in model.layers)
    for grad, ref in zip(*(torch.autograd.grad(y, inputs, grads) for y in (got, model(x))), strict=True):
        assert_near(grad, ref)


@torch.no_grad()
def test_the_switch_and_the_source_are_part_of_each_cache_key(monkeypatch):
    model, x = qkv(), tokens(5)

    def compile_anew():
        torch.compiler.reset()
        counters.clear()
        compiled = torch.compile(model, fullgraph=True)
        assert_same(compiled(x), model(x))
        hits = counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"]
        return ops_run(compiled, x), hits

    with fresh_cache():
        for hits in (0, 0), (1, 1):
            assert compile_anew() == ("linear_many", hits)
            with monkeypatch.context() as patch:
                patch.setenv("QOPS_FUSION", "0")
                assert compile_anew() == ("linear linear linear", hits)
        monkeypatch.setattr(hook, "_SOURCE_HASH", b"another release")
        assert compile_anew() == ("linear_many", (0, 0))


def test_the_switch_refuses_other_values(monkeypatch):
    monkeypatch.setenv("QOPS_FUSION", "off")
    with pytest.raises(Exception, match="QOPS_FUSION must be 0 or 1, got 'off'"):
        torch.compile(qkv(), fullgraph=True)(tokens(5))


@torch.no_grad()
def test_the_users_passes_run_first_and_the_config_stays(monkeypatch):
    seen = []

    class Count(CustomGraphPass, CustomGraphModulePass):
        def __call__(self, graph):
            nodes = getattr(graph, "graph", graph).nodes
            seen.append([node.target for node in nodes].count(torch.ops.qops.linear.default))

        def uuid(self):
            return "count"

    init_backend_registration()
    monkeypatch.setitem(custom_backend_passes, "cpu", Count())
    with fresh_cache(), config.patch(post_grad_custom_pre_pass=Count(), post_grad_custom_post_pass=Count()):
        before = {name: repr(value) for name, value in config.get_config_copy().items() if "pass" not in name}
        _, (code,) = run_and_get_code(torch.compile(qkv(), fullgraph=True), tokens(5))
        assert (
            before.items() <= {name: repr(value) for name, value in config.get_config_copy().items()}.items()
        )
    assert (seen, calls_in(code)) == ([3, 3, 3], "linear_many")


def test_without_a_private_name_of_inductor_layers_run_unfused(monkeypatch):
    model, x = qkv(), tokens(5)
    monkeypatch.setattr(define, "ON_TRACE", list(define.ON_TRACE))
    monkeypatch.setattr(fuse, "ON_TRACE", define.ON_TRACE)
    monkeypatch.delattr("torch._inductor.codegen.common.custom_backend_passes")
    for name in "hook", "inductor":
        monkeypatch.delitem(sys.modules, f"qops.fuse.{name}", raising=False)
        monkeypatch.delattr(fuse, name, raising=False)
    with pytest.warns(UserWarning, match="run unfused.*custom_backend_passes") as caught:
        assert_same(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))
    assert sum("unfused" in str(warning.message) for warning in caught) == 1


def test_importing_qops_leaves_inductor_alone():
    check = "import sys, qops; assert 'torch._inductor.codegen.common' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_an_exported_graph_holds_the_ordinary_ops():
    program = torch.export.export(qkv(), (tokens(5),)).run_decompositions()
    assert [str(node.target) for node in program.graph.nodes if "qops" in str(node.target)] == [
        "qops.linear.default"
    ] * 3


@torch.no_grad()
def test_adapters_update_the_results_of_a_fused_call(device, tmp_path):
    model = Model(each, *(torch.nn.Linear(256, n, False) for n in (64, 72)))
    write(tmp_path / "a", model, ["layers.0", "layers.1"])
    qops.quantize_(model.to(device, BF16), qops.marlin_int4())
    pool, x = qops.lora.AdapterPool(model, dora=False), tokens(2, 3, device=device)
    pool.load("a", tmp_path / "a")
    with pool.use(["a", None]):
        got, (code,) = run_and_get_code(torch.compile(model, fullgraph=True), x)
        for y, ref in zip(got, model(x), strict=True):
            assert_near(y, ref)
    assert not torch.equal(got[0][0], model(x)[0][0])
    assert_expected_inline(calls_in(code), """linear_many lora lora""")


@pytest.mark.gpu
@torch.no_grad()
def test_reduce_overhead():
    model = qkv("cuda")
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    counters.clear()
    for step in range(6):
        if step == 4:
            model.load_state_dict(qkv("cuda").state_dict())
        x = tokens(5, device="cuda")
        assert_same(compiled(x), model(x))
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
@torch.no_grad()
def test_a_llama_block_is_four_launches():
    if not nodes.on_hopper(torch.device("cuda")):
        pytest.skip("needs the wgmma kernel")
    model, ids = decoder("llama", "cuda"), torch.randint(100, (1, 5), device="cuda")
    compiled = torch.compile(lambda: model(ids, use_cache=False).last_hidden_state, fullgraph=True)
    y, (code,) = run_and_get_code(compiled)
    assert_near(y, model(ids).last_hidden_state)
    assert "'silu'" in code
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        compiled()
        torch.cuda.synchronize()
    kernels = [event.name for event in profile.events()]
    assert [sum(ours in name for name in kernels) for ours in ("wgmma_gemm", "normalize")] == [4, 1], kernels
