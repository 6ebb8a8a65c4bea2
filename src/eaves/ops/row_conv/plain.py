"""Row convolution in PyTorch's own operations."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from eaves.ops.row_conv.planner import check_shapes, count_sequences
from eaves.runtime import checks
from eaves.runtime.pytorch import compute_type


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    starts: Tensor | None,
    lengths: Tensor | None,
    lookback: int,
    silu: bool,
    dtype: torch.dtype,
) -> Tensor:
    check_shapes(x, weight, bias, state, starts, lengths, lookback)
    taps = _taps(weight, compute_type(x.dtype, dtype))
    lines = _Lines(x, starts, lengths, lookback, taps)
    z = _convolve(lines.lay(x, state), taps, lookback, bias)
    return lines.rows_of(functional.silu(z) if silu else z).to(dtype)


def backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    starts: Tensor | None,
    lengths: Tensor | None,
    dy: Tensor,
    lookback: int,
    silu: bool,
    wanted: Sequence[bool],
) -> list[Tensor]:
    check_shapes(x, weight, bias, state, starts, lengths, lookback)
    checks.shape("dy", dy, x.shape)
    taps = _taps(weight, compute_type(x.dtype, dy.dtype))
    context, lines = taps.shape[0], _Lines(x, starts, lengths, lookback, taps)
    signal = lines.lay(x, state)
    if silu:
        z = lines.rows_of(_convolve(signal, taps, lookback, bias))
        dy = dy * z.sigmoid() * (1 + z * (-z).sigmoid())
    dz = lines.lay(dy, None)
    dsignal = _convolve(dz, taps.flip(0), context - 1 - lookback, None)

    gradients = [lines.rows_of(dsignal).to(x.dtype)] if wanted[0] else []
    if wanted[1]:
        padded = functional.pad(signal, (0, 0, lookback, context - 1 - lookback))
        dtaps = torch.stack([(dz * padded.narrow(1, tap, dz.shape[1])).sum((0, 1)) for tap in range(context)])
        gradients.append((dtaps if weight.ndim == 2 else dtaps.T.unsqueeze(1)).to(weight.dtype))
    if wanted[2] and bias is not None:
        gradients.append(dz.sum((0, 1)).to(bias.dtype))
    if wanted[3] and state is not None:
        gradients.append(lines.state_of(dsignal).to(state.dtype))
    return gradients


def last_rows(x: Tensor, state: Tensor | None, starts: Tensor | None, lengths: Tensor | None, lookback: int) -> Tensor:
    count, time, width = count_sequences(x, starts, lengths), x.shape[-2], x.shape[-1]
    checks.shape("state", state, (count, lookback, width))
    before = x.new_zeros((count, lookback, width)) if state is None else state.to(x.dtype)
    if starts is None and lengths is None:
        # `torch.jit.trace` gives sizes as tensors.
        skipped = (time - lookback).clamp(min=0) if isinstance(time, Tensor) else torch.sym_max(time - lookback, 0)
        recent = (x if x.ndim == 3 else x.unsqueeze(0))[:, skipped:]
        return torch.cat([before, recent], 1)[:, recent.shape[1] :].contiguous()
    if time == 0:
        return before.clone()
    sequence = torch.arange(count, device=x.device).unsqueeze(1)
    if starts is not None:
        starts = starts.to(x.device).clamp(0, time)
        lengths = starts[1:] - starts[:-1]
    assert lengths is not None
    times = lengths.to(x.device).clamp(0, time).unsqueeze(1) + torch.arange(-lookback, 0, device=x.device)
    rows = x[sequence, times.clamp(min=0)] if starts is None else x[(starts[:-1, None] + times).clamp(0, time - 1)]
    return torch.where(times.unsqueeze(2) < 0, before[sequence, times.clamp(max=-1) + lookback], rows)


def _taps(weight: Tensor, real: torch.dtype) -> Tensor:
    return (weight if weight.ndim == 2 else weight.squeeze(1).T).to(real)


def _convolve(signal: Tensor, taps: Tensor, lookback: int, bias: Tensor | None) -> Tensor:
    """Each of the `(batch, time, width)` lines, with zeros beyond its ends."""
    context, width = taps.shape
    if signal.numel() == 0:
        return signal * taps[0] + (0 if bias is None else bias)
    padded = functional.pad(signal.transpose(1, 2), (lookback, context - 1 - lookback))
    bias = None if bias is None else bias.to(taps.dtype)
    return functional.conv1d(padded, taps.T.unsqueeze(1), bias, groups=width).transpose(1, 2)


class _Lines:
    """The sequences, each after its state, laid out so that one convolution cannot mix them.

    Padded ones get a line each. Packed ones share a line, with `context - 1` places between them.
    """

    def __init__(self, x: Tensor, starts: Tensor | None, lengths: Tensor | None, lookback: int, taps: Tensor) -> None:
        time, gap, self.real = x.shape[-2], taps.shape[0] - 1, taps.dtype
        self.lookback, self.is_batch, self.is_packed = lookback, x.ndim == 3, starts is not None
        steps = torch.arange(time, device=x.device)
        self.is_live = None if lengths is None else (steps < lengths.to(x.device).unsqueeze(1)).unsqueeze(2)
        if starts is not None:
            starts, count = starts.to(x.device, torch.int64).clamp(0, time), starts.shape[0] - 1
            ends = steps.new_zeros(time + 1).scatter_add(0, starts[1:], torch.ones_like(starts[1:]))
            self.is_live = (steps < starts[-1]).unsqueeze(1)
            self.size = time + (count + 1) * gap
            self.row_places = steps + ends.cumsum(0)[:-1] * gap + lookback
            firsts = starts[:-1] + torch.arange(count, device=x.device) * gap
            self.state_places = firsts.unsqueeze(1) + torch.arange(lookback, device=x.device)

    def lay(self, rows: Tensor, state: Tensor | None) -> Tensor:
        rows = self._masked(rows.to(self.real))
        if self.is_packed:
            line = rows.new_zeros((self.size, rows.shape[1])).index_put((self.row_places,), rows)
            if state is not None:
                line = line.index_put((self.state_places.flatten(),), state.to(self.real).flatten(0, 1))
            return line.unsqueeze(0)
        rows = rows if self.is_batch else rows.unsqueeze(0)
        if state is None:
            return functional.pad(rows, (0, 0, self.lookback, 0))
        return torch.cat([state.to(self.real), rows], 1)

    def rows_of(self, lines: Tensor) -> Tensor:
        if self.is_packed:
            return self._masked(lines[0][self.row_places])
        rows = lines.narrow(1, self.lookback, lines.shape[1] - self.lookback)
        return self._masked(rows if self.is_batch else rows[0])

    def state_of(self, lines: Tensor) -> Tensor:
        return lines[0][self.state_places] if self.is_packed else lines.narrow(1, 0, self.lookback)

    def _masked(self, rows: Tensor) -> Tensor:
        return rows if self.is_live is None else torch.where(self.is_live, rows, 0)
