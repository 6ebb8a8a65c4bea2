"""Every numeric option, at any size, gives the float64 definition's result or a ValueError that names it."""

import warnings
from functools import partial
from importlib import import_module

import numpy as np
import pytest
from backends import NumPy, float32, float64, random

import eaves
from eaves.runtime.accuracy import Expected, assert_close

SHAPE = (4, 6, 5)
TARGET = np.array([[0, 5, 2, 2, 1]] * 4)
EXPONENTS = [9, 18, 25, 36, 38, 39, 45, 153, 300, 306, 308]
MAGNITUDES = [*(10.0**n for n in EXPONENTS), *(10.0**-n for n in EXPONENTS), 5e-324]
FLOATS = [*MAGNITUDES, -1e39, -1e-300, 10**400, float("inf"), float("nan")]
INTEGERS = [2**31, 2**63 - 1, 2**63, -(2**63) - 1, 10**400]


def definition(layer, name):
    return getattr(import_module(f"eaves.ops.{layer}.reference"), name)


def inputs(dtype):
    """x has a masked class for softmax and the losses, and a channel of zeros for the others."""
    x, masked = random(SHAPE, dtype, scale=3), random(SHAPE, dtype, scale=3)
    x[:, 4:], masked[:, 3] = 0, -np.inf
    return x, masked, random(SHAPE, dtype, seed=1)


def softmax(name, backend, dtype, blend=None, **options):
    _, x, dy = inputs(dtype)
    y = definition("softmax", name)(x, 1).value.astype(dtype)
    for function, arrays in [(name, [x]), (f"{name}_backward", [dy, y])]:
        more = {"out": backend.put(dy), **blend} if blend else {}
        found = getattr(eaves, function)(*map(backend.put, arrays), 1, **options, **more)
        yield found, definition("softmax", function)(*arrays, 1, **options).blended(dy, **blend or {})


def loss(name, backend, dtype, **options):
    x, masked, _ = inputs(dtype)
    x = x if "label_smoothing" in options else masked
    *found, saved = getattr(eaves, name)(backend.put(x), backend.put(TARGET), 1, return_saved=True, **options)
    *expected, expected_saved = definition("loss", name)(x, TARGET, 1, return_saved=True, **options)
    yield from zip(found, expected, strict=True)
    dy = np.ones(expected[0].value.shape, dtype)
    dx = getattr(eaves, f"{name}_backward")(backend.put(dy), backend.put(x), saved)
    yield dx, definition("loss", f"{name}_backward")(dy, x, expected_saved)


def lrn(backend, dtype, **options):
    (x, _, dy), options = inputs(dtype), {"size": 3, "alpha": 1.0} | options
    yield eaves.lrn(backend.put(x), **options), definition("lrn", "lrn")(x, **options)
    found = eaves.lrn_backward(backend.put(dy), backend.put(x), **options)
    yield found, definition("lrn", "lrn_backward")(dy, x, **options)


def norm(name, backend, dtype, **options):
    x, _, dy = inputs(dtype)
    arguments = [np.zeros(6, dtype), np.ones(6, dtype)] if name == "batch_norm" else [5 if name == "layer_norm" else 3]
    options |= {"return_saved": True} | ({"training": True} if name == "batch_norm" else {})
    held = [backend.put(each) if isinstance(each, np.ndarray) else each for each in arguments]
    y, saved = getattr(eaves, name)(backend.put(x), *held, **options)
    expected, expected_saved = definition(name, name)(x, *arguments, **options)
    # A slope above 1 enlarges the error with the result.
    _, slope = options.get("activation", (None, 1.0))
    gain = max(abs(slope), 1)
    yield y, Expected(expected.value, expected.size * gain, expected.slack * gain)
    if name == "batch_norm":
        # A momentum may decay to nothing, and what it adds below the smallest normal number has no digits to judge.
        for found, wanted in zip(held, (expected_saved.running_mean, expected_saved.running_var), strict=True):
            yield found, Expected(wanted.value, wanted.size, wanted.slack + np.finfo(dtype).smallest_normal)
    dx = getattr(eaves, f"{name}_backward")(backend.put(dy), backend.put(x), saved).dx
    yield dx, definition(name, f"{name}_backward")(dy, x, expected_saved, y=backend.get(y))[0]


def row_conv(backend, dtype, blend=None, **options):
    (x, _, dy), weight, options = inputs(dtype), random((3, 5), dtype, seed=2), {"lookback": 1} | options
    more = {"out": backend.put(dy), **blend} if blend else {}
    found = eaves.row_conv(backend.put(x), backend.put(weight), **options, **more)
    dx = eaves.row_conv_backward(backend.put(dy), backend.put(x), backend.put(weight), **options).dx
    options["dilation"] = min(options.get("dilation", 1), 100)  # The definition lays out a state, even of zeros.
    yield found, definition("row_conv", "row_conv")(x, weight, **options).blended(dy, **blend or {})
    yield dx, definition("row_conv", "row_conv_backward")(dy, x, weight, **options)[0]


def depthwise_conv(backend, dtype, **options):
    (x, _, dy), weight, options = inputs(dtype), random((6, 1, 3), dtype, seed=2), {"padding": "same"} | options
    expected = partial(definition, "depthwise_conv")
    yield eaves.depthwise_conv(backend.put(x), weight, **options), expected("depthwise_conv")(x, weight, **options)
    dx = eaves.depthwise_conv_backward(backend.put(dy), backend.put(x), weight, **options).dx
    yield dx, expected("depthwise_conv_backward")(dy, x, weight, **options).dx


FUNCTIONS = {
    **{name: partial(softmax, name) for name in ("softmax", "log_softmax")},
    "cross_entropy": partial(loss, "cross_entropy"),
    "capped": partial(loss, "cross_entropy", softcap=30.0),
    "log_prob": partial(loss, "log_prob", return_entropy=True),
    "lrn": lrn,
    **{name: partial(norm, name) for name in ("batch_norm", "group_norm", "layer_norm")},
    "row_conv": row_conv,
    "depthwise_conv": depthwise_conv,
}
OPTIONS = {
    "softmax": ["scale", "out_scale", "accumulate"],
    "log_softmax": ["scale", "out_scale", "accumulate"],
    "cross_entropy": ["scale", "softcap", "label_smoothing", "z_loss", "ignore_index"],
    "capped": ["scale"],
    "log_prob": ["scale", "softcap", "ignore_index"],
    "lrn": ["alpha", "beta", "k", "size"],
    "batch_norm": ["eps", "momentum", "slope"],
    "group_norm": ["eps", "slope"],
    "layer_norm": ["eps", "slope"],
    "row_conv": ["accumulate", "slope", "dilation", "lookback"],
    "depthwise_conv": ["slope", "dilation"],
}


def as_options(option, value):
    if option in ("out_scale", "accumulate"):
        return {"blend": {option: value}}
    return {"activation": ("leaky_relu", value)} if option == "slope" else {option: value}


@pytest.mark.parametrize(
    ("backend", "dtype"), [("numpy", float32), ("numpy", float64), ("cuda", float32)], indirect=["backend"], ids=str
)
@pytest.mark.parametrize(("function", "option"), [(name, each) for name in OPTIONS for each in OPTIONS[name]])
def test_the_definition_or_an_error(backend, function, option, dtype):
    faults = {}
    for value in INTEGERS if option in ("ignore_index", "size", "dilation", "lookback") else FLOATS:
        try:
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                for found, expected in FUNCTIONS[function](backend, dtype, **as_options(option, value)):
                    assert_close(backend.get(found), expected)
        except (ValueError, AssertionError, OverflowError) as error:
            if not (isinstance(error, ValueError) and option in str(error)):
                faults[str(value)[:20]] = repr(error)
    assert not faults


@pytest.mark.parametrize(
    ("function", "options", "dtype"),
    [
        ("cross_entropy", {"softcap": 1e39}, float64),
        ("cross_entropy", {"scale": 1e-300}, float64),
        ("cross_entropy", {"softcap": 1e30, "z_loss": 1e-300}, float32),
        ("batch_norm", {"eps": 2.0**-126, "momentum": 1e-300}, float32),
        ("group_norm", {"eps": 2.0**-1022}, float64),
    ],
)
def test_what_the_compute_type_can_hold_is_not_refused(function, options, dtype):
    for found, expected in FUNCTIONS[function](NumPy(), dtype, **options):
        assert_close(found, expected)
