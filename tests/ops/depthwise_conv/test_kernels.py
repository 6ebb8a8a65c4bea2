"""Each kernel and each of its geometries against the definition, with `explain` to show that it ran."""

import numpy as np
import pytest
from backends import float32, kernels_of, random
from depthwise_cases import CASES, LAST, check

from eaves.ops.depthwise_conv import reference

SANITIZED = ["3-last", "3-first", "3-stride-odd-planes", "any-window", "volume"]


def cases(sanitized, short=None):
    marks = {
        name: [pytest.mark.sanitize] * (name in sanitized) + [pytest.mark.short] * (name == short) for name in CASES
    }
    return [pytest.param(name, marks=marks[name]) for name in CASES]


@pytest.mark.parametrize("name", cases(SANITIZED, short="any-window"))
def test_kernels(backend, name):
    case = CASES[name]
    launches = check(backend, *case.arrays(), **case.options)
    if backend.kernels == "cpu":
        assert [kernel for kernel in kernels_of(launches) if kernel != "copy"] == CPU_KERNELS
        assert {launch.constants["form"].is_channels_last for launch in launches if "form" in launch.constants} == {
            case.layout == LAST
        }
    else:
        assert kernels_of(launches) == GPU_KERNELS[case.gpu_kernel]
        assert case.vec in (None, launches[1].constants.get("VEC"))


CPU_KERNELS = ["convolve", "convolve", "gather_partials", "sum_partials"]
GPU_KERNELS = {
    "slide": ["make_table", "slide", "make_table", "slide_backward", "sum_partials"],
    "direct": ["make_table", "direct", "make_table", "direct_backward", "direct_partials", "sum_partials"],
}


@pytest.mark.parametrize("spoiled", ["x", "dy", "weight"])
@pytest.mark.parametrize("name", cases(["3-first"]))
def test_what_is_not_finite_meets_no_padding(backend, name, spoiled):
    case = CASES[name]
    x, weight, bias = case.arrays()
    dy = random(reference.depthwise_conv(x, weight, **case.options).value.shape, x.dtype, seed=1)
    array = {"x": x, "dy": dy, "weight": weight.swapaxes(0, 1)}[spoiled]
    corner = (0,) * len(case.window)
    array[(0, 0, *corner)], array[(-1, 1, *(-1 for _ in corner))], array[(0, 2, *corner)] = np.nan, np.nan, np.inf
    check(backend, x, weight, bias, dy, **case.options)


@pytest.mark.parametrize("name", ["3-last", "3-stride-odd-planes", "5-stride-last", "dilated-odd-channels"])
def test_small_images_and_padding_after_them(backend, name):
    case = CASES[name]
    padding = case.options["padding"]
    before = [padding] * 2 if isinstance(padding, int) else [np.ravel(entry)[0] for entry in padding]
    for plane, after in (((1, 3), 6), ((2, 5), 9), ((70, 3), 4)):
        options = case.options | {"padding": [(each, after) for each in before]}
        check(backend, *case._replace(shape=(*case.shape[:2], *plane)).arrays(), **options)


@pytest.mark.parametrize(
    ("name", "activation"),
    [("3-last", "silu"), ("3-first", "relu6"), ("any-window", ("leaky_relu", 0.3))],
)
def test_activations(backend, name, activation):
    case = CASES[name]
    check(backend, *case.arrays(), activation=activation, **case.options)


@pytest.mark.parametrize("wrt", [("x",), ("weight",), ("bias",)])
def test_only_the_wanted_gradients_are_made(backend, wrt):
    case = CASES["3-first"]
    launches = check(backend, *case.arrays(), wrt=wrt, **case.options)
    assert ("sum_partials" in kernels_of(launches)) == (wrt != ("x",))


@pytest.mark.parametrize(("name", "shape"), [("3-first", (2, 1, 400, 400)), ("5-stride-last", (8, 2, 250, 120))])
def test_long_sums_of_equal_terms_stay_accurate(backend, name, shape):
    """Equal terms round the same way at each step, which is the worst case."""
    case = CASES[name]._replace(shape=shape)
    x, weight, bias = case.arrays()
    x[...] = 1.1
    dy = np.full(reference.depthwise_conv(x, weight, **case.options).value.shape, 0.1, x.dtype)
    check(backend, x, weight, bias, dy, **case.options)


def test_a_long_window_of_equal_terms_stays_accurate(backend):
    check(backend, np.full((1, 1, 3000), 1.1, float32), np.full((1, 1, 2990), 0.1, float32))


def test_a_tall_window_gets_a_narrower_tile(backend):
    check(backend, *CASES["3-last"]._replace(window=(21, 1)).arrays(), padding="same")


def test_a_small_device(small_device):
    case = CASES["7-last"]
    check(small_device, *case.arrays(), **case.options)
