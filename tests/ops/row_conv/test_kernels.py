"""Each kernel against the definition, with `explain` to show that it ran.

Compiling takes most of the time, so the tests share a few filters.
"""

from dataclasses import replace

import numpy as np
import pytest
from backends import LAYOUTS, bfloat16, float16, float32, float64, random
from nvrtc import nvidia
from row_conv_checks import case, check, gradient_for, offsets, on, transposed
from vector_widths import shown_vector_bytes

import eaves
from eaves.ops.row_conv import planner, reference
from eaves.ops.row_conv.problem import Filter, Wanted
from eaves.runtime.accuracy import Expected, assert_close
from eaves.runtime.arrays.kind import Operand
from eaves.runtime.view import contiguous_strides

CPU = ["filter_rows"], ["filter_gradients", "sum_partials"]
SLIDE = ["slide"], ["slide_backward", "sum_partials"]
ALONG_TIME = ["along_time"], ["along_time_backward", "sum_partials"]
LONG = ["long_filter"], ["long_filter", "slide_backward", "sum_partials"]
LONG_SILU = ["long_filter"], ["long_filter", "long_filter", "slide_backward", "sum_partials"]
SPANS = ["spans"], ["spans", "spans_backward", "sum_partials"]
SPANS_SILU = ["spans"], ["spans", "spans", "spans_backward", "sum_partials"]

GPUS = pytest.mark.parametrize("backend", ["opencl", "cuda", "cupy"], indirect=True)

MIXED = (0, 1, 70, 0, 0, 2, 3, 333, 17, 16, 15, 600, 1, 1, 46, 0)
"""1,105 rows: more than a tile of any kernel."""

# Context, lookback, layout and GPU kernels, with a bias, SiLU and a state.
FULL = {
    "slide": (4, 2, None, SLIDE),
    "along_time": (4, 2, transposed, ALONG_TIME),
    "long_filter": (100, 13, None, LONG_SILU),
    "spans": (100, 13, transposed, SPANS_SILU),
}


def expected(backend, on_gpu):
    return CPU if backend.kernels == "cpu" and on_gpu is not ALONG_TIME else on_gpu


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("shape", "bounds"), [((3, 200, 1), {"lengths": [200, 0, 77]}), ((1105, 1), {"starts": offsets(*MIXED)})]
)
def test_a_single_channel_goes_along_time(backend, shape, bounds):
    assert check(backend, case(shape, 4, 2, full=True, **bounds)) == expected(backend, ALONG_TIME)


@pytest.mark.parametrize("backend", ["numpy"], indirect=True)
@pytest.mark.parametrize(
    ("shape", "bounds"), [((3, 200, 2), {"lengths": [200, 0, 77]}), ((1105, 2), {"starts": offsets(*MIXED)})]
)
def test_the_cpu_gathers_the_times_of_a_few_interleaved_channels(backend, shape, bounds):
    assert check(backend, case(shape, 4, 2, full=True, **bounds)) == ALONG_TIME


@pytest.mark.parametrize("kernel", FULL)
def test_packed(backend, kernel):
    context, lookback, layout, on_gpu = FULL[kernel]
    arguments = case((1108, 40), context, lookback, full=True, layout=layout, starts=offsets(3, *MIXED))
    assert check(backend, arguments) == expected(backend, on_gpu)


@pytest.mark.parametrize("kernel", FULL)
@pytest.mark.parametrize("lengths", [None, [0, 300, 1, 129, 299, 0]])
def test_padded(backend, kernel, lengths):
    context, lookback, layout, on_gpu = FULL[kernel]
    arguments = case((6, 300, 40), context, lookback, full=True, layout=layout)
    dy = gradient_for(arguments["x"])
    if lengths:
        arguments["lengths"] = np.array(lengths)
        padding = np.arange(300) >= arguments["lengths"][:, None]
        arguments["x"][padding] = dy[padding] = np.nan
    assert check(backend, arguments, dy) == expected(backend, on_gpu)


@pytest.mark.parametrize("kernel", FULL)
def test_sequences_that_end_on_every_row_of_a_tile(backend, kernel):
    context, lookback, layout, _ = FULL[kernel]
    starts = offsets(*[1, 0] * 520, 0)
    check(backend, case((520, 8), context, lookback, full=True, layout=layout, starts=starts))


@pytest.mark.parametrize(
    ("context", "lookback", "dtype", "layout", "on_gpu"),
    [
        (20, 0, float32, None, None),
        (20, 0, float16, None, None),
        (4, 3, bfloat16, None, SLIDE),
        (4, 3, bfloat16, transposed, ALONG_TIME),
        (11, 3, float64, transposed, ALONG_TIME),
        (100, 0, float32, None, LONG),
        (100, 99, bfloat16, None, LONG),
        (50, 7, float64, None, LONG),
    ],
)
def test_types_and_contexts(backend, context, lookback, dtype, layout, on_gpu):
    # On a CPU, a short filter takes `flat` unless a row is a whole number of vectors, as 80 channels are at any width.
    shape = (1112, 40 if layout else 80 if backend.kernels == "cpu" and on_gpu is SLIDE else 72)
    ran = check(backend, case(shape, context, lookback, dtype, layout=layout, starts=offsets(*MIXED, 7)))
    assert on_gpu is None or ran == expected(backend, on_gpu)


def constant_of(launches, name):
    return {launch.constants[name] for launch in launches if name in launch.constants}


@pytest.mark.sanitize
@GPUS
@pytest.mark.parametrize(
    ("shape", "bounds"),
    [((4, 75, 59), {"lengths": np.array([75, 0, 33, 1])}), ((410, 59), {"starts": offsets(*MIXED[:8])})],
)
def test_threads_take_the_channels_of_transposed_sequences(backend, shape, bounds):
    with eaves.explain() as launches:
        assert check(backend, case(shape, 13, 5, bfloat16, full=True, layout=transposed, **bounds)) == SLIDE
    assert constant_of(launches, "TRANSPOSED") == {True}


@GPUS
@pytest.mark.parametrize(("shape", "context", "lookback"), [((11, 181, 32), 32, 31), ((300, 50, 24), 1, 0)])
def test_transposed_squares_at_the_extremes(backend, shape, context, lookback):
    arguments = case(shape, context, lookback, layout=transposed)
    # With a gap after each row, the samples are not gapless.
    arguments["x"] = arguments["x"][:, :-1]
    assert check(backend, arguments) == SLIDE


@pytest.mark.sanitize
@GPUS
@pytest.mark.parametrize(
    ("shape", "context", "bounds"),
    [((2, 700, 3), 7, {"lengths": np.array([700, 45])}), ((1105, 4), 31, {"starts": offsets(1, 0, 600, 504)})],
)
def test_a_block_takes_a_few_interleaved_channels_together(backend, shape, context, bounds):
    with eaves.explain() as launches:
        assert check(backend, case(shape, context, 2, bfloat16, full=True, **bounds) | {"activation": None}) == SPANS
    assert constant_of(launches, "CHANNELS") == {shape[-1]}


@GPUS
@pytest.mark.parametrize(
    ("layout", "lookback", "more"),
    [
        pytest.param(None, 350, {"bias": random(3)}, marks=pytest.mark.sanitize),
        pytest.param(transposed, 350, {"bias": random(3)}, marks=pytest.mark.sanitize),
        (None, 130, {"full": True}),
        (transposed, 130, {"full": True}),
        (None, 699, {"dilation": 2}),
    ],
)
def test_levels_whose_taps_reach_no_row_share_out_the_rows(backend, layout, lookback, more):
    lengths = [90, 7, 0, 64, 33, 65] * 4
    arguments = case((sum(lengths) + 9, 3), 700, lookback, layout=layout, starts=offsets(*lengths), **more)
    _, backward = check(backend, arguments)
    assert backward[-2:] == ["spans_backward" if layout else "slide_backward", "sum_partials"]
    assert "live_levels" in backward


@pytest.mark.parametrize("backend", ["numpy"], indirect=True)
@pytest.mark.parametrize("context", [24, 25, 29, 33, 35, 300])
@pytest.mark.parametrize("layout", [None, transposed])
def test_the_cpu_holds_more_sums_for_long_filters_over_long_sequences(backend, context, layout):
    arguments = case((1105, 40), context, 9, full=True, layout=layout, starts=offsets(601, 0, 5, 13, 486))
    with eaves.explain() as launches:
        assert check(backend, arguments) == CPU
    assert constant_of(launches, "block") == {12}


def test_more_channels_than_a_job_or_a_group(backend):
    check(backend, case((2, 70, 1100), 20, 0))


@pytest.mark.parametrize("backend", ["numpy"], indirect=True)
@pytest.mark.parametrize(
    ("width", "context", "dilation", "kernels"),
    [(2, 200, 1, ALONG_TIME), (70, 3, 900, ALONG_TIME), (1, 9, 10**4, ALONG_TIME), (70, 13, 1, CPU), (70, 13, 5, CPU)],
)
def test_cpu_lanes_take_times_for_few_channels_or_taps(backend, width, context, dilation, kernels):
    arguments = case((2, 5000, width), context, context - 1, full=True, layout=transposed, dilation=dilation)
    assert check(backend, arguments | {"lengths": np.array([5000, 1234])}) == kernels


def test_only_columns_need_a_long_filter_turned(backend):
    rows = case((2, 50, 9), 100, 0)
    rows["weight"] = np.ascontiguousarray(rows["weight"].T)[:, None]
    assert check(backend, rows)[0] == expected(backend, (["copy_tiles", "long_filter"], None))[0]
    assert check(backend, rows | {"x": transposed(rows["x"])}) == expected(backend, SPANS)


def test_a_long_filter_takes_short_transposed_sequences_as_they_lie(backend):
    assert check(backend, case((5, 20, 9), 100, 0, layout=transposed)) == expected(backend, LONG)


@pytest.mark.sanitize
@GPUS
@pytest.mark.parametrize(("time", "context", "step"), [(1001, 31, 17), (250, 150, 9)])
def test_spans_in_several_rounds_and_passes(backend, time, context, step):
    arguments = case((2, time, 2), context, 20, bfloat16, full=True, layout=transposed, lengths=np.array([time, 97]))
    with eaves.explain() as launches:
        assert check(backend, arguments | {"activation": None}) == SPANS
    assert launches[0].constants["STEP"] == step


@GPUS
def test_spans_keep_an_infinity_to_its_windows_when_times_lie_apart(backend):
    arguments = case((2, 160, 3), 35, 7, layout=transposed)
    arguments["x"][0, 100, 1] = np.inf
    given = on(backend, arguments)
    with eaves.explain() as launches:
        y = backend.get(eaves.row_conv(**given | {"x": given["x"][:, ::2]}))
    assert [(launch.kernel, launch.constants["DENSE"]) for launch in launches] == [("spans", False)]
    assert_close(y, reference.row_conv(**arguments | {"x": arguments["x"][:, ::2]}))


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.parametrize(("context", "lookback", "dtype"), [(27, 9, float16), (33, 32, bfloat16), (80, 0, float32)])
def test_wide_threads_slide_long_filters(backend, context, lookback, dtype):
    arguments = case((1105, 72), context, lookback, dtype, full=True, starts=offsets(*MIXED)) | {"activation": None}
    assert check(backend, arguments) == (["slide"], ["slide_backward", "slide_backward", "sum_partials"])


@pytest.mark.parametrize("backend", ["numpy", "opencl", "cuda"], indirect=True)
def test_a_filter_too_long_for_the_stack_or_one_run(backend):
    context, lookback, rows = (2000, 1000, 1020) if backend.kernels == "cpu" else (600, 200, 420)
    check(backend, case((rows, 1), context, lookback, full=True, starts=offsets(rows - 20, 20)))


@GPUS
@pytest.mark.parametrize(
    ("shape", "bounds"), [((1900, 300), {"starts": offsets(873, 0, 1000, 27)}), ((4, 475, 300), {})]
)
@pytest.mark.parametrize(("layout", "sums"), [(None, "slide_backward"), (transposed, "spans_backward")])
def test_long_silu_goes_slab_by_slab(backend, shape, bounds, layout, sums):
    _, backward = check(backend, case(shape, 33, 13, full=True, layout=layout, **bounds))
    assert backward.count(sums) == 3


@pytest.mark.parametrize(
    ("layout", "rows", "context"), [(None, 1_500_000, 3), (transposed, 1_500_000, 3), (transposed, 1_500_001, 9)]
)
def test_long_sums_of_like_terms_stay_accurate(backend, layout, rows, context):
    x = np.full((rows, 3), 0.1, float32)
    x, dy = (backend.put(layout(array) if layout else array) for array in (x, np.ones_like(x)))
    dweight = eaves.row_conv_backward(dy, x, np.ones((context, 3), float32), lookback=1).dweight
    total = (rows - abs(np.arange(context)[:, None] - 1)) * np.full(3, float(float32.type(0.1)))
    assert_close(backend.get(dweight), Expected(total, total))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, layout):
    arguments = case((3, 21, 19), 3, 1, full=True, lengths=np.array([21, -1, 0, -1, 9])[::2])
    moved = {name: LAYOUTS[layout](arguments[name]) for name in ("x", "weight", "state")}
    if layout != "channels_last":
        moved["bias"] = LAYOUTS[layout](arguments["bias"])
    check(backend, arguments | moved)


def test_gradient_in_another_layout_or_broadcast(backend):
    rows = case((3, 21, 19), 3, 1, full=True)
    columns = rows | {"x": transposed(rows["x"])}
    check(backend, rows, gradient_for(columns["x"]))
    check(backend, columns, gradient_for(rows["x"]))
    check(backend, rows, np.broadcast_to(np.float32(0.5), rows["x"].shape))


def test_results_keep_the_memory_order_of_x(backend):
    arguments = case((3, 21, 19), 3, 1, full=True, layout=transposed)
    given = on(backend, arguments)
    for result in (eaves.row_conv(**given), eaves.row_conv_backward(given["x"], **given).dx):
        assert backend.get(result).strides == arguments["x"].strides


@pytest.mark.parametrize("kernel", FULL)
@pytest.mark.parametrize("wrt", [("x",), ("weight",), ("bias",), ("state",), ()])
def test_each_gradient_alone(backend, kernel, wrt):
    context, lookback, layout, _ = FULL[kernel]
    arguments = case((140, 40), context, lookback, full=True, layout=layout, starts=offsets(50, 0, 90))
    _, backward = check(backend, arguments, wrt=wrt)
    assert ("sum_partials" in backward) == (wrt in [("weight",), ("bias",)])


@pytest.mark.parametrize("kernel", FULL)
def test_accumulation(backend, kernel):
    context, lookback, layout, _ = FULL[kernel]
    arguments = case((3, 60, 48), context, lookback, full=True, layout=layout, lengths=np.array([60, 0, 45]))
    given, dy = on(backend, arguments), gradient_for(arguments["x"])
    out = backend.put(dy)
    assert eaves.row_conv(**given, out=out, accumulate=-0.5) is out
    assert_close(backend.get(out), reference.row_conv(**arguments).blended(dy, accumulate=-0.5))

    old = [dy, *(random(arguments[name].shape, seed=5) for name in ("weight", "bias", "state"))]
    outs = [backend.put(array) for array in old]
    gradients = eaves.row_conv_backward(backend.put(dy), **given, out=outs, accumulate=2)
    wanted = reference.row_conv_backward(dy, **arguments)
    for gradient, out, before, added in zip(gradients, outs, old, wanted, strict=True):
        assert gradient is out
        assert_close(backend.get(out), added.blended(before, accumulate=2))


@pytest.mark.parametrize("backend", ["numpy"], indirect=True)
@pytest.mark.parametrize("layout", [None, transposed])
def test_outputs_that_go_round_the_cache(backend, layout):
    arguments = case((2112, 1024), 3, 1, layout=layout, starts=offsets(1001, 1111))
    with eaves.explain() as launches:
        check(backend, arguments)
    assert [launch.constants.get("nontemporal") for launch in launches] == [True, True, None]
    # Only vectors that fill a cache line may be stored to one row after another.
    assert not launches[0].constants.get("is_direct") or shown_vector_bytes() == 64


def test_small_device(small_device):
    assert check(small_device, case((2, 600, 40), 4, 2, full=True, layout=transposed)) == ALONG_TIME
    assert check(small_device, case((1000, 3), 31, 2, layout=transposed, starts=offsets(500, 500))) == SPANS


@pytest.mark.parametrize("backend", ["cpu", "cuda", "opencl"])
@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize(
    ("shape", "context", "order"),
    [
        *(((64, 900, 512), context, None) for context in (4, 20, 32, 80, 128, 800)),
        ((4000, 16, 512), 32, (0, 2, 1)),
        ((16, 2048, 1024), 4, (0, 2, 1)),
        *(((64, 900, 512), context, (0, 2, 1)) for context in (31, 87, 800)),
    ],
)
def test_plans_need_little_scratch_and_respect_the_device(backend, activation, shape, context, order):
    def operand(slot, shape, order=None):
        return Operand(None, slot << 40, bfloat16, shape, tuple(2 * step for step in contiguous_strides(shape, order)))

    limits = {"cpu": {"vector_bytes": 64}, "opencl": {"arch": 0, "max_threads": 64}}.get(backend, {})
    operands = {0: operand(0, shape, order), 1: operand(1, (context, shape[2])), 7: operand(7, shape, order)}
    target, wanted = replace(nvidia(90), backend=backend, **limits), Wanted(True, True, False, False)
    plan, results = planner.backward.plan(target, operands, (Filter(1, activation), wanted, 0.0))
    assert sum(buffer.nbytes for buffer in plan.buffers if buffer not in results) <= results[0].nbytes / 10
    assert backend == "cpu" or max(launch.geometry.threads for launch in plan.launches) <= target.max_threads


GARBAGE = [[0, 2**31 - 1, -5, 40], [7, 30, 10, 20], [-(2**31)] * 4, [50, 40, 30, 2**31 - 1], [0, 10, 10, 25]]


@GPUS
@pytest.mark.sanitize
@pytest.mark.parametrize("kernel", FULL)
def test_garbage_bounds_touch_nothing_else(backend, kernel):
    """The guard bands and the sanitizers see stray accesses."""
    context, lookback, layout, _ = FULL[kernel]
    packed = on(backend, case((132, 4), context, lookback, full=True, layout=layout, starts=offsets(132, 0, 0)))
    padded = on(backend, case((4, 44, 4), context, lookback, full=True, layout=layout))
    for number, values in enumerate(GARBAGE):
        bounds = np.array(values, np.int32) if number % 2 else np.array(values) << (32 if number == 0 else 0)
        for given in (packed | {"starts": backend.put(bounds)}, padded | {"lengths": backend.put(bounds)}):
            y, dx = (backend.put(np.nan * backend.get(given["x"])) for _ in range(2))
            with eaves.explain() as launches:
                eaves.row_conv(**given, out=y)
            assert launches[-1].kernel == kernel
            eaves.row_conv_backward(given["x"], **given, out=(dx, None, None, None))
            for result in map(backend.get, (y, dx)):
                assert np.isfinite(result).all()
                assert result.ndim == 3 or not result[max(bounds[-1], 0) :].any()


@GPUS
@pytest.mark.sanitize
def test_garbage_bounds_when_returning_the_state(backend):
    packed = on(backend, case((44, 4), 4, 3, full=True, starts=offsets(44, 0, 0)))
    padded = on(backend, case((4, 12, 4), 4, 3, full=True))
    for values in GARBAGE:
        bounds = backend.put(np.array(values, np.int32))
        for given in (packed | {"starts": bounds}, padded | {"lengths": bounds}):
            _, state = eaves.row_conv(**given, return_state=True)
            assert np.isfinite(backend.get(state)).all()


@GPUS
@pytest.mark.parametrize("kernel", FULL)
def test_rows_past_the_last_offset_give_zeros(backend, kernel):
    context, lookback, layout, _ = FULL[kernel]
    check(backend, case((700, 40), context, lookback, full=True, layout=layout, starts=offsets(30, 41)))


@GPUS
def test_no_sequences_at_all_give_zeros(backend):
    check(backend, case((700, 3), 3, 1, starts=offsets()))
