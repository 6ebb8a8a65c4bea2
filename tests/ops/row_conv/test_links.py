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
    filter, wanted = Filter(arguments["lookback"], arguments["activation"]), Wanted(True, True, True, False)
    with eaves.explain() as launches:
        y = planner.forward(*inputs, None, filter, None, 0.0, False)
        gradients = planner.backward(*inputs, backend.put(dy), *Targets(), filter, wanted, 0.0)
    return [backend.get(each) for each in (y, *gradients[:3])], kernels_of(launches)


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


@pytest.mark.parametrize("layout", [None, transposed])
@pytest.mark.parametrize("spoilt", ["x", "dy"])
def test_a_nan_stays_in_its_sequence(backend, layout, spoilt):
    arguments = linked_case((3, 80, 24), 4, bfloat16, layout)
    dy, is_spoilt = gradient_for(arguments["x"]), arguments["seq_idx"] == 1
    (dy if spoilt == "dy" else arguments["x"])[is_spoilt] = np.nan
    (y, dx, _, _), _ = run(backend, arguments, dy)
    assert_close(y, reference.row_conv(**arguments))
    assert (np.isnan(dx).any(2) == is_spoilt).all()
