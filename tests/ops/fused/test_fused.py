"""Each fused operation against the PyTorch steps that it stands for, in float64 and on every route."""

from types import SimpleNamespace

import pytest

import eaves
from eaves.ops.batch_norm.op import normalize
from eaves.ops.common.activations import IDENTITY, RELU, SILU
from eaves.ops.depthwise_conv.problem import Window
from eaves.ops.group_norm import op as group_norm

torch = pytest.importorskip("torch")

from operators import opcheck  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from eaves.ops import fused  # noqa: E402
from eaves.runtime.pytorch.operator import OPERATORS  # noqa: E402

CHANNELS = 8


class Tensors:
    """Two channels-last inputs, a bias, and the states of two norms."""

    def __init__(self, device, size=(3, CHANNELS, 7, 6)):
        generator = torch.Generator().manual_seed(0)

        def draw(*shape):
            return torch.randn(shape, generator=generator, dtype=torch.float64).to(device)

        self.x, self.other = (draw(*size).contiguous(memory_format=torch.channels_last) for _ in range(2))
        self.bias, *parameters = (draw(CHANNELS) for _ in range(5))
        self.leaves = [each.requires_grad_() for each in (self.x, self.other, self.bias, *parameters)]
        self.buffers = [[draw(CHANNELS), draw(CHANNELS).exp(), torch.tensor(2, device=device)] for _ in range(2)]
        self.first = (*parameters[:2], *self.buffers[0], 0.3, 1e-3)
        self.second = (*parameters[2:], *self.buffers[1], None, 1e-5)


def norm(x, state):
    weight, bias, mean, var, count, momentum, eps = state
    count.add_(1)
    return F.batch_norm(x, mean, var, weight, bias, True, momentum or 1 / count.item(), eps)


def with_cancelled_bias(t, state):
    weight = fused.weight_for_cancelled_bias(t.bias, state[0])
    y = normalize(t.x, None, (weight, *state[1:]), IDENTITY, True)
    fused.track_cancelled_bias(t.bias, state)
    return y


def twice(y):
    return y, y


def along_channels(bias):
    return bias[:, None, None]


def filter_of(t):
    return fused.Filter(t.other[0, :, None, :3, :3], t.bias)


def strided(t, activation):
    return fused.convolution_for(t.x, Window((2,), (1,), (1,)), activation)


CASES = {
    "alias of y": (
        lambda t: fused.batch_norm_with_alias(t.x, t.other, t.first, RELU, False),
        lambda t: twice((norm(t.x, t.first) + t.other).relu()),
    ),
    "alias of y without an activation": (
        lambda t: fused.batch_norm_with_alias(t.x, t.other, t.second, IDENTITY, False),
        lambda t: twice(norm(t.x, t.second) + t.other),
    ),
    "alias of x": (
        lambda t: fused.batch_norm_with_alias(t.x, None, t.first, SILU, True),
        lambda t: (F.silu(norm(t.x, t.first)), t.x),
    ),
    "group norm with an alias": (
        lambda t: fused.group_norm_with_alias(t.x, *t.first[:2], 2, 1e-5, SILU, t.x.dtype),
        lambda t: (F.silu(F.group_norm(t.x, 2, *t.first[:2])), t.x),
    ),
    "pair": (
        lambda t: fused.batch_norm_pair(t.x, t.first, t.other, t.second, RELU),
        lambda t: twice((norm(t.other, t.second) + norm(t.x, t.first)).relu()),
    ),
    "pooled norm": (
        lambda t: [fused.batch_norm_max_pool(t.x, t.first, RELU, fused.max_window(t.x, 3, 2, 1))],
        lambda t: [F.max_pool2d(norm(t.x, t.first).relu(), 3, 2, 1)],
    ),
    "norm and depthwise convolution": (
        lambda t: [fused.train_norm_and_convolve(t.x, t.first, SILU, filter_of(t), strided(t, RELU))],
        lambda t: [F.conv2d(F.silu(norm(t.x, t.first)), *filter_of(t), 2, 1, groups=CHANNELS).relu()],
    ),
    "resizing": (
        lambda t: [fused.resize(t.x, fused.Sampling(True, False), (16, 13), True, t.x.dtype)],
        lambda t: [F.interpolate(t.x, (16, 13), mode="bilinear")],
    ),
    "pools": (
        lambda t: (fused.pool(t.x, fused.max_window(t.x, 3, 2, 1)), fused.pool(t.other, fused.avg_window(t.other, 2))),
        lambda t: (F.max_pool2d(t.x, 3, 2, 1), F.avg_pool2d(t.other, 2)),
    ),
    "gate and means": (
        lambda t: (fused.gate(t.x, fused.plane_means(t.other, None)), fused.plane_means(t.x, False)),
        lambda t: (t.x * F.adaptive_avg_pool2d(t.other, 1), t.x.mean((2, 3))),
    ),
    "bias": (
        lambda t: [fused.add_bias(t.x, t.bias, t.other, RELU)],
        lambda t: [(t.x + along_channels(t.bias) + t.other).relu()],
    ),
    "cancelled bias": (
        lambda t: (with_cancelled_bias(t, t.first), with_cancelled_bias(t, t.second)),
        lambda t: (norm(t.x + along_channels(t.bias), t.first), norm(t.x + along_channels(t.bias), t.second)),
    ),
}
every_case = pytest.mark.parametrize("name", CASES)


def step(function, t, used=slice(None), order=1):
    results = list(function(t))
    loss = sum((result * (index + 1)).sin().sum() for index, result in enumerate(results[used]))
    gradients = torch.autograd.grad(loss, t.leaves, allow_unused=True, create_graph=order == 2)
    if order == 2:
        penalty = sum(each.square().sum() for each in gradients if each is not None)
        gradients = torch.autograd.grad(penalty, t.leaves, allow_unused=True, materialize_grads=True)
    return results, gradients, t.buffers


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-8, atol=1e-8, equal_nan=True)


@every_case
@pytest.mark.parametrize("used", [slice(None), slice(1), slice(-1, None)], ids=["all", "first", "last"])
def test_results_gradients_and_statistics(torch_backend, name, used):
    ours, theirs = CASES[name]
    expected = step(theirs, Tensors(torch_backend.device), used)
    for _ in range(2):  # The second call takes the fast path.
        assert_same(step(ours, Tensors(torch_backend.device), used), expected)


@every_case
def test_second_derivatives(torch_backend, name):
    assert_same(*(step(function, Tensors(torch_backend.device), order=2) for function in CASES[name]))


@every_case
def test_without_autograd(torch_backend, name):
    found, expected = Tensors(torch_backend.device), Tensors(torch_backend.device)
    ours, theirs = CASES[name]
    with torch.no_grad():
        assert_same((list(ours(found)), found.buffers), (list(theirs(expected)), expected.buffers))


@every_case
def test_under_a_dispatch_mode(torch_backend, name):
    ours, theirs = CASES[name]
    with FlopCounterMode(display=False):
        found = step(ours, Tensors(torch_backend.device))
    assert_same(found, step(theirs, Tensors(torch_backend.device)))


@every_case
def test_a_tensor_subclass_gets_the_operations_of_pytorch(name):
    class Subclass(torch.Tensor):
        pass

    def on_subclass(t):
        t.x, t.other = t.x.as_subclass(Subclass), t.other.as_subclass(Subclass)
        return [each.as_subclass(torch.Tensor) for each in ours(t)]

    ours, theirs = CASES[name]
    with eaves.explain() as launches:
        results, gradients, buffers = step(on_subclass, Tensors("cpu"))
    assert not launches
    assert_same((results, gradients, buffers), step(theirs, Tensors("cpu")))


@every_case
def test_compiles_once_for_all_sizes(torch_backend, name):
    torch.compiler.reset()
    ours, theirs = CASES[name]
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for size, stance in (((3, CHANNELS, 7, 6), "default"), ((5, CHANNELS, 9, 10), "fail_on_recompile")):
        with torch.compiler.set_stance(stance), eaves.explain() as launches:
            found = step(compiled, Tensors(torch_backend.device, size))
        assert launches or (name in ("pools", "resizing") and torch_backend.device == "cpu")
        assert_same(found, step(theirs, Tensors(torch_backend.device, size)))


@pytest.mark.parametrize(
    "name",
    ["alias of x", "group norm with an alias", "pair", "pooled norm", "norm and depthwise convolution", "resizing"],
)
def test_the_fake_results_are_those_of_the_kernels(torch_backend, name):
    def train():
        step(CASES[name][0], Tensors(torch_backend.device))

    assert any(operator.endswith("backward") for operator in opcheck(train, with_autograd=False))


def test_only_the_decoding_step_is_an_operator_that_writes():
    """Inductor fails on an operator whose schema says that it writes to an argument which is None."""
    overloads = {each.dispatched.overload for each in OPERATORS.values() if each.dispatched}
    assert [each.name() for each in overloads if each._schema.is_mutable] == ["eaves::row_conv_update"]


@pytest.mark.parametrize("is_exposed", [False, True])
def test_backward_chooses_between_the_alias_and_the_tensor(is_exposed):
    t, flag = Tensors("cpu"), SimpleNamespace(is_exposed=False)
    y, alias = fused.batch_norm_with_alias(t.x, None, t.first, RELU, False)
    loss = y.sum() + 2 * fused.alias_or_tensor(y, alias, flag).sum()
    flag.is_exposed = is_exposed
    dy, dalias = torch.autograd.grad(loss, (y, alias), allow_unused=True)
    assert (dy.unique().tolist(), dalias is None) == ([3 if is_exposed else 1], is_exposed)


@pytest.mark.parametrize("name", ["alias of x", "group norm with an alias"])
def test_a_hook_of_an_unused_norm_is_not_called(name):
    t, calls = Tensors("cpu"), []
    t.first[0].register_hook(calls.append)
    _, alias = CASES[name][0](t)
    alias.sum().backward()
    assert not calls


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_cancelled_bias_that_is_not_finite_spoils_its_channel(value):
    def finite_places(function):
        t = Tensors("cpu")
        t.bias.data[2] = value
        results, gradients, buffers = step(function, t)
        return [each.isfinite() for each in (*results, *gradients, *buffers[0], *buffers[1]) if each is not None]

    assert_same(*map(finite_places, CASES["cancelled bias"]))


def test_a_cancelled_bias_before_an_instance_norm_without_parameters():
    def ours(t):
        weight = fused.weight_for_cancelled_bias(t.bias, None)
        return [group_norm.normalize(t.x, None, weight, None, CHANNELS, 1e-5, IDENTITY, t.x.dtype)]

    expected = step(lambda t: [F.instance_norm(t.x + along_channels(t.bias))], Tensors("cpu"))
    assert_same(step(ours, Tensors("cpu")), expected)


def test_the_conditions_refuse_what_the_operations_cannot_take():
    t = Tensors("cpu")
    frozen = (t.first[0].detach(), *t.first[1:])
    assert fused.can_pair(t.x, t.first, t.other, t.second, RELU)
    assert not fused.can_pair(t.x, t.first, t.other, t.second, SILU)
    assert not fused.can_pair(t.x, frozen, t.other, t.second, RELU)
    assert not fused.can_pair(t.x, t.first, t.other.contiguous(), t.second, RELU)
    assert fused.can_pool_batch_norm(t.x, t.first, RELU)
    assert not fused.can_pool_batch_norm(t.x, t.first, SILU)
    assert not fused.can_pool_batch_norm(t.x, frozen, RELU)
    assert fused.max_window(t.x, 3, dilation=2) is fused.avg_window(t.x, 6) is None
    assert_same(t.buffers, Tensors("cpu").buffers)
