"""The faster forms of pooling, a gate and a bias give what PyTorch's own do."""

import pytest
import torch
from nn.support import (
    WIDTH,
    assert_equal_in_float64,
    block_with,
    channels_last_pair,
    compare,
    conv,
    graph_nodes,
    train_once,
)
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.nn import functional

import eaves.nn
from eaves.bench.models.networks import ResidualBlock


def pools_in(model, x):
    with eaves.explain() as launches:
        y = model(x.detach().requires_grad_())
    y = y[0] if isinstance(y, tuple) else y
    count = sum(name.startswith("Eaves") and "Pool" in name for name in graph_nodes(y))
    if x.is_cuda:
        assert sum("IS_MAX" in launch.constants for launch in launches) == count
    return count


@pytest.mark.parametrize(
    ("pool", "is_ours"),
    [
        (nn.MaxPool2d(3, 2, 1), True),
        (nn.MaxPool2d(2, ceil_mode=True), True),
        (nn.AvgPool2d((3, 2), (2, 1), 1, count_include_pad=False), True),
        (nn.AvgPool2d(3, 2, 1, ceil_mode=True), True),
        (nn.MaxPool2d(2, dilation=2), False),
        (nn.MaxPool2d(2, return_indices=True), False),
        (nn.MaxPool2d(6), False),
        (nn.MaxPool2d(1, 2), False),
        (nn.AvgPool2d(2, divisor_override=3), False),
    ],
    ids=str,
)
def test_pooling_modules(as_if_large, pool, is_ours):
    original, converted, x = channels_last_pair(nn.Sequential(nn.BatchNorm2d(WIDTH), pool), as_if_large)
    # PyTorch 2.11 has a wrong gradient for padded averages of channels-last images on a GPU.
    expected = train_once(original, x.contiguous())
    assert_equal_in_float64(train_once(converted, x if is_ours else x.contiguous()), expected)
    assert [pools_in(converted, each) for each in (x, x.contiguous())] == [is_ours, 0]
    if is_ours:
        assert converted(x).stride() == original(x).stride()


def test_pooling_functions_and_their_second_derivatives(as_if_large):
    def forward(self, x):
        return functional.avg_pool2d(functional.max_pool2d(self.bn(x), 3, stride=1, padding=1).sin(), kernel_size=2)

    original, converted, x = channels_last_pair(block_with(forward), as_if_large)
    compare(original, converted, x)
    assert pools_in(converted, x) == 2
    assert torch.autograd.gradgradcheck(converted, x.requires_grad_(), fast_mode=True, nondet_tol=1e-9)


def test_a_window_that_does_not_fit_gets_the_error_of_pytorch(as_if_large):
    _, converted, x = channels_last_pair(nn.Sequential(nn.BatchNorm2d(WIDTH), nn.MaxPool2d(3)), as_if_large, (2, 9))
    with pytest.raises(RuntimeError, match="too small"):
        converted(x)


def gate_by_a_mean(self, x):
    y = self.bn(x)
    return y * self.conv(y.mean((2, 3), keepdim=True)).sigmoid()


def gate_by_a_pool(self, x):
    y = self.bn(x)
    return self.conv(functional.adaptive_avg_pool2d(y, 1)).sigmoid() * y


def gate_by_a_flat_mean(self, x):
    y = self.bn(x)
    return y * y.mean(dim=[-1, -2]).sin()[..., None, None]


@pytest.mark.parametrize("forward", [gate_by_a_mean, gate_by_a_pool, gate_by_a_flat_mean])
def test_squeeze_and_excitation(as_if_large, forward):
    original, converted, x = channels_last_pair(block_with(forward), as_if_large)
    compare(original, converted, x)
    y = converted(x)
    assert y.stride() == original(x).stride()
    assert "EavesPlaneMeansBackward" in graph_nodes(y)
    assert "MulBackward0" not in graph_nodes(y)
    assert torch.autograd.gradgradcheck(converted, x.requires_grad_(), fast_mode=True, nondet_tol=1e-9)


def test_other_products_and_means_stay(as_if_large):
    def forward(self, x):
        y, pair = self.relu(self.bn(x)), [1] * 2
        return y * y.mean((0, 2, 3), keepdim=True) * 2 + y.mean((2, 3), True, dtype=torch.float64), pair

    original, converted, x = channels_last_pair(block_with(forward), as_if_large)
    assert compare(original, converted, x) == ["relu"]


@pytest.mark.parametrize(
    ("norm", "training", "cancels"),
    [
        (lambda: nn.BatchNorm2d(WIDTH), True, True),
        (lambda: nn.BatchNorm2d(WIDTH, track_running_stats=False), True, True),
        (lambda: nn.BatchNorm2d(WIDTH, momentum=None), True, True),
        (lambda: nn.BatchNorm2d(WIDTH, momentum=1.0), True, True),
        (lambda: nn.BatchNorm2d(WIDTH), False, False),
        (lambda: nn.InstanceNorm2d(WIDTH), False, True),
        (lambda: nn.GroupNorm(WIDTH, WIDTH), True, True),
        (lambda: nn.GroupNorm(2, WIDTH), True, False),
    ],
)
def test_a_bias_before_a_norm(as_if_large, norm, training, cancels):
    original, converted, x = channels_last_pair(nn.Sequential(conv(), norm(), nn.ReLU()).train(training), as_if_large)
    assert compare(original, converted, x) == (["relu"] if cancels else ["", "relu"])


def bias_then_add_and_activation(self, x):
    y = self.relu(self.bn(x))
    return self.silu(self.conv(y) + x)


def bias_with_a_second_consumer(self, x):
    y = self.conv(x)
    return self.relu(self.bn(y)), y


@pytest.mark.parametrize(
    ("forward", "calls"),
    [(bias_then_add_and_activation, ["relu", "add+silu"]), (bias_with_a_second_consumer, ["", "relu"])],
)
def test_a_bias_takes_what_follows_it(as_if_large, forward, calls):
    assert compare(*channels_last_pair(block_with(forward), as_if_large)) == calls


def test_small_tensors_and_a_cpu_keep_the_operations_of_pytorch():
    model = nn.Sequential(conv(), nn.BatchNorm2d(WIDTH), nn.ReLU(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1))
    original, converted, x = channels_last_pair(model, "cuda" if torch.cuda.is_available() else "cpu")
    assert_equal_in_float64(converted(x), original(x))
    assert [name for name in graph_nodes(converted(x)) if "Eaves" in name] == ["EavesBatchNormTrainingBackward"]
    assert [row.name for row in eaves.nn.summary(converted)] == ["1"]


def test_a_compiled_sum_with_the_gradient_of_a_mean_stays_channels_last(as_if_large):
    orders = []

    def note_orders(graph, _):
        sums = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor)
        orders.extend(node.meta["val"].stride(1) for node in sums if node.meta["val"].ndim == 4)
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=note_orders)
    model = nn.Sequential(ResidualBlock(32), nn.AdaptiveAvgPool2d(1)).to(as_if_large, memory_format=torch.channels_last)
    x = torch.randn(2, 5, 5, 32, device=as_if_large).movedim(-1, 1).requires_grad_()
    torch.compile(eaves.nn.convert(model.bfloat16()), backend=backend, fullgraph=True)(x.bfloat16()).sum().backward()
    assert orders == [1]


def test_a_checkpoint_that_ends_in_a_norm_gives_the_running_mean_its_bias(as_if_large):
    original, converted, x = channels_last_pair(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)), as_if_large)
    for model in (original, converted):
        torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False).sum().backward()
    torch.testing.assert_close(converted.state_dict(), original.state_dict())
