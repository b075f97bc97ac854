"""A stack of experts as a tensor, and `torch.stack` and `torch.cat`. All must match the dense tensor exactly."""

import copy
import io
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qops
from qops import MarlinQTensor, limits
from qops.tensor import from_plain, to_plain
from tests.support.experts import random_case
from tests.support.weights import random_plain
from tests.support.work import small_allocations

N, K = 70, 200
# Experts that differ in all that they may.
STACKS = {
    "alike": ["int4_g64"] * 3,
    "mixed": ["int4_sym_g128", "int4_act_order", "int4_ragged", "int4_other_scales", "int4_channel"],
    "offsets": ["int4_offsets", "int4_sym_g32", "int4_f32_offsets"],
    "per_channel": ["fp8_channel", "fp8_f32_channel", "fp8_channel"],
    "nvfp4": ["nvfp4"] * 3,
}


def matrix(kind="int4_g64", n=N, k=K, device="cpu"):
    return from_plain(random_plain(kind, n, k, device=device), torch.float32)


def stack(name="alike", device="cpu"):
    """A stack, and what its experts were before they joined it."""
    experts = [matrix(kind, device=device) for kind in STACKS[name]]
    return torch.stack(experts), torch.stack([w.dequantize() for w in experts])


def reloaded(w):
    torch.save(w, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_same(w, dense):
    assert isinstance(w, MarlinQTensor)
    w.packed.check(stacked=w.ndim == 3)
    assert all(t.is_contiguous() for t in w.packed if isinstance(t, torch.Tensor))
    assert (w.shape, w.dtype) == (dense.shape, dense.dtype)
    assert torch.equal(w.dequantize(), dense)


@pytest.mark.parametrize(
    "config",
    [
        qops.marlin_int4(),
        qops.marlin_int8(32),
        qops.marlin_fp8(per="block"),
        qops.marlin_nvfp4(),
        qops.marlin_mxfp4(),
    ],
)
def test_each_expert_is_quantized_on_its_own(config, device):
    dense = (
        torch.randn(2, 96, N, device=device) * torch.tensor([1, 50], device=device)[:, None, None]
    ).mT.half()
    w = MarlinQTensor.from_float(dense, config)
    assert_same(w, torch.stack([MarlinQTensor.from_float(each, config).dequantize() for each in dense]))


VIEWS = {
    "whole": lambda w: w,
    "expert": lambda w: w[-2],
    "experts": lambda w: w[1:],
    "no experts": lambda w: w[:0],
    "every other": lambda w: w[::2],
    "listed experts": lambda w: w[[2, 0, 2]],
    "channels": lambda w: w.narrow(1, 3, 65),
    "listed channels": lambda w: w[:, [69, 1, 1]],
    "inputs": lambda w: w[..., 37:150],
    "listed inputs": lambda w: w.index_select(2, torch.tensor([199, 0, 64], device=w.device)),
    "part of one": lambda w: w[1, 5:, :128],
    "transposed": lambda w: w.mT[1:, 7:90].transpose(2, 1).permute(0, 2, 1),
    "padded": lambda w: F.pad(w, (0, 3, 0, 2)),
    "unbound": lambda w: torch.stack(w.unbind()[::-1]),
    "joined experts": lambda w: torch.cat(w.split(2)[::-1]),
    "joined tiles": lambda w: torch.cat([w[:, 6:], w], dim=-2),
    "joined channels": lambda w: torch.cat(w.chunk(3, 1)[::-1], dim=1),
    "joined groups": lambda w: torch.cat(w.split(128, 2), dim=2),
    "joined inputs": lambda w: torch.cat(w.mT.chunk(3, 1)[::-1], dim=1),
    "copied": copy.deepcopy,
    "saved": lambda w: reloaded(w.mT),
    "saved expert": lambda w: reloaded(w[1]),
    "cast": lambda w: w.half(),
}


@pytest.mark.parametrize("name", STACKS)
def test_views_cuts_and_joins(name, device):
    w, dense = stack(name, device)
    for view in VIEWS.values():
        assert_same(view(w), view(dense))
    with torch.inference_mode():
        assert_same(w[1:][0].mT, dense[1].mT)


def test_a_stack_without_data_has_the_shapes_of_one_with():
    def parts(device):
        dense = torch.ones(3, 64, 256, device=device)
        gate, up = (
            MarlinQTensor.from_float(dense, qops.marlin_int4(g, g == 64, search=False)) for g in (64, 128)
        )
        return [
            (t.shape, t.dtype) for t in torch.cat([gate, up], 1)[1:].packed if isinstance(t, torch.Tensor)
        ]

    assert parts("meta") == parts("cpu")


def test_weights_with_one_act_order_join_for_free_and_others_exactly():
    gate, up = (random_plain("int4_act_order", 64, 256) for _ in range(2))
    gate, up, sibling = (
        from_plain(p, torch.float32) for p in (gate, up, replace(up, group_index=gate.group_index))
    )
    assert torch.cat([gate, sibling]).nbytes == 2 * gate.nbytes - gate.order.nbytes
    with pytest.warns(UserWarning, match="grouped differently"):
        assert_same(torch.cat([gate, up]), torch.cat([gate.dequantize(), up.dequantize()]))


def test_an_expert_is_a_weight_in_the_memory_of_its_stack(device):
    w, dense = stack("mixed", device)
    x, address = torch.eye(K, device=device)[:9], w.data_ptr()
    for index, kind in enumerate(["int4_act_order", "int4_sym_g128", "int4_channel"]):
        w[index] = new = matrix(kind, device=device)
        dense[index] = new.dequantize()
    w[3:4].copy_(w[4:])
    dense[3] = dense[4]
    assert_same(w, dense)
    assert w.data_ptr() == address
    assert torch.equal(F.linear(x, w[1]), F.linear(x, w[1].clone()))
    assert torch.equal(to_plain(w[1]).dequantize(), dense[1])


def test_a_module_moves_and_loads_its_stack(device):
    (old, _), (new, dense) = stack(), stack()
    target, source = (nn.ParameterDict({"w": nn.Parameter(w, requires_grad=False)}) for w in (old, new))
    target.to(device, torch.bfloat16).load_state_dict(reloaded(source.state_dict()))
    assert_same(target["w"], dense.to(device, torch.bfloat16))


def test_a_write_to_one_expert_stops_the_backward_pass():
    case = random_case()
    case.x.requires_grad_()
    y = case.run()
    case.down[0].copy_(case.down[1])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_only_a_stack_is_saved_in_the_second_format():
    w, _ = stack()
    assert [each.__reduce_ex__(2)[1][0] for each in (w[0], w)] == [1, 2]


def from_float(dense, config=None):
    return MarlinQTensor.from_float(dense, config or qops.marlin_int4())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: F.linear(torch.ones(2, K), w), NotImplementedError, "except in qops.experts"),
        (lambda w: torch.ones(3, 2, K) @ w.mT, NotImplementedError, "except in qops.experts"),
        (lambda w: w.transpose(0, 1), NotImplementedError, "axis of its experts"),
        (lambda w: w[:, 0], NotImplementedError, "single row"),
        (lambda w: w[3], IndexError, "3"),
        (lambda w: w[::2].copy_(w[1:]), NotImplementedError, "would be lost"),
        (lambda w: w[:, :64][0].copy_(w[1, :64]), NotImplementedError, "would be lost"),
        (lambda w: w[0].copy_(matrix("int4_act_order")), ValueError, "cannot copy.*order"),
        (lambda w: w[0].copy_(matrix("int8_g32")), ValueError, "cannot copy int8"),
        (lambda w: w.copy_(w[0]), ValueError, "cannot copy"),
        (lambda w: to_plain(w), ValueError, "take one expert"),
        (lambda w: torch.stack([w, w]), NotImplementedError, "stacking other than"),
        (lambda w: torch.stack([w[0], torch.ones(N, K)]), NotImplementedError, "dense tensor"),
        (lambda w: torch.stack([w[0], matrix(k=64)]), ValueError, r"weight 1 has \[70, 64\]"),
        (lambda w: torch.stack([w[0], matrix("int8_g32")]), ValueError, "type int4, and weight 1 has int8"),
        (lambda w: torch.stack([w[0], w[1].half()]), ValueError, "weight 1 has torch.float16"),
        (lambda w: torch.stack([w[0], w[1].to("meta")]), ValueError, "weight 1 has meta"),
        (lambda w: torch.stack([w[0], matrix("int4_offsets")]), ValueError, "integer zero points"),
        (lambda w: torch.stack([matrix("a8_g128")] * 2), ValueError, "weight-only config"),
        (lambda w: torch.cat([matrix("nvfp4"), matrix("nvfp4")], 1), NotImplementedError, "other scales"),
        (lambda w: from_float(torch.ones(2, 8, 32), qops.qqq_w4a8()), ValueError, "weight-only config"),
        (
            lambda w: from_float(torch.arange(2.0).sub(1).reciprocal().expand(8, 32, 2).permute(2, 0, 1)),
            ValueError,
            "expert 1: .* not finite",
        ),
    ],
)
def test_what_cannot_be_exact_is_refused_and_changes_nothing(call, error, message):
    w, dense = stack()
    with pytest.raises(error, match=message):
        call(w)
    assert_same(w, dense)


def test_too_many_experts_are_refused_at_once():
    with small_allocations(), pytest.raises(ValueError, match="65,537 experts; the limit is 65,536"):
        from_float(torch.ones(1).expand(limits.MAX_EXPERTS + 1, 64, 64))
