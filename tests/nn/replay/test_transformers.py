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
        ("timm/vit_tiny_patch16_224", {"layer_norm": 5, "with_add": 4, "in_half": 4, "multiply_add": 2}),
    ],
)
def test_whole_models(device, calls, name, expected):
    pytest.importorskip(name.partition("/")[0])
    original, arguments = census.build(name)
    original, arguments = original.to(device), {key: each.to(device) for key, each in arguments.items()}
    arguments |= {"use_cache": False} if "labels" in arguments else {}
    replayed = convert(copy.deepcopy(original), graph=True)
    for _ in range(4):
        with torch.autocast(device, torch.bfloat16):
            found = census.step(replayed, arguments)
    with torch.autocast(device, torch.bfloat16):
        census.assert_same(found, census.step(original, arguments), 0.05)
    assert status(replayed).replayed
    assert calls == expected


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


def test_a_sum_that_is_a_result_stays_apart(device, calls):
    def forward(self, x):
        total = x + self.first(self.norm(x))
        return self.norm(total), total

    model = Net(forward, first=linear(), norm=nn.LayerNorm(4))
    compare(model, lambda model, batch: train(model, batch, 4, lambda results: sum(results).sin().sum()), device)
    assert calls == {"layer_norm": 2}
