"""Worked examples, edge cases and errors."""

import numpy as np
import pytest
from backends import bfloat16, float32, float64, random
from row_conv_checks import case, check, offsets, on, transposed
from vector_widths import shown_vector_bytes

import eaves
from eaves.ops.row_conv import reference
from eaves.runtime.accuracy import assert_close
from eaves.runtime.gpu.source import Variant


def column(*values):
    return np.array(values, float32)[:, None]


@pytest.mark.parametrize("starts", [[0, 3, 5], [0, 0, 3, 3, 5, 5]])
@pytest.mark.parametrize(
    ("lookback", "y", "dx", "dweight"),
    [
        (0, [321, 32, 3, 54, 5], [1, 11, 111, 1, 11], [15, 10, 3]),
        (1, [210, 321, 32, 540, 54], [11, 111, 110, 11, 110], [7, 15, 10]),
        (2, [100, 210, 321, 400, 540], [111, 110, 100, 110, 100], [1, 7, 15]),
    ],
)
def test_worked_examples(backend, starts, lookback, y, dx, dweight):
    weight, ones = backend.put(column(1, 10, 100)), backend.put(column(1, 1, 1, 1, 1))

    def run(*values):
        x = backend.put(column(*values))
        gradients = eaves.row_conv_backward(ones, x, weight, starts, lookback=lookback)
        results = eaves.row_conv(x, weight, starts, lookback=lookback), gradients.dx, gradients.dweight
        return [backend.get(result)[:, 0].tolist() for result in results]

    assert run(1, 2, 3, 4, 5) == [y, dx, dweight]
    assert [result[:3] for result in run(1, 2, 3, np.nan, 5)[:2]] == [y[:3], dx[:3]]


@pytest.mark.parametrize(("context", "lookback", "layout"), [(4, 2, None), (4, 2, transposed), (100, 13, None)])
@pytest.mark.parametrize("spoilt", ["x", "dy", "state"])
def test_a_nan_reaches_only_the_windows_that_hold_it(backend, context, lookback, layout, spoilt):
    arguments = case((200, 8), context, lookback, full=True, layout=layout, starts=offsets(30, 141, 0, 29))
    dy = (layout or np.array)(random((200, 8), seed=1))
    if spoilt == "state":
        arguments["state"][1:3, 0] = np.nan
    else:
        (dy if spoilt == "dy" else arguments["x"])[[30, 170], [0, 1]] = np.nan
    check(backend, arguments, dy, is_finite=False)


@pytest.mark.parametrize(
    ("context", "width"), [(1, 1), (32, 31), (33, 33), (33, 1), (64, 31), (65, 33), (200, 1), (200, 31)]
)
def test_contexts_and_widths(backend, context, width):
    for lookback in {0, context // 2, context - 1}:
        check(backend, case((350, width), context, lookback, starts=offsets(5, 300, 1, 31, 13)))


def test_very_many_sequences_of_one_row(backend):
    x, weight = random((70_000, 1)), random((3, 1), seed=1)
    y = eaves.row_conv(backend.put(x), backend.put(weight), backend.put(np.arange(70_001)), lookback=1)
    np.testing.assert_array_equal(backend.get(y), weight[1] * x)


def test_taps_that_reach_past_the_data_cost_nothing(backend):
    arguments = case((20, 3), 5000, 3000)
    with eaves.explain() as launches:
        check(backend, arguments)
    assert launches[0].arguments["weight"].size == 39 * 3
    check(backend, case((2, 6, 3), 100, 13, full=True))


@pytest.mark.parametrize("lookback", [0, 700, 1499])
def test_a_packed_context_far_longer_than_the_sequences(backend, lookback):
    check(backend, case((900, 3), 1500, lookback, starts=offsets(*[30, 7, 0, 53] * 10), bias=random(3)))


@pytest.mark.parametrize(("context", "layout", "most"), [(3, None, 3), (3, transposed, 7), (100, None, 7)])
def test_new_lengths_compile_nothing_new(backend, context, layout, most):
    """Along time, each direction has three sizes of team."""
    from eaves.runtime.cpu.simd.entry import form_of

    def variant(launch):
        if launch.backend != "cpu":
            return Variant.of(launch)
        return launch.kernel, *launch.constants.values(), *map(form_of, launch.arguments.values())

    with eaves.explain() as launches:
        for rows in range(9, 809, 8 if layout is None else 80):
            given = on(backend, case((rows, 9), context, 1, layout=layout, starts=offsets(rows // 3, rows - rows // 3)))
            eaves.row_conv_backward(eaves.row_conv(**given), **given)
    # Where a row is narrower than a CPU's vector, short sequences take `filter_rows` and long ones take `flat`.
    has_two_forwards = backend.kernels == "cpu" and (context, layout) == (3, None) and shown_vector_bytes() > 9 * 4
    variants = {variant(launch) for launch in launches if not launch.kernel.startswith("copy")}
    assert len(variants) <= most + has_two_forwards


def test_backward_twice_gives_the_same_bits(backend):
    given = on(backend, case((9000, 72), 20, 0, starts=offsets(4000, 1, 4999)))
    first, second = (backend.get(eaves.row_conv_backward(given["x"], **given).dweight) for _ in range(2))
    np.testing.assert_array_equal(first, second)


def test_the_thread_count_changes_no_bit():
    arguments, results, threads = case((9000, 72), 20, 0, starts=offsets(4000, 1, 4999)), [], eaves.get_num_threads()
    try:
        for count in (1, 3):
            eaves.set_num_threads(count)
            results.append(eaves.row_conv_backward(arguments["x"], **arguments).dweight)
    finally:
        eaves.set_num_threads(threads)
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(
    ("shape", "bounds"),
    [
        ((12, 8), {}),
        ((12, 8), {"starts": offsets(2, 0, 7, 3)}),
        ((3, 1, 8), {}),
        pytest.param((3, 6, 8), {"lengths": np.array([6, 0, 2])}, marks=pytest.mark.short),
        ((3, 0, 8), {}),
    ],
)
@pytest.mark.parametrize("has_state", [False, True])
def test_returned_state(backend, shape, bounds, has_state):
    arguments = case(shape, 4, 3, full=True, **bounds)
    arguments["state"] = arguments["state"] if has_state else None
    given = on(backend, arguments)
    results = eaves.row_conv(**given, return_state=True)
    for result, wanted in zip(results, reference.row_conv(**arguments, return_state=True), strict=True):
        assert_close(backend.get(result), wanted)
    if has_state:
        np.testing.assert_array_equal(backend.get(given["state"]), arguments["state"])


@pytest.mark.parametrize("context", [4, 100])
@pytest.mark.parametrize(
    ("shape", "bounds"),
    [((0, 8), {}), ((0, 8), {"starts": offsets(0, 0)}), ((0, 5, 8), {}), ((2, 0, 8), {}), ((2, 5, 0), {})],
)
def test_empty_inputs(backend, context, shape, bounds):
    check(backend, case(shape, context, 2, full=True, **bounds))


def test_in_place_and_overlapping(backend):
    arguments = case((60, 8), 4, 3, full=True)
    whole = backend.put(np.concatenate([arguments["x"], arguments["x"][:2]]))
    for out in (whole[:60], whole[2:]):
        arguments["x"] = backend.get(whole)[:60].copy()
        given = on(backend, arguments) | {"x": whole[:60]}
        _, state = eaves.row_conv(**given, out=out, return_state=True)
        assert_close(backend.get(out), reference.row_conv(**arguments))
        np.testing.assert_array_equal(backend.get(state)[0], arguments["x"][-3:])


def test_new_gradients_do_not_accumulate(backend):
    arguments = case((2, 9, 8), 4, 2, full=True)
    given, x = on(backend, arguments), arguments["x"]
    dy = backend.put(x)
    gradients = eaves.row_conv_backward(dy, **given, out=(dy, None, None, None), accumulate=True)
    dx, *others = reference.row_conv_backward(x, **arguments)
    for gradient, wanted in zip(gradients, (dx.blended(x, accumulate=1), *others), strict=True):
        assert_close(backend.get(gradient), wanted)


def test_parameters_of_other_types_and_as_conv1d_holds_them(backend):
    arguments = case((2, 9, 8), 4, 2, bfloat16, full=True)
    others = {"weight": random((8, 1, 4), float64), "bias": random(8), "state": random((2, 2, 8))}
    check(backend, arguments | others)


def test_lists_beside_any_array(backend):
    y = eaves.row_conv(backend.put(column(1, 2, 3)), [[1], [10], [100]], [0, 1, 3], lookback=1, bias=[0.5])
    assert backend.get(y).tolist() == [[10.5], [320.5], [32.5]]


def test_lists_become_float64():
    y = eaves.row_conv([[1], [2]], [[1], [10]], lookback=0)
    assert (y.dtype, y.tolist()) == (float64, [[21], [2]])


PADDED = {"x": np.zeros((2, 5, 3), float32)}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"lookback": 4}, ValueError, "lookback must lie between 0 and context - 1 = 3, not be 4"),
        ({"lookback": -1}, ValueError, "lookback must lie"),
        ({"lookback": 1.0}, TypeError, "lookback must be an integer"),
        ({"activation": "tanh"}, ValueError, "activation must be one of"),
        ({"x": np.zeros(3, float32)}, ValueError, "x must have shape"),
        ({"x": np.zeros((10, 3), np.complex64)}, TypeError, "complex"),
        ({"weight": None}, TypeError, "weight must be an array"),
        ({"weight": np.ones((4, 2))}, ValueError, r"weight must have shape \(context, 3\)"),
        ({"weight": np.ones((3, 2, 4))}, ValueError, "weight must have shape"),
        ({"weight": np.ones((0, 3))}, ValueError, "context of at least 1"),
        ({"bias": np.ones(2)}, ValueError, r"bias must have shape \(3,\)"),
        ({"state": np.ones((2, 1, 3))}, ValueError, r"state must have shape \(1, 1, 3\)"),
        ({"return_state": True}, ValueError, "RowConvStream"),
        ({"starts": [1, 10]}, ValueError, "starts must begin at 0"),
        ({"starts": [0, 6, 4, 10]}, ValueError, "never fall"),
        ({"starts": [0, 9]}, ValueError, "end at the 10 rows"),
        ({"starts": [0.0, 10.0]}, TypeError, "starts must hold integers"),
        ({"starts": np.array([0, 10], float32)}, TypeError, "starts must"),
        ({"starts": np.array([[0, 10]])}, ValueError, "starts must"),
        ({"lengths": [10]}, ValueError, "use starts"),
        (PADDED | {"starts": [0, 10]}, ValueError, "use lengths"),
        ({"x": np.zeros((1, 5, 3), float32), "starts": [0, 5], "lengths": [5]}, ValueError, "use lengths alone"),
        (PADDED | {"lengths": [5, 6]}, ValueError, "lengths must lie between 0 and the 5"),
        (PADDED | {"lengths": [5]}, ValueError, r"lengths must have shape \(2,\)"),
        ({"out": np.zeros((10, 2), float32)}, ValueError, "out must have shape"),
        ({"accumulate": True}, ValueError, "needs an out"),
    ],
)
def test_errors(backend, change, error, message):
    with pytest.raises(error, match=message):
        eaves.row_conv(**on(backend, case((10, 3), 4, 1) | change))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"dy": None}, TypeError, "dy must be an array"),
        ({"dy": np.zeros((9, 3), float32)}, ValueError, "dy must have shape"),
        ({"wrt": ["z"]}, ValueError, "wrt must be a subset"),
        ({"wrt": ["state"]}, ValueError, "state must be an array"),
        ({"out": np.zeros((10, 3), float32)}, TypeError, "out must be a tuple"),
        ({"out": (None,) * 5}, ValueError, "out must be a tuple"),
        ({"out": (None, None, np.zeros(3), None)}, ValueError, "out has an array for dbias"),
        ({"out": (None,) * 4, "accumulate": 1}, ValueError, "needs an out"),
    ],
)
def test_errors_of_backward(backend, change, error, message):
    with pytest.raises(error, match=message):
        eaves.row_conv_backward(**on(backend, case((10, 3), 4, 1, dy=random((10, 3))) | change))


def test_lookback_has_no_default():
    with pytest.raises(TypeError, match="lookback"):
        eaves.row_conv(np.ones((2, 2)), np.ones((2, 2)))
