"""Each substitute gives what PyTorch's operator does, with its strides, and steps aside where it has no kernel."""

from unittest import mock

import pytest
import torch
from nn.support import as_large_on
from torch.nn import functional as F

from eaves.nn.replay.substitutes import Substitutes
from eaves.ops import fused

LAST = torch.channels_last


def convolution_with_gradients(draw):
    x, weight, bias = draw(2, 16, 6, 6)[:, :8], draw(8, 8, 3, 3, last=True), draw(8)
    inputs = [each.detach().requires_grad_() for each in (x, weight, bias)]
    y = F.conv2d(*inputs, padding=1)
    return y, torch.autograd.grad(y, inputs, draw(2, 24, 6, 6, last=True)[:, 8:16])


SUBSTITUTED = {
    "a transposing clone": lambda draw: draw(2, 16, 4, 6, last=True).contiguous(),
    "a clone of a slice": lambda draw: draw(2, 32, 4, 6, last=True)[:, 8:24].clone(),
    "a widening cast": lambda draw: draw(4, 32).half().float(),
    "a broadcasting copy": lambda draw: draw(3, 5, 16).copy_(draw(5, 16)),
    "a concatenation": lambda draw: torch.cat([draw(2, n, 3, 3, last=True) for n in (8, 16, 4)], 1),
    "a concatenation of two types": lambda draw: torch.cat([draw(4, 8).half(), draw(4, 16)], -1),
    "a cache's first part": lambda draw: torch.cat([draw(0), draw(2, 5, 3, 8).transpose(1, 2)], -2),
    "a concatenation with an empty part": lambda draw: torch.cat([draw(0), draw(2, 8, 3, 3, last=True)], 1),
    "a stack": lambda draw: torch.stack([draw(2, 3, 5, 8).transpose(1, 2) for _ in range(3)], -2),
    "a roll": lambda draw: draw(2, 6, 5, 8).roll((-2, 8), (1, -2)),
    "a roll along one of two axes": lambda draw: draw(2, 6, 5, 8).roll((0, 2), (1, 2)),
    "a sum over rows": lambda draw: draw(4, 9, 16).sum((0, 1)),
    "a sum over planes": lambda draw: draw(3, 8, 5, 4, last=True).sum((2, 3), keepdim=True),
    "a sum of two types": lambda draw: draw(32, 256).half() + draw(32, 256),
    "a sum with a slice": lambda draw: draw(2, 32, 4, 6, last=True)[:, 8:24] + draw(2, 16, 4, 6, last=True),
    "a sum with a view": lambda draw: draw(2, 8, 1, 1).expand(2, 8, 4, 6) + draw(2, 8, 4, 6, last=True),
    "a broadcasting product": lambda draw: draw(2, 1, 8) * draw(2, 20, 8),
    "a convolution": convolution_with_gradients,
}
LEFT_ALONE = {
    "a clone of one block": lambda draw: draw(2, 16, 4, 6, last=True).clone(),
    "a clone without vectors": lambda draw: draw(4, 9)[:, 1:6].clone(),
    "a cast to integers": lambda draw: draw(4, 32).long(),
    "a concatenation of blocks": lambda draw: torch.cat([draw(4, 8), draw(4, 16)], 1),
    "a concatenation without vectors": lambda draw: torch.cat([draw(2, n, 3, 3, last=True) for n in (8, 3)], 1),
    "a sum along rows": lambda draw: draw(32, 16).sum(1),
    "a sum over two groups of axes": lambda draw: draw(20, 4, 20, 8).sum((0, 2)),
    "a sum whose result has another order": lambda draw: draw(8, 20, 4).permute(2, 1, 0).sum(1),
    "a scaled sum": lambda draw: torch.add(draw(20, 8), draw(8), alpha=2),
    "a product with a number": lambda draw: draw(20, 8) * 3,
}


def run_both(case, device):
    """Assert that the case gives the same with substitutes, and return how often those called Eaves."""

    def draw(*shape, last=False):
        # Small integers make every sum exact, in any order.
        values = torch.randint(-8, 8, shape, device=device).float()
        return values.contiguous(memory_format=LAST) if last else values

    torch.manual_seed(0)
    expected = case(draw)
    torch.manual_seed(0)
    spies = {name: mock.Mock(wraps=getattr(fused, name)) for name in ("copy_into", "sum_rows", "multiply_add")}
    with as_large_on(device), mock.patch.multiple(fused, **spies), Substitutes():
        found = case(lambda *shape, **layout: without_substitutes(draw, *shape, **layout))
    torch.testing.assert_close(found, expected, check_stride=True)
    return sum(spy.call_count for spy in spies.values())


def without_substitutes(function, *args, **kwargs):
    with torch.utils._python_dispatch._disable_current_modes():
        return function(*args, **kwargs)


@pytest.mark.parametrize("case", SUBSTITUTED.values(), ids=SUBSTITUTED)
def test_a_substitute_gives_what_pytorch_does(device, case):
    assert run_both(case, device) > 0


@pytest.mark.parametrize("case", LEFT_ALONE.values(), ids=LEFT_ALONE)
def test_other_calls_are_left_to_pytorch(device, case):
    assert run_both(case, device) == 0
