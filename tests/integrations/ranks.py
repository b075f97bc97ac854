"""What each process of test_dtensor.py runs: `python -m tests.integrations.ranks RANK SIZE FOLDER`.

Every rank draws the same random numbers, so each also holds the unsharded answer.
"""

import copy
import functools
import itertools
import json
import re
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import qops
from qops.tensor import from_plain
from tests.lora.adapters import assert_near, write
from tests.quantize.test_model import language_model
from tests.support.experts import random_case
from tests.support.weights import A8_KINDS, KINDS, random_plain

CASES = {}
# Compiling and transformers take seconds in each process, and more ranks would show nothing new.
TWO_RANKS_ONLY = {
    "compiled_code_keeps_schemes_apart",
    "compiled_adapter_pool",
    "data_parallel_peft",
    "fully_sharded_peft_in_mixed_precision",
    "the_example_in_the_docs",
}


def cases(size):
    return [name for name in CASES if size == 2 or name not in TWO_RANKS_ONLY]


def case(check):
    CASES[check.__name__] = check
    return check


def layer(kind, n, k):
    module = nn.Linear(k, n)
    w = from_plain(random_plain(kind, n, k), torch.float32)
    module.weight = nn.Parameter(w, requires_grad=False)
    return module


def mlp(kind, hidden=328):
    """At 2 and at 4 ranks, the shards of 328 cut through a tile and through a group of any size."""
    return nn.Sequential(layer(kind, hidden, 72), nn.ReLU(), layer(kind, 40, hidden))


def shard(model, mesh, local=True, **options):
    plan = {"0": ColwiseParallel(use_local_output=local), "2": RowwiseParallel()}
    return parallelize_module(copy.deepcopy(model), mesh, plan, **options)


def assert_same_weights(sharded, whole):
    for i in 0, 2:
        assert isinstance(sharded[i].weight.to_local(), qops.MarlinQTensor)
        assert torch.equal(sharded[i].weight.dequantize().full_tensor(), whole[i].weight.dequantize())


def weight_only(kind, mesh, folder):
    whole, x = mlp(kind), torch.randn(2, 3, 72)
    for source in 0, None:
        sharded = shard(whole, mesh, src_data_rank=source)
        assert_same_weights(sharded, whole)
        assert_near(sharded(x), whole(x))


def w4a8(kind, mesh, folder):
    """A rank rounds its own share of each token, so the exact answer is the sum of the shares' products."""
    whole, x = mlp(kind), torch.randn(2, 3, 72)
    sharded, hidden = shard(whole, mesh), whole[:2](x)
    assert_same_weights(sharded, whole)
    shares = zip(hidden.chunk(mesh.size(), -1), whole[2].weight.chunk(mesh.size(), 1), strict=True)
    assert_near(sharded(x), sum(h @ w.T for h, w in shares) + whole[2].bias)
    assert_near(sharded(x), whole(x), 0.02)  # two roundings to int8 differ by about 1%


CASES |= {kind: functools.partial(weight_only, kind) for kind in KINDS}
CASES |= {kind: functools.partial(w4a8, kind) for kind in A8_KINDS if "fp8" not in kind}


@case
def uneven_shards(mesh, folder):
    for kind in "int4_g64", "int4_act_order", "int8_channel", "int4_offsets", "mxfp4":
        whole, x = mlp(kind, hidden=131), torch.randn(5, 72)
        sharded = shard(whole, mesh, local=False)
        assert_same_weights(sharded, whole)
        assert_near(sharded(x), whole(x))


@case
def the_source_rank_decides(mesh, folder):
    models, x = [mlp("int4_act_order") for _ in range(mesh.size())], torch.randn(5, 72)
    mine = models[mesh.get_rank()]
    assert_near(shard(mine, mesh)(x), models[0](x))
    dist.broadcast(mine[2].weight.data, src=1)
    assert torch.equal(mine[2].weight, models[1][2].weight)
    replica = distribute_tensor(mine[0].weight, mesh, [Replicate()])
    assert torch.equal(replica.to_local(), models[0][0].weight)


@case
def a_rank_holds_its_share_and_reduces_once(mesh, folder):
    whole = mlp("int4_g64", hidden=512)
    sharded, x = shard(whole, mesh), torch.randn(5, 72)
    for i in 0, 2:
        assert sharded[i].weight.to_local().nbytes * mesh.size() == whole[i].weight.nbytes
    with CommDebugMode() as traffic:
        assert_near(sharded(x), whole(x))
    assert traffic.get_total_counts() == 1


@case
def modes_and_gradients(mesh, folder):
    whole, x = mlp("int4_act_order"), torch.randn(2, 3, 72, requires_grad=True)
    sharded = shard(whole, mesh)
    for view in lambda x: x, lambda x: x.view(6, -1), lambda x: x[:, -1:], lambda x: x[None].transpose(1, 2):
        assert_near(*(torch.autograd.grad(m(view(x)).square().sum(), x)[0] for m in (sharded, whole)))
        with torch.inference_mode():
            assert_near(sharded(view(x.detach())), whole(view(x.detach())))
    x = x.detach()
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(sharded(x), whole(x), 0.02)
    assert_near(sharded.bfloat16()(x.bfloat16()), whole.bfloat16()(x.bfloat16()), 0.02)


@case
def compiled_code_keeps_schemes_apart(mesh, folder):
    x = torch.randn(5, 3, 72)[:, 1:]
    for kind in "int4_act_order", "int8_g32":
        whole = mlp(kind)
        torch.compiler.reset()
        with torch.no_grad():
            assert_near(torch.compile(shard(whole, mesh), fullgraph=True)(x), whole(x))


def spread(t, mesh, placement):
    if placement != Partial():
        return distribute_tensor(t, mesh, [placement], src_data_rank=None).clone()
    return DTensor.from_local(t / mesh.size(), mesh, [placement])


@case
def lora_ops(mesh, folder):
    """Every placement of the outputs, with inputs that suit it and inputs that have to move."""
    x, y, v = torch.randn(4, 6, 22), torch.randn(4, 6, 18), torch.randn(4, 6, 8)
    a, b = torch.randn(3, 8, 22), torch.randn(3, 18, 8)
    slots, ranks, scales = torch.tensor([2, -1, 0, 1]), torch.tensor([[8, 3, 5]]).int(), torch.rand(1, 3)
    calls = {
        torch.ops.qops.lora: (y, x, lambda y, x: ([y], x, [a], [b], slots, ranks, scales)),
        torch.ops.qops.lora_shrink: (v, x, lambda v, x: ([v], x, [a], slots, ranks)),
        torch.ops.qops.lora_expand: (y, v, lambda y, v: ([y], [v], [b], slots, ranks, scales)),
    }
    placements = Replicate(), Partial(), Shard(0), Shard(1), Shard(2)
    for op, (output, source, arguments) in calls.items():
        op(*arguments(expected := output.clone(), source))
        for target, origin in itertools.product(placements, [Replicate(), Partial(), Shard(2)]):
            op(*arguments(got := spread(output, mesh, target), spread(source, mesh, origin)))
            assert got.placements == (target,)
            assert_near(got.full_tensor(), expected)

    operands = spread(x, mesh, Shard(2)), [spread(a, mesh, Shard(2))], [b], slots
    with CommDebugMode() as traffic:
        torch.ops.qops.lora([spread(y, mesh, Partial())], *operands)
    assert traffic.get_total_counts() == 0
    with pytest.raises(ValueError, match="must be DTensors"):
        torch.ops.qops.lora([y], *operands)
    with pytest.raises(ValueError, match=r"y\[0\] has shape \[4, 6, 8\]"):
        torch.ops.qops.lora([spread(v, mesh, Shard(2))], *operands)
    segments = torch.tensor([0]), None, None, torch.tensor([2]).int(), torch.tensor([9]).int()
    with pytest.raises(ValueError, match="segments cannot route"):
        torch.ops.qops.lora([spread(y, mesh, Shard(0))], x, [a], [b], *segments)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.down_proj = nn.Embedding(52, 72), nn.Linear(328, 40)
        self.gate_proj, self.up_proj = nn.Linear(72, 328), nn.Linear(72, 328, bias=False)

    def forward(self, ids):
        x = self.embed(ids)
        return self.down_proj(self.gate_proj(x).tanh() * self.up_proj(x))


@case
@torch.no_grad()
def adapter_pool(mesh, folder, wrap=lambda model: model):
    whole, ids, names = Decoder(), torch.randint(52, (3, 5)), ["dora", None, "plain"]
    qops.quantize_(whole, qops.marlin_int4(32))
    merged = write(folder / "dora", whole, dora=True), whole, write(folder / "plain", whole, rank=3)
    expected = torch.stack([model(ids)[i] for i, model in enumerate(merged)])
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    for embed in ColwiseParallel(output_layouts=Replicate()), RowwiseParallel(input_layouts=Replicate()):
        sharded = parallelize_module(copy.deepcopy(whole), mesh, plan | {"embed": embed})
        pool = qops.lora.AdapterPool(sharded, slots=2, max_rank=8)
        for name in "dora", "plain":
            pool.load(name, folder / name)
        with pool.use(names), CommDebugMode() as traffic:
            assert_near(sharded(ids), expected)
        assert traffic.get_total_counts() == 2  # the embedding's and down_proj's own
    with pool.use(names):
        assert_near(wrap(sharded)(ids), expected)

    early = qops.lora.AdapterPool(whole, slots=2, max_rank=8)
    assert pool.nbytes < early.nbytes
    with pytest.raises(ValueError, match="was sharded after its pool was made"):
        parallelize_module(whole, mesh, plan)(ids)


@case
def compiled_adapter_pool(mesh, folder):
    adapter_pool(mesh, folder, functools.partial(torch.compile, fullgraph=True, backend="aot_eager"))


@case
def data_parallel_training(mesh, folder):
    model = nn.Sequential(nn.Linear(72, 96), nn.ReLU(), nn.Linear(96, 40))
    qops.quantize_(model, qops.marlin_int4())
    model = copy.deepcopy(model)
    model[2].weight = nn.Parameter(model[2].weight.dequantize())
    assert_gradients_are_averaged(mesh, model, torch.randn(mesh.size(), 3, 72))


@case
def data_parallel_peft(mesh, folder):
    import peft

    folder = folder.parents[1] / "llama"  # shared, since only the first rank saves
    language_model("llama").save_pretrained(folder)
    dist.barrier()
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(qops.from_pretrained(folder, qops.marlin_int4()), config)
    assert_gradients_are_averaged(mesh, model, torch.randint(100, (mesh.size(), 5)), lambda y: y.logits)


def assert_gradients_are_averaged(mesh, model, x, output=lambda y: y):
    trained = [w for w in model.parameters() if w.requires_grad]
    expected = torch.autograd.grad(output(model(x)).square().mean(), trained)
    replica = nn.parallel.DistributedDataParallel(model)
    output(replica(x.chunk(mesh.size())[mesh.get_rank()])).square().mean().backward()
    for w, gradient in zip(trained, expected, strict=True):
        assert_near(w.grad[None], gradient[None])


class Experts(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.gate_up, self.down = (nn.Parameter(w, requires_grad=False) for w in (block.gate_up, block.down))

    def forward(self, x, ids, weights):
        return qops.experts(x, self.gate_up, self.down, ids, weights)


@case
def fully_sharded_experts(mesh, folder):
    """With 4 ranks, the last gets none."""
    block = random_case("int4_ragged", count=5, size=200, dtype=torch.float32)
    sharded, x = fully_shard(Experts(block), mesh=mesh, reshard_after_forward=True), block.x.requires_grad_()
    assert sharded.down.to_local().nbytes <= block.down.nbytes * 3 / 5
    for _ in range(2):
        results = sharded(x, block.ids, block.weights), block.run()
        assert torch.equal(*results)
        assert torch.equal(*(torch.autograd.grad(y.square().sum(), x)[0] for y in results))


@case
def a_stack_is_distributed_along_any_axis(mesh, folder):
    w = random_case("int4_act_order", count=4, dtype=torch.float32).gate_up
    for dim in range(3):
        shard = distribute_tensor(w, mesh, [Shard(dim)]).to_local()
        assert torch.equal(shard, w.chunk(mesh.size(), dim)[mesh.get_rank()])
        assert shard.codes.untyped_storage().nbytes() == shard.codes.nbytes


@case
def fully_sharded_weights_stay_quantized(mesh, folder):
    """Shards of whole tiles, shards that end inside one, and a shorter last shard."""
    sizes = 96, 64 * mesh.size(), 100, 71, 96
    for kind, reshard in zip(KINDS, itertools.cycle([True, False])):
        layers = [layer(kind, n, k) for k, n in itertools.pairwise(sizes)]
        model, x = nn.Sequential(nn.Linear(96, 96), *layers), torch.randn(mesh.size(), 96)
        expected, whole = model(x), [each.weight.dequantize() for each in layers]
        (gradient,) = torch.autograd.grad(expected.square().mean(), model[0].weight)
        for module in *layers[:2], model:
            fully_shard(module, mesh=mesh, reshard_after_forward=reshard)
        for _ in range(2):
            model.zero_grad()
            y = model(x[mesh.get_rank()][None])
            y.square().mean().backward()
            assert_near(y, expected[mesh.get_rank()][None])
            assert_near(model[0].weight.grad.full_tensor()[None], gradient[None])
        for each, w in zip(layers, whole, strict=True):
            assert isinstance(each.weight.to_local(), qops.MarlinQTensor)
            assert torch.equal(each.weight.to_local().dequantize(), w.chunk(mesh.size())[mesh.get_rank()])


@case
def fully_sharded_peft_in_mixed_precision(mesh, folder):
    import peft

    model, ids = language_model("gpt2"), torch.randint(100, (2, 5))
    qops.quantize_(model, qops.marlin_int4(search=False))
    config = peft.LoraConfig(target_modules=["c_fc"], init_lora_weights=False, fan_in_fan_out=True)
    model = peft.get_peft_model(model, config)
    twin = copy.deepcopy(model).to(torch.bfloat16)
    for module in *model.transformer.h, model:
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    for each in model, twin:
        each(ids, labels=ids).loss.backward()
    assert isinstance(model.transformer.h[0].attn.c_attn.weight.to_local(), qops.MarlinQTensor)
    for w, expected in zip(model.parameters(), twin.parameters(), strict=True):
        if expected.requires_grad:
            assert torch.equal(w.grad.full_tensor(), expected.grad.float())


@case
def what_fsdp_cannot_shard_is_refused(mesh, folder):
    with pytest.raises(NotImplementedError, match="none of its 1 channels"):
        fully_shard(layer(next(iter(KINDS)), 1, 64), mesh=mesh)


@case
def the_example_in_the_docs(mesh, folder):
    page = (Path(__file__).parents[2] / "docs/guide/sharding.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], scope := {"__name__": "__main__"})
    model = scope["model"]
    assert sum(isinstance(w, DTensor) for w in model.parameters()) == 14
    assert_near(model(scope["ids"]).logits, scope["whole"])


def main(rank, size, folder):
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=300), size, rank)
    mesh, results = init_device_mesh("cpu", (size,)), {}
    for name in cases(size):
        torch.manual_seed(0)
        try:
            CASES[name](mesh, folder / str(rank) / name)
            results[name] = None
        except BaseException:
            results[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
