"""The modules `Conv2d` and `Conv3d`, and a strided `Conv1d`, beside their namesakes."""

import itertools

import pytest
import torch
from nn.support import on_each_device
from torch import nn
from torch.nn import functional as F

import eaves.nn

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel lengths")

WIDTH = 4
FORMATS = {2: torch.channels_last, 3: torch.channels_last_3d}


def pair(axes, size=3, **options):
    options = {"groups": WIDTH, "padding": 1} | options
    ours, theirs = (getattr(home, f"Conv{axes}d")(WIDTH, WIDTH, size, **options) for home in (eaves.nn, nn))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def compare(ours, theirs, x):
    """Returns whether Eaves' kernels ran."""
    steps = []
    for module, call in ((ours, lambda x: ours(x, activation="silu")), (theirs, lambda x: F.silu(theirs(x)))):
        leaf = x.detach().requires_grad_()
        with eaves.explain() as launches, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            y = call(leaf)
            dy = torch.linspace(-1, 2, y.numel(), dtype=y.dtype, device=y.device).view(y.shape)
            steps.append(((y, *torch.autograd.grad(y, [leaf, *module.parameters()], dy)), launches))
    (found, launches), (expected, _) = steps
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert found[0].stride() == expected[0].stride()
    return len(launches) > 0


@on_each_device
@pytest.mark.parametrize(
    ("axes", "options"),
    [
        (1, {"stride": 2}),
        (2, {"stride": (2, 1), "padding": (0, 3), "bias": False}),
        (2, {"size": (2, 3), "padding": "same", "dilation": 3}),
        (3, {"padding": "valid"}),
    ],
)
def test_any_settings_with_and_without_a_batch(axes, options, device):
    ours, theirs = (each.to(device) for each in pair(axes, **options))
    x = torch.randn(2, WIDTH, *(9, 6, 7)[:axes], device=device)
    assert compare(ours, theirs, x)
    assert compare(ours, theirs, x[0])


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("axes", [2, 3])
def test_the_result_has_the_strides_of_the_namesakes(axes, dtype, device):
    # In float64, PyTorch joins the results of each channel, which leaves other strides on axes of one element.
    shapes = [(5, 6, 7), (1, 1, 1)] if dtype == torch.float32 else [(5, 6, 7)]
    for lengths, has_weight_last in itertools.product(shapes, [False, True]):
        ours, theirs = (each.to(device, dtype) for each in pair(axes))
        if has_weight_last:
            ours, theirs = (each.to(memory_format=FORMATS[axes]) for each in (ours, theirs))
        x = torch.randn(2, WIDTH, *lengths[:axes], dtype=dtype, device=device)
        last = x.to(memory_format=FORMATS[axes])
        for each in (x, last, x.mT, last[..., :3]):
            with eaves.explain() as launches:
                found, expected = ours(each), theirs(each)
            assert launches
            assert found.stride() == expected.stride()


@on_each_device
def test_autocast_gives_the_type_of_the_namesake(device):
    (ours, theirs), x = (each.to(device) for each in pair(2)), torch.randn(2, WIDTH, 5, 6, device=device)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(ours(x), theirs(x), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("options", [{"groups": 2}, {"padding_mode": "reflect"}])
def test_the_namesake_takes_other_convolutions(options):
    assert not compare(*pair(2, **options), torch.randn(2, WIDTH, 5, 6))


@pytest.mark.parametrize(
    "x", [torch.ones(2, 5, 6, 6), torch.ones(2, WIDTH, 2, 6), torch.ones(2, WIDTH, 6, 6).double(), torch.ones(6, 6)]
)
def test_the_namesake_words_the_errors(x):
    messages = []
    for module in pair(2, padding=0):
        with pytest.raises(RuntimeError) as error:
            module(x)
        messages.append(str(error.value))
    assert messages[0] == messages[1]


def test_the_module_traces_exports_and_compiles():
    (ours, theirs), x = pair(2, stride=2), torch.randn(2, WIDTH, 9, 6).to(memory_format=torch.channels_last)
    model = nn.Sequential(ours)
    for each in (torch.fx.symbolic_trace(model), torch.export.export(model, (x,)).module()):
        torch.testing.assert_close(each(x), theirs(x))
    assert compare(torch.compile(ours, fullgraph=True, backend="aot_eager"), theirs, x)
