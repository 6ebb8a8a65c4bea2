"""A trace spells out a transformer's norms and rotary embedding, and replay still fuses them."""

import copy
from collections import Counter

import census_layer_norms as census
import pytest
import torch
from nn.support import as_large_on
from replaying import Net, compare, linear, status, train
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from eaves.nn import convert
from eaves.nn.replay import interpreter


class Calls(TorchDispatchMode):
    """Counts Eaves' operators, the norms among them that take an add, and those that give a half type."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, name = operator(*args, **kwargs or {}), operator.__name__.partition(".")[0]
        if operator.namespace == "eaves" and name in ("layer_norm", "multiply_add", "rotate"):
            self.counts[name] += 1
        if name == "layer_norm":
            self.counts.update(with_add=args[1] is not None, in_half=result[0].itemsize == 2)
        return result


@pytest.fixture
def calls(device, monkeypatch):
    """The counts of the latest program."""
    counts, run = {}, interpreter.run

    def counting(program, inputs):
        with Calls() as mode:
            outputs = run(program, inputs)
        counts.clear()
        counts.update(+mode.counts)
        return outputs

    monkeypatch.setattr(interpreter, "run", counting)
    with as_large_on(device):
        yield counts


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "transformers/Qwen3ForCausalLM",
            {"layer_norm": 9, "with_add": 4, "in_half": 4, "multiply_add": 2, "rotate": 4},
        ),
        ("transformers/GPT2LMHeadModel", {"layer_norm": 5, "with_add": 4, "in_half": 4, "multiply_add": 2}),
        (
            "transformers/ModernBertModel",
            {"layer_norm": 5, "with_add": 4, "in_half": 3, "multiply_add": 2, "rotate": 4},
        ),
        ("timm/vit_tiny_patch16_224", {"layer_norm": 5, "with_add": 4, "in_half": 4, "multiply_add": 2}),
    ],
)
def test_whole_models(device, calls, name, expected):
    pytest.importorskip(name.partition("/")[0])
    original, arguments = census.build(name)
    original, arguments = original.to(device), {key: each.to(device) for key, each in arguments.items()}
    arguments |= {"use_cache": False} if "labels" in arguments else {}
    replayed = convert(copy.deepcopy(original.eval()), graph=True)
    for _ in range(4):
        with torch.autocast(device, torch.bfloat16):
            found = census.step(replayed, arguments)
    with torch.autocast(device, torch.bfloat16):
        census.assert_same(found, census.step(original, arguments), 0.05)
    assert status(replayed).replayed
    assert calls == expected


def test_the_blocks_of_diffusers_are_replayed_whole(device):
    pytest.importorskip("diffusers")
    original, arguments = census.build("diffusers/FluxTransformer2DModel")
    original, arguments = original.to(device), {key: each.to(device) for key, each in arguments.items()}
    replayed = convert(copy.deepcopy(original), graph=True)
    with as_large_on(device):
        for _ in range(4):
            found = census.step(replayed, arguments)
    census.assert_same(found, census.step(original, arguments))
    assert status(replayed).replayed


def with_one_added(self, x):
    y = x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)
    return (y * (1.0 + self.weight.float())).type_as(x)


def with_a_bias(self, x):
    return self.weight * (x * torch.pow(x.square().mean(dim=1, keepdim=True) + 1e-6, -0.5)) + self.first.bias


def by_length(self, x):
    return F.normalize(x, dim=1) * 2.0 * self.weight + 0.0


def with_the_root_as_a_result(self, x):
    root = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    return x * root * self.weight + root


def over_the_batch(self, x):
    return x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6)


def of_another_tensor(self, x):
    return x.sin() * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def with_a_constant_root(self, x):
    with torch.no_grad():
        root = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    return x * root


@pytest.mark.parametrize(
    ("norm", "count"),
    [
        *[(each, 1) for each in (with_one_added, with_a_bias, by_length, with_the_root_as_a_result)],
        *[(each, 0) for each in (over_the_batch, of_another_tensor, with_a_constant_root)],
    ],
)
def test_written_norms(device, calls, norm, count):
    model = Net(lambda self, x: norm(self, self.first(x)), first=linear(), weight=nn.Parameter(torch.rand(4)))
    assert status(compare(model, lambda model, batch: train(model, batch, 4), device, torch.float32)).replayed
    assert calls.get("layer_norm", 0) == count


@pytest.mark.parametrize(
    ("activation", "count"),
    [
        (lambda x: 0.5 * x * (1.0 + torch.tanh((2.0 / torch.pi) ** 0.5 * (x + 0.044715 * torch.pow(x, 3.0)))), 1),
        (lambda x: x * 0.5 * (1.0 + torch.erf(x / 2**0.5)), 1),
        (lambda x: x * torch.sigmoid(1.702 * x), 1),
        (lambda x: x.mul(x.sigmoid()) * 3, 1),
        (lambda x: x * torch.sigmoid(1.7 * x), 0),
        (lambda x: x * torch.sigmoid(x.detach()), 0),
        (lambda x: x * torch.sigmoid(x.flip(0)), 0),
    ],
)
def test_written_activations(device, calls, activation, count):
    model = Net(lambda self, x: activation(self.first(self.norm(x))), first=linear(), norm=nn.LayerNorm(4))
    assert status(compare(model, lambda model, batch: train(model, batch, 4), device)).replayed
    assert calls.get("multiply_add", 0) == count


def test_a_sum_that_is_a_result_stays_apart(device, calls):
    def forward(self, x):
        total = x + self.first(self.norm(x))
        return self.norm(total), total

    model = Net(forward, first=linear(), norm=nn.LayerNorm(4))
    compare(model, lambda model, batch: train(model, batch, 4, lambda results: sum(results).sin().sum()), device)
    assert calls == {"layer_norm": 2}


class Dropping(nn.Module):
    def __init__(self, layerdrop, keeps_draw=False):
        super().__init__()
        self.layers, self.norm = nn.ModuleList(linear() for _ in range(3)), nn.LayerNorm(4)
        self.layerdrop, self.keeps_draw = layerdrop, keeps_draw

    def forward(self, x):
        for layer in self.layers:
            draw = torch.rand([])
            if self.keeps_draw:
                self.last_draw = draw
            if not draw < self.layerdrop:
                x = x + layer(x)
        return self.norm(x)


@pytest.mark.parametrize(("rates", "is_whole"), [([0.0], True), ([0.5], False), ([0, 0.5], False)])
def test_layer_drop_is_replayed_while_it_is_off(device, rates, is_whole):
    def loop(model, batch):
        seen = []
        for model.layerdrop in rates:
            seen += train(model, batch), torch.rand(2)
        return seen

    replayed = compare(Dropping(0.0), loop, device)
    assert status(replayed).replayed == is_whole


def test_layer_drop_in_a_block_that_has_nothing_to_fuse(cpu_recorder):
    model = Dropping(0.0)
    model.norm = nn.Identity()
    assert status(compare(model, train, "cpu")).replayed


def test_a_draw_that_the_model_keeps_is_a_tensor(device):
    compare(Dropping(0.0, keeps_draw=True), lambda model, batch: (train(model, batch), model.last_draw), device)


@pytest.mark.parametrize("name", ["WhisperModel", "OPTForCausalLM"])
def test_models_with_layer_drop_are_replayed_whole(device, name):
    pytest.importorskip("transformers")
    original, arguments = census.build(f"transformers/{name}")
    arguments = {key: each.to(device) for key, each in arguments.items()} | {"use_cache": False}
    for module in original.to(device).modules():
        if isinstance(getattr(module, "dropout", None), float):
            module.dropout = 0.0
    replayed = convert(copy.deepcopy(original), graph=True)
    with as_large_on(device), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for _ in range(4):
            found, next_draw = census.step(replayed, arguments), torch.rand(2)
        census.assert_same(found, census.step(original, arguments))
    assert torch.equal(next_draw, torch.rand(2))
    assert status(replayed).replayed
