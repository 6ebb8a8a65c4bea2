"""Dilated filters, on each kernel that takes them."""

import numpy as np
import pytest
from backends import bfloat16, float32, random
from row_conv_checks import case, check, gradient_for, offsets, on, transposed
from selection import with_short

import eaves
from eaves.ops.row_conv import reference
from eaves.runtime.accuracy import assert_close

GPUS = pytest.mark.parametrize("backend", ["opencl", "cuda", "cupy"], indirect=True)
MIXED = offsets(3, 0, 1, 70, 0, 0, 2, 3, 333, 17, 16, 15, 600, 1, 1, 46, 0)
KERNELS = {"slide": (4, 2, None), "dilated": (4, 2, transposed), "long_filter": (100, 13, None)}


def test_the_worked_example(backend):
    def column(*values):
        return backend.put(np.array(values, float32)[:, None])

    x, weight, options = column(1, 2, 3, 4, 5), column(1, 10, 100), {"starts": [0, 5], "lookback": 2, "dilation": 2}
    dx, dweight, _, _ = eaves.row_conv_backward(column(1, 1, 1, 1, 1), x, weight, **options)
    results = [backend.get(each)[:, 0].tolist() for each in (eaves.row_conv(x, weight, **options), dx, dweight)]
    assert results == [[100, 200, 310, 420, 531], [111, 110, 110, 100, 100], [1, 6, 15]]
    y = backend.get(eaves.row_conv(column(1, np.nan, 3, 4, 5), weight, **options))
    assert np.isnan(y[:, 0]).tolist() == [False, True, False, True, False]


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("dilation", [4, 52])
def test_packed_and_padded(backend, kernel, dilation):
    context, lookback, layout = KERNELS[kernel]
    options = {"full": True, "layout": layout, "dilation": dilation}
    forward, _ = check(backend, case((1, 1108, 8), context, lookback, starts=MIXED, **options))
    on_cpu = "along_time" if kernel == "dilated" else "filter_rows"
    assert forward == [on_cpu if backend.kernels == "cpu" else kernel]

    arguments = case((4, 300, 8), context, lookback, lengths=np.array([0, 300, 1, 129]), **options)
    dy, padding = gradient_for(arguments["x"]), np.arange(300) >= arguments["lengths"][:, None]
    arguments["x"][padding] = dy[padding] = np.nan
    check(backend, arguments, dy)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("spoilt", ["x", "dy", "state"])
def test_a_nan_reaches_only_the_taps_that_read_it(backend, kernel, spoilt):
    context, lookback, layout = KERNELS[kernel]
    arguments = case((200, 8), context, lookback, full=True, layout=layout, starts=offsets(30, 141, 0, 29), dilation=4)
    dy = gradient_for(arguments["x"])
    if spoilt == "state":
        arguments["state"][1:3, 5] = np.nan
    else:
        (dy if spoilt == "dy" else arguments["x"])[[30, 170], [0, 1]] = np.nan
    check(backend, arguments, dy, is_finite=False)


@pytest.mark.parametrize("layout", [None, transposed])
@pytest.mark.parametrize("dilation", [3, 64, 2**62])
def test_without_a_state_the_taps_may_lie_any_distance_apart(backend, layout, dilation):
    arguments = case((2, 1001, 16), 3, 1, bfloat16, layout=layout)
    given, dy = on(backend, arguments), gradient_for(arguments["x"])
    arguments["dilation"] = min(dilation, 1001)
    assert_close(backend.get(eaves.row_conv(**given, dilation=dilation)), reference.row_conv(**arguments))
    dx, dweight, _, _ = eaves.row_conv_backward(backend.put(dy), **given, dilation=dilation)
    for gradient, wanted in zip((dx, dweight), reference.row_conv_backward(dy, **arguments), strict=False):
        assert_close(backend.get(gradient), wanted)


@pytest.mark.parametrize("backend", ["numpy"], indirect=True)
@pytest.mark.parametrize(
    ("layout", "context", "dilation", "full", "kernel"),
    [
        (None, 4, 131, True, "filter_rows"),
        (transposed, 14, 300, False, "filter_rows"),
        (transposed, 4, 1100, True, "along_time"),
    ],
)
def test_a_large_dilation_goes_stripe_by_stripe_on_the_cpu(backend, layout, context, dilation, kernel, full):
    """The long sequence lies in several tiles."""
    options = {"full": full, "layout": layout, "dilation": dilation}
    starts = offsets(3, 0, dilation, 2 * dilation + 1, 70, 30_000, 0)
    forward, _ = check(backend, case((1, starts[-1], 20), context, 2, starts=starts, **options))
    assert forward == [kernel]

    time = 5 * dilation + 9
    arguments = case((3, time, 20), context, 2, lengths=np.array([0, time, dilation + 70]), **options)
    dy, padding = gradient_for(arguments["x"]), np.arange(time) >= arguments["lengths"][:, None]
    arguments["x"][padding] = dy[padding] = np.nan
    check(backend, arguments, dy)


@pytest.mark.parametrize("layout", [np.asarray, transposed])
def test_the_cpus_buffers_do_not_grow_with_the_dilation(layout):
    def buffers(dilation):
        x, weight = layout(np.zeros((4 * dilation, 20), float32)), np.ones((4, 20), float32)
        with eaves.explain() as launches:
            eaves.row_conv_backward(x, x, weight, lookback=2, dilation=dilation)
        return launches[0].kernel, launches[0].arguments["sizes"], launches[0].arguments.get("workspace")

    assert buffers(2000) == buffers(20_000)


@GPUS
def test_many_taps_with_an_activation_are_turned_for_backward(backend):
    forward, backward = check(backend, case((2, 90, 8), 9, 4, full=True, layout=transposed, dilation=4))
    assert (forward, backward[2]) == (["dilated"], "slide_backward")


@GPUS
def test_long_silu_goes_slab_by_slab(backend):
    _, backward = check(backend, case((1900, 300), 33, 13, full=True, starts=offsets(873, 0, 1000, 27), dilation=3))
    assert backward.count("slide_backward") == 3


@pytest.mark.parametrize("kernel", KERNELS)
def test_accumulation(backend, kernel):
    context, lookback, layout = KERNELS[kernel]
    arguments = case((2, 60, 8), context, lookback, full=True, layout=layout, lengths=np.array([60, 45]), dilation=4)
    dy = gradient_for(arguments["x"])
    old = [dy, *(random(arguments[name].shape, seed=5) for name in ("weight", "bias", "state"))]
    outs = [backend.put(array) for array in old]
    eaves.row_conv_backward(backend.put(dy), **on(backend, arguments), out=outs, accumulate=2)
    for out, before, added in zip(outs, old, reference.row_conv_backward(dy, **arguments), strict=True):
        assert_close(backend.get(out), added.blended(before, accumulate=2))


@pytest.mark.parametrize("lookback", [0, 2, 3])
def test_a_stream_joins_to_the_whole(backend, lookback):
    options = case((1, 8), 4, lookback, bias=random(8), activation="silu", dilation=4)
    x, stream = random((70, 8)), eaves.RowConvStream(**on(backend, {k: v for k, v in options.items() if k != "x"}))
    pieces = [backend.get(stream.push(backend.put(chunk))) for chunk in np.split(x, [1, 3, 3, 20])]
    assert sum(map(len, pieces)) == 70 - 4 * (3 - lookback)
    assert_close(np.concatenate([*pieces, backend.get(stream.flush())]), reference.row_conv(**options | {"x": x}))


@GPUS
@pytest.mark.sanitize
@pytest.mark.parametrize("kernel", with_short(KERNELS, "dilated"))
def test_garbage_bounds_touch_nothing_else(backend, kernel):
    """The guard bands and the sanitizers see stray accesses."""
    context, lookback, layout = KERNELS[kernel]
    given = on(
        backend, case((72, 4), context, lookback, full=True, layout=layout, starts=offsets(72, 0, 0), dilation=4)
    )
    for values in ([0, 2**31 - 1, -5, 40], [7, 30, 10, 20], [0, 10, 10, 25]):
        given["starts"] = backend.put(np.array(values, np.int32))
        for result in (eaves.row_conv(**given), eaves.row_conv_backward(given["x"], **given).dx):
            assert np.isfinite(backend.get(result)).all()


@pytest.mark.parametrize(("dilation", "error"), [(0, ValueError), (2**63, ValueError), (2.0, TypeError)])
def test_errors(dilation, error):
    with pytest.raises(error, match="dilation must"):
        eaves.row_conv(**case((10, 3), 4, 1, dilation=dilation))
