"""A batch norm and the max pool after it run as one, and nothing that a caller can see changes."""

import copy

import pytest
import torch
from nn.support import (
    WIDTH,
    assert_equal_in_float64,
    block_with,
    channels_last_pair,
    compare,
    graph_nodes,
    train_once,
)
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


def stem(activation=nn.ReLU, pool=(3, 2, 1), **options):
    """It has no convolution, since cuDNN's float64 results are never channels-last."""
    return nn.Sequential(nn.Sequential(nn.Tanh(), nn.BatchNorm2d(WIDTH, **options), activation()), nn.MaxPool2d(*pool))


def pair_with_weights(model, device, weights=(-1.5, 0.5, 2.0, -0.25)):
    original, converted, x = channels_last_pair(model, device)
    for module in (*original.modules(), *converted.modules()):
        if isinstance(module, nn.BatchNorm2d) and module.affine:
            module.weight.data.copy_(torch.tensor(weights))
    return original, converted, x


def is_fused(model, x):
    result = model(x.detach().requires_grad_())
    return any("BatchNormMaxPool" in name for name in graph_nodes(result[0] if isinstance(result, tuple) else result))


@pytest.mark.parametrize(
    ("build", "fuses"),
    [
        (stem, True),
        (lambda: stem(nn.ReLU6, (2, 2, 0, 1, False, True), momentum=None), True),
        (lambda: stem(nn.Identity, track_running_stats=False), True),
        (lambda: stem(nn.SiLU), False),
        (lambda: stem(affine=False), False),
        (lambda: stem(pool=(2, 1, 0, 2)), False),
    ],
    ids=["relu", "relu6", "plain", "silu", "no parameters", "dilated"],
)
def test_stems(as_if_large, build, fuses):
    original, converted, x = pair_with_weights(build(), as_if_large)
    compare(original, converted, x)
    assert is_fused(copy.deepcopy(converted), x) == fuses
    compare(original.eval(), converted.eval(), x)


def test_a_weight_of_zero_gets_pytorchs_gradient(as_if_large):
    original, converted, x = pair_with_weights(stem(nn.Identity), as_if_large, (0.0, 1.0, -0.0, -1.0))
    compare(original, converted, x)


def used_again(self, x):
    y = self.relu(self.bn(x.sin()))
    return functional.max_pool2d(y, 2), y


def after_an_add(self, x):
    return functional.max_pool2d(self.relu(self.bn(x.sin()) + x), 2)


def behind_another_norm(self, x):
    first = self.bn2(self.side(x))
    return functional.max_pool2d(self.bn(x), 2), first


def overwritten(self, x):
    return functional.max_pool2d(self.relu(self.bn(x.sin())), kernel_size=2).mul_(2)


@pytest.mark.parametrize("forward", [used_again, after_an_add, behind_another_norm, overwritten])
def test_other_uses_of_the_norm(as_if_large, forward):
    original, converted, x = pair_with_weights(block_with(forward), as_if_large)
    compare(original, converted, x)
    assert is_fused(converted, x) == (forward in (behind_another_norm, overwritten))


def test_second_derivatives(as_if_large):
    *models, x = pair_with_weights(stem(), as_if_large)

    def penalty_gradients(model):
        (dx,) = torch.autograd.grad(model(x.requires_grad_()).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), [x, *model.parameters()], materialize_grads=True)

    torch.testing.assert_close(*map(penalty_gradients, models), rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(as_if_large, use_reentrant):
    *models, x = pair_with_weights(stem(), as_if_large)
    for model in models:
        checkpoint(model, x.requires_grad_(), use_reentrant=use_reentrant).sin().sum().backward()
    assert_equal_in_float64(*[[each.grad for each in model.parameters()] for model in models])


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(as_if_large, dynamic):
    original, converted, x = pair_with_weights(stem(), as_if_large)
    compiled = torch.compile(converted, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        assert_equal_in_float64(train_once(compiled, x), train_once(original, x))
    assert "eaves::batch_norm_max_pool" in {event.name for event in profile.events()}
