"""A norm's backward adds the gradient of a second consumer, and nothing that a caller can see changes."""

import copy

import pytest
import torch
from nn.support import (
    WIDTH,
    Block,
    Residual,
    aliases_read,
    assert_equal_in_float64,
    block_with,
    channels_last_pair,
    compare,
    conv,
    train_once,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import eaves.nn


class PreActivation(Block):
    def forward(self, x):
        y = self.conv(self.relu(self.bn(x)))
        return self.side(self.silu(self.bn2(y))) + x


class Inverted(Block):
    def forward(self, x):
        return x + self.bn2(self.side(self.relu(self.bn(self.conv(x)))))


class DenseLayer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.bn, self.conv = nn.BatchNorm2d(width), nn.Conv2d(width, WIDTH, 1, bias=False)

    def forward(self, features):
        joined = torch.cat(features, 1)
        return self.conv(self.bn(joined).relu())


class Dense(nn.Module):
    def __init__(self, between=None):
        super().__init__()
        self.layers, self.between = nn.ModuleList(DenseLayer(WIDTH * count) for count in (1, 2, 3)), between

    def forward(self, x):
        features = [x.sin()]
        for layer in self.layers:
            features.append(layer(features))
            if self.between is not None:
                self.between(features)
        return torch.cat(features, dim=1)


def residual_network():
    return nn.Sequential(Residual(), Residual(), Residual(project=True), Residual())


def pre_activation_network():
    return nn.Sequential(PreActivation(), PreActivation(), PreActivation())


def with_group_norms(model):
    for block in model.modules():
        if isinstance(block, Block):
            block.bn, block.bn2 = nn.GroupNorm(2, WIDTH), nn.GroupNorm(1, WIDTH, affine=False)
    return model


def group_norm_network():
    return with_group_norms(pre_activation_network())


def addends(original, converted, x):
    """How many norms' backward adds a second gradient to dy, and how many to dx. The results must be the original's."""
    with eaves.explain() as launches:
        compare(original, converted, x)
    read = aliases_read(copy.deepcopy(converted)(x.detach().requires_grad_()))
    to_dy = sum("AliasOfY" in name or "Pair" in name for name in read)
    to_dx = sum("AliasOfX" in name or "GroupNormWithAlias" in name for name in read)
    if x.is_cuda:  # A CPU adds them with PyTorch's operations.
        in_kernels = [any(each.constants.get(name) for each in launches) for name in ("ADDS_TO_DY", "ADDS_TO_DX")]
        assert in_kernels == [to_dy > 0, to_dx > 0]
    return to_dy, to_dx


@pytest.mark.parametrize(
    ("build", "counts"),
    [
        (residual_network, (3, 0)),
        (lambda: nn.Sequential(Inverted(), Inverted(), Inverted()), (2, 0)),
        (pre_activation_network, (0, 2)),
        (Dense, (0, 2)),
    ],
    ids=["residual", "inverted", "pre-activation", "dense"],
)
def test_the_norm_adds_the_second_gradient(as_if_large, build, counts):
    original, converted, x = channels_last_pair(build(), as_if_large)
    x = conv().to(x, memory_format=torch.channels_last)(x).detach()  # cuDNN's float64 results are contiguous.
    assert addends(original, converted, x) == counts
    assert addends(original.eval(), converted.eval(), x) == (0, 0)
    assert addends(original.train(), eaves.nn.revert(converted).train(), x) == (0, 0)


def test_a_group_norm_adds_the_second_gradient(as_if_large):
    original, converted, x = channels_last_pair(group_norm_network(), as_if_large)
    assert addends(original, converted, x) == (0, 2)


def returned_after_both_consumers(self, x):
    y = self.relu(self.bn(x.sin()))
    return self.conv(y) + self.side(y), y


def returned_after_the_norm_of_it(self, x):
    y = self.conv(x)
    return self.side(self.bn(y)) + y, y


def joined_and_returned(self, x):
    features = [x.sin()]
    joined = torch.cat(features, 1)
    features.append(self.conv(self.bn(joined)))
    return torch.cat(features, 1), joined


@pytest.mark.parametrize("forward", [returned_after_both_consumers, returned_after_the_norm_of_it, joined_and_returned])
def test_a_tensor_that_other_code_gets_has_its_own_whole_gradient(as_if_large, forward):
    *models, x = channels_last_pair(block_with(forward), as_if_large)
    results = [model(x.requires_grad_()) for model in models]
    assert_equal_in_float64(*[torch.autograd.grad(output.sin().sum(), inner) for output, inner in results])


def overwritten_between_its_consumers(self, x):
    y = self.bn(x.sin())
    first = y + self.side(x)
    y.mul_(2)
    return first + self.conv(y)


def only_the_second_consumer_counts(self, x):
    y = self.silu(self.bn(x.sin()))
    self.conv(y)
    return self.side(y)


def the_norm_counts_for_nothing(self, x):
    y = self.conv(x)
    self.bn(y)
    return self.side(y)


def its_input_is_its_residual(self, x):
    y = self.conv(x)
    return self.side(self.silu(self.bn(y) + y)) + y


def three_consumers(self, x):
    y = self.relu(self.bn(x.sin()))
    return self.conv(y) + self.side(y) + self.bn2(y)


def changed_through_an_earlier_name(self, x):
    y = self.conv(x)
    held = [y]
    z = self.side(self.bn(y))
    held[0].data = held[0].data.sign()
    return z + y


@pytest.mark.parametrize(
    "forward",
    [
        changed_through_an_earlier_name,
        overwritten_between_its_consumers,
        only_the_second_consumer_counts,
        the_norm_counts_for_nothing,
        its_input_is_its_residual,
        three_consumers,
    ],
)
@pytest.mark.parametrize("norms", [lambda model: model, with_group_norms], ids=["batch", "group"])
def test_unusual_consumers(as_if_large, forward, norms):
    compare(*channels_last_pair(norms(block_with(forward)), as_if_large))


CHANGES = {
    "written": lambda features: features[0].add_(1),
    "written unseen": lambda features: features[0].data.mul_(2),
    "other data": lambda features: setattr(features[0], "data", features[0].data.sign()),
    "detached": lambda features: features[0].detach_(),
    "reordered": list.reverse,
}


@pytest.mark.parametrize("between", CHANGES.values(), ids=CHANGES)
def test_a_concatenation_of_other_values_starts_afresh(as_if_large, between):
    original, converted, x = channels_last_pair(Dense(between), as_if_large)
    assert addends(original, converted, x) == (0, 0)


def test_a_hook_on_a_block_sees_the_whole_gradient(as_if_large):
    *models, x = channels_last_pair(nn.Sequential(*(Inverted() for _ in range(4))), as_if_large)
    seen = []
    for model in models:
        model[1].register_full_backward_hook(lambda _, inputs, outputs: seen.append((inputs, outputs)))
        train_once(model, x)
    assert_equal_in_float64(*seen)


@pytest.mark.parametrize("build", [residual_network, pre_activation_network, group_norm_network, Dense])
def test_second_derivatives(as_if_large, build):
    *models, x = channels_last_pair(build(), as_if_large)

    def penalty_gradients(model):
        (dx,) = torch.autograd.grad(model(x.requires_grad_()).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), [x, *model.parameters()], materialize_grads=True)

    torch.testing.assert_close(*map(penalty_gradients, models), rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(as_if_large, use_reentrant):
    *models, x = channels_last_pair(
        nn.Sequential(residual_network(), pre_activation_network(), group_norm_network(), Dense()), as_if_large
    )
    for model in models:
        checkpoint(model, x.requires_grad_(), use_reentrant=use_reentrant).sin().sum().backward()
    assert_equal_in_float64(*[[each.grad for each in model.parameters()] for model in models])


def test_compiled_and_exported(as_if_large):
    stem = nn.Sequential(nn.BatchNorm2d(WIDTH), nn.ReLU(), nn.MaxPool2d(3, 1, 1), conv(), nn.BatchNorm2d(WIDTH))
    model = nn.Sequential(stem, Residual(), Residual(project=True), PreActivation(), PreActivation(), Dense())
    model.insert(-1, group_norm_network())
    original, converted, x = channels_last_pair(model, as_if_large)
    exported = torch.export.export(copy.deepcopy(converted), (x,))
    assert "ops.eaves" not in exported.graph_module.code
    expected, compiled = train_once(original, x), torch.compile(converted, fullgraph=True, backend="aot_eager")
    assert_equal_in_float64(exported.module()(x), expected["outputs"][0])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        assert_equal_in_float64(train_once(compiled, x), expected)
    names = " ".join(event.name for event in profile.events())
    for fusion in ("max_pool", "pair", "with_alias_of_x", "with_alias_of_y"):
        assert f"eaves::batch_norm_{fusion}" in names
    assert "eaves::group_norm_with_alias" in names
    if x.is_cuda:
        with eaves.explain() as launches:
            train_once(compiled, x)
        for name in ("ADDS_TO_DY", "ADDS_TO_DX", "PAIRED"):
            assert any(launch.constants.get(name) for launch in launches)
