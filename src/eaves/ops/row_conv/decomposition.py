"""Row convolution as a depthwise `conv1d`, for export, transforms, second derivatives and devices without kernels."""

import torch
from torch import Tensor
from torch.nn import functional

from eaves.ops.row_conv import decoding
from eaves.ops.row_conv.planner import canonical, check_causal, check_shapes, count_sequences, turned
from eaves.ops.row_conv.problem import LONGEST_SHORT_CONTEXT, Filter, Inputs
from eaves.runtime import checks
from eaves.runtime.pytorch.private.modes import is_exporting
from eaves.runtime.pytorch.tensors import compute_type, in_order_of
from eaves.runtime.signature import Call, fields_of


def native(call: Call) -> tuple[Tensor, None] | None:
    x, filter, dtype = call.x, call.filter, call.dtype or call.x.dtype
    has_sequences = call.starts is not None or call.lengths is not None or call.seq_idx is not None
    if has_sequences or call.state is not None or call.return_state or dtype != x.dtype or not x.numel():
        return None
    check_shapes(canonical(fields_of(call, Inputs), filter), filter)
    weight = (call.weight.T.unsqueeze(1) if call.weight.ndim == 2 else call.weight).to(dtype)
    span, signal = (weight.shape[2] - 1) * filter.dilation, x if filter.time_last else x.mT
    if span >= signal.shape[-1]:
        return None  # The padding would outgrow the data.
    before = 0 if filter.crops else filter.depth()
    after = span - filter.depth()
    signal, padding = (signal, before) if before == after else (functional.pad(signal, (before, after)), 0)
    bias = None if call.bias is None else call.bias.to(dtype)
    z = functional.conv1d(signal, weight, bias, 1, padding, filter.dilation, weight.shape[0])
    y = filter.record().pytorch.forward(torch, z, filter.slope).to(dtype)
    return y if filter.crops else in_order_of(x, y if filter.time_last else y.mT), None


def forward(call: Call) -> tuple[Tensor, Tensor | None]:
    inputs, filter = fields_of(call, Inputs), call.filter
    if call.return_state:
        check_causal(call.weight, filter.lookback)
    y = filtered(inputs, filter, call.dtype or call.x.dtype)
    return y, _last_rows(canonical(inputs, filter), filter.depth()) if call.return_state else None


def filtered(inputs: Inputs, filter: Filter, dtype: torch.dtype) -> Tensor:
    inputs = canonical(inputs, filter)
    check_shapes(inputs, filter)
    lines = _Lines(inputs, filter, _taps(inputs.weight, compute_type(inputs.x.dtype, dtype)))
    z = lines.convolve(lines.lay(inputs.x, inputs.state), inputs.bias)
    y = lines.results_of(filter.record().pytorch.forward(torch, z, filter.slope))
    return in_order_of(turned(inputs.x, filter), turned(y, filter).to(dtype))


def backward(call: Call) -> tuple[Tensor | None, ...]:
    given, dy, filter, wanted = fields_of(call, Inputs), call.dy, call.filter, call.wanted
    inputs = canonical(given, filter)
    check_shapes(inputs, filter)
    x, weight, bias, state = given.x, given.weight, given.bias, given.state
    checks.shape("dy", dy := turned(dy, filter), inputs.x.shape)
    lines = _Lines(inputs, filter, _taps(weight, compute_type(x.dtype, dy.dtype)))
    signal = lines.lay(inputs.x, inputs.state)
    if filter.activation is not None:
        z = lines.results_of(lines.convolve(signal, bias))
        dy = filter.record().pytorch.backward(torch, dy.to(z.dtype), z, filter.slope)
    dz = lines.lay(dy, None)
    dsignal = lines.convolve_mirrored(dz)

    dx = dweight = None
    if wanted.x:
        dx = in_order_of(x, turned(dsignal if filter.crops else lines.rows_of(dsignal), filter).to(x.dtype))
    if wanted.weight:
        dtaps = lines.correlate(dz, signal)
        dweight = in_order_of(weight, (dtaps if weight.ndim == 2 else dtaps.T.unsqueeze(1)).to(weight.dtype))
    dbias = dz.sum((0, 1)).to(bias.dtype) if wanted.bias and bias is not None else None
    dstate = None
    if wanted.state and state is not None:
        dstate = in_order_of(state, lines.state_of(dsignal).to(state.dtype))
    return dx, dweight, dbias, dstate


def update(call: Call) -> Tensor:
    """A decoding step. Its state is a cache, so no gradient flows into it or out of it."""
    decoding.check_shapes(fields_of(call, decoding.Arrays))
    x = call.x if call.x.ndim == 3 else call.x.unsqueeze(2)
    (batch, width, time), (count, _, length) = x.shape, call.conv_state.shape
    slots = torch.arange(batch, device=x.device) if call.conv_state_indices is None else call.conv_state_indices
    has_slot = (slots >= 0) & (slots < count)
    # The samples that have none share a spare slot.
    slots = torch.where(has_slot, slots, count).long()
    state = torch.cat([call.conv_state.detach(), call.conv_state.new_zeros(1, width, length)])
    old, order = state[slots], None
    if call.cache_seqlens is not None and length:
        order = call.cache_seqlens.long()[:, None, None] % length + torch.arange(length, device=x.device)
        old = old.gather(2, (order % length).expand_as(old))

    lookback = call.weight.shape[1] - 1
    inputs = Inputs(x.mT, call.weight.T, call.bias, old[..., length - lookback :].mT, lengths=has_slot * time)
    y = filtered(inputs, Filter(lookback, call.activation, call.slope), x.dtype).mT

    new = torch.cat([old, x.detach().to(old.dtype)], 2)[..., time:]
    if order is not None:
        new = new.scatter(2, ((order + time) % length).expand_as(new), new)
    call.conv_state.detach().copy_(state.index_put((slots,), new)[:count])
    return in_order_of(call.x, y if call.x.ndim == 3 else y.squeeze(2))


def last_rows(call: Call) -> Tensor:
    return _last_rows(Inputs(call.x, None, state=call.state, starts=call.starts, lengths=call.lengths), call.depth)


def _last_rows(inputs: Inputs, depth: int) -> Tensor:
    x, state, starts, lengths = inputs.x, inputs.state, inputs.starts, inputs.lengths
    count, time, width = count_sequences(inputs), x.shape[-2], x.shape[-1]
    checks.shape("state", state, (count, depth, width))
    before = x.new_zeros((count, depth, width)) if state is None else state.to(x.dtype)
    if starts is None and lengths is None:
        # `torch.jit.trace` gives sizes as tensors.
        skipped = (time - depth).clamp(min=0) if isinstance(time, Tensor) else max(time - depth, 0)
        recent = (x if x.ndim == 3 else x.unsqueeze(0))[:, skipped:]
        return torch.cat([before, recent], 1)[:, recent.shape[1] :].contiguous()
    if time == 0:
        return before.clone()
    sequence = torch.arange(count, device=x.device).unsqueeze(1)
    if starts is not None:
        x, starts = x.squeeze(0) if x.ndim == 3 else x, starts.to(x.device).clamp(0, time)
        lengths = starts[1:] - starts[:-1]
    assert lengths is not None
    times = lengths.to(x.device).clamp(0, time).unsqueeze(1) + torch.arange(-depth, 0, device=x.device)
    rows = x[sequence, times.clamp(min=0)] if starts is None else x[(starts[:-1, None] + times).clamp(0, time - 1)]
    return torch.where(times.unsqueeze(2) < 0, before[sequence, times.clamp(max=-1) + depth], rows)


def _taps(weight: Tensor, real: torch.dtype) -> Tensor:
    return (weight if weight.ndim == 2 else weight.squeeze(1).T).to(real)


def _trimmed(inputs: Inputs, filter: Filter, context: int) -> tuple[tuple[int, int], Filter]:
    """How many of the first and of the last taps reach past all the data, and the filter without them.

    A graph that is exported or traced keeps every tap, since it may be given longer inputs.
    """
    if torch.jit.is_tracing() or (context - 1) * filter.dilation < LONGEST_SHORT_CONTEXT or is_exporting():
        return (0, 0), filter
    reach = max(inputs.x.shape[-2] - 1, 0) // filter.dilation
    before = 0 if inputs.state is not None else max(filter.lookback - reach, 0)
    after = max(context - 1 - filter.lookback - reach, 0)
    dilation = filter.dilation if before + after < context - 1 else 1
    return (before, after), filter._replace(lookback=filter.lookback - before, dilation=dilation)


class _Lines:
    """The sequences, each after its state, laid out so that one convolution cannot mix them.

    Padded ones get a line each. Packed ones share a line, with as many places between them as the filter spans.
    """

    def __init__(self, inputs: Inputs, filter: Filter, taps: Tensor) -> None:
        x, starts, lengths, seq_idx = inputs.x, inputs.starts, inputs.lengths, inputs.seq_idx
        self.left_out, filter = _trimmed(inputs, filter, taps.shape[0])
        if any(self.left_out):
            taps = taps[self.left_out[0] : taps.shape[0] - self.left_out[1]]
        self.taps, self.dilation, self.depth = taps, filter.dilation, filter.depth()
        time, self.gap = x.shape[-2], (taps.shape[0] - 1) * filter.dilation
        self.is_batch, self.is_packed = x.ndim == 3, starts is not None
        # The first places of a padded line hold its state, and get no results.
        self.first = 0 if self.is_packed else self.depth
        steps = torch.arange(time, device=x.device)
        self.is_live = None if lengths is None else (steps < lengths.to(x.device).unsqueeze(1)).unsqueeze(2)
        self.links: list[Tensor] | None = None
        if seq_idx is not None:
            self.is_live = seq_idx.unsqueeze(2) >= 0
            numbers = seq_idx.unsqueeze(2)
            # The state has the number of the first row. The sum stands for that number even where there is no row.
            of_state = numbers[:, :1].sum(1, keepdim=True, dtype=numbers.dtype).expand(-1, self.depth, -1)
            self.links = [each == numbers for each in self._shifted(torch.cat([of_state, numbers], 1))]
        if starts is not None:
            starts, count = starts.to(x.device, torch.int64).clamp(0, time), starts.shape[0] - 1
            ends = steps.new_zeros(time + 1).scatter_add(0, starts[1:], torch.ones_like(starts[1:]))
            self.is_live = (steps < starts[-1]).unsqueeze(1)
            self.size = time + (count + 1) * self.gap
            self.row_places = steps + ends.cumsum(0)[:-1] * self.gap + self.depth
            firsts = starts[:-1] + torch.arange(count, device=x.device) * self.gap
            self.state_places = firsts.unsqueeze(1) + torch.arange(self.depth, device=x.device)

    def lay(self, rows: Tensor, state: Tensor | None) -> Tensor:
        real = self.taps.dtype
        rows = self._masked(rows.to(real))
        if self.is_packed:
            rows = rows.squeeze(0) if self.is_batch else rows
            line = rows.new_zeros((self.size, rows.shape[1])).index_put((self.row_places,), rows)
            if state is not None:
                line = line.index_put((self.state_places.flatten(),), state.to(real).flatten(0, 1))
            return line.unsqueeze(0)
        rows = rows if self.is_batch else rows.unsqueeze(0)
        if state is None:
            return functional.pad(rows, (0, 0, self.depth, 0))
        return torch.cat([state.to(real), rows], 1)

    def rows_of(self, lines: Tensor) -> Tensor:
        return self.results_of(self._from_first(lines))

    def results_of(self, convolved: Tensor) -> Tensor:
        rows = convolved[:, self.row_places] if self.is_packed else convolved
        return self._masked(rows if self.is_batch else rows[0])

    def state_of(self, lines: Tensor) -> Tensor:
        return lines[0][self.state_places] if self.is_packed else lines.narrow(1, 0, self.depth)

    def convolve(self, lines: Tensor, bias: Tensor | None) -> Tensor:
        """The results at the places from `first` on."""
        bias = None if bias is None else bias.to(self.taps.dtype)
        if self.links is None:
            if lines.shape[1] == self.first or lines.numel() == 0:
                return self._from_first(lines) * self.taps[0] + (0 if bias is None else bias)
            return self._conv1d(lines, self.taps, (self.depth - self.first, self.gap - self.depth), bias)
        terms = [tap * rows for tap, rows in zip(self.taps.unbind(), self._read_by_each_tap(lines), strict=True)]
        return sum(terms[1:], terms[0] if bias is None else terms[0] + bias)

    def convolve_mirrored(self, dz: Tensor) -> Tensor:
        if self.links is None:
            if dz.numel() == 0:
                return dz * self.taps[0]
            return self._conv1d(dz, self.taps.flip(0), (self.gap - self.depth, self.depth), None)
        # Each tap's terms move back to the rows that it read.
        terms = [
            functional.pad(self.taps[tap] * torch.where(counts, self._from_first(dz), 0), (0, 0, tap, self.depth - tap))
            for tap, counts in enumerate(self.links)
        ]
        return sum(terms[1:], terms[0])

    def correlate(self, dz: Tensor, lines: Tensor) -> Tensor:
        """The gradient of all the caller's taps."""
        sums = [(self._from_first(dz) * rows).sum((0, 1)) for rows in self._read_by_each_tap(lines)]
        return functional.pad(torch.stack(sums), (0, 0, *self.left_out))

    def _read_by_each_tap(self, lines: Tensor) -> list[Tensor]:
        shifted = self._shifted(lines)
        if self.links is None:
            return shifted
        return [torch.where(counts, rows, 0) for counts, rows in zip(self.links, shifted, strict=True)]

    def _shifted(self, lines: Tensor) -> list[Tensor]:
        padded = functional.pad(lines, (0, 0, self.depth - self.first, self.gap - self.depth))
        places = lines.shape[1] - self.first
        return [padded.narrow(1, tap * self.dilation, places) for tap in range(self.taps.shape[0])]

    def _conv1d(self, lines: Tensor, taps: Tensor, padding: tuple[int, int], bias: Tensor | None) -> Tensor:
        """Each of the `(batch, time, width)` lines, with so many zeros before and after it."""
        padded, weight = functional.pad(lines.transpose(1, 2), padding), taps.T.unsqueeze(1)
        return functional.conv1d(padded, weight, bias, dilation=self.dilation, groups=taps.shape[1]).transpose(1, 2)

    def _from_first(self, lines: Tensor) -> Tensor:
        return lines.narrow(1, self.first, lines.shape[1] - self.first)

    def _masked(self, rows: Tensor) -> Tensor:
        return rows if self.is_live is None else torch.where(self.is_live, rows, 0)
