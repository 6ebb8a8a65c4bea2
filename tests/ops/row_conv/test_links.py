"""The kernels under `seq_idx`. Only tensors have a public way to it, so these tests call the planners."""

import numpy as np
import pytest
from backends import bfloat16, float32, kernels_of
from row_conv_checks import case, gradient_for, on, transposed

import eaves
from eaves.ops.row_conv import planner, reference
from eaves.ops.row_conv.problem import Filter, Inputs, Targets, Wanted
from eaves.runtime.accuracy import assert_close


def numbers(batch, time, dtype):
    """A long sequence, then short ones whose numbers come back within a filter's reach, with padding among them."""
    seq_idx = np.random.default_rng(0).integers(-1, 3, (batch, time)).astype(dtype)
    seq_idx[0, : time * 3 // 4] = 2
    seq_idx[-1] = np.repeat(np.arange(time), 37)[:time]
    return seq_idx


def run(backend, arguments, dy):
    given = on(backend, arguments)
    inputs = Inputs(*(given.get(name) for name in Inputs._fields))
    filter = Filter(arguments["lookback"], arguments["activation"])
    wanted = Wanted(True, True, True, "state" in arguments)
    with eaves.explain() as launches:
        y, _ = planner.forward(*inputs, None, filter, None, 0.0, False)
        gradients = planner.backward(*inputs, backend.put(dy), *Targets(), filter, wanted, 0.0)
    return [backend.get(each) for each in (y, *gradients) if each is not None], kernels_of(launches)


def linked_case(shape, context, dtype, layout, activation="silu", integers=np.int32):
    arguments = case(shape, context, context - 1, dtype, full=True, layout=layout)
    del arguments["state"]
    return arguments | {"activation": activation, "seq_idx": numbers(*shape[:2], integers)}


@pytest.mark.parametrize(
    ("layout", "width", "kernel"), [(None, 24, "slide"), (transposed, 20, "along_time"), (transposed, 30, None)]
)
@pytest.mark.parametrize(
    ("time", "context", "dtype", "activation", "integers"),
    [
        (1000, 4, bfloat16, "silu", np.int32),
        (1001, 4, bfloat16, None, np.int32),
        (1002, 3, bfloat16, "silu", np.int32),
        (333, 9, float32, None, np.int64),
        (88, 32, bfloat16, None, np.int32),
        pytest.param(40, 4, bfloat16, "silu", np.int32, marks=pytest.mark.sanitize),
    ],
)
def test_against_the_definition(backend, layout, width, kernel, time, context, dtype, activation, integers):
    arguments = linked_case((3, time, width), context, dtype, layout, activation, integers)
    dy, padding = gradient_for(arguments["x"]), arguments["seq_idx"] < 0
    arguments["x"][padding] = dy[padding] = np.nan
    results, ran = run(backend, arguments, dy)
    expected = reference.row_conv(**arguments), *reference.row_conv_backward(dy, **arguments)
    for result, wanted in zip(results, expected, strict=False):
        assert_close(result, wanted)
    kernel = kernel or ("along_time" if time >= 100 else "slide")
    assert ran[:2] == ["link", "filter_rows" if backend.kernels == "cpu" else kernel]


@pytest.mark.parametrize(
    ("layout", "shape", "context", "kernel"),
    [
        (None, (4, 300, 24), 4, "slide"),
        (transposed, (4, 300, 20), 4, "along_time"),
        pytest.param(None, (4, 5, 24), 9, "slide", marks=pytest.mark.sanitize),
    ],
)
def test_a_state_belongs_to_the_sequence_of_the_first_row(backend, layout, shape, context, kernel):
    arguments = case(shape, context, context - 1, float32, full=True, layout=layout)
    arguments["seq_idx"] = numbers(*shape[:2], np.int32)
    arguments["seq_idx"][1:3, :4] = [[1, 0, 1, -1], [-1, 0, 0, 0]]
    arguments["state"][2] = np.nan  # This sample begins with padding, so its state counts nowhere.
    dy = gradient_for(arguments["x"])
    results, ran = run(backend, arguments, dy)
    expected = reference.row_conv(**arguments), *reference.row_conv_backward(dy, **arguments)
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted)
    assert ran[:2] == ["link", "filter_rows" if backend.kernels == "cpu" else kernel]


@pytest.mark.parametrize("backend", ["opencl", "cuda"], indirect=True)
@pytest.mark.parametrize(("layout", "earlier"), [(transposed, "link"), (np.ascontiguousarray, "copy_tiles")])
def test_only_the_links_are_still_being_written_when_the_filter_starts(backend, layout, earlier):
    given = on(backend, linked_case((3, 1000, 20), 4, bfloat16, transposed))
    dy = backend.put(layout(np.zeros((3, 1000, 20), bfloat16)))
    with eaves.explain() as launches:
        inputs = (given.get(name) for name in Inputs._fields)
        planner.backward(*inputs, dy, *Targets(), Filter(3, "silu"), Wanted(True, True, True, False), 0.0)
    place = kernels_of(launches).index("along_time_backward")
    assert launches[place - 1].kernel == earlier
    assert launches[place].geometry.dependent_launch == (earlier == "link")


@pytest.mark.parametrize("layout", [None, transposed])
@pytest.mark.parametrize("spoilt", ["x", "dy"])
def test_a_nan_stays_in_its_sequence(backend, layout, spoilt):
    arguments = linked_case((3, 80, 24), 4, bfloat16, layout)
    dy, is_spoilt = gradient_for(arguments["x"]), arguments["seq_idx"] == 1
    (dy if spoilt == "dy" else arguments["x"])[is_spoilt] = np.nan
    (y, dx, _, _), _ = run(backend, arguments, dy)
    assert_close(y, reference.row_conv(**arguments))
    assert (np.isnan(dx).any(2) == is_spoilt).all()
