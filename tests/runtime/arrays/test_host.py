"""Arrays of other libraries, which Eaves reads as NumPy arrays."""

import numpy as np
import pytest
from backends import random
from calls import CALLS, SHAPE

import eaves


class OnlyDLPack:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class Indexable(OnlyDLPack):
    """NumPy would read this one element by element, and lose its type."""

    def __len__(self):
        return len(self._array)

    def __getitem__(self, index):
        return self._array[index].tolist()


class RefusesNumPy(OnlyDLPack):
    def __array__(self, dtype=None, copy=None):
        raise RuntimeError("implicit conversion is not allowed")


class Tracer:
    def __array__(self, dtype=None, copy=None):
        raise TypeError("a tracer has no values")


class OnAnotherDevice:
    def __dlpack__(self, **options):
        raise BufferError("the array is on a GPU")


@pytest.mark.parametrize("holder", [OnlyDLPack, Indexable, RefusesNumPy])
@pytest.mark.parametrize("layer", CALLS)
def test_an_array_that_offers_only_dlpack(layer, holder):
    x = random(SHAPE)
    np.testing.assert_array_equal(CALLS[layer](holder(x)), CALLS[layer](x), strict=True)


def test_parameters_through_dlpack(backend):
    x, weight, lengths = random(SHAPE), random((3, SHAPE[-1]), seed=1), np.array([6, 0, 3, 1])
    x = backend.put(x)
    y = eaves.row_conv(x, OnlyDLPack(weight), lookback=1, lengths=OnlyDLPack(lengths))
    np.testing.assert_array_equal(backend.get(y), backend.get(eaves.row_conv(x, weight, lookback=1, lengths=lengths)))


@pytest.mark.parametrize(("x", "reason"), [(Tracer(), "no values"), (OnAnotherDevice(), "on a GPU")])
@pytest.mark.parametrize("layer", CALLS)
def test_what_cannot_be_read_says_so(layer, x, reason):
    with pytest.raises(TypeError, match=f"x must be an array that NumPy can read.*{type(x).__name__}.*{reason}"):
        CALLS[layer](x)


@pytest.mark.parametrize("name", ["running_mean", "running_var", "out"])
def test_an_array_that_cannot_be_written_in_place_is_told_so(name):
    """JAX's arrays are such."""
    arguments = {"running_mean": np.zeros(SHAPE[1]), "running_var": np.ones(SHAPE[1]), "out": random(SHAPE)}
    with pytest.raises(TypeError, match=f"{name} is written to, so it must be a writable array"):
        eaves.batch_norm(random(SHAPE), training=True, **arguments | {name: OnlyDLPack(arguments[name])})
