"""The element-wise steps of transformers, and whole small models under the tools that train them."""

import copy
import math
from collections import Counter

import census_layer_norms as census
import pytest
import torch
from nn.support import compare, graph_nodes, original_and_converted
from torch import nn
from torch.nn import functional as F

import eaves.nn

WIDTH = 8
STEP, ROTATION = "EavesMultiplyAddBackward", "EavesRotateBackward"


class Steps(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gamma = nn.LayerNorm(WIDTH), nn.Parameter(torch.randn(WIDTH))
        self.gate, self.up = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)


def gated(self, x):
    return F.silu(self.gate(x)) * self.up(x)


def gated_with_a_bias(self, x):
    return self.gate(x) * F.gelu(self.up(x), approximate="tanh")


def gated_in_halves(self, x):
    value, gate = self.gate(x).chunk(2, -1)
    return value * F.gelu(gate)


def bias_and_activation(self, x):
    return F.gelu(self.up(x))


def layer_scale(self, x):
    return x + self.gamma * self.gate(x)


def modulation(self, x):
    scale, shift = self.up(x.mean(1)), x[:, 0]
    return self.norm(x) * (1 + scale[:, None]) + shift[:, None]


def stochastic_depth(self, x):
    return x + self.gate(x) * x.new_empty(2, 1, 1).bernoulli_(0.5)


def shared_activation(self, x):
    y = F.silu(self.gate(x))
    return y * x + y


def table_of_positions(self, x):
    return self.gate(x) * x[0] + x


def overwritten_operand(self, x):
    y = x.sin()
    z = F.silu(y.detach())
    y += 1
    return z + y


@pytest.mark.parametrize(
    ("forward", "kernels"),
    [
        *[(each, 1) for each in (gated, gated_with_a_bias, gated_in_halves, bias_and_activation)],
        *[(each, 1) for each in (layer_scale, modulation, stochastic_depth, shared_activation)],
        *[(each, 0) for each in (table_of_positions, overwritten_operand)],
    ],
)
def test_steps_run_as_one(as_if_large, forward, kernels):
    model = type("Custom", (Steps,), {"forward": forward})()
    original, converted = (each.to(as_if_large) for each in original_and_converted(nn.Sequential(model, Steps().norm)))
    x = torch.randn(2, 3, WIDTH, dtype=torch.float64, device=as_if_large, requires_grad=True)
    compare(original[0], converted[0], x)
    assert graph_nodes(converted[0](x)).count(STEP) == kernels

    def second_derivative(block):
        torch.manual_seed(0)
        (first,) = torch.autograd.grad(block(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), [x, *block.parameters()], materialize_grads=True)

    torch.testing.assert_close(second_derivative(converted[0]), second_derivative(original[0]))


def modulated(self, x):
    scale, shift = self.up(x.mean(1)).repeat(1, 2).chunk(2, 1)
    return x + self.gate(F.layer_norm(x, (WIDTH,)) * (1 + scale[:, None]) + shift[:, None].sin())


def modulated_without_a_shift(self, x):
    return (1 + self.up(x[:, :1])) * F.rms_norm(x, (WIDTH,)) + x


def modulated_by_an_overwritten_shift(self, x):
    scale, shift = self.up(x[:, :1]), self.gate(x[:, :1])
    y = F.silu(F.layer_norm(x, (WIDTH,)) * scale + shift)
    return y + shift.relu_()


def modulated_for_each_token(self, x):
    return F.layer_norm(x, (WIDTH,)) * (1 + self.up(x))


def modulated_in_one_line(self, x):
    scale, shift = self.up(x.mean(1)).repeat(1, 2).chunk(2, 1)
    return x + self.gate(F.layer_norm(x, (WIDTH,)) * (1 + scale[:, None]) + shift[:, None])


@pytest.mark.parametrize(
    ("forward", "has_product"),
    [
        (modulated_in_one_line, False),
        (modulated, False),
        (modulated_without_a_shift, False),
        (modulated_by_an_overwritten_shift, False),
        (modulated_for_each_token, True),
    ],
)
def test_a_norm_without_parameters_takes_its_modulation(as_if_large, forward, has_product):
    model = type("Custom", (Steps,), {"forward": forward})()
    original, converted = (each.to(as_if_large) for each in original_and_converted(model))
    x = torch.randn(2, 3, WIDTH, dtype=torch.float64, device=as_if_large, requires_grad=True)
    compare(original, converted, x)
    assert bool({"MulBackward0", STEP} & set(graph_nodes(converted(x)))) == has_product


@pytest.mark.parametrize(("order", "dim"), [((2, 0, 3, 1, 4), 0), ((0, 3, 2, 1, 4), 2), ((4, 2, 1, 0, 3), 1)])
def test_unbound_parts_give_a_gradient_in_memory_order(as_if_large, order, dim):
    strides = []

    def forward(self, x):
        packed = self.norm(x).reshape(2, 3, 2, 2, 2)
        packed.register_hook(lambda gradient: strides.append(gradient.is_contiguous()))
        first, second = packed.permute(*order).unbind(dim)
        return first, first * second

    model = type("Custom", (Steps,), {"forward": forward})()
    original, converted = (each.to(as_if_large) for each in original_and_converted(model))
    x = torch.randn(2, 3, WIDTH, dtype=torch.float64, device=as_if_large)
    compare(original, converted, x)
    assert sorted(strides) == [False, True]
    assert converted(x)[0].stride() == original(x)[0].stride()


def modeling(name):
    return pytest.importorskip(f"transformers.models.{name}.modeling_{name}")


def rotated(name, device, q, angles):
    """What a converted caller of this model's function gives, and whether Eaves ran that."""
    apply = modeling(name).apply_rotary_pos_emb

    def forward(self, q, cos, sin):
        self.norm(q)
        return apply(q, q, cos, sin)

    model = type("Custom", (nn.Module,), {"forward": forward})()
    q = torch.tensor(q, device=device, requires_grad=True)
    model.norm, angles = nn.LayerNorm(q.shape[-1], device=device), torch.tensor(angles, device=device)
    y, _ = eaves.nn.convert(model)(q, angles.cos(), angles.sin())
    return y.flatten().tolist(), ROTATION in graph_nodes(y)


@pytest.mark.parametrize("name", ["llama", "modernbert"])
def test_each_sample_has_its_own_table(as_if_large, name):
    y, is_fused = rotated(name, as_if_large, [[[[1.0, 0.0]]]] * 2, [[[0.0, 0.0]], [[2.0, 2.0]]])
    assert (y, is_fused) == (pytest.approx([1, 0, -0.416147, 0.909297], abs=1e-6), True)


def test_packed_positions_keep_the_models_angles(as_if_large):
    y, is_fused = rotated("llama", as_if_large, [[[[1.0, 0.0]] * 3]], [[[4.0, 4.0], [0.0, 0.0], [1.0, 1.0]]])
    assert (y, is_fused) == (pytest.approx([math.cos(4), math.sin(4), 1, 0, math.cos(1), math.sin(1)], abs=1e-6), True)


def test_channels_that_are_not_rotated_stay(as_if_large):
    y, _ = rotated("gpt_neox", as_if_large, [[[[1.0, 2.0, 3.0, 4.0]]]], [[[1.0, 1.0]]])
    assert y == pytest.approx([-1.14264, 1.92208, 3, 4], abs=1e-5)


def test_a_function_that_pairs_neighbours_gives_its_own_result(as_if_large):
    y, is_fused = rotated("cohere", as_if_large, [[[[1.0, 2.0, 3.0, 4.0]]]], [[[math.pi / 2] * 4]])
    assert (y, is_fused) == (pytest.approx([-2, 1, -4, 3], abs=1e-6), False)


def built(name, device):
    pytest.importorskip(name.partition("/")[0])
    model, arguments = census.build(name)
    return model.to(device), {key: each.to(device) for key, each in arguments.items()}


def eaves_nodes(outputs):
    """How often each of Eaves' operations lies behind the first output."""
    names = Counter(name.removesuffix("Backward").removesuffix("WithAlias") for name in graph_nodes(outputs[0]))
    return names["EavesLayerNorm"], names["EavesMultiplyAdd"], names["EavesRotate"]


@pytest.mark.parametrize(
    ("name", "nodes"),
    [
        ("transformers/Qwen3ForCausalLM", (9, 2, 4)),
        ("transformers/BertForMaskedLM", (6, 3, 0)),
        ("transformers/GPT2LMHeadModel", (5, 2, 0)),
        ("transformers/CLIPVisionModel", (5, 2, 0)),
        ("timm/deit3_small_patch16_224", (5, 6, 0)),
        ("diffusers/DiTTransformer2DModel", (5, 9, 0)),
    ],
)
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
def test_whole_models(as_if_large, name, nodes, autocast):
    original, arguments = built(name, as_if_large)
    with torch.autocast(as_if_large, torch.bfloat16, autocast), torch.backends.cudnn.flags(allow_tf32=False):
        found, expected = (
            census.step(each, arguments) for each in (eaves.nn.convert(copy.deepcopy(original)), original)
        )
    census.assert_same(found, expected, 0.05 if autocast else 1e-4)
    assert eaves_nodes(found["outputs"]) == nodes


def written_then_gated(self, x):
    return self.act(self.gate(x)) * self.up(x)


def written_after_a_norm(self, x):
    return self.act(self.norm(x))


def written_and_overwritten(self, x):
    y = self.gate(x)
    z = self.act(y)
    return z + (y.relu_() if z.dtype is not y.dtype else y)  # PyTorch has then kept a float32 copy of y.


@pytest.mark.parametrize("name", ["gelu_new", "gelu_fast", "quick_gelu"])
@pytest.mark.parametrize("forward", [written_then_gated, written_after_a_norm, written_and_overwritten])
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
def test_activations_that_are_written_out(as_if_large, name, forward, autocast):
    original = type("Custom", (Steps,), {"forward": forward})().to(as_if_large)
    original.act = pytest.importorskip("transformers.activations").ACT2FN[name]
    arguments = {"x": torch.randn(2, 3, WIDTH, device=as_if_large)}
    with torch.autocast(as_if_large, torch.bfloat16, autocast):
        found, expected = (
            census.step(each, arguments) for each in (eaves.nn.convert(copy.deepcopy(original)), original)
        )
    census.assert_same(found, expected, 0.05 if autocast else 1e-4)
    if forward is written_then_gated:
        assert graph_nodes(found["outputs"][0]).count(STEP) == 1


class LowRank(nn.Module):
    """An adapter round a frozen linear layer, as LoRA has it."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down, self.up = nn.Linear(base.in_features, 2, bias=False), nn.Linear(2, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x)) * 2.0


def test_frozen_norms_cost_no_gradient(as_if_large):
    original, arguments = built("transformers/LlamaForCausalLM", as_if_large)
    for layer in original.requires_grad_(False).model.layers:
        layer.self_attn.q_proj, layer.mlp.gate_proj = LowRank(layer.self_attn.q_proj), LowRank(layer.mlp.gate_proj)
    converted = eaves.nn.convert(copy.deepcopy(original.to(as_if_large)))
    with eaves.explain() as launches:
        found = census.step(converted, arguments)
    census.assert_same(found, census.step(original, arguments))
    assert eaves_nodes(found["outputs"]) == (4, 2, 3)
    assert "sum_terms" not in [launch.kernel for launch in launches]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_and_changing_lengths(as_if_large, reentrant):
    original, _ = built("transformers/Qwen3ForCausalLM", as_if_large)
    converted = eaves.nn.convert(copy.deepcopy(original))
    converted.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for length in range(3, 15):
        tokens = torch.randint(1, 50, (2, length), device=as_if_large)
        for model in (converted, original):
            model(input_ids=tokens, labels=tokens).loss.backward()
    gradients = ([each.grad for each in model.parameters()] for model in (converted, original))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
