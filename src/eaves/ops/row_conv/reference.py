"""Row convolution and its gradients in float64: the definition that every kernel is judged against."""

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from eaves.ops.common import activations
from eaves.ops.row_conv.problem import Inputs
from eaves.runtime.accuracy import Expected, Floats, as_float64, tolerance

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
    dilation: int = 1,
    bias: ArrayLike | None = None,
    activation: activations.Argument = None,
    lengths: ArrayLike | None = None,
    state: ArrayLike | None = None,
    seq_idx: ArrayLike | None = None,
    return_state: bool = False,
) -> Expected | WithState:
    sequences = _Sequences(Inputs(x, weight, bias, state, starts, lengths, seq_idx), lookback, dilation)
    z = sequences.convolve(_taps(weight), bias)
    record = activations.lookup(activation)
    value, size = record.reference.forward(np, z.value, record.slope), z.size * max(abs(record.slope), 1)
    y = Expected(value.reshape(np.shape(x)), size.reshape(np.shape(x)))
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
    dilation: int = 1,
    bias: ArrayLike | None = None,
    activation: activations.Argument = None,
    lengths: ArrayLike | None = None,
    state: ArrayLike | None = None,
    seq_idx: ArrayLike | None = None,
) -> Gradients:
    sequences = _Sequences(Inputs(x, weight, bias, state, starts, lengths, seq_idx), lookback, dilation)
    dy, taps = as_float64(dy).reshape(sequences.rows, sequences.width), _taps(weight)
    record = activations.lookup(activation)
    z = sequences.convolve(taps, bias)
    dz = record.reference.backward(np, dy, z.value, record.slope)
    # Where z is within rounding of a step in the activation's gradient, either side is right.
    jumps = record.jump_near(dy, z.value, tolerance(np.asarray(x).dtype) * z.size)

    def gradients(dz: Floats, table: Floats, taps: Floats) -> list[Floats]:
        dtable, dtaps = np.zeros_like(table), np.zeros_like(taps)
        for tap, targets, sources in sequences.reads(len(taps)):
            dtable[sources] += taps[tap] * dz[targets]
            dtaps[tap] = (dz[targets] * table[sources]).sum(0)
        dx, dstate = dtable[: sequences.rows].reshape(np.shape(x)), dtable[sequences.rows :]
        dweight = dtaps.T[:, None] if np.ndim(weight) == 3 else dtaps
        return [dx, dweight, dz[sequences.real_rows].sum(0), dstate.reshape(sequences.state_shape)]

    # Every gradient is a sum of products, so the same sums over absolute values give the sizes.
    values = gradients(dz.value, sequences.table, taps)
    sizes, slacks = (gradients(each, np.abs(sequences.table), np.abs(taps)) for each in (dz.size, jumps))
    dx, dweight, dbias, dstate = map(Expected, values, sizes, slacks)
    return Gradients(dx, dweight, dbias, None if state is None else dstate)


def causal_conv1d_update(
    x: ArrayLike,
    conv_state: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    activation: activations.Argument = None,
    cache_seqlens: ArrayLike | None = None,
    conv_state_indices: ArrayLike | None = None,
) -> WithState:
    """A decoding step. `conv_state` stays as it is, and the new one is returned."""
    rows, state, taps = np.atleast_3d(as_float64(x)).swapaxes(1, 2), as_float64(conv_state).copy(), as_float64(weight).T
    slots = np.arange(len(rows)) if conv_state_indices is None else np.asarray(conv_state_indices)
    value, size, length, lookback = np.zeros_like(rows), np.zeros_like(rows), state.shape[2], len(taps) - 1
    for sample in np.flatnonzero((slots >= 0) & (slots < len(state))):
        oldest = 0 if cache_seqlens is None else int(np.asarray(cache_seqlens)[sample])
        joined = np.concatenate([np.roll(state[slots[sample]].T, -oldest, 0), rows[sample]])
        y: Any = row_conv(joined[length - lookback :], taps, lookback=lookback, bias=bias, activation=activation)
        value[sample], size[sample] = y.value[lookback:], y.size[lookback:]
        shift = 0 if cache_seqlens is None else oldest + rows.shape[1]
        state[slots[sample]] = np.roll(joined[len(joined) - length :], shift, 0).T
    value, size = (each.swapaxes(1, 2).reshape(np.shape(x)) for each in (value, size))
    return WithState(Expected(value, size), Expected(state, np.zeros_like(state)))


def _taps(weight: ArrayLike) -> Floats:
    weight = as_float64(weight)
    return weight[:, 0].T if weight.ndim == 3 else weight


class _Sequences:
    """Packed or padded input as one table of rows: those of x, then those of the state."""

    def __init__(self, inputs: Inputs, lookback: int, dilation: int) -> None:
        x, starts, lengths, state = as_float64(inputs.x), inputs.starts, inputs.lengths, inputs.state
        self.rows, self.width = prod(x.shape[:-1]), x.shape[-1]
        if x.ndim == 3 and starts is None:
            self.firsts = np.arange(len(x)) * x.shape[1]
            self.lengths = np.full(len(x), x.shape[1]) if lengths is None else np.asarray(lengths, np.int64)
        else:
            bounds = np.asarray([0, self.rows] if starts is None else starts, np.int64)
            self.firsts, self.lengths = bounds[:-1], np.diff(bounds)

        count, self.depth, self.dilation = len(self.lengths), lookback * dilation, dilation
        self.state_shape = count, self.depth, self.width
        self.earliest = 0 if state is None else -self.depth
        before = np.zeros(self.state_shape) if state is None else as_float64(state)
        self.table = np.concatenate([x.reshape(self.rows, self.width), before.reshape(count * self.depth, self.width)])

        # The sequence and time of each row that is not padding.
        self.sequence = np.repeat(np.arange(count), self.lengths)
        self.time = np.arange(len(self.sequence)) - (np.cumsum(self.lengths) - self.lengths)[self.sequence]
        self.numbers = np.zeros(len(self.table))
        if inputs.seq_idx is not None and self.rows:
            numbers = np.ravel(inputs.seq_idx)
            self.numbers = np.concatenate([numbers, np.repeat(numbers[self.firsts], self.depth)])
        is_real = self.numbers[self.locate(self.sequence, self.time)] >= 0
        self.sequence, self.time = self.sequence[is_real], self.time[is_real]
        self.real_rows = self.locate(self.sequence, self.time)

    def locate(self, sequence: Indices, time: Indices) -> Indices:
        """Where a row lies in the table. Negative times are in the state."""
        return time + np.where(time < 0, self.rows + (sequence + 1) * self.depth, self.firsts[sequence])

    def reads(self, context: int) -> Iterator[tuple[int, Indices, Indices]]:
        """Each tap, the rows it adds to and the rows it reads. What lies outside a sequence is never read."""
        for tap in range(context):
            time = self.time + tap * self.dilation - self.depth
            inside = (self.earliest <= time) & (time < self.lengths[self.sequence])
            targets, sources = self.real_rows[inside], self.locate(self.sequence[inside], time[inside])
            counts = self.numbers[targets] == self.numbers[sources]
            yield tap, targets[counts], sources[counts]

    def convolve(self, taps: Floats, bias: ArrayLike | None) -> Expected:
        z = np.zeros((self.rows, self.width))
        z[self.real_rows] = 0.0 if bias is None else as_float64(bias)
        size = np.abs(z)
        for tap, targets, sources in self.reads(len(taps)):
            terms = taps[tap] * self.table[sources]
            z[targets] += terms
            size[targets] += np.abs(terms)
        return Expected(z, size)

    def last_rows(self) -> Floats:
        sequence = np.arange(len(self.lengths))[:, None]
        return self.table[self.locate(sequence, self.lengths[:, None] + np.arange(-self.depth, 0))]
