"""What the one autograd function promises for every layer: it behaves as PyTorch's own nodes do."""

from contextlib import nullcontext
from unittest import mock

import pytest

import eaves
from eaves.ops.loss.op import cross_entropy_of_copies

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.autograd.graph import saved_tensors_hooks  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import eaves.nn  # noqa: E402
from eaves.runtime.pytorch import operator, routing  # noqa: E402
from eaves.runtime.pytorch.call_cache import CallCache  # noqa: E402

CHANNELS = 4


def classes(x):
    return torch.ones_like(x[:, 0], dtype=torch.int64)


# Each takes x as (batch, CHANNELS, time), and a parameter with a number for each channel.
LAYERS = {
    "softmax": lambda x, w: eaves.softmax(x * w[:, None], 1),
    "lrn": lambda x, w: eaves.lrn(x, 3, 1.0),
    "lrn with its scale": lambda x, w: eaves.lrn(x, 3, 1.0, return_scale=True)[1],
    "batch_norm": lambda x, w: eaves.batch_norm(x, weight=w, residual=x.cos(), activation="relu"),
    "group_norm": lambda x, w: eaves.group_norm(x, 2, w, activation="silu"),
    "layer_norm": lambda x, w: eaves.layer_norm(x, CHANNELS, w, axis=1, activation="relu"),
    "cross_entropy": lambda x, w: eaves.cross_entropy(x, classes(x), 1, reduction="none"),
    "depthwise_conv": lambda x, w: eaves.depthwise_conv(x, torch.stack([w, -w], 1)[:, None], w, padding="same"),
    "row_conv": lambda x, w: eaves.row_conv(x.mT, torch.stack([w, -w]), lookback=1, bias=w),
}
every_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
every_route = pytest.mark.parametrize(
    "route", [nullcontext, lambda: FlopCounterMode(display=False)], ids=["kernels", "dispatcher"]
)


@pytest.fixture
def leaves(torch_backend):
    generator = torch.Generator().manual_seed(0)
    drawn = (torch.randn(shape, generator=generator, dtype=torch.float64) for shape in ((3, CHANNELS, 5), CHANNELS))
    return [each.to(torch_backend.device).requires_grad_() for each in drawn]


class Unused(torch.autograd.Function):
    """Gives its input no gradient, as DistributedDataParallel does for a result that the loss ignores."""

    forward = staticmethod(lambda ctx, y: y.clone())
    backward = staticmethod(lambda ctx, dy: None)


@every_route
@every_layer
def test_an_absent_gradient_stays_absent(leaves, layer, route):
    with route():
        Unused.apply(layer(*leaves)).sum().backward()
    assert [each.grad for each in leaves] == [None, None]


@every_layer
def test_a_vectorized_jacobian(leaves, layer):
    found, expected = (
        torch.autograd.functional.jacobian(layer, tuple(leaves), vectorize=each) for each in (True, False)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.filterwarnings("ignore")
@every_layer
def test_a_trace_with_gradients_on_passes_its_check(leaves, layer):
    traced = torch.jit.trace(lambda x, w: layer(x, w).relu(), tuple(leaves))
    torch.testing.assert_close(traced(*leaves), layer(*leaves).relu())


@every_route
@pytest.mark.parametrize("name", [name for name in LAYERS if name != "softmax"])
def test_checkpointing_notices_an_input_that_is_changed_in_place(leaves, name, route):
    def block(x, w, changes):
        x = x * 2
        y = LAYERS[name](x, w)
        return (x.add_(1) if changes else x).sin().sum() + y.sum()

    expected = torch.autograd.grad(block(*leaves, False), leaves[0])
    with route():
        found = torch.autograd.grad(checkpoint(block, *leaves, False, use_reentrant=False), leaves[0])
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            checkpoint(block, *leaves, True, use_reentrant=False).backward()
    torch.testing.assert_close(found, expected)


def test_an_input_may_change_once_a_hook_has_copied_it(leaves):
    x, w = leaves
    expected = torch.autograd.grad(LAYERS["group_norm"](x * 2, w).sum(), x)
    with saved_tensors_hooks(lambda tensor: torch.empty_like(tensor).copy_(tensor), lambda tensor: tensor):
        y = LAYERS["group_norm"](doubled := x * 2, w)
    doubled.zero_()
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), expected)


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: eaves.batch_norm(x, training=True),
        lambda x: eaves.group_norm(x * 300, 1),
        lambda x: eaves.cross_entropy(x, classes(x), 1) * 80000,
    ],
    ids=["batch_norm", "group_norm", "cross_entropy"],
)
def test_hooks_that_round_leave_compiled_statistics_exact(torch_backend, layer):
    """The count of 80,000 values, and the variance of 90,000, overflow in float16."""
    torch.compiler.reset()
    x = torch.randint(-2, 3, (2, 3, 200, 200), generator=torch.Generator().manual_seed(0)).float()
    x = x.to(torch_backend.device).requires_grad_()
    with saved_tensors_hooks(
        lambda each: (each.half() if each.is_floating_point() else each, each.dtype),
        lambda packed: packed[0].to(packed[1]),
    ):
        y = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    dy = y.detach().cos()
    torch.testing.assert_close(torch.autograd.grad(y, x, dy), torch.autograd.grad(layer(x), x, dy))


@every_route
def test_running_statistics_that_pytorch_saved_may_be_updated_again(leaves, route):
    x, _ = leaves
    ours, theirs = (each(CHANNELS, device=x.device, dtype=x.dtype) for each in (eaves.nn.BatchNorm1d, nn.BatchNorm1d))
    with route():
        found, expected = (
            nn.BatchNorm1d.forward(norm, x[:2]).sin().sum() + norm(x).sin().sum() for norm in (ours, theirs)
        )
    torch.testing.assert_close(torch.autograd.grad(found, x), torch.autograd.grad(expected, x))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_momentum_may_be_a_tensor(leaves):
    x, _ = leaves
    options = {"momentum": torch.tensor(0.25), "device": x.device, "dtype": x.dtype}
    ours, theirs = eaves.nn.BatchNorm1d(CHANNELS, **options), nn.BatchNorm1d(CHANNELS, **options)
    mean, var = ours.running_mean.clone(), ours.running_var.clone()
    torch.testing.assert_close(ours(x), theirs(x))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    eaves.batch_norm(x, mean, var, training=True, momentum=ours.momentum)
    torch.testing.assert_close((mean, var), (theirs.running_mean, theirs.running_var))


@pytest.mark.parametrize(("padding", "flops"), [(1, 4800), (0, 4704)])
def test_the_flops_of_a_convolution_are_counted(torch_backend, padding, flops):
    conv = eaves.nn.Conv1d(8, 8, 3, padding=padding, groups=8, device=torch_backend.device)
    x = torch.ones(1, 8, 100, device=torch_backend.device, requires_grad=True)
    with FlopCounterMode(display=False) as counter, eaves.explain() as launches:
        y = conv(x)
        assert counter.get_total_flops() == flops
        y.sum().backward()
    assert launches
    assert counter.get_total_flops() == 3 * flops


def tracked(x, w):
    mean, var = torch.zeros_like(w), torch.ones_like(w)
    return eaves.batch_norm(x, mean, var, w, training=True, residual=x, activation="relu") + (mean + var)[:, None]


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.name())
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("layer", "native"),
    [
        (tracked, "batch_norm"),
        (LAYERS["group_norm"], "group_norm"),
        (LAYERS["softmax"], "softmax"),
        (LAYERS["cross_entropy"], "nll_loss"),
        (lambda x, w: eaves.log_prob(x, classes(x.mT), -1), "nll_loss"),
        (LAYERS["row_conv"], "convolution"),
        (lambda x, w: eaves.row_conv(x[0].T, torch.stack([w, w, -w]), lookback=1), "convolution"),
    ],
)
def test_a_device_without_kernels_runs_the_layer_of_pytorch(leaves, layer, native):
    def step():
        y = layer(*leaves)
        return y, y.stride(), torch.autograd.grad(y.sin().sum(), leaves, allow_unused=True)

    expected = step()
    with (
        mock.patch.object(CallCache, "find", return_value=None),
        mock.patch.object(routing, "has_kernels", return_value=False),
        mock.patch.object(operator, "has_kernels", return_value=False),
        eaves.explain() as launches,
    ):
        torch.testing.assert_close(step(), expected)
        with Operators() as seen:
            layer(*leaves)
    assert not launches
    assert any(native in name for name in seen.names)
    assert not {"aten::where.self", "aten::masked_fill.Scalar", "aten::rsqrt"} & set(seen.names)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_loss_of_copies_keeps_nothing_that_its_caller_can_change(leaves, reduction):
    x, w = leaves
    logits, target, weight = x * 2, classes(x), w.detach().exp()
    expected = F.cross_entropy(x * 2, target.clone(), weight.clone(), reduction=reduction)
    loss = cross_entropy_of_copies(logits, target, 1, weight=weight, reduction=reduction)
    logits.data.zero_(), target.zero_(), weight.zero_()

    def gradients(loss):
        (first,) = torch.autograd.grad(loss.sin().sum(), x, create_graph=True)
        (second,) = torch.autograd.grad(first.square().sum(), x, retain_graph=True)
        return loss, first, second, *(torch.autograd.grad(loss.sum(), x, retain_graph=each) for each in (True, False))

    torch.testing.assert_close(gradients(loss), gradients(expected))


def test_a_loss_of_copies_writes_its_gradient_over_the_copy(leaves):
    x, _ = leaves
    loss = cross_entropy_of_copies(x, classes(x), 1)
    address = loss.grad_fn.saved_tensors[0].data_ptr()
    assert torch.autograd.grad(loss, x)[0].data_ptr() == address != x.data_ptr()
