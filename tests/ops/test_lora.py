"""The LoRA ops as PyTorch sees them: schemas, fakes, compilation and bad input."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.support.adapters import Adapters, bits, ops


def arguments(op, device):
    """A good call, by keyword and in the order of the schema."""
    adapters = Adapters.random([8, 8, 8], 32, (24, 16), torch.float16, device)
    x, y = adapters.batch(6)
    slots, starts, ends = torch.tensor([[2, 0], [0, 4], [3, 6]], dtype=torch.int32, device=device)
    v, weights = [x[:, :8].clone(), x[:, 8:16].clone()], list(adapters.a[0][:2].clone())
    known = vars(adapters) | {"x": x, "y": y, "v": v, "slots": slots, "starts": starts, "ends": ends}
    if op.startswith("segmented"):
        known |= {"y": v[0], "weights": weights, "biases": [x[0, :8].clone(), None]}
        known |= {"addresses": torch.zeros_like(slots, dtype=torch.int64), "layer": 0, "transposed": False}
    return {a.name: known[a.name] for a in getattr(ops, op).default._schema.arguments}


@pytest.mark.parametrize(
    "op", ["lora", "lora_shrink", "lora_expand", "segmented_matmul", "segmented_matmul_at"]
)
def test_opcheck(op, device):
    torch.library.opcheck(getattr(ops, op).default, tuple(arguments(op, device).values()))


def test_fifty_mixes_compile_once(device):
    adapters = Adapters.random([8, 16, 3, 0], 32, (24, 16), torch.bfloat16, device)

    def layer(x, base, slots):
        y = [t.clone() for t in base]
        adapters.apply(y, x, slots)
        return y

    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for mix in range(50):
        slots = torch.randint(-1, 4, (5 + mix % 3,), device=device)
        x, base = adapters.batch(len(slots), 2)
        adapters.assert_applied(compiled(x, base, slots), base, x, slots.repeat_interleave(2))
    assert counter.frame_count == 1


def test_autocast_changes_nothing(device):
    adapters = Adapters.random([8], 32, (24,), torch.float32, device)
    with torch.autocast(device, torch.bfloat16):
        adapters.check(torch.tensor([0, -1], device=device))


@pytest.mark.parametrize(
    ("op", "name", "spoil", "message"),
    [
        ("lora", "x", lambda x: x.double(), "x has dtype torch.float64"),
        ("lora", "x", lambda x: x[:, :24], r"a\[0\] has shape \[3, 8, 32\], expected \[3, 8, 24\]"),
        ("lora", "y", lambda y: [y[0], y[1][:5]], r"y\[1\] has shape \[5, 16\], expected \[6, 16\]"),
        ("lora", "y", lambda y: [y[0], y[1].bfloat16()], r"y\[1\] has dtype torch.bfloat16"),
        ("lora", "a", lambda a: a[:1], "one entry for each output"),
        ("lora", "a", lambda a: [a[0], a[1][0]], r"a\[1\] has shape \[8, 32\], expected three"),
        ("lora", "b", lambda b: [b[0], b[1][:2]], r"b\[1\] has shape \[2, 16, 8\], expected \[3, 16, 8\]"),
        ("lora", "slots", lambda t: t.float(), "slots has dtype torch.float32"),
        ("lora", "slots", lambda t: t.to("meta"), "slots is on meta"),
        ("lora", "slots", lambda t: t[:1], r"starts has shape \[2\], expected \[1\]"),
        ("lora", "ranks", lambda t: t[:1], r"ranks has shape \[1, 3\], expected \[2, 3\]"),
        ("lora", "scales", lambda t: t.half(), "scales has dtype torch.float16"),
        ("lora", "ends", lambda t: None, "starts and ends must be given together"),
        ("lora_shrink", "v", lambda v: [v[0], v[1][:, :4]], r"v\[1\] has shape \[6, 4\]"),
        ("lora_expand", "v", lambda v: [v[0], v[1].bfloat16()], r"v\[1\] has dtype torch.bfloat16"),
        ("segmented_matmul", "biases", lambda b: b[:1], "2 weights, but 1 biases"),
        ("segmented_matmul", "weights", lambda w: [w[0], w[1].T], r"weights\[1\] has shape \[32, 8\]"),
        ("segmented_matmul_at", "addresses", lambda t: t.int(), "addresses has dtype torch.int32"),
        ("segmented_matmul_at", "layer", lambda _: -1, "layer is -1"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(op, name, spoil, message, device):
    call = arguments(op, device)
    outputs = next(iter(call.values()))
    before = [bits(t).clone() for t in outputs]
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(ops, op)(**call | {name: spoil(call[name])})
    assert all(map(torch.equal, map(bits, outputs), before))


def test_slots_must_match_the_batch(device):
    with pytest.raises(ValueError, match=r"slots has shape \[2\], expected \[6\]"):
        ops.lora(**arguments("lora", device) | {"starts": None, "ends": None})
