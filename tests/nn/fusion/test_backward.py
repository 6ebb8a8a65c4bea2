"""What happens between forward and backward gives the gradients that it gives the original."""

import contextlib
import copy

import pytest
import torch
from nn.support import (
    WIDTH,
    assert_equal_in_float64,
    block_with,
    channels_last_pair,
    compare,
    conv,
    images,
    on_each_device,
    original_and_converted,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import eaves.nn


def gradients(model, x, checkpoints=False, during=contextlib.nullcontext, between=lambda: None):
    leaf = x.detach().requires_grad_()
    with during():
        y = checkpoint(lambda: model(leaf * 1), use_reentrant=False) if checkpoints else model(leaf * 1)
    between()
    return torch.autograd.grad(y.sin().sum(), [leaf, *model.parameters()], allow_unused=True)


def added_in_place(self, x):
    x += self.conv(F.relu(self.norm(x)))
    return x


def by_a_method(self, x):
    y = self.conv(self.norm(x))
    return y + x.mul_(2)


def through_a_view(self, x):
    rows = x[:, :2]
    y = self.conv(self.norm(x))
    rows[:, 0] = 0
    return y + x


def by_a_module(self, x):
    return self.conv(self.norm(x)) + self.relu(x)


def through_an_attribute(self, x):
    self.held = x
    y = self.conv(self.norm(x))
    self.held -= y
    return self.held


class Halving(nn.Module):
    def forward(self, x):
        x /= 2
        return x


def by_a_child(self, x):
    return self.conv(self.norm(x)) + self.halving(x)


@on_each_device
@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize(
    "forward", [added_in_place, by_a_method, through_a_view, by_a_module, through_an_attribute, by_a_child]
)
def test_the_model_may_overwrite_an_input_of_which_pytorch_keeps_a_copy(forward, checkpoints, device):
    block = block_with(forward, norm=nn.InstanceNorm2d(WIDTH, affine=True), halving=Halving())
    *models, x = channels_last_pair(block, device)
    with eaves.explain() as launches:
        assert_equal_in_float64(*[gradients(model, x, checkpoints) for model in models])
    assert launches


@on_each_device
@pytest.mark.parametrize("checkpoints", [False, True])
def test_the_model_may_overwrite_the_input_of_a_convolution_under_autocast(checkpoints, device):
    def forward(self, x):
        x += F.silu(self.depthwise(x))
        return x

    original = block_with(forward, depthwise=nn.Conv1d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH)).to(device)
    models, x = (original, eaves.nn.convert(copy.deepcopy(original))), torch.randn(2, WIDTH, 30, device=device)
    with eaves.explain() as launches:
        found = [gradients(model, x, checkpoints, lambda: torch.autocast(device, torch.bfloat16)) for model in models]
    torch.testing.assert_close(*found, rtol=2**-5, atol=2**-4)
    assert launches


def test_a_write_from_unseen_code_raises_autograds_error():
    def forward(self, x):
        return self.conv(self.norm(x))

    _, converted, x = channels_last_pair(block_with(forward, norm=nn.InstanceNorm2d(WIDTH)), "cpu")
    x = x.requires_grad_() * 1
    x += converted(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        x.sum().backward()


def through_autograd(logits, target):
    logits /= 4


def behind_its_back(logits, target):
    logits.detach().numpy()[:, 0] = -1e9
    target.numpy()[:] = 0


@pytest.mark.parametrize("change", [through_autograd, behind_its_back])
@pytest.mark.parametrize("alone", [False, True], ids=["in a model", "alone"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_converted_loss_keeps_nothing_that_its_caller_can_change(change, alone, reduction):
    def forward(self, logits, target):
        return self.criterion(logits, target)

    criterion, x = nn.CrossEntropyLoss(reduction=reduction), torch.randn(5, 7, dtype=torch.float64, requires_grad=True)
    (expected,) = torch.autograd.grad(criterion(x, torch.arange(5)).sum(), x)
    converted, logits, target = (
        eaves.nn.convert(criterion if alone else block_with(forward, criterion=criterion)),
        x * 1,
        torch.arange(5),
    )
    with eaves.explain() as launches:
        loss = converted(logits, target)
    change(logits, target)
    assert_equal_in_float64(torch.autograd.grad(loss.sum(), x)[0], expected)
    assert launches


def tanh_after_a_fusion():
    return original_and_converted(
        nn.Sequential(nn.BatchNorm2d(WIDTH), nn.ReLU(), nn.Tanh(), nn.Sequential(nn.GroupNorm(2, WIDTH)))
    )


@pytest.mark.parametrize("position", [0, 1, 3])
def test_a_hook_that_arrives_before_a_recomputation(position):
    x = images()
    found = [
        gradients(model, x, True, between=lambda model=model: model[position].register_forward_hook(lambda *_: None))
        for model in tanh_after_a_fusion()
    ]
    assert_equal_in_float64(*found)


@pytest.mark.parametrize(
    "watch",
    [
        lambda model: model[1].register_forward_hook(lambda *_: None),
        lambda model: nn.modules.module.register_module_forward_hook(lambda *_: None),
        lambda model: FlopCounterMode(display=False),
    ],
    ids=["hook", "global hook", "flop counter"],
)
def test_something_that_watches_the_forward_alone(watch):
    x = images()
    found = [gradients(model, x, True, during=lambda model=model: watch(model)) for model in tanh_after_a_fusion()]
    assert_equal_in_float64(*found)


def test_each_recomputation_repeats_the_decisions():
    x, found = images().requires_grad_(), []
    for model in tanh_after_a_fusion():
        with model[1].register_forward_hook(lambda *_: None):
            y = checkpoint(model, x, use_reentrant=False).sin().sum()
        found.append([torch.autograd.grad(y, x, retain_graph=True) for _ in range(2)])
    assert_equal_in_float64(*found)


@on_each_device
def test_one_norm_on_two_sizes_before_backward(device):
    """A pyramid's shared head does this. On a GPU the tiny call runs on PyTorch's kernel, and the other on Eaves'."""
    found, inputs = [], [torch.randn(2, 64, size, size, dtype=torch.float64, device=device) for size in (8, 32, 8)]
    for model in original_and_converted(nn.Sequential(nn.BatchNorm2d(64))):
        sum(model.to(device)(x.requires_grad_()).sin().sum() for x in inputs).backward()
        found.append([parameter.grad for parameter in model.parameters()])
    assert_equal_in_float64(*found)


def with_an_ignored_branch(self, x):
    y = self.conv(x)
    ignored = self.side(self.relu(self.bn(y)))
    return self.main(y), ignored


@pytest.mark.parametrize(
    "norm", [lambda: nn.BatchNorm2d(WIDTH), lambda: nn.GroupNorm(2, WIDTH)], ids=["batch", "group"]
)
@pytest.mark.parametrize("hooked", [False, True])
def test_an_ignored_branch_gets_no_gradients_and_calls_no_hooks(as_if_large, norm, hooked):
    _, converted, x = channels_last_pair(block_with(with_an_ignored_branch, main=conv(), bn=norm()), as_if_large)
    calls = []
    if hooked:
        converted.bn.weight.register_hook(calls.append)
    result, _ = converted(x.requires_grad_())
    result.sum().backward()
    assert [each.grad for each in (*converted.bn.parameters(), *converted.side.parameters())] == [None] * 4
    assert calls == []


@pytest.mark.parametrize(
    "norm", [lambda: nn.BatchNorm2d(WIDTH), lambda: nn.InstanceNorm2d(WIDTH)], ids=["batch", "instance"]
)
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_bias_that_is_not_finite_shows_through_the_norm(as_if_large, norm, bad):
    *models, x = channels_last_pair(nn.Sequential(conv(), norm()), as_if_large)
    for model in models:
        model[0].bias.data[1] = bad
    found = [(model(x).isnan(), [buffer.isfinite() for buffer in model.buffers()]) for model in models]
    torch.testing.assert_close(*found)
    assert found[0][0].any()


def test_a_jacobian_by_vectorized_backward():
    models, x = original_and_converted(nn.Sequential(nn.GroupNorm(2, WIDTH), nn.SiLU())), images(1)
    assert_equal_in_float64(*[torch.autograd.functional.jacobian(model, x, vectorize=True) for model in models])
    assert compare(*models) == ["silu"]
