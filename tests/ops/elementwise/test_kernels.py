"""The kernels against the float64 definition. Only `convert` reaches them, so these tests call the planners."""

import numpy as np
import pytest
from backends import bfloat16, float16, float32, float64, kernels_of, random

import eaves
from eaves.ops.common.activations import GELU, GELU_TANH, IDENTITY, QUICK_GELU, SILU
from eaves.ops.common.norm import ShapeAndType
from eaves.ops.elementwise import planner
from eaves.ops.elementwise.problem import WHOLE, Options, Wanted
from eaves.runtime.accuracy import Expected, assert_close

pytestmark = pytest.mark.parametrize("backend", ["opencl", "cuda"], indirect=True)


def summed(terms, shape):
    padded = (1,) * (terms.ndim - len(shape)) + shape
    return terms.sum(tuple(axis for axis, n in enumerate(padded) if n == 1), keepdims=True).reshape(shape)


def check(backend, options, dtype, constants=(), **operands):
    """Returns the kernels of forward and backward. The `constants` get no gradient."""
    shape, activation = operands["x"].shape, options.activation
    dy = random(shape, dtype, seed=9)
    x, bias, factor, skip = (backend.put(operands[name]) if name in operands else None for name in Wanted._fields)
    forms = {
        name: ShapeAndType(tuple(WHOLE if n > 1 else 1 for n in operand.shape), operand.dtype)
        for name, operand in operands.items()
        if name not in constants
    }
    with eaves.explain() as launches:
        y = planner.multiply_add(x, bias, factor, skip, options, dy.dtype)
        wanted = Wanted(*map(forms.get, Wanted._fields))
        gradients = planner.multiply_add_backward(backend.put(dy), x, bias, factor, options, wanted)

    exact = {"bias": 0.0, "factor": 1.0, "skip": 0.0} | {name: each.astype(float64) for name, each in operands.items()}
    z, z_size, dy = exact["x"] + exact["bias"], abs(exact["x"]) + abs(exact["bias"]), dy.astype(float64)
    activated, scaled = activation.reference.forward(np, z, 0.0), dy * exact["factor"]
    size = z_size * abs(exact["factor"]) + abs(exact["skip"])
    assert_close(backend.get(y), Expected(activated * exact["factor"] + exact["skip"], size))
    dz = activation.reference.backward(np, scaled, z, 0.0).value, abs(scaled)
    terms = dz, dz, (dy * activated, abs(dy) * z_size), (dy, abs(dy))
    for name, gradient, parts in zip(Wanted._fields, gradients, terms, strict=True):
        assert (gradient is not None) == (name in forms)
        if gradient is not None:
            assert_close(backend.get(gradient), Expected(*(summed(each, operands[name].shape) for each in parts)))
    return kernels_of(launches)


BOTH = ["multiply_add", "multiply_add_backward"]


@pytest.mark.sanitize
def test_a_gated_activation(backend):
    gate, up = np.split(3 * random((2, 19, 512), bfloat16), 2, -1)
    assert check(backend, Options(SILU, 2), bfloat16, x=gate, factor=up) == BOTH


@pytest.mark.sanitize
@pytest.mark.parametrize(("shape", "dtype"), [((3, 50, 256), bfloat16), ((300, 5), float64)])
@pytest.mark.parametrize("activation", [GELU, QUICK_GELU], ids=str)
def test_a_bias_and_its_activation(backend, activation, shape, dtype):
    x, bias = random(shape, dtype), random(shape[-1], np.promote_types(dtype, float32), seed=1)
    assert check(backend, Options(activation, len(shape) - 1), dtype, x=x, bias=bias) == [*BOTH, "sum_terms"]


@pytest.mark.sanitize
@pytest.mark.parametrize("samples", [1, 3])
def test_modulation_sums_each_samples_own_gradients(backend, samples):
    scale, shift = np.split(random((samples, 1, 80), float16, seed=1), 2, -1)
    kernels = check(backend, Options(IDENTITY, 2), float16, x=random((samples, 270, 40)), factor=scale, skip=shift)
    assert kernels == [*BOTH, "sum_terms", "sum_terms"]


def test_a_layer_scale_of_channels_last_images(backend):
    x, skip = (random((2, 5, 7, 24), dtype).transpose(0, 3, 1, 2) for dtype in (bfloat16, float32))
    operands = {"x": x, "factor": random((1, 24, 1, 1), seed=1), "skip": skip}
    kernels = check(backend, Options(IDENTITY, 1), float32, ["skip"], **operands)
    assert kernels == ["multiply_add", "copy_tiles", "multiply_add_backward", "sum_terms"]


def test_a_number_for_each_sample(backend):
    operands = {"x": random((3, 4, 5, 8)), "factor": random((3, 1, 1, 1), seed=1), "skip": random((3, 4, 5, 8), seed=2)}
    check(backend, Options(IDENTITY, 3), float32, ["factor", "skip"], **operands)


def test_a_shared_and_a_samples_own_gradient_together(backend):
    operands = {"x": random((3, 9, 8)), "factor": random(8, seed=1), "skip": random((3, 1, 8), seed=2)}
    check(backend, Options(IDENTITY, 2), float32, **operands)


@pytest.mark.parametrize(("activation", "expected"), [(GELU, -4.04969), (GELU_TANH, -3.63739)])
def test_the_two_forms_of_gelu_stay_apart(backend, activation, expected):
    gate, up = (backend.put(np.full((1, 1), each, float32)) for each in (-3, 1000))
    y = planner.multiply_add(gate, None, up, None, Options(activation, 1), np.dtype(float32))
    assert backend.get(y).item() == pytest.approx(expected, rel=1e-5)


def test_an_operand_that_varies_along_the_rows_alone_is_refused(backend):
    x, factor = backend.put(random((2, 3, 4))), backend.put(random((3, 4)))
    with pytest.raises(ValueError, match=r"factor must have shape \(2, 3, 4\)"):
        planner.multiply_add(x, None, factor, None, Options(IDENTITY, 2), np.dtype(float32))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("channels", "samples", "dtype", "table_type"), [(32, 1, bfloat16, bfloat16), (12, 2, float16, float32)]
)
def test_rotation(backend, channels, samples, dtype, table_type):
    x = random((2, 21, 3, channels), dtype).transpose(0, 2, 1, 3)
    cos, sin = (random((samples, 1, 21, channels), table_type, seed=seed) for seed in (1, 2))
    held = [backend.put(each) for each in (x, cos, sin)]
    with eaves.explain() as launches:
        y, dx = planner.rotate(*held, cos.dtype), planner.rotate_backward(*held, x.dtype)
    assert kernels_of(launches) == ["rotate"] * 2
    assert np.argsort(backend.get(y).strides).tolist() == [3, 1, 2, 0]

    x, cos, sin = (each.astype(float64) for each in (x, cos, sin))
    signs = np.repeat([-1, 1], channels // 2)
    forward, backward = np.roll(x, channels // 2, -1) * signs * sin, np.roll(x * signs * sin, channels // 2, -1)
    for found, turned in ((y, forward), (dx, backward)):
        assert_close(backend.get(found), Expected(x * cos + turned, abs(x * cos) + abs(turned)))
