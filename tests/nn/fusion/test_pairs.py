"""Two batch norms whose results are added run as one, and nothing that a caller can see changes."""

import pytest
import torch
from nn.support import Residual, as_large_on, block_with, channels_last_pair, compare, graph_nodes, needs_gpu
from torch import nn
from torch.nn import functional as F

import eaves


def pairs_in(model, x):
    results = model(x)
    nodes = graph_nodes(results[0] if isinstance(results, tuple) else results)
    return sum("Pair" in name for name in nodes)


@pytest.mark.parametrize("momentum", [0.3, None])
def test_projection_blocks(as_if_large, momentum):
    model = nn.Sequential(Residual(project=True), Residual(project=True))
    for module in model.modules():
        module.momentum = momentum
    original, converted, x = channels_last_pair(model, as_if_large)
    compare(original, converted, x)
    assert pairs_in(converted, x) == 2
    assert pairs_in(converted.eval(), x) == 0


@needs_gpu
def test_one_kernel_applies_both_norms_and_one_differentiates_them():
    *pair, x = channels_last_pair(nn.Sequential(Residual(project=True), Residual(project=True)), "cuda")
    with as_large_on("cuda"), eaves.explain() as launches:
        compare(*pair, x)
    assert {launch.kernel for launch in launches if launch.constants.get("PAIRED")} == {"forward", "backward"}


def added_in_place_to_the_later(self, x):
    first = self.bn(self.conv(x))
    second = self.bn2(self.side(x))
    second += first
    return self.relu(second)


def one_norm_twice(self, x):
    return self.relu(self.bn(self.conv(x)) + self.bn(self.side(x)))


def the_earlier_is_used_again(self, x):
    first = self.bn(self.conv(x))
    return self.relu(first + self.bn2(self.side(x))) * first


def the_earlier_is_convolved(self, x):
    first = self.bn(self.conv(x))
    second = self.bn2(self.side(x))
    return self.relu(self.conv(first) + second)


def a_third_addend(self, x):
    return self.relu(self.bn(self.conv(x)) + self.bn2(self.side(x)) + x)


def a_third_norm(self, x):
    return self.relu(self.bn(self.conv(x)) + self.bn2(self.side(x)) + self.bn(self.conv(x.sin())))


def a_smooth_activation(self, x):
    return self.silu(self.bn(self.conv(x)) + self.bn2(self.side(x)))


def overwritten(self, x):
    return F.leaky_relu(self.bn(self.conv(x)) + self.bn2(self.side(x))).mul_(2)


def no_add(self, x):
    first = self.bn(self.conv(x))
    second = self.relu(self.bn2(self.side(x)))
    return first, second


@pytest.mark.parametrize(
    ("forward", "pairs"),
    [
        (added_in_place_to_the_later, 1),
        (one_norm_twice, 1),
        (the_earlier_is_used_again, 0),
        (the_earlier_is_convolved, 0),
        (a_third_addend, 0),
        (a_third_norm, 0),
        (a_smooth_activation, 0),
        (overwritten, 1),
        (no_add, 0),
    ],
)
def test_other_uses_of_two_norms(as_if_large, forward, pairs):
    original, converted, x = channels_last_pair(block_with(forward), as_if_large)
    compare(original, converted, x)
    original.conv.bias = converted.conv.bias = None  # A bias that cancels keeps one norm from pairing with itself.
    compare(original, converted, x)
    assert pairs_in(converted, x) == pairs


def test_a_frozen_parameter_keeps_them_apart(as_if_large):
    model = block_with(added_in_place_to_the_later)
    model.bn.bias.requires_grad_(False)
    original, converted, x = channels_last_pair(model, as_if_large)
    torch.testing.assert_close(converted(x), original(x))
    assert pairs_in(converted, x) == 0
