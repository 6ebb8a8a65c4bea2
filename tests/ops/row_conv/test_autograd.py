from functools import partial
from unittest import mock

import numpy as np
import pytest
from backends import float64, kernels_of, random
from row_conv_checks import case, offsets, on, transposed

import eaves
from eaves.ops.row_conv import reference
from eaves.ops.row_conv.problem import Filter, Inputs, Wanted
from eaves.runtime.accuracy import assert_close

torch = pytest.importorskip("torch")

from operators import opcheck  # noqa: E402

from eaves.ops.row_conv import decomposition, op  # noqa: E402

NAMES = "x", "weight", "bias", "state"
FORMS = {
    "one": ((5, 2), {}),
    "packed": ((6, 2), {"starts": offsets(1, 0, 5)}),
    "batch": ((2, 3, 2), {}),
    "packed, dilated": ((1, 7, 2), {"starts": offsets(1, 0, 6), "dilation": 2}),
    "padded": ((3, 4, 2), {"lengths": np.array([4, 0, 1])}),
}


def decomposed_backward(inputs, dy, filter, wanted):
    return decomposition.backward(op.BACKWARD.signature.call_type(*inputs, dy, *[None] * 4, filter, wanted, 0.0))


def leaves(backend, arguments):
    """The inputs that have gradients, and a function of them."""
    given = on(backend, arguments)

    def function(*tensors, **more):
        return eaves.row_conv(**given | dict(zip(NAMES, tensors, strict=True)) | more)

    return [given[name].clone().requires_grad_() for name in NAMES], function


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("lookback", [1, 2])
def test_first_and_second_derivatives(torch_backend, form, lookback):
    shape, bounds = FORMS[form]
    inputs, convolve = leaves(torch_backend, case(shape, 3, lookback, float64, full=True, **bounds))

    def function(*tensors):
        return convolve(*tensors, return_state=lookback == 2)

    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize(("shape", "bounds"), [*FORMS.values(), ((0, 2), {"starts": offsets(0)}), ((2, 0, 2), {})])
def test_the_decomposition_is_the_definition(torch_backend, shape, bounds):
    arguments = case(shape, 3, 2, float64, full=True, **bounds) | {"weight": random((2, 1, 3), float64)}
    if "lengths" in bounds:
        arguments["x"][1] = np.nan
    given, dy = on(torch_backend, arguments), random(shape, float64, seed=1)
    inputs, filter = (
        Inputs(*(given.get(name) for name in Inputs._fields)),
        Filter(2, "silu", 0.0, bounds.get("dilation", 1)),
    )
    results = [
        *decomposition.forward(op.FORWARD.signature.call_type(*inputs, None, filter, None, 0.0, True)),
        *decomposed_backward(inputs, torch_backend.put(dy), filter, Wanted(True, True, True, True)),
    ]
    expected = *reference.row_conv(**arguments, return_state=True), *reference.row_conv_backward(dy, **arguments)
    for result, wanted in zip(results, expected, strict=True):
        assert_close(torch_backend.get(result), wanted)


@pytest.mark.parametrize(("shape", "bounds"), [FORMS["packed"], FORMS["padded"], ((2, 0, 2), {})])
@pytest.mark.parametrize(("context", "dilation", "has_state"), [(201, 1, False), (41, 2, True), (3, 2**40, False)])
def test_the_decomposition_leaves_out_taps_that_reach_past_the_data(shape, bounds, context, dilation, has_state):
    arguments = case(shape, context, context // 2, float64, full=has_state, dilation=dilation, **bounds)
    inputs = Inputs(*(torch.from_numpy(arguments[name]) if name in arguments else None for name in Inputs._fields))
    filter, dy = Filter(context // 2, arguments.get("activation"), 0.0, dilation), random(shape, float64, seed=1)
    with mock.patch.object(torch.nn.functional, "conv1d", side_effect=torch.conv1d) as conv1d:
        y = decomposition.filtered(inputs, filter, torch.float64)
        dx, dweight, *_ = decomposed_backward(inputs, torch.from_numpy(dy), filter, Wanted(True, True, False, False))
    most_taps = shape[-2] + max(shape[-2], has_state * context // 2) + 1
    assert all(call.args[1].shape[-1] <= most_taps for call in conv1d.call_args_list)
    arguments["dilation"] = min(dilation, 100)  # The definition lays out a state, even of zeros.
    expected = reference.row_conv(**arguments), *reference.row_conv_backward(dy, **arguments)
    for result, wanted in zip((y, dx, dweight), expected, strict=False):
        assert_close(result.numpy(), wanted)


def test_only_needed_gradients_are_computed(torch_backend):
    given = on(torch_backend, case((6, 2), 3, 1, float64, full=True))
    y = eaves.row_conv(**given | {"x": given["x"].requires_grad_()}, starts=[0, 6])
    with eaves.explain() as launches:
        y.backward(torch.ones_like(y))
    assert kernels_of(launches) in (["filter_gradients"], ["along_time_backward"], ["slide_backward"])


def test_out_is_refused_while_recording(torch_backend):
    (x, weight, *_), _ = leaves(torch_backend, case((6, 2), 3, 1, full=True))
    with pytest.raises(ValueError, match="autograd is recording"):
        eaves.row_conv(x.detach(), weight, lookback=1, out=torch.empty_like(x))
    with pytest.raises(ValueError, match="autograd is recording"):
        eaves.row_conv_backward(x, x, weight, lookback=1, out=(torch.empty_like(x), None, None, None))


def test_bad_offsets_in_a_host_tensor_are_refused(torch_backend):
    with pytest.raises(ValueError, match="starts must begin at 0"):
        eaves.row_conv(**on(torch_backend, case((6, 2), 3, 1)), starts=torch.tensor([0, 7]))


def test_autocast_gives_the_type_of_conv1d(torch_backend):
    arguments = case((6, 2), 3, 1, full=True)
    inputs, function = leaves(torch_backend, arguments)
    with torch.autocast(torch_backend.device, torch.bfloat16):
        y = function(*inputs)
    assert y.dtype == torch.bfloat16
    assert_close(torch_backend.get(y), reference.row_conv(**arguments))
    gradients = torch.autograd.grad(y, inputs, y)
    for gradient, wanted in zip(gradients, reference.row_conv_backward(torch_backend.get(y), **arguments), strict=True):
        assert gradient.dtype == torch.float32
        assert_close(torch_backend.get(gradient), wanted)


def test_opcheck(torch_backend):
    shape, bounds = FORMS["packed"]
    arguments = case(shape, 3, 2, float64, full=True, layout=transposed, **bounds)
    inputs, _ = leaves(torch_backend, arguments)
    x, weight, bias, state = inputs
    starts = torch_backend.put(bounds["starts"]).clone()
    call = partial(eaves.row_conv, x, weight, starts, lookback=2, bias=bias, activation="silu", state=state)

    def calls():
        call().sum().backward()
        with torch.no_grad():
            op.LAST_ROWS.call((x.detach(), state.detach(), starts, None), (2,))

    assert opcheck(calls) == ["row_conv", "row_conv_backward", "row_conv_last_rows"]


@pytest.mark.parametrize("starts", [offsets(1, 0, 5), [0, 1, 1, 6]], ids=["tensor", "list"])
def test_compiles_to_our_kernels(torch_backend, starts):
    inputs, function = leaves(torch_backend, case((6, 2), 3, 2, float64, full=True, starts=starts))

    def loss(*tensors):
        y, state = function(*tensors, return_state=True)
        return y.square().sum() + state.square().sum()

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    with eaves.explain() as launches:
        ours = torch.autograd.grad(compiled(*inputs), inputs)
    assert len(launches) == 3
    torch.testing.assert_close(ours, torch.autograd.grad(loss(*inputs), inputs))


@pytest.mark.parametrize("form", ["packed", "padded"])
def test_vmap_and_meta(torch_backend, form):
    shape, bounds = FORMS[form]
    (x, *others), function = leaves(torch_backend, case(shape, 3, 2, float64, full=True, **bounds))
    xs = torch.stack([x, 2 * x])
    mapped = torch.vmap(lambda x: function(x, *others))(xs)
    torch.testing.assert_close(mapped, torch.stack([function(x, *others) for x in xs]))
    on_meta = {name: values.tolist() for name, values in bounds.items()}
    y, state = function(*(tensor.detach().to("meta") for tensor in (x, *others)), **on_meta, return_state=True)
    assert (y.is_meta, y.shape, state.shape) == (True, x.shape, others[2].shape)


def test_gradients_flow_through_a_stream(torch_backend):
    (x, weight, *_), _ = leaves(torch_backend, case((7, 2), 3, 0, float64, full=True))
    stream = eaves.RowConvStream(weight, lookback=0)
    joined = torch.cat([*map(stream.push, x.split([1, 4, 2])), stream.flush()])
    gradients = [
        torch.autograd.grad(y.square().sum(), (x, weight)) for y in (joined, eaves.row_conv(x, weight, lookback=0))
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_a_graph_reads_the_offsets_of_each_replay(backend):
    arguments = case((900, 72), 20, 0, starts=offsets(300, 600))
    given, graph = on(backend, arguments), torch.cuda.CUDAGraph()
    eaves.row_conv_backward(eaves.row_conv(**given), **given)
    with torch.cuda.graph(graph):
        y = eaves.row_conv(**given)
        dweight = eaves.row_conv_backward(y, **given).dweight
        with pytest.raises(ValueError, match="graph capture"):
            eaves.row_conv(**given | {"starts": [0, 900]})
    arguments["starts"] = offsets(555, 345)
    given["starts"].copy_(torch.from_numpy(arguments["starts"]))
    graph.replay()
    assert_close(backend.get(y), reference.row_conv(**arguments))
    assert_close(backend.get(dweight), reference.row_conv_backward(backend.get(y), **arguments).dweight)
