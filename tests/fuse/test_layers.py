"""What the pass makes of a graph. These tests stop short of generating code, which is slow."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from tests.fuse.models import K, Model, assert_near, decoder, each, fused, layer, tokens

pytestmark = pytest.mark.usefixtures("as_on_hopper")


def test_many_layers_go_in_threes():
    model = Model(each, *(layer(n, bias=True) for n in range(8, 64, 8)))
    assert_expected_inline(fused(model, tokens(5)), """many[8, 16, 24] many[32, 40, 48] linear""")


@pytest.mark.parametrize("kind", ["int4_offsets", "nvfp4", "int8_channel"])
def test_kinds_of_weight(kind):
    assert fused(Model(each, layer(72, kind), layer(8, kind)), tokens(2, 3)) == "many[72, 8]"


@pytest.mark.parametrize(
    "unlike",
    [
        {"bias": True},
        {"kind": "int4_g64"},
        {"kind": "int4_sym_g128"},
        {"kind": "int4_other_scales"},
        {"kind": "int4_act_order"},
    ],
    ids=str,
)
def test_an_unlike_layer_stays_apart(unlike):
    assert fused(Model(each, layer(8), layer(16, **unlike), layer(24)), tokens(5)) == "many[8, 24] linear"


def test_act_order_layers_stay_apart():
    model = Model(each, layer(8, "int4_act_order"), layer(8, "int4_act_order"))
    assert fused(model, tokens(5)) == "linear linear"


@pytest.mark.parametrize("dynamic", [False, True])
def test_views_and_casts_of_one_input(dynamic):
    def formula(x, a, b, c):
        return a(x[:, 1:].bfloat16()), b(x[:, 1:].bfloat16().flatten(0, 1)), c(x[:, 1:][None].bfloat16())

    model = Model(formula, layer(8), layer(16), layer(24))
    assert fused(model, tokens(2, 4).float(), dynamic=dynamic) == "many[8, 16, 24]"


def test_views_that_hold_other_rows():
    def formula(x, a):
        return a(x), a(x.transpose(0, 1)), a(x[0]), a(x[1]), a(x.view(3, 2, K)[0]), a(x.half().bfloat16())

    assert fused(Model(formula, layer()), tokens(2, 3)).split() == ["linear"] * 6


def test_a_write_to_the_input_parts_the_layers():
    def formula(x, a, b, c):
        first = a(x)
        x[0] += 1
        return first, b(x), c(x)

    assert fused(Model(formula, layer(8), layer(16), layer(24)), tokens(5)) == "linear many[16, 24]"


def test_a_write_to_a_weight_is_seen():
    def formula(x, a, old, new):
        a.weight.copy_(old.weight)
        first = a(x)
        a.weight.copy_(new.weight)
        return first, a(x)

    assert fused(Model(formula, layer(), layer(), layer()), tokens(5)) == "linear linear"


def test_a_layer_that_needs_the_result_of_another():
    def formula(x, a, b):
        return [F.linear(x, b.weight, a(x)[0])]

    assert fused(Model(formula, layer(bias=True), layer()), tokens(5)) == "linear linear"


@pytest.mark.parametrize(
    ("activation", "calls"),
    [
        (F.silu, "silu[64, 64]"),
        (lambda y: y * y.sigmoid(), "silu[64, 64]"),
        (lambda y: F.gelu(y, approximate="tanh"), "gelu_tanh[64, 64]"),
        (lambda y: 0.5 * y * (1 + torch.tanh(0.7978845608 * (y + 0.044715 * y**3))), "gelu_tanh[64, 64]"),
        (F.gelu, "many[64, 64]"),
        (lambda y: y * (1.702 * y).sigmoid(), "many[64, 64]"),
        (lambda y: F.silu(y.clamp(max=1000)), "many[64, 64]"),
        (lambda y: y, "many[64, 64]"),
    ],
)
def test_gates_are_known_by_their_values(activation, calls):
    model = Model(lambda x, up, gate: up(x) * activation(gate(x)), layer(bias=True), layer(bias=True))
    assert fused(model, tokens(5), assert_near) == calls


@pytest.mark.parametrize("used", ["gate", "activation", "up"])
def test_a_gate_stays_outside_if_a_step_has_another_user(used):
    def formula(x, a, b):
        steps = {"gate": a(x), "up": b(x)}
        steps["activation"] = F.silu(steps["gate"])
        return torch.cat([steps["activation"] * steps["up"], steps[used]])

    assert fused(Model(formula, layer(), layer()), tokens(5), assert_near) == "many[64, 64]"


@pytest.mark.parametrize(
    ("options", "up", "calls"),
    [
        ({"n": 12}, {}, "many[12, 12]"),
        ({"dtype": torch.float32}, {}, "many[64, 64]"),
        ({}, {"n": 1}, "many[64, 1]"),
    ],
)
def test_gates_that_the_kernel_lacks(options, up, calls):
    model = Model(lambda x, a, b: F.silu(a(x)) * b(x), layer(**options), layer(**options | up))
    assert fused(model, tokens(5).to(model.layers[0].weight.dtype), assert_near) == calls


@pytest.mark.parametrize(
    ("kind", "name"), [("qqq_g128", "silu"), ("a8_channel", "silu"), ("a8_g128", "many")]
)
def test_gates_after_8_bit_activations(kind, name):
    model = Model(lambda x, a, b: F.silu(a(x)) * b(x), layer(kind=kind), layer(kind=kind))
    assert fused(model, tokens(5), assert_near) == f"{name}[64, 64]"


@pytest.mark.parametrize(("family", "gate"), [("llama", "silu"), ("qwen2", "silu"), ("gemma", "gelu_tanh")])
def test_a_decoder_block_is_four_layers(family, gate):
    model = Model(lambda ids, model: model(ids, use_cache=False).last_hidden_state, decoder(family, blocks=2))
    calls = fused(model, torch.randint(100, (2, 5)), assert_near)
    block = f"many[256, 128, 128] linear add_norm {gate}[384, 384] linear"
    assert calls == f"{block} add_norm {block}"
