"""A layer or RMS norm call with made-up data, to run on a back end and hold against the definition."""

from dataclasses import dataclass

import numpy as np
from backends import like, placed

import eaves
from eaves.ops.layer_norm import reference
from eaves.runtime.accuracy import assert_close
from eaves.runtime.dtypes import compute_type, native, promoted


@dataclass
class Case:
    x: np.ndarray
    axis: int = -1
    count: int = 1
    """How many axes are normalized."""
    rms: bool = False
    skip: np.ndarray | np.dtype | None = None
    """An array, or its type. With one, backward gets a `dsum`."""
    activation: str | tuple | None = None
    dtype: np.dtype | None = None
    affine: bool = True
    dy: np.ndarray | None = None

    def check(self, backend, wrt=None):
        """Forward and backward. Returns the launches of each."""
        skip = like(self.x, self.skip, seed=2) if isinstance(self.skip, np.dtype) else self.skip
        s_type = promoted(*(native(each.dtype)[0] for each in (self.x, self.x if skip is None else skip)))
        y_type = s_type if self.dtype is None else self.dtype
        real, shape = compute_type(s_type, y_type), self.x.shape[self.axis :][: self.count]
        dy = like(self.x, y_type, seed=1) if self.dy is None else self.dy
        dsum = None if skip is None else like(self.x, s_type, seed=3)
        drawn = np.random.default_rng(4).uniform(-2, 2, (2, *shape)).astype(real)
        drawn[0].flat[1:2] = 0  # No kernel may divide by a weight.
        weight, bias = (placed(each, 0) for each in drawn) if self.affine else (None, None)
        name = "rms_norm" if self.rms else "layer_norm"

        def forward(library, put):
            options = {"axis": self.axis, "activation": self.activation, "dtype": self.dtype}
            arrays = {"weight": put(weight), "bias": put(bias), "skip": put(skip)}
            return getattr(library, name)(put(self.x), shape, **arrays, **options, return_sum=True, return_saved=True)

        with eaves.explain() as forward_launches:
            y, s, saved = forward(eaves, backend.put)
        with eaves.explain() as backward_launches:
            gradients = getattr(eaves, f"{name}_backward")(backend.put(dy), s, saved, dsum=backend.put(dsum), wrt=wrt)
        made = {name: gradient for name, gradient in gradients._asdict().items() if gradient is not None}
        assert list(made) == [f"d{name}" for name in (["x", *["weight", "bias"] * self.affine] if wrt is None else wrt)]
        assert (saved.mean is None) == self.rms

        results = {"y": y, "mean": saved.mean, "var": saved.var, **made}
        found = {name: backend.get(array) for name, array in results.items() if array is not None}
        y, expected_s, saved = forward(reference, lambda array: array)
        np.testing.assert_array_equal(backend.get(s).astype(float), expected_s.astype(float))
        gradients = reference.layer_norm_backward(dy, expected_s, saved, dsum=dsum, y=found["y"])
        expected = {"y": y, **saved._asdict(), **gradients._asdict()}
        for name, values in found.items():
            assert values.dtype == {"y": y_type, "dx": s_type}.get(name, real), name
            try:
                assert_close(values, expected[name])
            except AssertionError as error:
                raise AssertionError(f"{name}: {error}") from None
        return forward_launches, backward_launches
