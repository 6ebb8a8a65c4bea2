"""The group and instance norm modules beside their namesakes."""

import copy
import inspect
import pickle

import pytest
import torch
from nn.support import assert_equal_in_float64, compare, on_each_device, scramble
from torch import nn

import eaves.nn

# The arguments of each module, and the shape of its input.
MODULES = {
    "GroupNorm": ((2, 4), {}, (3, 4, 5, 6)),
    "GroupNorm without parameters": ((2, 4), {"affine": False}, (3, 4)),
    "InstanceNorm1d": ((4,), {}, (3, 4, 5)),
    "InstanceNorm1d of one sample": ((4,), {"affine": True}, (4, 5)),
    "InstanceNorm2d": ((4,), {"affine": True}, (3, 4, 5, 6)),
    "InstanceNorm3d": ((4,), {"affine": True, "eps": 0.1}, (2, 4, 3, 5, 2)),
}


def pair(name, device="cpu", **changes):
    arguments, options, shape = MODULES[name]
    theirs, ours = (getattr(home, name.split()[0])(*arguments, **options | changes) for home in (nn, eaves.nn))
    ours.double().load_state_dict(scramble(theirs.double()).state_dict())
    x = torch.randn(shape, dtype=torch.float64, device=device)
    return theirs.to(device), ours.to(device), x


def last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@on_each_device
@pytest.mark.parametrize("layout", [torch.clone, last, lambda x: x.mT.contiguous().mT])
@pytest.mark.parametrize("name", MODULES)
def test_values_types_and_strides_are_the_namesakes(name, layout, device):
    theirs, ours, x = pair(name, device)
    x = layout(x)
    assert compare(theirs, ours, x) == [""]
    assert ours(x).stride() == theirs(x).stride()
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(ours.float()(x.bfloat16()), theirs.float()(x.bfloat16()), rtol=2**-6, atol=1e-2)


@on_each_device
@pytest.mark.parametrize(
    ("name", "changes"), [("GroupNorm", {}), ("InstanceNorm2d", {}), ("InstanceNorm2d", {"track_running_stats": True})]
)
def test_the_options_of_forward(name, changes, device):
    theirs, ours, x = pair(name, device, **changes)
    x, residual = last(x), x.float().cos()
    y = ours(x, residual=residual, activation="relu", dtype=torch.float32, memory_format=torch.preserve_format)
    torch.testing.assert_close(y, (theirs(x) + residual).relu().float())
    assert_equal_in_float64(ours.state_dict(), theirs.state_dict())
    assert y.stride() == ours(x.contiguous(), memory_format=torch.channels_last).stride() == x.stride()
    assert ours(x, memory_format=torch.contiguous_format).is_contiguous()
    assert "residual" in inspect.signature(ours.forward).parameters


@pytest.mark.parametrize(
    ("name", "shape"),
    [("GroupNorm", (3, 6, 5)), ("GroupNorm", (4,)), ("InstanceNorm2d", (3, 4, 1, 1)), ("InstanceNorm2d", (3, 4))],
)
def test_bad_input_gets_the_namesakes_error(name, shape):
    errors = []
    for module in pair(name)[:2]:
        with pytest.raises((ValueError, RuntimeError)) as caught:
            module(torch.ones(shape, dtype=torch.float64))
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", MODULES)
def test_a_converted_model_scripts_traces_compiles_and_exports(name):
    theirs, _, x = pair(name)
    original = nn.Sequential(theirs, nn.SiLU())
    converted = pickle.loads(pickle.dumps(eaves.nn.convert(copy.deepcopy(original))))
    torch.compiler.reset()
    forms = [torch.jit.script(converted), torch.jit.trace(converted, x), torch.fx.symbolic_trace(converted)]
    forms += [
        torch.compile(converted, fullgraph=True, backend="aot_eager"),
        torch.export.export(converted, (x,)).module(),
    ]
    for form in forms:
        assert_equal_in_float64(form(x), original(x))
    assert [row.fused for row in eaves.nn.summary(converted)] == [("silu",)]
    assert b"eaves" not in pickle.dumps(eaves.nn.revert(converted))


def test_convert_leaves_running_statistics_alone():
    model = nn.Sequential(nn.InstanceNorm2d(4, track_running_stats=True), nn.ReLU(), nn.GroupNorm(2, 4))
    row = eaves.nn.summary(eaves.nn.convert(model))[0]
    assert (row.converted, row.reason) == (False, "it keeps running statistics")
