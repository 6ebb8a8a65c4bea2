"""Each module against its PyTorch namesake."""

import inspect
import itertools
import subprocess
import sys

import pytest
import torch
from nn.support import WIDTH, assert_equal_in_float64, compare, images, needs_gpu, on_each_device, scramble, train_once
from torch import nn
from torch.nn import functional as F

import eaves.nn
from eaves.runtime.program import Planned

NAMESAKES = [
    ("Softmax", (1,), 4),
    ("Softmax", (-1,), 3),
    ("LogSoftmax", (0,), 2),
    ("LocalResponseNorm", (3, 0.7, 0.6, 2.0), 4),
    ("LocalResponseNorm", (2, 0.7), 3),
    ("BatchNorm1d", (WIDTH,), 2),
    ("BatchNorm1d", (WIDTH,), 3),
    ("BatchNorm2d", (WIDTH, 1e-2, 0.3), 4),
    ("BatchNorm3d", (WIDTH,), 5),
    ("SyncBatchNorm", (WIDTH,), 3),
]
each_namesake = pytest.mark.parametrize(("name", "arguments", "axes"), NAMESAKES, ids=str)


def theirs_and_ours(name, *arguments, device="cpu", dtype=torch.float64, **options):
    theirs = scramble(getattr(nn, name)(*arguments, **options).to(device, dtype))
    ours = getattr(eaves.nn, name)(*arguments, **options).to(device, dtype)
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours


def data(axes, device="cpu", dtype=torch.float64):
    return torch.randn((3, WIDTH, 5, 2, 2)[:axes], dtype=dtype, device=device)


@on_each_device
@each_namesake
def test_matches_its_namesake(device, name, arguments, axes):
    theirs, ours = theirs_and_ours(name, *arguments, device=device)
    assert isinstance(ours, type(theirs))
    assert inspect.signature(type(ours)) == inspect.signature(type(theirs))
    for training in (True, False):
        compare(theirs.train(training), ours.train(training), data(axes, device))


def layouts(x):
    """The same values in each memory order (for five axes, those with the batch first), then with gaps."""
    for order in itertools.permutations(range(x.dim())):
        if x.dim() < 5 or (order[0] == 0 and order[1] in (1, 2)):
            yield x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.dim())])
    yield x.repeat_interleave(2, -1)[..., ::2]
    yield x.movedim(1, -1).repeat_interleave(2, -1)[..., ::2].movedim(-1, 1)
    yield x[:1].expand_as(x)
    if x.dim() > 2:
        yield x[0].movedim(0, -1).contiguous().movedim(-1, 0).unsqueeze(0)  # A photograph, made into a batch.


@on_each_device
@each_namesake
def test_result_has_the_strides_of_its_namesake(device, name, arguments, axes):
    def strides(y):
        return [stride for stride, size in zip(y.stride(), y.shape, strict=True) if size > 1]

    theirs, ours = theirs_and_ours(name, *arguments, device=device)
    for x in layouts(data(axes, device)):
        if name == "LocalResponseNorm" and axes == 4 and not x.mul(x).is_contiguous():
            continue  # PyTorch's own fails on most of these.
        assert strides(ours(x)) == strides(theirs(x)), x.stride()


@on_each_device
@pytest.mark.parametrize(
    "options", [{"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=lambda options: str(options)
)
def test_batch_norm_options(device, options):
    theirs, ours = theirs_and_ours("BatchNorm2d", WIDTH, device=device, **options)
    for training in (True, True, True, False):
        compare(theirs.train(training), ours.train(training), images(device=device))


@on_each_device
@pytest.mark.parametrize("momentum", [None, 0.25])
def test_only_training_counts_a_batch(device, momentum):
    norm = eaves.nn.BatchNorm2d(WIDTH, momentum=momentum, device=device)
    norm.num_batches_tracked.fill_(3)
    for training in (True, False):
        norm.train(training)(data(4, device, torch.float32))
        assert norm.num_batches_tracked == 4


@pytest.mark.parametrize(("name", "value"), [("track_running_stats", False), ("num_batches_tracked", None)])
def test_batch_norm_changed_after_it_was_built(name, value):
    pair = theirs_and_ours("BatchNorm2d", WIDTH, momentum=None)
    for module in pair:
        setattr(module, name, value)
    for training in (True, False):
        compare(*(module.train(training) for module in pair))


@needs_gpu
@pytest.mark.parametrize(("samples", "is_ours"), [(4, False), (400, True)])
def test_a_converted_norm_leaves_a_tiny_cuda_batch_to_pytorch(samples, is_ours):
    theirs, ours = nn.BatchNorm1d(16, device="cuda"), eaves.nn.convert(nn.BatchNorm1d(16, device="cuda"))
    x = torch.randn(samples, 16, 8, device="cuda", requires_grad=True)
    with eaves.explain() as launches:
        torch.testing.assert_close(ours(x), theirs(x))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert bool(launches) == is_ours


def test_batch_norm_of_an_empty_batch():
    compare(*theirs_and_ours("BatchNorm2d", WIDTH), images(batch=0))


@on_each_device
@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_batch_norm_takes_a_residual_and_an_activation(device, activation):
    theirs, ours = theirs_and_ours("BatchNorm2d", WIDTH, device=device)
    x, residual = images(device=device), images(device=device)
    expected = getattr(F, activation)(theirs(x) + residual)
    assert_equal_in_float64(ours(x, residual=residual, activation=activation), expected)


@on_each_device
@pytest.mark.parametrize("name", ["BatchNorm1d", "SyncBatchNorm"])
def test_batch_norm_leaves_out_padding(device, name):
    theirs, ours = theirs_and_ours(name, WIDTH, device=device)
    x, lengths = data(3, device), torch.tensor([5, 2, 0], device=device)
    inside = torch.arange(5, device=device) < lengths[:, None]
    y = ours(x, lengths=lengths).mT
    assert_equal_in_float64(y[inside], theirs(x.mT[inside]))
    assert not y[~inside].any()
    assert_equal_in_float64(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize(
    ("name", "arguments", "shape"),
    [("BatchNorm2d", (WIDTH,), (2, WIDTH)), ("BatchNorm1d", (WIDTH,), (1, WIDTH)), ("LocalResponseNorm", (3,), (2, 4))],
)
def test_refuses_what_its_namesake_refuses(name, arguments, shape):
    for module in theirs_and_ours(name, *arguments):
        with pytest.raises(ValueError, match=r"input|value"):
            module(torch.ones(shape, dtype=torch.float64))


@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("axes", [0, 2, 3])
def test_softmax_without_a_dim_chooses_as_pytorch_does(name, axes):
    theirs, ours = theirs_and_ours(name)
    x = data(axes)
    with pytest.warns(UserWarning, match="Implicit dimension"):
        assert_equal_in_float64(ours(x), theirs(x))


class Tagged(torch.Tensor):
    pass


@each_namesake
def test_tensor_subclass_keeps_its_class(name, arguments, axes):
    theirs, ours = (module.eval() for module in theirs_and_ours(name, *arguments))
    x = data(axes).as_subclass(Tagged)
    assert type(ours(x)) is Tagged
    assert_equal_in_float64(ours(x), theirs(x))


def test_convert_sync_batchnorm_builds_our_class():
    model = eaves.nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(nn.BatchNorm2d(WIDTH)))
    assert type(model[0]) is eaves.nn.SyncBatchNorm


@on_each_device
@pytest.mark.parametrize(("lookback", "bias", "activation"), [(0, False, None), (2, True, "silu")])
def test_row_conv_is_a_depthwise_conv1d(device, lookback, bias, activation):
    class Reference(nn.Conv1d):
        def forward(self, x):
            y = super().forward(F.pad(x.mT, (lookback, 2 - lookback))).mT
            return F.silu(y) if activation else y

    shared = {"bias": bias, "device": device, "dtype": torch.float64}
    torch.manual_seed(3)
    theirs = Reference(5, 5, 3, groups=5, **shared)
    torch.manual_seed(3)
    ours = eaves.nn.RowConv(5, 3, lookback=lookback, activation=activation, **shared)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    x = data(3, device)
    assert_equal_in_float64(train_once(ours, x), train_once(theirs, x))


def test_row_conv_passes_on_its_sequence_arguments():
    layer, x = eaves.nn.RowConv(5, 3, lookback=2, dtype=torch.float64), data(3)
    whole = layer(x)
    assert_equal_in_float64(layer(x.flatten(0, 1), [0, 4, 8, 12]), whole.flatten(0, 1))
    assert not layer(x, lengths=[4, 1, 0])[1:, 1:].any()
    head, state = layer(x[:, :1], return_state=True)
    assert_equal_in_float64(torch.cat([head, layer(x[:, 1:], state=state)], 1), whole)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"context": 0}, "context"), ({"lookback": 3}, "lookback"), ({"activation": "tanh"}, "activation")],
)
def test_row_conv_refuses_bad_arguments_when_built(options, message):
    with pytest.raises(ValueError, match=f"^{message} must"):
        eaves.nn.RowConv(**{"width": 4, "context": 3, "lookback": 0} | options)


def test_import_without_pytorch_names_the_extra():
    script = "import sys; sys.modules['torch'] = None; import eaves.nn"
    assert "eaves[torch]" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr


@on_each_device
def test_a_scheduled_momentum_and_eps_stay_on_the_fast_path(device, monkeypatch):
    modules = [library.BatchNorm1d(WIDTH).to(device) for library in (eaves.nn, nn)]
    x, dy = (torch.randn(6, WIDTH, 5, device=device) for _ in range(2))
    for step in range(1, 4):
        results = []
        for module in modules:
            module.momentum, module.eps = 0.5 / step, 0.01 * step
            y = module(x.requires_grad_())
            results.append([y, torch.autograd.grad(y, (x, module.weight), dy), module.state_dict()])
        torch.testing.assert_close(*results)
        monkeypatch.setattr(Planned, "_look_up", None)
