"""Each of group norm's kernels against the definition, and the shapes that choose it."""

import numpy as np
import pytest
from backends import FLOATS, bfloat16, float16, float32, float64, like, placed, random
from batch_norm_cases import NATIVE, channels_last, on, steps_of
from group_norm_cases import Case
from selection import with_short

import eaves
from eaves.ops.group_norm import planner, reference
from eaves.runtime.accuracy import assert_close

ON_GPUS = on("opencl", "cuda", "cupy")
EACH_KERNEL_ONCE = on("numpy", "opencl", "cuda", "cupy")
"""For large cases, whose references are slow. CPU tensors run the kernels of NumPy arrays."""


def last(shape, dtype=float32):
    return channels_last(random(shape, dtype))


def passes_of(launches):
    return [step for step in steps_of(launches) if step not in ("copy", "spread", "parameter_gradients")]


SMALL = {
    "planes": lambda: Case(random((3, 6, 12, 12)), 2, "silu"),
    "odd planes": lambda: Case(random((3, 6, 13, 11), float16), 3, "leaky_relu", residual=True),
    "columns": lambda: Case(last((3, 40, 5, 7), bfloat16), 4, "silu"),
    "narrow columns": lambda: Case(last((3, 6, 8, 9)), 2, "relu", residual=True),
    "flat": lambda: Case(random((37, 48)), 4, "silu"),
    "flat groups of ten": lambda: Case(random((37, 40), float16), 4, "relu", residual=True),
    "short planes": lambda: Case(random((9, 12, 7), bfloat16), 2, "gelu", residual=True),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("name", with_short(SMALL, "flat"))
def test_a_small_sample_is_read_by_one_launch(backend, name):
    forward, backward = SMALL[name]().check(backend)
    is_rows = backend.kernels != "cpu" and name.startswith(("flat", "short"))
    assert passes_of(forward) + passes_of(backward) == (["rows", "rows_backward"] if is_rows else ["both"] * 2)


@pytest.mark.short
@on("numpy")
def test_the_cpu_merges_the_parts_of_one_long_group(backend):
    forward, _ = Case(random((1, 2, 70_000)), 1).check(backend)
    assert passes_of(forward) == ["reduce", "merge", "apply"]


@EACH_KERNEL_ONCE
@pytest.mark.parametrize("layout", [lambda x: x, channels_last], ids=["planes", "columns"])
def test_a_large_sample_is_split(backend, layout):
    for launches in Case(layout(random((1, 8, 384, 384))), 2, "silu").check(backend):
        # A GPU with few multiprocessors makes few parts, which the second launch merges for itself.
        assert passes_of(launches) in (["reduce", "merge", "apply"], ["reduce", "apply"])


@pytest.mark.sanitize
@on("opencl", "cupy")
@pytest.mark.parametrize("make", [lambda: random((3, 6, 7, 5)), lambda: last((1, 16, 128, 129), bfloat16)])
def test_backward_adds_the_gradient_of_a_second_consumer(backend, make):
    x = make()
    dy, addend, weight = like(x, x.dtype, seed=1), like(x, x.dtype, seed=2), random(x.shape[1:2])
    held = backend.put(x)
    y, saved = eaves.group_norm(held, 2, backend.put(weight), activation="silu", return_saved=True)
    call = saved._call()
    arrays = planner.BackwardArrays(held, backend.put(dy), call.statistics, None, call.eps, backend.put(addend))
    dx, dweight, *_ = planner.backward(*arrays, call.options, call.dtype, call.wanted)
    _, expected_saved = reference.group_norm(x, 2, weight, activation="silu", return_saved=True)
    expected = reference.group_norm_backward(dy, x, expected_saved, y=backend.get(y))
    assert_close(backend.get(dx), expected.dx.blended(addend, accumulate=1))
    assert_close(backend.get(dweight), expected.dweight)


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", [lambda x: x, channels_last], ids=["planes", "columns"])
def test_a_device_with_small_blocks(small_device, layout):
    for launches in Case(layout(random((1, 576, 12, 12))), 1, "relu", residual=True).check(small_device):
        assert passes_of(launches) == ["reduce", "merge", "apply"]


@pytest.mark.sanitize
@on("cuda")
@pytest.mark.parametrize("x", [last((4, 64, 48, 48), bfloat16), random((4, 8, 128, 128))], ids=["columns", "planes"])
def test_a_cluster_keeps_a_sample_on_the_chip(backend, x):
    if backend.torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("no clusters")
    for first, *_ in Case(x, 4, "silu").check(backend):
        assert first.geometry.cluster > 1


@NATIVE
@pytest.mark.parametrize("layout", [lambda x: x, channels_last], ids=["planes", "columns"])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("shape", "groups"),
    [((2, 320, 6, 6), 32), ((3, 96, 17, 17), 32), ((2, 1280, 4, 5), 32), ((2, 2100, 3), 1), ((5, 7, 300), 7)],
    ids=str,
)
def test_groups_of_any_width(backend, shape, groups, dtype, layout):
    Case(layout(random(shape, dtype)), groups, "silu").check(backend)


@on("numpy")
@pytest.mark.parametrize("positions", [3, 9, 17, 25, 33, 49])
@pytest.mark.parametrize("gap", [0, 5])
def test_ragged_planes_with_and_without_gaps(backend, positions, gap):
    x = np.full((3, 12, positions + gap), np.nan, float32)[..., :positions]
    x[...] = random(x.shape)
    Case(x, 3, "silu", residual=True).check(backend)


@on("numpy")
@pytest.mark.parametrize("target", ["x", "residual"])
def test_the_overlapping_end_of_a_plane_is_read_before_a_result_replaces_it(backend, target):
    arguments = {"x": backend.put(random((3, 12, 49))), "residual": backend.put(random((3, 12, 49), seed=1))}
    apart = eaves.group_norm(arguments["x"], 3, residual=arguments["residual"])
    with eaves.explain() as launches:
        y = eaves.group_norm(arguments["x"], 3, residual=arguments["residual"], out=arguments[target])
    assert launches[-1].constants["overlaps"]
    np.testing.assert_array_equal(y, apart)


@pytest.mark.parametrize("x", [random((2, 2056, 3), float16), last((2, 600, 9), float16)], ids=["planes", "columns"])
def test_a_group_wider_than_a_tile(backend, x):
    Case(x, 1).check(backend)


@pytest.mark.parametrize(("x_type", "y_type"), [(bfloat16, float32), (float32, float16), (float16, float64)])
@pytest.mark.parametrize("name", ["odd planes", "columns", "flat"])
@NATIVE
def test_a_result_of_another_type_costs_no_copy(backend, name, x_type, y_type):
    small = SMALL[name]()
    x = channels_last(small.x.astype(x_type)) if name == "columns" else placed(small.x.astype(x_type), 0)
    forward, backward = Case(x, small.groups, residual=True, dtype=y_type).check(backend)
    assert "copy" not in steps_of(forward) + steps_of(backward)


@pytest.mark.parametrize("wrt", [["x"], ["weight"], ["bias", "residual"]], ids=str)
@pytest.mark.parametrize("name", ["planes", "columns", "flat"])
@NATIVE
def test_only_some_gradients(backend, name, wrt):
    small = SMALL[name]()
    Case(small.x, small.groups, "relu", affine=False).check(backend, wrt)


@EACH_KERNEL_ONCE
@pytest.mark.parametrize("shape", [(2, 8, 2048), (2, 8, 199), (1, 8, 200_000), (50, 48)], ids=str)
@pytest.mark.parametrize("layout", [lambda x: x, channels_last], ids=["planes", "columns"])
@pytest.mark.parametrize("kind", ["far from zero", "an outlier first", "constant"])
def test_hard_values(backend, shape, layout, kind):
    x = random(shape)
    if kind == "an outlier first":
        x.reshape(*shape[:2], -1)[:, :, 0] += 1e4 * (np.arange(shape[1]) % 4 == 0)
    else:
        x[...] = 1e4 + x * (kind != "constant")
    Case(layout(x), 2, "silu").check(backend)


@pytest.mark.parametrize("name", SMALL)
def test_a_nan_spoils_only_its_own_group(backend, name):
    case = SMALL[name]()
    case.x[(1, 0, *[-1] * (case.x.ndim - 2))] = np.nan
    case.check(backend)
    spoiled = np.isnan(backend.get(eaves.group_norm(backend.put(case.x), case.groups)).astype(float32))
    assert spoiled.sum() == spoiled[1, : case.x.shape[1] // case.groups].size


@ON_GPUS
def test_the_same_bits_every_time(backend):
    x = backend.put(last((1, 8, 384, 384)))

    def step():
        y, saved = eaves.group_norm(
            x, 2, np.ones(8, float32), np.ones(8, float32), activation="silu", return_saved=True
        )
        return b"".join(backend.get(each).tobytes() for each in (y, *eaves.group_norm_backward(y, x, saved)[:3]))

    assert len({step() for _ in range(4)}) == 1


@pytest.mark.parametrize("positions", [1089, 2100])
def test_threads_of_one_block_with_more_batches_than_others(backend, positions):
    Case(random((1, 1, positions)), 1).check(backend)
