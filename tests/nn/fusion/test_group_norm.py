"""Fusing a group norm, whose result `convert` makes in the type and order that its consumer wants."""

import copy

import pytest
import torch
from nn.support import WIDTH, block_with, compare, conv, images, on_each_device, original_and_converted
from torch import nn
from torch.nn import functional

import eaves.nn

NORMS = {"group": lambda: nn.GroupNorm(2, WIDTH), "instance": lambda: nn.InstanceNorm2d(WIDTH, affine=True)}
each_norm = pytest.mark.parametrize("norm", NORMS)


def into_a_convolution(self, x):
    return self.side(functional.dropout(self.silu(self.bn(self.conv(x))), 0.0))


def also_returned(self, x):
    y = self.silu(self.bn(self.conv(x)))
    return self.side(y), y


def shared_before_an_activation_in_place(self, x):
    y = self.bn(self.conv(x))
    return self.side(self.relu(y)), y


def two_activations(self, x):
    return self.side(self.relu(self.silu(self.bn(self.conv(x)))))


def added_after_the_activation(self, x):
    return self.side(self.silu(self.bn(self.conv(x))) + x)


def with_a_residual(self, x):
    y = self.side(self.relu(self.bn(x.sin()) + x))
    x.zero_()
    return y


def residual_first(self, x):
    return self.relu(x + self.bn(x.sin()))


FORWARDS = {
    into_a_convolution: "silu",
    also_returned: "silu",
    shared_before_an_activation_in_place: "relu",
    two_activations: "silu",
    added_after_the_activation: "silu",
}


@on_each_device
@each_norm
@pytest.mark.parametrize("forward", FORWARDS)
def test_no_result_changes(forward, norm, device):
    original, converted = (each.to(device) for each in original_and_converted(block_with(forward, bn=NORMS[norm]())))
    assert compare(original, converted, images(device=device)) == [FORWARDS[forward]]
    assert next(row.fused for row in eaves.nn.summary(converted) if row.name == "bn") == (FORWARDS[forward],)


@each_norm
def test_a_residual_may_be_overwritten_afterwards(norm):
    def forward(self, x):
        skip = x + 1
        y = self.relu(self.bn(x) + skip)
        return y, skip.zero_()

    assert compare(*original_and_converted(block_with(forward, bn=NORMS[norm]()))) == ["add+relu"]


@on_each_device
@each_norm
@pytest.mark.parametrize("weights", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("forward", [*FORWARDS, with_a_residual, residual_first])
def test_under_autocast_no_later_step_can_tell(forward, weights, norm, device):
    torch.manual_seed(0)
    original = block_with(forward, bn=NORMS[norm](), side=nn.Conv2d(WIDTH, WIDTH, 3, padding=1))
    converted = eaves.nn.convert(copy.deepcopy(original.to(device, memory_format=weights)))
    x = images(dtype=torch.float32, device=device).contiguous(memory_format=torch.channels_last)
    with torch.autocast(device, torch.bfloat16), torch.no_grad():
        torch.testing.assert_close(converted(x.clone()), original(x.clone()), rtol=2**-6, atol=2**-6, check_stride=True)


@on_each_device
@each_norm
def test_a_convolution_in_another_block_gets_its_own_type_and_order(norm, device):
    model = nn.Sequential(nn.Sequential(conv(), NORMS[norm](), nn.LeakyReLU()), nn.Sequential(conv()))
    eaves.nn.convert(model.to(device, memory_format=torch.channels_last))
    x = images(dtype=torch.float32, device=device).contiguous(memory_format=torch.channels_last)
    with torch.autocast(device, torch.bfloat16), eaves.explain() as launches:
        model(x)
        model[1][0].register_forward_pre_hook(lambda *_: None)
        model(x)
        usual = eaves.nn.revert(model)[0](x)
    results = [launch.arguments["out"] for launch in launches if launch.arguments.get("out") is not None]
    # A kernel sees its result with merged axes, of which only the channels of a channels-last one have a stride of 1.
    found = [(f"torch.{view.dtype}", view.shape[view.strides.index(1)] == WIDTH) for view in results]
    assert found == [("torch.bfloat16", True), (str(usual.dtype), not usual.is_contiguous())]
