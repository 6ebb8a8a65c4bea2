"""No generated program can tell its converted form from the original. `--hypothesis-profile long` tries many more."""

import copy
import random
import warnings
from unittest import mock

import pytest
import torch
from hypothesis import assume, given, note, settings
from hypothesis import strategies as st
from nn.programs import generate
from nn.support import WIDTH, as_large_on, on_each_device, scramble
from torch.utils._pytree import tree_leaves

import eaves.nn
from eaves.nn.fusion.operations import depthwise


def observe(model, x, seed, checkpoints=True):
    """All that a caller can see of one step. Some modules and parameters have hooks. The loss ignores some results."""
    draw, calls = random.Random(seed), []
    for module in model.modules():
        module.checkpoints = checkpoints
    modules, parameters = list(model.named_modules()), list(model.named_parameters())
    for name, module in draw.sample(modules, draw.choice([0, 0, 3])):
        module.register_forward_hook(
            lambda _, __, y, name=name: calls.append((name, tree_leaves(y)[0].detach().clone()))
        )
    hooked = {}
    for name, parameter in draw.sample(parameters, draw.choice([0, 8])):
        parameter.register_hook(lambda gradient, name=name: hooked.update({name: gradient is None}))
    torch.manual_seed(seed)
    leaf = x.clone().requires_grad_()
    given = leaf.clone()  # It is no leaf, so that the model may write to it.
    outputs = [each for each in tree_leaves((model.train(draw.random() < 0.8)(given), model.last)) if each is not None]
    state = copy.deepcopy(model.state_dict())
    counted = [each for each in outputs if each.requires_grad and draw.random() < 0.8]
    seen_in_forward = [value for _, value in calls]
    if counted:
        sum(each.sin().sum() for each in counted).backward()
    gradients = {"x": leaf.grad} | {name: parameter.grad for name, parameter in parameters}
    values = {"outputs": outputs, "input": given, "state": state, "hooks": seen_in_forward, "draw": torch.rand(1)}
    structure = [each.requires_grad for each in outputs], [each.stride() for each in outputs], hooked
    return values, gradients, structure


def assert_close(found, expected):
    """Repeated norms of nearly constant channels make rounding errors grow with the largest value."""
    scale = max([1.0, *(float(each.detach().abs().max()) for each in tree_leaves(expected) if each is not None)])
    torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-8 * scale)


@on_each_device
@pytest.mark.parametrize("as_large", [False, True], ids=["small", "large"])
@settings(max_examples=settings().max_examples // 4)
@given(seed=st.integers(0, 2**32 - 1))
def test_a_random_program_cannot_tell(device, as_large, seed):
    torch.manual_seed(seed)
    model, source = generate(seed)
    note(source)
    order = torch.channels_last if as_large or seed % 2 else torch.contiguous_format
    model = scramble(model.to(device, torch.float64)).to(memory_format=order)
    x = torch.randn(3, WIDTH, 3, 4, dtype=torch.float64, device=device).contiguous(memory_format=order)
    try:
        # A checkpoint hides the error of a program that overwrites what backward needs, and then has wrong gradients.
        _, plain_gradients, _ = observe(copy.deepcopy(model), x, seed, checkpoints=False)
        values, gradients, structure = observe(original := copy.deepcopy(model), x, seed)
        assert_close(gradients, plain_gradients)
    except (RuntimeError, AssertionError):
        assume(False)
    with warnings.catch_warnings(action="error"):
        eaves.nn.convert(model)
    with as_large_on(device if as_large else None), mock.patch.object(depthwise, "_FEWEST_CHANNELS", WIDTH):
        found_values, found_gradients, found_structure = observe(model, x, seed)
    assert found_structure == structure
    assert_close(found_values, values)
    assert_close(found_gradients, gradients)
    assert_close(model.state_dict(), original.state_dict())
