"""Fusion is decided at each call, from the modules, attributes and tensors that the call meets."""

import random

import pytest
import torch
from nn.support import WIDTH, Residual, block_with, compare, conv, images, norm_calls, original_and_converted
from torch import nn
from torch.nn import functional as F

import eaves.nn

GAIN = 2.0
STEPS = 0


def test_add_that_promotes_keeps_the_wider_type():
    def forward(self, x, residual):
        return F.relu(self.bn(x) + residual)

    block = eaves.nn.convert(block_with(forward))
    with eaves.explain() as launches:
        assert block(images(dtype=torch.float32), images(dtype=torch.float32)).dtype == torch.float32
        assert block(images(dtype=torch.float32), images()).dtype == torch.float64
    assert norm_calls(launches) == ["add+relu", ""]


def test_input_overwritten_between_the_norm_and_the_add():
    def forward(self, x):
        return F.relu(self.bn(x) + x.mul_(3))

    original, converted = original_and_converted(block_with(forward))
    x = images()
    with torch.no_grad():
        torch.testing.assert_close(converted(x.clone()), original(x.clone()))


def test_each_training_mode_takes_its_own_branch():
    def forward(self, x):
        y = self.bn(x)
        return F.relu(y) if self.training else F.silu(y + x)

    original, converted = original_and_converted(block_with(forward).eval())
    assert not converted.training
    assert compare(original, converted) == ["add+silu"]
    assert compare(original.train(), converted.train()) == ["relu"]
    original.bn.eval()
    converted.bn.eval()
    assert compare(original, converted) == ["relu"]


def test_options_of_every_kind_are_passed_on():
    def forward(self, x, gate=None, *more, gain=1, **named):
        y = F.relu(self.bn(x)) * gain + len(more) + len(named)
        return y if gate is None else y * gate

    pair = original_and_converted(block_with(forward))
    assert compare(*pair) == compare(*pair, gate=None, gain=1) == ["relu"]
    assert compare(*pair, images(), images()) == compare(*pair, gain=3) == compare(*pair, other=1) == ["relu"]


def test_required_argument_may_be_none():
    def forward(self, x, *, gate):
        y = F.relu(self.bn(x))
        return y if gate is None else y * gate

    pair = original_and_converted(block_with(forward))
    assert compare(*pair, gate=images()) == ["relu"]
    assert compare(*pair, gate=None) == ["relu"]


def test_methods_and_super_are_followed():
    class Skip(nn.Sequential):
        def finish(self, y):
            return self.function(y)

        def forward(self, x):
            return self.finish(super().forward(x) + x)

    block = Skip(conv(), nn.BatchNorm2d(WIDTH))
    block.function = F.relu
    original, converted = original_and_converted(block)
    assert compare(original, converted) == ["add+relu"]
    original.function = converted.function = torch.tanh
    assert compare(original, converted) == ["add"]


def test_model_that_branches_on_its_input():
    def forward(self, x):
        return self.inner(x if x.sum() > 0 else -x)

    assert compare(*original_and_converted(block_with(forward, inner=Residual()))) == ["relu", "add+relu"]


def test_attribute_set_by_the_forward_is_still_set():
    def forward(self, x):
        self.scale += 1
        return F.relu(self.bn(x)) * self.scale

    original, converted = original_and_converted(block_with(forward))
    assert converted.scale == 2
    compare(original, converted)
    assert converted.scale == 3


def test_list_appended_to_by_the_forward_still_grows():
    def forward(self, x):
        self.seen.append(1)
        return F.relu(self.bn(x))

    original, converted = original_and_converted(block_with(forward, seen=[]))
    compare(original, converted)
    assert converted.seen == [1]


def test_attribute_that_a_child_sets_is_read_afresh():
    class Counter(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x

    def forward(self, x):
        return F.relu(self.bn(self.counter(x))) * self.counter.calls

    compare(*original_and_converted(block_with(forward, counter=Counter())))


def test_globals_and_closures_are_read_afresh(monkeypatch):
    def reads_global(self, x):
        return F.relu(self.bn(x)) * GAIN

    def reads_closure(self, x):
        return F.relu(self.bn(x)) * gain

    gain = 2
    pairs = [original_and_converted(block_with(forward)) for forward in (reads_global, reads_closure)]
    gain = 5
    monkeypatch.setitem(globals(), "GAIN", 5.0)
    for pair in pairs:
        compare(*pair)


def test_global_set_by_the_forward_is_not_set_by_convert():
    def forward(self, x):
        global STEPS
        STEPS = 1
        return F.relu(self.bn(x))

    _, converted = original_and_converted(block_with(forward))
    assert STEPS == 0
    converted(images())
    assert STEPS == 1


def test_python_random_numbers_are_drawn_at_each_call():
    def forward(self, x):
        return F.relu(self.bn(x)) * random.random()

    state = random.getstate()
    _, converted = original_and_converted(block_with(forward))
    assert random.getstate() == state
    x = images()
    assert not torch.equal(converted(x), converted(x))


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (nn.ReLU6(inplace=True), "relu6"),
        (nn.Hardtanh(0, 6), "relu6"),
        (nn.Hardswish(), "hardswish"),
        (nn.LeakyReLU(0.2), "leaky_relu"),
        (nn.GELU(), "gelu"),
        (nn.Sequential(nn.Identity(), nn.Dropout2d(0.0), nn.SiLU()), "silu"),
        (nn.Hardtanh(), ""),
        (nn.GELU("tanh"), "gelu_tanh"),
    ],
    ids=str,
)
def test_activation_modules(module, name):
    assert compare(*original_and_converted(nn.Sequential(nn.BatchNorm2d(WIDTH), module))) == [name]


def test_dropout_is_passed_only_while_it_does_nothing():
    original, converted = original_and_converted(nn.Sequential(nn.BatchNorm2d(WIDTH), nn.Dropout(0.5), nn.ReLU()))
    assert compare(original, converted) == [""]
    assert compare(original.eval(), converted.eval()) == ["relu"]


def test_a_child_and_its_parent_both_fuse():
    def forward(self, x):
        return F.relu(self.body(x) + x)

    layers = [make() for _ in range(3) for make in (conv, lambda: nn.BatchNorm2d(WIDTH), nn.ReLU)]
    block = block_with(forward, body=nn.Sequential(*layers[:-1]))
    assert compare(*original_and_converted(block)) == ["relu", "relu", "add+relu"]


def test_the_caller_may_overwrite_a_residual_that_backward_needs():
    def inner(self, x, residual):
        return F.silu(self.bn(self.conv(x)) + residual)

    def outer(self, x):
        residual = x.sin()
        y = self.inner(x, residual)
        residual += 1
        return y, residual

    assert compare(*original_and_converted(block_with(outer, inner=block_with(inner)))) == ["add+silu"]


def through_a_product(self, x):
    return self.bn(self.conv(x)) + x * self.mean.sum()


def through_a_bias(self, x):
    return self.bn(self.conv(x)) + self.side(x)


def through_the_residual(self, x):
    return self.bn(self.conv(x)) + self.expanded


@pytest.mark.parametrize("forward", [through_a_product, through_a_bias, through_the_residual])
def test_whatever_shares_the_memory_of_the_statistics_sees_their_update(forward):
    def build():
        torch.manual_seed(0)
        block = block_with(forward).double()
        block.register_buffer("mean", block.bn.running_mean)
        block.side.bias.data, block.expanded = block.mean, block.mean.view(1, -1, 1, 1).expand(3, -1, 5, 2)
        return block

    assert compare(build(), eaves.nn.convert(build())) == [""]


def test_loops_over_lists_of_modules_and_keyword_arguments():
    def forward(self, features):
        features = [features] if isinstance(features, torch.Tensor) else features
        for index, (norm, activation) in enumerate(zip(self.norms, self.activations.values(), strict=True)):
            y = norm(features[index])
            features.append(activation(input=y))
        return features

    norms = nn.ModuleList(nn.BatchNorm2d(WIDTH) for _ in range(2))
    activations = nn.ModuleDict({"first": nn.ReLU(), "second": nn.Sequential(nn.SiLU())})
    block = block_with(forward, norms=norms, activations=activations)
    assert compare(*original_and_converted(block)) == ["relu", "silu"]


def test_a_forward_that_tests_classes_finds_them_unchanged():
    def exact(self, x):
        return F.relu(self.bn(x)) * (2 if type(self.bn) is nn.BatchNorm2d else 3)

    def looked_up(self, x):
        return self.inner(x) * {Residual: 2}[type(self.inner)]

    assert compare(*original_and_converted(block_with(exact))) == ["relu"]
    pair = original_and_converted(nn.Sequential(block_with(looked_up, inner=Residual())))
    assert compare(*pair) == ["relu", "add+relu"]


class Processor:
    def __call__(self, block, x):
        return F.relu(block.bn(x))


def normalized(norm, x):
    return F.silu(norm(x))


def test_code_that_is_handed_a_module_is_followed():
    def forward(self, x):
        return normalized(self.bn2, self.processor(self, x))

    original, converted = original_and_converted(block_with(forward, processor=Processor()))
    assert compare(original, converted) == ["relu", "silu"]
    assert [row.fused for row in eaves.nn.summary(converted)] == [("relu",), ("silu",)]
    assert compare(original, torch.compile(converted, backend="eager", fullgraph=True)) == ["relu", "silu"]


def test_a_norm_behind_a_property_is_fused_too():
    def forward(self, x):
        y = self.norm(x)
        return self.relu(y)

    block = block_with(forward)
    type(block).norm = property(lambda self: self.bn)
    assert compare(*original_and_converted(block)) == ["relu"]
