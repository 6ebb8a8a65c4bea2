"""One layer's inputs on one device, and the check of results against the definition."""

from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from eaves.bench.devices.base import Array, Device
from eaves.bench.layers import Arrays, Layer
from eaves.runtime.accuracy import Expected, as_float64, assert_close

BLOCK_LENGTH = 262_147  # It is prime, so that no row or channel repeats its neighbour.
SAMPLE_SIZE = 1 << 17  # The definition is slow, so it sees about this many values, or one whole slice.
PEER_TOLERANCE = 0.03  # Peers may round at every step, so this only shows that they compute the same thing.


class Contender(NamedTuple):
    forward: Callable[[], Array]
    train: Callable[[], Arrays] | None = None
    """It returns `y` and the gradients, as `dx` and so on."""


class Trial:
    def __init__(self, layer: Layer, device: Device) -> None:
        self.layer, self.device = layer, device
        order = layer.memory_order
        axes = tuple(np.argsort(order).tolist())
        self.parameters = layer.parameters(np.random.default_rng(0))
        self.inputs: Arrays = {name: device.upload(host) for name, host in self.parameters.items()}
        for seed, name in enumerate([*layer.tensors, *layer.upstream], start=1):
            if name not in self.parameters:
                shape = layer.result_shape if name == "dy" else layer.shape
                stored_shape = tuple(shape[axis] for axis in order)
                self.inputs[name] = device.tile(_random_block(seed, layer.dtype), stored_shape, axes)
        self._slices = layer.sample_slices(SAMPLE_SIZE)
        self._sampled_layer = layer.on_sample(self._slices)

    def eaves(self) -> Contender:
        if self.device.has_tensors:
            return self.with_autograd(self.layer.forward)
        return Contender(lambda: _first(self.layer.forward(self.inputs)), partial(self.layer.train, self.inputs))

    def with_autograd(self, forward: Callable[[Arrays], Array]) -> Contender:
        from torch.autograd import grad

        leaves = [self.inputs[name].detach().requires_grad_() for name in self.layer.differentiable]
        inputs = self.inputs | dict(zip(self.layer.differentiable, leaves, strict=True))
        names = ["y", *(f"d{name}" for name in self.layer.differentiable)]
        upstream = [inputs[name] for name in self.layer.upstream]

        def train() -> Arrays:
            results = forward(inputs)
            return dict(zip(names, (_first(results), *grad(results, leaves, upstream)), strict=True))

        return Contender(lambda: _first(forward(self.inputs)), train)

    def check(self, contender: Contender) -> None:
        """Raise `AssertionError` unless every result obeys the accuracy rule."""
        y = self._sample("y", contender.forward())
        if contender.train and "train" in self.layer.passes:
            results = contender.train()
            names = ["y", *(f"d{name}" for name in self.layer.checked_on(self._slices))]
            found = {name: self._sample(name, results[name]) for name in names}
            self._expected = self._sampled_layer.train(self._sampled_inputs, self.layer.reference, found["y"])
            if not np.array_equal(y, found["y"]):
                assert_named_close("y outside training", y, self._expected["y"])
        else:
            found = {"y": y}
        for name, values in found.items():
            assert_named_close(name, values, self._expected[name])

    def check_peer(self, contender: Contender) -> None:
        """Raise `AssertionError` if `y` or `dx` is far off."""
        results = contender.train() if contender.train and "train" in self.layer.passes else {"y": contender.forward()}
        for name in results.keys() & {"y", "dx"}:
            value = self._expected[name].value
            error = np.abs(as_float64(self._sample(name, results[name])) - value).sum()
            if not error <= PEER_TOLERANCE * np.abs(value).sum():
                raise AssertionError(f"{name} is off by {error / np.abs(value).sum():.0%} on average.")

    @cached_property
    def _expected(self) -> dict[str, Expected]:
        """`check` replaces this with gradients that follow the `y` under test."""
        layer = self._sampled_layer
        y = _first(layer.forward(self._sampled_inputs, layer.reference))
        return layer.train(self._sampled_inputs, layer.reference, y.value) if "train" in layer.passes else {"y": y}

    @cached_property
    def _sampled_inputs(self) -> Arrays:
        large = {name: self._sample(name, array) for name, array in self.inputs.items() if name not in self.parameters}
        return large | {
            name: self.layer.sample_small(name, host, self._slices) for name, host in self.parameters.items()
        }

    def _sample(self, name: str, array: Array) -> NDArray[Any]:
        is_small = tuple(array.shape) not in (tuple(self.layer.shape), tuple(self.layer.result_shape))
        part = array if is_small else array[self._slices]
        host = part if isinstance(part, np.ndarray) else self.device.download(part)
        return self.layer.sample_small(name, host, self._slices) if is_small else np.ascontiguousarray(host)


def _first(results: Any) -> Any:
    return results[0] if type(results) is tuple else results


@cache
def _random_block(seed: int, dtype: str) -> NDArray[Any]:
    return np.random.default_rng(seed).standard_normal(BLOCK_LENGTH).astype(dtype)


def assert_named_close(name: str, found: NDArray[Any], expected: Expected) -> None:
    try:
        assert_close(found, expected)
    except AssertionError as error:
        raise AssertionError(f"{name}: {error}") from None
