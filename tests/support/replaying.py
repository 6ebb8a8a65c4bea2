"""Runs one loop over a model and over a copy that is replayed, and compares all that the loop can see."""

import copy
import random

import torch
from torch import nn

from eaves.nn import convert, replay

LONG_AFTER_CAPTURE = 6


class Net(nn.Module):
    """A module whose `forward` is a given function."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def linear(inputs=4, outputs=4):
    return nn.Linear(inputs, outputs)


def block():
    """It is large enough to get a graph of its own."""
    return nn.Sequential(linear(), nn.BatchNorm1d(4), nn.ReLU(), linear())


def with_graphs(model):
    return convert(model, graph=True)


def status(model, name=""):
    return replay.statuses(model)[model.get_submodule(name)]


def gradients(model):
    return {name: None if each.grad is None else each.grad.clone() for name, each in model.named_parameters()}


def train(model, batch, steps=LONG_AFTER_CAPTURE, loss=lambda y: y.square().mean(), size=3):
    """Some steps of SGD. Results and gradients are kept uncopied, to show a later step that overwrites one."""
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(steps):
        optimizer.zero_grad()
        y = model(batch(size))
        loss(y).backward()
        optimizer.step()
        seen.append((y, [each.grad for each in model.parameters()]))
    return seen


def compare(model, loop, device, dtype=torch.float64, **tolerances):
    """`loop` takes a model and a function that draws a batch. The result is the copy that was replayed."""
    model = model.to(device, dtype)
    replayed, outcomes = with_graphs(copy.deepcopy(model)), []
    for each in (model, replayed):
        torch.manual_seed(1)
        random.seed(1)
        seen = loop(each, lambda size=3, *sample: torch.randn(size, *sample or (4,), dtype=dtype, device=device))
        outcomes.append((seen, each.state_dict(), gradients(each), torch.rand(2, device=device), random.random()))
    torch.testing.assert_close(outcomes[1], outcomes[0], check_stride=True, **tolerances)
    return replayed
