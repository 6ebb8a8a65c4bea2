"""A batch norm call with made-up data, to run on a back end and hold against the definition."""

import math
from dataclasses import dataclass, field

import numpy as np
import pytest
from backends import LAYOUTS, float32, float64, like

import eaves
from eaves.ops.batch_norm import op, reference
from eaves.ops.common import activations
from eaves.ops.common.norm import Phase
from eaves.runtime.accuracy import assert_close
from eaves.runtime.dtypes import native

channels_last = LAYOUTS["channels_last"]


def on(*backends):
    return pytest.mark.parametrize("backend", backends, indirect=True)


NATIVE = on("numpy", "torch", "cuda", "cupy")
"""For tests that need many variants of the kernels. An OpenCL driver for CPUs takes over a second to compile each."""


def counted_step(x, mean, var, weight, bias, momentum, batches, *, residual=None, activation=None, lengths=None):
    """A training step as the modules take it, for arrays of any kind."""
    state = weight, bias, mean, var, batches, momentum, 1e-5
    operands, options = op.module_call(x, residual, state, activations.lookup(activation), True, lengths)
    return op.forward(op.TRAINING, operands, options, return_saved=False)


@dataclass
class Case:
    x: np.ndarray
    dy: np.ndarray | None = None
    residual: np.ndarray | bool | None = None
    """True makes one up."""
    activation: str | None = None
    channel_axis: int | tuple = 1
    lengths: list | np.ndarray | None = None
    training: bool = True
    affine: bool = True
    parameters: list = field(init=False)
    """Running mean and variance, weight and bias."""

    def __post_init__(self):
        self.dtype = native(self.x.dtype)[0]
        self.real = float64 if self.dtype == float64 else float32
        self.dy = like(self.x, self.dtype, seed=1) if self.dy is None else self.dy
        if isinstance(self.residual, bool):
            self.residual = like(self.x, self.dtype, seed=2) if self.residual else None
        channels = math.prod(self.x.shape[axis] for axis in np.atleast_1d(self.channel_axis))
        spread = np.random.default_rng(3).uniform(-0.5, 0.5, (4, channels))
        self.parameters = [(centre + row).astype(self.real) for centre, row in zip((0, 1, 1, 0), spread, strict=True)]
        if not self.affine:
            self.parameters[2:] = None, None

    @property
    def options(self):
        return {"training": self.training, "channel_axis": self.channel_axis, "activation": self.activation}

    def expected(self):
        return reference.batch_norm(
            self.x, *self.parameters, residual=self.residual, lengths=self.lengths, return_saved=True, **self.options
        )

    def check(self, backend, wrt=None):
        """Forward and backward. Returns the launches of each."""
        x, parameters = backend.put(self.x), [backend.put(each) for each in self.parameters]
        lengths = backend.put(self.lengths) if isinstance(self.lengths, np.ndarray) else self.lengths
        with eaves.explain() as forward:
            y, saved = eaves.batch_norm(
                x, *parameters, residual=backend.put(self.residual), lengths=lengths, return_saved=True, **self.options
            )
        with eaves.explain() as backward:
            gradients = eaves.batch_norm_backward(backend.put(self.dy), x, saved, wrt=wrt)
        found = {"y": y, "mean": saved.mean, "var": saved.var, **gradients._asdict()}
        found |= {"running_mean": parameters[0], "running_var": parameters[1]}
        made = [name for name, gradient in gradients._asdict().items() if gradient is not None]
        had = ["x", *["weight", "bias"] * self.affine, *["residual"] * (self.residual is not None)]
        assert made == [f"d{name}" for name in (had if wrt is None else wrt)]
        self.compare({name: backend.get(array) for name, array in found.items() if array is not None})
        return forward, backward

    def compare(self, found):
        """Hold results, by name, against the definition."""
        y, saved = self.expected()
        gradients = reference.batch_norm_backward(self.dy, self.x, saved, y=found["y"])
        expected = {"y": y, **saved._asdict(), **gradients._asdict()}
        for name, values in found.items():
            assert values.dtype == (self.dtype if name in ("y", "dx", "dresidual") else self.real), name
            if expected[name] is None:
                np.testing.assert_array_equal(values, self.parameters[name == "running_var"])
                continue
            try:
                assert_close(values, expected[name])
            except AssertionError as error:
                raise AssertionError(f"{name}: {error}") from None


def steps_of(launches):
    """Each launch as its kernel's name, with the phase if it has one."""
    steps = []
    for launch in launches:
        phase = launch.constants.get("PHASE", launch.constants.get("phase"))
        phase = None if phase is None else Phase(phase).name.lower()
        steps.append(phase or launch.kernel)
    return steps
