"""What batch norm promises, on inputs that other libraries have got wrong."""

import numpy as np
import pytest
from backends import bfloat16, float16, float32, float64, random
from batch_norm_cases import NATIVE, Case, channels_last, counted_step, on, steps_of

import eaves
from eaves.ops.batch_norm import reference
from eaves.runtime.accuracy import assert_close
from eaves.runtime.program import Planned

# These reach each tiling, whole and in parts.
SHAPES = [(7, 3, 24, 56), (3, 1, 200, 200), (99, 12), (30_000, 12)]


def floats(values):
    return np.array(values, float32)


def test_a_mean_that_dwarfs_the_spread(backend):
    x = np.tile(floats([[9999], [10001]]), (32768, 2))
    y = backend.get(eaves.batch_norm(backend.put(x)))
    np.testing.assert_allclose(y, (x - 10000) * 0.999995, rtol=1e-6)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("centre", "first"), [(1e4, 1e4), (0, 1e6), (1e6, 0)])
def test_statistics_survive_a_large_mean_and_outliers(backend, shape, centre, first):
    x = random(shape)
    x += centre
    x[(0, slice(None), *[0] * (x.ndim - 2))] = first
    Case(x).check(backend)
    Case(x[::-1, :, ...].copy()).check(backend)
    Case(np.flip(x).copy()).check(backend)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("value", [1000.1, -3e37])
def test_a_constant_channel_gives_exactly_the_bias(backend, shape, value):
    bias = random(shape[1])
    y = backend.get(eaves.batch_norm(backend.put(np.full(shape, value, float32)), bias=backend.put(bias)))
    assert (np.moveaxis(y, 1, -1) == bias).all()


@pytest.mark.parametrize("channels", [1, 3, 65])
def test_any_number_of_channels_last(backend, channels):
    Case(channels_last(random((4, channels, 6, 6)))).check(backend)


def test_dy_in_another_layout_or_broadcast(backend):
    x = channels_last(random((3, 12, 3, 11)))
    Case(x, dy=random(x.shape, seed=1)).check(backend)
    Case(x, dy=np.broadcast_to(np.float32(0.1), x.shape)).check(backend)


@NATIVE
def test_x_may_reach_backward_in_another_layout(backend):
    case = Case(channels_last(random((3, 8, 5, 6))), activation="relu", residual=True)
    y, saved = eaves.batch_norm(
        *map(backend.put, (case.x, *case.parameters)),
        residual=backend.put(case.residual),
        return_saved=True,
        **case.options,
    )
    gradients = eaves.batch_norm_backward(backend.put(case.dy), backend.put(np.ascontiguousarray(case.x)), saved)
    case.compare({name: backend.get(array) for name, array in {"y": y, **gradients._asdict()}.items()})
    assert backend.get(gradients.dx).flags.c_contiguous


def test_more_float16_values_than_float16_can_count(backend):
    x = random((70_000, 8), float16, scale=300)
    y, saved = eaves.batch_norm(backend.put(x), return_saved=True)
    expected, statistics = reference.batch_norm(x, return_saved=True)
    assert_close(backend.get(y), expected)
    assert_close(backend.get(saved.var), statistics.var)


def test_padding_is_left_out(backend):
    mean, var = backend.put(floats([0])), backend.put(floats([1]))
    x = backend.put(floats([[[1, 3, np.nan]], [[5, np.nan, np.nan]]]))
    y = eaves.batch_norm(x, mean, var, training=True, lengths=[2, 1])
    np.testing.assert_allclose(backend.get(y), [[[-1.2247426, 0, 0]], [[1.2247426, 0, 0]]], atol=1e-6)
    np.testing.assert_allclose([backend.get(mean)[0], backend.get(var)[0]], [0.3, 1.3], rtol=1e-6)

    for lengths, new_mean in (([0, 0], 0.3), ([0, 1], 0.77)):
        y = eaves.batch_norm(x, mean, var, training=True, lengths=lengths)
        assert not backend.get(y).any()
        np.testing.assert_allclose([backend.get(mean)[0], backend.get(var)[0]], [new_mean, 1.3], rtol=1e-6)


@NATIVE
def test_nothing_but_padding_gives_zero_gradients(backend):
    Case(np.full((2, 3, 5), np.nan, float32), lengths=[0, 0], activation="relu", residual=True).check(backend)


def test_frozen_statistics_with_residual_and_relu(backend):
    x, ones = backend.put(floats([[0], [2], [6]])), backend.put(floats([[1], [1], [1]]))
    mean, var, weight, bias = (backend.put(floats([value])) for value in (2, 4, 3, 1))
    residual = backend.put(floats([[1], [-1], [1]]))
    y, saved = eaves.batch_norm(
        x, mean, var, weight, bias, eps=0, residual=residual, activation="relu", return_saved=True
    )
    found = [backend.get(array).ravel().tolist() for array in (y, *eaves.batch_norm_backward(ones, x, saved))]
    assert found == [[0, 0, 8], [0, 0, 1.5], [2], [1], [0, 0, 1]]


@NATIVE
@pytest.mark.parametrize("residual", [False, True])
def test_relu_lets_nan_through_and_is_flat_at_zero(backend, residual):
    x, zeros = backend.put(floats([[np.nan], [0], [-np.inf], [np.inf]] * 8)), backend.put(np.zeros((32, 1), float32))
    y, saved = eaves.batch_norm(x, [0], [1], residual=zeros if residual else None, activation="relu", return_saved=True)
    np.testing.assert_array_equal(backend.get(y).ravel(), [np.nan, 0, 0, np.inf] * 8)
    dx = eaves.batch_norm_backward(backend.put(np.ones((32, 1), float32)), x, saved).dx
    np.testing.assert_array_equal(backend.get(dx).ravel() != 0, [True, False, False, True] * 8)


@pytest.mark.parametrize("shape", SHAPES[::2])
def test_nan_and_infinity_spoil_their_own_channel_only(backend, shape):
    x = random(shape)
    x[3, 0], x[4, 2] = np.nan, np.inf
    Case(x).check(backend)


def test_weight_and_bias_are_optional(backend):
    Case(random((99, 12)), affine=False).check(backend)
    Case(random((99, 12)), affine=False).check(backend, wrt=("x", "weight", "bias", "residual"))


@NATIVE
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", SHAPES[::2])
@pytest.mark.parametrize("wrt", [(), ("x",), ("weight",), ("residual",), ("bias", "residual")], ids=str)
def test_only_wanted_gradients_are_made(backend, shape, wrt, training):
    _, launches = Case(random(shape), activation="relu", residual=True, training=training).check(backend, wrt)
    passes = [step for step in steps_of(launches) if step in ("reduce", "apply", "both")]
    assert len(passes) == bool(wrt) or (training and "x" in wrt)


@NATIVE
def test_parameters_of_any_type_shape_and_strides(backend):
    x, weight, bias = random((9, 3, 4)), random((3, 4), float64), random(24, bfloat16)[::2]
    mean, var = random((4, 3), float16).T, np.full(24, 2, float32)[::2]
    y, statistics = reference.batch_norm(x, mean, var, weight, bias, True, channel_axis=(1, 2), return_saved=True)
    on_device = [backend.put(array) for array in (x, mean, var)]
    found, saved = eaves.batch_norm(
        *on_device, weight.tolist(), backend.put(bias), True, channel_axis=(1, 2), return_saved=True
    )
    assert_close(backend.get(found), y)
    assert_close(backend.get(on_device[1]).ravel(), statistics.running_mean)
    assert_close(backend.get(on_device[2]), statistics.running_var)
    _, dweight, dbias, _ = eaves.batch_norm_backward(on_device[0], on_device[0], saved)
    expected = reference.batch_norm_backward(x, x, statistics)
    assert (backend.get(dweight).shape, backend.get(dweight).dtype, backend.get(dbias).dtype) == (
        (3, 4),
        float64,
        bfloat16,
    )
    assert_close(backend.get(dweight).ravel(), expected.dweight, float32)
    assert_close(backend.get(dbias), expected.dbias)


@NATIVE
def test_half_inputs_do_not_narrow_dy(backend):
    Case(random((40, 16), float16), dy=random((40, 16), float32, scale=1e5) * 1e-3).check(backend)


def test_lists_and_integers_become_float64():
    for x in ([[1, 2], [3, 6]], np.array([[1, 2], [3, 6]], np.int8)):
        y, saved = eaves.batch_norm(x, eps=0, return_saved=True)
        assert (y.dtype, y.tolist(), saved.mean.tolist()) == (float64, [[-1, -1], [1, 1]], [2, 4])
        assert eaves.batch_norm_backward([[1, 0], [1, 0]], x, saved, wrt="bias").dbias.tolist() == [2, 0]


def test_saved_is_a_snapshot(backend):
    case = Case(random((99, 12)), training=False)
    x, *parameters = map(backend.put, (case.x, *case.parameters))
    y, saved = eaves.batch_norm(x, *parameters, return_saved=True)
    eaves.batch_norm(x, *parameters[:2], training=True)
    eaves.batch_norm(x, *parameters[2:], training=True)
    dx = eaves.batch_norm_backward(backend.put(case.dy), x, saved).dx
    case.compare({"y": backend.get(y), "dx": backend.get(dx), "mean": backend.get(saved.mean)})


@pytest.mark.parametrize("shape", SHAPES[::2])
@pytest.mark.parametrize("momentum", [pytest.param(None, marks=pytest.mark.short), 0.25])
def test_batches_are_counted_on_the_device(backend, shape, momentum):
    case, batches = Case(random(shape)), backend.put(np.array(3))
    arrays = [backend.put(array) for array in (case.x, *case.parameters)]
    counted_step(*arrays, momentum, batches)
    assert backend.get(batches) == 4
    _, expected = reference.batch_norm(case.x, *case.parameters, True, 0.25, return_saved=True)
    assert_close(backend.get(arrays[1]), expected.running_mean)
    assert_close(backend.get(arrays[2]), expected.running_var)


@pytest.mark.parametrize("shape", SHAPES[::2])
def test_out_in_place_shifted_and_stepped(backend, shape):
    x = random(shape)
    expected, wide = reference.batch_norm(x), random((*shape[:-1], 2 * shape[-1]))
    in_place, stepped = backend.put(x), backend.put(wide[..., ::2])
    for source, out in ((in_place, in_place), (backend.put(x), stepped)):
        assert eaves.batch_norm(source, out=out) is out
        assert_close(backend.get(out), expected)
    block = backend.put(np.concatenate([x, x[:1]]))
    assert_close(backend.get(eaves.batch_norm(block[:-1], out=block[1:])), expected)


@NATIVE
@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize("shape", [(4, 3, 35), (63, 7)])
def test_out_may_be_the_residual_or_have_gaps(backend, shape, activation):
    case = Case(random(shape), activation=activation, residual=True)
    residual = backend.put(case.residual)
    for out in (backend.put(random((*shape[:-1], shape[-1] + 8))[..., :-8]), residual):
        arrays = [backend.put(array) for array in (case.x, *case.parameters)]
        _, saved = eaves.batch_norm(*arrays, residual=residual, out=out, return_saved=True, **case.options)
        dx = eaves.batch_norm_backward(backend.put(case.dy), arrays[0], saved).dx
        case.compare({"y": backend.get(out), "dx": backend.get(dx)})


@pytest.mark.sanitize
def test_quantized_inference_rounds_half_to_even_and_saturates(backend):
    x = np.tile(np.arange(-128, 128, dtype=np.int8)[:, None], (1, 8))
    weight, zeros = floats([0.5, -0.5, 1, 2, -3, 0.25, 100, 0]), np.zeros(8, float32)
    out = backend.put(x)
    assert eaves.batch_norm(backend.put(x), zeros, zeros + 1, weight, eps=0, out=out) is out
    np.testing.assert_array_equal(backend.get(out), np.clip(np.rint(x * weight), -128, 127))


@NATIVE
def test_quantized_residual_and_relu(backend):
    x, residual = (random((4, 3, 35), scale=40, seed=seed).clip(-128, 127).astype(np.int8) for seed in range(2))
    arguments, out = ([1, 2, 3], [4, 1, 0.25], [1, 2, 3], [0, 10, -10]), backend.put(x)
    eaves.batch_norm(out, *arguments, residual=backend.put(residual), activation="relu", out=out)
    assert_close(backend.get(out), reference.batch_norm(x, *arguments, residual=residual, activation="relu"))


@pytest.mark.parametrize("shape", [(0, 3), (0, 1), (2, 3, 0), (2, 0, 4)])
@on("numpy", "torch", "cuda", "cupy")
def test_empty_inputs(backend, shape):
    Case(random(shape), activation="relu", residual=True).check(backend)


@on("opencl")
def test_empty_inputs_on_opencl(backend):
    Case(random((0, 12))).check(backend)


@pytest.mark.parametrize("shape", SHAPES[1::2])
def test_the_same_bits_each_time_and_on_any_number_of_threads(backend, shape):
    x, threads, results = backend.put(random(shape)), eaves.get_num_threads(), []
    try:
        for count in (1, 3):
            eaves.set_num_threads(count)
            y, saved = eaves.batch_norm(x, weight=np.ones(shape[1], float32), return_saved=True)
            dx, dweight, _, _ = eaves.batch_norm_backward(y, x, saved, wrt=("x", "weight", "bias"))
            results.append([backend.get(array).tobytes() for array in (y, dx, dweight)])
    finally:
        eaves.set_num_threads(threads)
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("activation", "residual", "kept_bytes"),
    [(None, True, 0), ("relu", False, 0), ("relu", True, 14), ("silu", False, 0)],
)
def test_training_keeps_at_most_a_bit_per_element(activation, residual, kept_bytes):
    x = random((3, 5, 7))
    _, saved = eaves.batch_norm(x, residual=x if residual else None, activation=activation, return_saved=True)
    arrays = [value for value in saved._operands.values() if isinstance(value, np.ndarray)]
    assert sum(array.nbytes for array in arrays) == 6 * saved.mean.nbytes + kept_bytes


X, ONES = random((2, 3, 4)), np.ones(3, float32)
READ_ONLY = np.broadcast_to(ONES, 3)


@pytest.mark.parametrize(
    ("error", "message", "arguments"),
    [
        (ValueError, "at least 2 dimensions, not 1", {"x": ONES}),
        (TypeError, "x must be an array of", {"x": X.astype(complex)}),
        (ValueError, "more than 1 value per channel", {"x": X[:1, :, :1], "training": True}),
        (ValueError, "come as a pair, but only running_mean", {"running_var": None}),
        (TypeError, "running_mean is written to", {"running_mean": [0, 0, 0], "training": True}),
        (ValueError, "running_var must be writable", {"running_var": READ_ONLY, "training": True}),
        (ValueError, r"weight must have shape \(3,\)", {"weight": np.ones(4), "training": True}),
        (ValueError, r"running_mean must have shape \(12,\) or \(3, 4\)", {"channel_axis": (1, 2)}),
        (ValueError, "channel_axis must lie in", {"channel_axis": 3}),
        (ValueError, "channel_axis must name at least one", {"channel_axis": ()}),
        (ValueError, "activation must be one of", {"activation": "tanh"}),
        (ValueError, "eps must be 0 or more", {"eps": -1}),
        (TypeError, "momentum must be a real number", {"momentum": None}),
        (ValueError, "residual must have shape", {"residual": X[:1]}),
        (TypeError, "residual must have dtype float32", {"residual": X.astype(float16)}),
        (ValueError, "out must have shape", {"out": X[:1].copy(), "training": True}),
        (TypeError, "out must have dtype float32", {"out": X.astype(float64)}),
        (ValueError, "lengths must lie between 0 and the 4", {"lengths": [1, 5], "training": True}),
        (ValueError, r"lengths must have shape \(2,\)", {"lengths": [1]}),
        (TypeError, "lengths must hold integers", {"lengths": [1.0, 2.0]}),
        (ValueError, r"lengths needs x as \(N, C, T\)", {"x": X[0].T, "lengths": [1] * 4}),
        (ValueError, "an int8 out needs an int8 x", {"out": X.astype(np.int8)}),
        (ValueError, "training=False", {"x": X.astype(np.int8), "out": X.astype(np.int8), "training": True}),
    ],
)
def test_errors_come_before_anything_is_written(error, message, arguments):
    running = {"running_mean": np.zeros(3), "running_var": np.ones(3)}
    with pytest.raises(error, match=message):
        eaves.batch_norm(**{"x": X, **running, **arguments})
    assert [each.tolist() for each in running.values()] == [[0] * 3, [1] * 3]


def test_errors_of_backward():
    _, saved = eaves.batch_norm(X, return_saved=True)
    for error, message, arguments, wrt in [
        (ValueError, "dy must have shape", (X[:1], X, saved), None),
        (ValueError, "x must have shape", (X[:1], X[:1], saved), None),
        (TypeError, "dtype that it had in forward", (X, X.astype(float64), saved), None),
        (TypeError, "dy must be an array", (None, X, saved), None),
        (TypeError, "saved must come from", (X, X, (saved.mean, saved.var)), None),
        (ValueError, "wrt must be a subset", (X, X, saved), ["mean"]),
    ]:
        with pytest.raises(error, match=message):
            eaves.batch_norm_backward(*arguments, wrt=wrt)


@pytest.mark.parametrize("dtype", [float32, float64])
def test_a_new_momentum_or_eps_is_not_planned_again(backend, dtype, monkeypatch):
    host = random((7, 3, 24), dtype)
    x, mean, var = (backend.put(each) for each in (host, np.zeros(3, dtype), np.ones(3, dtype)))
    for momentum, eps in [(0.1, 1e-5), (0.37, 0.5), (1, 0)]:
        before = [backend.get(each).copy() for each in (mean, var)]
        y = eaves.batch_norm(x, mean, var, training=True, momentum=momentum, eps=eps)
        assert_close(backend.get(y), reference.batch_norm(host, training=True, eps=eps))
        for found, old, new in zip((mean, var), before, (host.mean((0, 2)), host.var((0, 2), ddof=1)), strict=True):
            np.testing.assert_allclose(backend.get(found), old + momentum * (new - old), rtol=1e-5, atol=1e-6)
        monkeypatch.setattr(Planned, "plan", None)
