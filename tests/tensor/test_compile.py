"""Quantized models under torch.compile, torch.export and CUDA graphs."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend

from qops import marlin_fp8, marlin_int4, marlin_int8, marlin_nvfp4, quantize_
from qops.tensor import from_plain
from tests.support.weights import assert_linear, random_plain

N, K = 72, 256


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def small_model(device, config=None):
    """Only exact ops lie between its products, so a compiled model must give the same bits."""
    model = nn.Sequential(nn.Linear(K, N), nn.ReLU(), nn.Linear(N, 40, bias=False)).to(device, torch.bfloat16)
    quantize_(model, config or marlin_int4())
    return model


def tokens(m, device):
    return torch.randn(m, K, dtype=torch.bfloat16, device=device)


@torch.no_grad()
def test_a_layer_is_one_op_whose_weights_a_cuda_graph_need_not_copy():
    calls, copied = [], []

    def inspect(graph, inputs):
        static = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        calls.extend(str(node.target) for node in graph.graph.nodes if node.op == "call_function")
        copied.extend(t.shape for i, t in enumerate(inputs) if i not in static)
        return graph

    torch.compile(small_model("cpu"), fullgraph=True, backend=aot_autograd(fw_compiler=inspect))(
        tokens(3, "cpu")
    )
    assert_expected_inline(" ".join(calls), """qops.linear.default aten.relu.default qops.linear.default""")
    assert copied == [(3, K)]


@pytest.mark.parametrize("how", ["dynamic=True", "mark_dynamic"])
def test_one_graph_serves_every_m(how, device):
    model, counter = small_model(device), CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, fullgraph=True, backend=counter, dynamic=how == "dynamic=True" or None)
    with torch.inference_mode():
        for m in 5, 2, 17, 64, 300:
            x = tokens(m, device)
            if how == "mark_dynamic":
                torch._dynamo.mark_dynamic(x, 0)
            assert torch.equal(compiled(x), model(x))
    assert counter.frame_count == 1


def test_compiled_backward(device):
    model, x = small_model(device), tokens(5, device).requires_grad_()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    got, expected = (torch.autograd.grad(m(x).sum(), (x, model[0].bias)) for m in (compiled, model))
    torch.testing.assert_close(got, expected)


def test_compiled_autocast(device):
    model, x = small_model(device).float(), tokens(5, device).float()
    with torch.autocast(device, torch.bfloat16):
        y = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
        assert y.dtype == torch.bfloat16
        assert torch.equal(y, model(x))


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: F.linear(x, weight=w),
        lambda x, w: x @ w.T,
        lambda x, w: torch.addmm(x.new_zeros(w.shape[0]), x, w.t()),
        lambda x, w: x.mm(w.to(x.dtype).transpose(0, 1)),
    ],
)
def test_spellings_compile_on_strided_input(product, device):
    plain, x = (
        random_plain("int4_act_order", N, K, device=device),
        tokens(10, device).view(5, -1)[:, 1 : K + 1],
    )
    compiled = torch.compile(product, fullgraph=True, backend="aot_eager")
    assert_linear(compiled(x, from_plain(plain, x.dtype)), x, plain)


@pytest.mark.parametrize("kind", ["int4_g128", "int4_act_order", "int8_channel", "nvfp4", "qqq_g64"])
def test_slices_compile(kind, device):
    w = from_plain(random_plain(kind, N, 136, device=device), torch.bfloat16)
    x = tokens(5, device)[:, :136]

    def cut(x, w):
        return x[:, 7:130] @ w[:, 7:130].T, w[3:40, 5::3].dequantize(), w.T.chunk(2)[1].dequantize()

    y, *parts = torch.compile(cut, fullgraph=True, backend="aot_eager")(x, w)
    expected, *expected_parts = cut(x, w)
    torch.testing.assert_close(parts, expected_parts, rtol=0, atol=0)
    torch.testing.assert_close(y, expected, rtol=2**-7, atol=1e-4)  # the sum's order may differ


def test_dequantize_compiles():
    w = from_plain(random_plain("nvfp4", N, K), torch.float32)
    compiled = torch.compile(lambda w: w.dequantize(), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(w), w.dequantize())


@pytest.mark.filterwarnings("error:MarlinQTensor")
@pytest.mark.parametrize("reset", [False, True], ids=["guards", "caches on disk"])
def test_code_compiled_for_one_scheme_never_serves_another(reset, device):
    x = tokens(5, device)
    symmetric = marlin_int4(64, symmetric=True)
    for config in symmetric, marlin_int4(64), marlin_int4(32), marlin_int8(-1), marlin_fp8(), marlin_nvfp4():
        if reset:
            torch.compiler.reset()
        model = small_model(device, config)[:1]
        with torch.no_grad():
            assert torch.equal(torch.compile(model, fullgraph=True)(x), model(x))


def test_a_compiled_model_follows_new_weights_and_can_still_be_cast(device):
    model, source, x = small_model(device), small_model(device), tokens(5, device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        compiled(x)
        model.load_state_dict(source.state_dict())
        assert torch.equal(compiled(x), source(x))
        model.half()
        assert torch.equal(compiled(x.half()), source.half()(x.half()))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict, device):
    model, x = small_model(device), tokens(33, device)
    shapes = ({0: torch.export.Dim("m")},)
    program = torch.export.export(model, (tokens(5, device),), dynamic_shapes=shapes, strict=strict)
    assert torch.equal(program.module()(x), model(x))
    lowered = program.run_decompositions()
    assert [node.target for node in lowered.graph.nodes].count(torch.ops.qops.linear.default) == 2
    for saved in program, lowered:
        file = io.BytesIO()
        torch.export.save(saved, file)
        file.seek(0)
        assert torch.equal(torch.export.load(file).module()(x), model(x))
    twin = copy.deepcopy(model)
    assert torch.equal(model.to("cpu", torch.float16)(x.cpu().half()), twin.cpu().half()(x.cpu().half()))


@pytest.mark.gpu
@torch.no_grad()
def test_reduce_overhead_replays_a_graph():
    model = small_model("cuda")
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    torch._dynamo.utils.counters.clear()
    for step in range(6):
        if step == 4:
            model.load_state_dict(small_model("cuda").state_dict())
        x = tokens(5, "cuda")
        assert torch.equal(compiled(x), model(x))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
@torch.no_grad()
def test_a_captured_graph_follows_its_input_and_new_weights():
    model, source, x = small_model("cuda"), small_model("cuda"), tokens(5, "cuda")
    model(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y, dense = model(x), model[0].weight.dequantize()
    x.normal_()
    graph.replay()
    assert torch.equal(y, model(x))
    model.load_state_dict(source.state_dict())
    graph.replay()
    assert torch.equal(y, source(x))
    assert torch.equal(dense, source[0].weight.dequantize())


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@torch.no_grad()
def test_generate_compiles_with_a_static_cache(family, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 96}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=100, bos_token_id=0, eos_token_id=None, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()
    quantize_(model, marlin_int4())
    eager, counter = copy.deepcopy(model), CompileCounterWithBackend("aot_eager")
    model.forward = torch.compile(model.forward, fullgraph=True, backend=counter)
    prompt = torch.randint(100, (1, 7), device=device)
    options = {
        "max_new_tokens": 5,
        "do_sample": False,
        "cache_implementation": "static",
        "disable_compile": True,
    }
    got, expected = (
        m.generate(prompt, output_logits=True, return_dict_in_generate=True, **options)
        for m in (model, eager)
    )
    torch.testing.assert_close(got.logits, expected.logits, rtol=0.01, atol=0.01)
    assert counter.frame_count == 2  # the prompt, and every later token
