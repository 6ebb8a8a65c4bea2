from functools import partial

import pytest
from backends import bfloat16, random
from depthwise_cases import CASES
from scripts import finish, start

import eaves
from eaves.ops.depthwise_conv import reference
from eaves.runtime.accuracy import assert_close

torch = pytest.importorskip("torch")
F = torch.nn.functional


def leaves(backend, *arrays):
    return [backend.put(array).clone().requires_grad_() for array in arrays]


def test_first_and_second_derivatives(torch_backend):
    arguments = leaves(torch_backend, random((1, 4, 3, 2), "f8"), random((2, 1, 3, 2), "f8"), random(2, "f8"))
    function = partial(eaves.depthwise_conv, stride=2, padding=[(2, 0), (0, 1)], channel_axis=-1, activation="silu")
    assert torch.autograd.gradcheck(function, arguments, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, arguments)


# PyTorch's test modules change its global settings when they are imported, so they get a process of their own.
SAVE_SAMPLES = """
import torch
from torch.testing._internal.common_methods_invocations import op_db

infos = {info.name.removeprefix("nn.functional."): info for info in op_db}
names = "conv1d", "conv2d", "conv3d"
samples = {name: infos[name].sample_inputs("cpu", torch.float32) for name in names}
torch.save([(name, each.input, *each.args, each.kwargs) for name in names for each in samples[name]], "samples.pt")
"""


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """PyTorch's own samples of convolutions, each changed to have one group and one result for each channel."""
    pytest.importorskip("expecttest")
    folder, found = tmp_path_factory.mktemp("samples"), []
    finish(start(SAVE_SAMPLES, folder))
    for name, x, weight, bias, options in torch.load(folder / "samples.pt"):
        x = x if x.ndim == weight.ndim else x.unsqueeze(0)
        channels = torch.arange(x.shape[1]) % len(weight)
        options.pop("groups", None)
        found.append((name, [x, weight[channels, :1], *([] if bias is None else [bias[channels]])], options))
    return found


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_pytorchs_samples(torch_backend, samples):
    assert {name for name, _, _ in samples} == {"conv1d", "conv2d", "conv3d"}
    for name, arguments, options in samples:
        ours = [each.to(torch_backend.device).detach().requires_grad_() for each in arguments]
        theirs = [each.detach().double().requires_grad_() for each in ours]
        y, expected = eaves.depthwise_conv(*ours, **options), getattr(F, name)(*theirs, groups=len(ours[1]), **options)
        dy = torch.randn_like(y)
        found = y, *torch.autograd.grad(y, ours, dy)
        for each, wanted in zip(found, (expected, *torch.autograd.grad(expected, theirs, dy.double())), strict=True):
            torch.testing.assert_close(each.double(), wanted, rtol=0, atol=1e-5 * wanted.abs().max().item())


def test_training_keeps_only_its_arguments_and_makes_only_wanted_gradients(torch_backend):
    x, weight, bias = CASES["3-first"].arrays()
    (held,), frozen = leaves(torch_backend, x), [torch_backend.put(each) for each in (weight, bias)]
    y = eaves.depthwise_conv(held, *frozen, padding=1, activation="relu6")
    assert {saved.data_ptr() for saved in y.grad_fn.saved_tensors} <= {each.data_ptr() for each in (held, *frozen)}
    with eaves.explain() as launches:
        y.backward(torch_backend.put(x))
    assert "sum_partials" not in [launch.kernel for launch in launches]
    expected = reference.depthwise_conv_backward(x, x, weight, bias, padding=1, activation="relu6")
    assert_close(torch_backend.get(held.grad), expected.dx)


def test_autocast_gives_the_type_of_pytorchs_convolution(torch_backend):
    arrays = CASES["3-first"].arrays()
    x, weight, bias = leaves(torch_backend, *arrays)
    with torch.autocast(x.device.type, torch.bfloat16):
        y = eaves.depthwise_conv(x, weight, bias, padding=1)
        assert y.dtype == F.conv2d(x, weight, bias, padding=1, groups=3).dtype
    assert_close(torch_backend.get(y), reference.depthwise_conv(*arrays, padding=1))
    dy = random(y.shape, bfloat16, seed=1)
    gradients = torch.autograd.grad(y, (x, weight, bias), torch_backend.put(dy))
    for found, expected in zip(gradients, reference.depthwise_conv_backward(dy, *arrays, padding=1), strict=True):
        assert found.dtype == torch.float32
        assert_close(torch_backend.get(found), expected)


@pytest.mark.parametrize("name", ["5-stride-last", "volume", "line-stride", "any-window"])
@pytest.mark.parametrize("samples", [2, 0])
def test_the_decomposition_matches_the_definition(torch_backend, name, samples):
    case = CASES[name]
    x, weight, bias = case._replace(shape=(samples, *case.shape[1:])).arrays()
    options = case.options | {"activation": "hardswish"}
    expected = reference.depthwise_conv(x, weight, bias, **options)
    dy = random(expected.value.shape, x.dtype, seed=1)
    held_dy, *held = (torch_backend.put(each) for each in (dy, x, weight, bias))
    with eaves.explain() as launches, torch.backends.cudnn.flags(enabled=False):
        y = torch.vmap(partial(eaves.depthwise_conv, **options))(*(each[None] for each in held))
        gradients = torch.vmap(partial(eaves.depthwise_conv_backward, **options))(
            *(each[None] for each in (held_dy, *held))
        )
    assert not launches
    assert_close(torch_backend.get(y[0]), expected)
    for found, wanted in zip(gradients, reference.depthwise_conv_backward(dy, x, weight, bias, **options), strict=True):
        assert_close(torch_backend.get(found[0]), wanted)


def test_flops_are_counted_as_for_pytorchs_layer(torch_backend):
    from torch.utils.flop_counter import FlopCounterMode

    x, weight, _ = map(torch_backend.put, CASES["3-first"].arrays())
    counts = []
    for function in (eaves.depthwise_conv, partial(F.conv2d, groups=3)):
        with FlopCounterMode(display=False) as counter:
            function(x, weight, padding=1)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_the_operators_pass_pytorchs_checks(torch_backend):
    from operators import opcheck

    case = CASES["3-stride-odd-planes"]
    x, weight, bias = map(torch_backend.put, case.arrays())

    def both():
        y = eaves.depthwise_conv(x, weight, bias, **case.options)
        eaves.depthwise_conv_backward(y, x, weight, bias, **case.options)

    assert opcheck(both) == ["depthwise_conv", "depthwise_conv_backward"]


def test_compiles_to_our_kernels(torch_backend):
    case = CASES["5-stride-last"]
    function = partial(eaves.depthwise_conv, **case.options)
    compiled = torch.compile(lambda *arguments: function(*arguments), fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in ((2, 6, 18, 31), (3, 6, 21, 14)):
        arguments = leaves(torch_backend, *case._replace(shape=shape).arrays())
        results = []
        for each in (compiled, function):
            with eaves.explain() as launches:
                y = each(*arguments)
                results.append((y, *torch.autograd.grad(y, arguments, y.detach())))
            assert "sum_partials" in [launch.kernel for launch in launches]
        for found, expected in zip(*results, strict=True):
            assert torch.equal(found, expected)
            assert found.stride() == expected.stride()
