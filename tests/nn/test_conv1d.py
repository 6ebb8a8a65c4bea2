"""The `Conv1d` module beside its namesake, and what `convert` does with depthwise convolutions."""

import copy
import pickle

import pytest
import torch
from nn.support import on_each_device
from torch import nn
from torch.nn import functional as F

import eaves.nn

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel lengths")

WIDTH = 16


def depthwise(context=3, **options):
    return nn.Conv1d(WIDTH, WIDTH, context, groups=WIDTH, **{"padding": context // 2} | options)


def step(module, x):
    """The result with all gradients, and the activation of each row convolution that ran forward."""
    x = x.detach().requires_grad_()
    with eaves.explain() as launches:
        y = module(x)
    dy = torch.linspace(-1, 2, y.numel(), dtype=y.dtype, device=y.device).view(y.shape)
    rows = [launch.constants for launch in launches if "weight" in launch.arguments and "state" in launch.arguments]
    ran = [str(each.get("activation", each.get("ACTIVATION"))).lower() for each in rows]
    return (y, *torch.autograd.grad(y, [x, *module.parameters()], dy)), ran


def compare(theirs, x):
    ours = eaves.nn.convert(copy.deepcopy(theirs))
    (found, ran), (expected, _) = step(ours, x), step(theirs, x)
    torch.testing.assert_close(found, expected)
    assert found[0].stride() == expected[0].stride()
    return ours, ran


def test_the_odd_zero_of_same_goes_at_the_end():
    conv = eaves.nn.Conv1d(1, 1, 2, padding="same", bias=False)
    conv.load_state_dict({"weight": torch.tensor([[[1.0, 10]]])})
    assert conv(torch.tensor([[1.0, 2, 3]])).tolist() == [[21, 32, 3]]


@on_each_device
@pytest.mark.parametrize("padding", [0, 1, 3, 6, 11, "same", "valid"])
@pytest.mark.parametrize(("context", "dilation"), [(1, 1), (3, 1), (4, 1), (3, 3), (4, 2), (2, 3)])
def test_any_padding_and_dilation(context, dilation, padding, device):
    theirs = depthwise(context, padding=padding, dilation=dilation).to(device, torch.float64)
    _, ran = compare(theirs, torch.randn(3, WIDTH, 40, dtype=torch.float64, device=device))
    assert len(ran) == 1


@on_each_device
@pytest.mark.parametrize("padding", [0, 1, 2])
def test_inputs_as_users_hold_them(padding, device):
    theirs, x = depthwise(padding=padding, bias=False).to(device), torch.randn(3, 40, WIDTH, device=device)
    with torch.backends.cudnn.flags(allow_tf32=False):
        for each in (x.mT, x[0].T, x.mT[::2, :, 1::3], x.mT[..., :3]):
            compare(theirs, each)


@on_each_device
def test_autocast_gives_the_type_of_the_namesake(device):
    theirs, x = depthwise().to(device), torch.randn(3, WIDTH, 40, device=device)
    with torch.autocast(device, torch.bfloat16):
        found, expected = eaves.nn.convert(copy.deepcopy(theirs))(x.bfloat16()), theirs(x)
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("options", [{"groups": 4}, {"groups": WIDTH, "padding_mode": "reflect"}])
def test_the_namesake_takes_other_convolutions(options):
    ours, x = eaves.nn.Conv1d(WIDTH, WIDTH, 3, padding=1, **options), torch.randn(3, WIDTH, 40)
    with eaves.explain() as launches:
        torch.testing.assert_close(ours(x, activation="silu"), F.silu(nn.Conv1d.forward(ours, x)))
    assert not launches


def test_a_frozen_result_may_be_changed_in_place_while_autograd_records():
    """Autograd refuses that for a view."""
    offset = torch.zeros(40, requires_grad=True)
    with torch.no_grad():
        y = eaves.nn.convert(depthwise())(torch.randn(3, WIDTH, 40))
    y += offset
    assert torch.autograd.grad(y.sum(), offset)[0].tolist() == [3 * WIDTH] * 40


@on_each_device
@pytest.mark.parametrize("padding", [0, 1, 2])
def test_second_derivatives(padding, device):
    ours = eaves.nn.convert(depthwise(padding=padding)).to(device, torch.float64)

    def function(x, weight):
        return torch.func.functional_call(ours, {"weight": weight}, x, {"activation": "silu"})

    x = torch.randn(2, WIDTH, 9, dtype=torch.float64, device=device, requires_grad=True)
    gradients = (torch.autograd.grad(function(x, ours.weight).sum(), x, create_graph=each) for each in (False, True))
    torch.testing.assert_close(*gradients)
    assert torch.autograd.gradgradcheck(function, (x, ours.weight), fast_mode=True)


def test_the_namesake_takes_very_many_short_lines_on_a_cpu():
    assert [len(compare(depthwise(), torch.randn(batch, WIDTH, 4))[1]) for batch in (8, 512)] == [1, 0]


@pytest.mark.parametrize(
    "x", [torch.ones(3, 5, 40), torch.ones(3, WIDTH, 2), torch.ones(3, WIDTH, 40).double(), torch.ones(WIDTH)]
)
def test_the_namesake_words_the_errors(x):
    theirs = depthwise(padding=0)
    with pytest.raises(RuntimeError) as expected:
        theirs(x)
    with pytest.raises(RuntimeError) as found:
        eaves.nn.convert(theirs)(x)
    assert str(found.value) == str(expected.value)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.added, self.cut, self.beside = depthwise(), depthwise(), depthwise(padding=2), depthwise()
        self.strided, self.dense = depthwise(stride=2), nn.Conv1d(WIDTH, WIDTH, 1)
        self.norm, self.act = nn.BatchNorm1d(WIDTH), nn.SiLU()

    def forward(self, x):
        x = self.act(self.first(x))
        x = F.relu(x + self.added(x))
        x = F.gelu(self.cut(x)[..., :-2])
        return self.strided(F.relu(self.norm(self.dense(x)) + self.beside(x)))


@on_each_device
def test_convert_fuses_the_activation_and_says_so(device):
    x = torch.randn(3, WIDTH, 40, dtype=torch.float64, device=device)
    ours, ran = compare(Block().to(device, torch.float64), x)
    assert ["silu" in each for each in ran] == [True, False, False, False]
    assert [(row.name, row.converted, row.fused, row.reason) for row in eaves.nn.summary(ours)] == [
        ("first", True, ("silu",), None),
        ("added", True, (), "no activation follows it directly"),
        ("cut", True, (), "no activation follows it directly"),
        ("beside", True, (), "no activation follows it directly"),
        ("strided", True, (), "no activation follows it directly"),
        ("norm", True, ("add", "relu"), None),
    ]
    assert step(pickle.loads(pickle.dumps(ours)), x)[1] == ran
    assert b"eaves" not in pickle.dumps(eaves.nn.revert(ours))


@pytest.mark.filterwarnings("ignore:`torch.jit.(script|trace):FutureWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("padding", [1, 2])
def test_a_converted_model_still_scripts_traces_exports_and_compiles(padding):
    theirs, x = nn.Sequential(depthwise(padding=padding), nn.ReLU()), torch.randn(3, WIDTH, 40)
    ours = eaves.nn.convert(copy.deepcopy(theirs))
    exported = torch.export.export(ours, (x,), dynamic_shapes=[{2: torch.export.Dim("time", min=8)}]).module()
    for model in (torch.jit.script(ours), torch.jit.trace(ours, x), torch.fx.symbolic_trace(ours), exported):
        torch.testing.assert_close(model(x[..., :30]), theirs(x[..., :30]))
    torch.compiler.reset()
    (found, ran), (expected, _) = (
        step(torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager"), x),
        step(theirs, x),
    )
    torch.testing.assert_close(found, expected)
    assert ran == ["relu"]
