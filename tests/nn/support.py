"""Small networks, and the comparison of a converted one with its original."""

import copy
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import eaves.nn
from eaves.nn.fusion import sizes, transformers

needs_gpu = pytest.mark.cuda
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])

WIDTH = 4


def conv():
    return nn.Conv2d(WIDTH, WIDTH, 1)


class Block(nn.Module):
    """Children for a test to write a forward over."""

    def __init__(self):
        super().__init__()
        self.conv, self.side = conv(), conv()
        self.bn, self.bn2 = nn.BatchNorm2d(WIDTH), nn.BatchNorm2d(WIDTH)
        self.relu, self.silu = nn.ReLU(inplace=True), nn.SiLU()
        self.scale = 2.0


def block_with(forward, **attributes):
    block = type("Custom", (Block,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(block, name, value)
    return block


class Residual(Block):
    """A block in the style of torchvision's ResNet."""

    def __init__(self, project=False):
        super().__init__()
        self.downsample = nn.Sequential(conv(), nn.BatchNorm2d(WIDTH)) if project else None

    def forward(self, x):
        identity = x
        out = self.relu(self.bn(self.conv(x)))
        out = self.bn2(self.side(out))
        if self.downsample is not None:
            identity = self.downsample(x)
        out += identity
        return self.relu(out)


def network():
    stem = nn.Sequential(conv(), nn.BatchNorm2d(WIDTH), nn.SiLU())
    return nn.Sequential(stem, Residual(), Residual(project=True), nn.LocalResponseNorm(2, 0.5), nn.LogSoftmax(1))


NETWORK_CALLS = ["silu", "relu", "add+relu", "relu", "", "add+relu"]


def images(batch=3, dtype=torch.float64, device="cpu"):
    return torch.randn(batch, WIDTH, 5, 2, dtype=dtype, device=device)


def scramble(model):
    """Leave no weight at one and no statistic at zero, where a mistake could hide."""
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.dim() == 1:
            tensor.uniform_(0.5, 1.5)
    return model


def original_and_converted(model, **options):
    original = scramble(model.double())
    return original, eaves.nn.convert(copy.deepcopy(original), **options)


def norm_calls(launches):
    """What each forward of a norm among these launches does as well, such as "add+relu"."""
    calls = []
    for launch in launches:
        given = {name for name, value in launch.arguments.items() if value is not None}
        if {"x", "out", "slope"} <= given and "state" not in launch.arguments and "dy" not in given:
            constants = vars(launch)["constants"]  # No vector width changes the activation, so one run is enough.
            activation = constants["formula"].activation.name if "formula" in constants else constants["ACTIVATION"]
            calls.append(
                "+".join(filter(None, ["residual" in given and "add", activation != "identity" and activation]))
            )
    return calls


@contextmanager
def as_large_on(device):
    """Every tensor on this device takes the paths of a large one on a GPU. A CPU then runs their decompositions."""
    with (
        mock.patch.multiple(sizes, DEVICE_TYPE=device, FEWEST_ELEMENTS=1) if device else nullcontext(),
        mock.patch.dict(transformers.FEWEST_ELEMENTS, {device: 1} if device else {}),
    ):
        yield


def train_once(model, *inputs, **options):
    """All that one step lets a caller see: outputs, inputs afterwards, gradients and state."""
    step, _ = _train(model, inputs, options)
    return step


def _train(model, inputs, options):
    torch.manual_seed(1)
    leaves = [x.detach().clone().requires_grad_() for x in inputs]
    given = [leaf.clone() for leaf in leaves]  # Not leaves, so that the model may write to them.
    with eaves.explain() as launches:
        outputs = tree_leaves(model(*given, **options))
    loss = sum(y.sin().sum() for y in outputs if torch.is_tensor(y))
    gradients = torch.autograd.grad(loss, [*leaves, *model.parameters()], allow_unused=True)
    state = list(model.state_dict().values())
    return {"outputs": outputs, "inputs": given, "gradients": gradients, "state": state}, launches


def assert_equal_in_float64(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


def compare(original, converted, *inputs, **options):
    """Assert that one step of each model is the same, and return the converted one's calls of norms."""
    inputs = inputs or (images(),)
    actual, launches = _train(converted, inputs, options)
    assert_equal_in_float64(actual, train_once(original, *inputs, **options))
    return norm_calls(launches)


def channels_last_pair(model, device, size=(7, 6)):
    """A model, its converted copy and an input, all channels-last."""
    pair = (each.to(device, memory_format=torch.channels_last) for each in original_and_converted(model))
    x = torch.randn(3, WIDTH, *size, dtype=torch.float64, device=device)
    return *pair, x.contiguous(memory_format=torch.channels_last)


def _nodes(tensor):
    nodes = [tensor.grad_fn]
    for node in nodes:
        nodes += [each for each in {each for each, _ in node.next_functions} if each is not None and each not in nodes]
    return nodes


def graph_nodes(tensor):
    """The names of the autograd nodes behind a tensor. Where a CPU has no kernel for a fusion, only they show it."""
    return [type(node).__name__ for node in _nodes(tensor)]


def aliases_read(tensor):
    """The names of the autograd nodes behind a tensor whose second result, the alias, has a consumer."""
    edges = {edge for node in _nodes(tensor) for edge in node.next_functions}
    return [type(node).__name__ for node, result in edges if result == 1]


def language_model(name, **settings):
    """A model of `transformers` with one small layer and 101 classes."""
    model_class = getattr(pytest.importorskip("transformers"), name)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    tokens = {"vocab_size": 101, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    torch.manual_seed(0)
    return model_class(model_class.config_class(**sizes, **tokens, intermediate_size=16, **settings))
