"""Row convolution and its gradients in float64: the definition that every kernel is judged against."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from eaves.runtime.accuracy import Expected, Floats, as_float64, silu, silu_backward

Indices = NDArray[np.int64]


class WithState(NamedTuple):
    y: Expected
    state: Expected


class Gradients(NamedTuple):
    dx: Expected
    dweight: Expected
    dbias: Expected
    dstate: Expected | None


@np.errstate(all="ignore")
def row_conv(
    x: ArrayLike,
    weight: ArrayLike,
    starts: ArrayLike | None = None,
    *,
    lookback: int,
    bias: ArrayLike | None = None,
    activation: str | None = None,
    lengths: ArrayLike | None = None,
    state: ArrayLike | None = None,
    return_state: bool = False,
) -> Expected | WithState:
    sequences = _Sequences(as_float64(x), starts, lengths, state, lookback)
    z = sequences.convolve(_taps(weight), bias)
    y = Expected((silu(z.value) if activation else z.value).reshape(np.shape(x)), z.size.reshape(np.shape(x)))
    if not return_state:
        return y
    last_rows = sequences.last_rows()
    return WithState(y, Expected(last_rows, np.zeros_like(last_rows)))


@np.errstate(all="ignore")
def row_conv_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike,
    starts: ArrayLike | None = None,
    *,
    lookback: int,
    bias: ArrayLike | None = None,
    activation: str | None = None,
    lengths: ArrayLike | None = None,
    state: ArrayLike | None = None,
) -> Gradients:
    sequences, taps = _Sequences(as_float64(x), starts, lengths, state, lookback), _taps(weight)
    dy = as_float64(dy).reshape(sequences.rows, sequences.width)
    dz = silu_backward(dy, sequences.convolve(taps, bias).value) if activation else Expected(dy, np.abs(dy))

    def gradients(dz: Floats, pool: Floats, taps: Floats) -> list[Floats]:
        dpool, dtaps = np.zeros_like(pool), np.zeros_like(taps)
        for tap, targets, sources in sequences.reads(len(taps)):
            dpool[sources] += taps[tap] * dz[targets]
            dtaps[tap] = (dz[targets] * pool[sources]).sum(0)
        dx, dstate = dpool[: sequences.rows].reshape(np.shape(x)), dpool[sequences.rows :]
        dweight = dtaps.T[:, None] if np.ndim(weight) == 3 else dtaps
        return [dx, dweight, dz[sequences.real_rows].sum(0), dstate.reshape(sequences.state_shape)]

    # Every gradient is a sum of products, so the same sums over absolute values give the sizes.
    values, sizes = gradients(dz.value, sequences.pool, taps), gradients(dz.size, np.abs(sequences.pool), np.abs(taps))
    dx, dweight, dbias, dstate = map(Expected, values, sizes)
    return Gradients(dx, dweight, dbias, None if state is None else dstate)


def _taps(weight: ArrayLike) -> Floats:
    weight = as_float64(weight)
    return weight[:, 0].T if weight.ndim == 3 else weight


class _Sequences:
    """Packed or padded input as one pool of rows: those of x, then those of the state."""

    def __init__(
        self, x: Floats, starts: ArrayLike | None, lengths: ArrayLike | None, state: ArrayLike | None, lookback: int
    ) -> None:
        self.rows, self.width = prod(x.shape[:-1]), x.shape[-1]
        if x.ndim == 3:
            self.firsts = np.arange(len(x)) * x.shape[1]
            self.lengths = np.full(len(x), x.shape[1]) if lengths is None else np.asarray(lengths, np.int64)
        else:
            bounds = np.asarray([0, self.rows] if starts is None else starts, np.int64)
            self.firsts, self.lengths = bounds[:-1], np.diff(bounds)

        count = len(self.lengths)
        self.lookback, self.state_shape = lookback, (count, lookback, self.width)
        self.earliest = 0 if state is None else -lookback
        before = np.zeros(self.state_shape) if state is None else as_float64(state)
        self.pool = np.concatenate([x.reshape(self.rows, self.width), before.reshape(count * lookback, self.width)])

        # The sequence and time of each row that is not padding.
        self.sequence = np.repeat(np.arange(count), self.lengths)
        self.time = np.arange(len(self.sequence)) - (np.cumsum(self.lengths) - self.lengths)[self.sequence]
        self.real_rows = self.locate(self.sequence, self.time)

    def locate(self, sequence: Indices, time: Indices) -> Indices:
        """Where a row lies in the pool. Negative times are in the state."""
        return time + np.where(time < 0, self.rows + (sequence + 1) * self.lookback, self.firsts[sequence])

    def reads(self, context: int) -> Iterator[tuple[int, Indices, Indices]]:
        """Each tap, the rows it adds to and the rows it reads. What lies outside a sequence is never read."""
        for tap in range(context):
            time = self.time + tap - self.lookback
            inside = (self.earliest <= time) & (time < self.lengths[self.sequence])
            yield tap, self.real_rows[inside], self.locate(self.sequence[inside], time[inside])

    def convolve(self, taps: Floats, bias: ArrayLike | None) -> Expected:
        z = np.zeros((self.rows, self.width))
        z[self.real_rows] = 0.0 if bias is None else as_float64(bias)
        size = np.abs(z)
        for tap, targets, sources in self.reads(len(taps)):
            terms = taps[tap] * self.pool[sources]
            z[targets] += terms
            size[targets] += np.abs(terms)
        return Expected(z, size)

    def last_rows(self) -> Floats:
        sequence = np.arange(len(self.lengths))[:, None]
        return self.pool[self.locate(sequence, self.lengths[:, None] + np.arange(-self.lookback, 0))]
