"""Row convolution of a signal that comes in chunks."""

from typing import Any

from eaves.ops.common import activations
from eaves.ops.row_conv import planner
from eaves.ops.row_conv.op import filter_of, row_conv
from eaves.runtime import checks
from eaves.runtime.arrays import as_array


class RowConvStream:
    """Runs `row_conv` over chunks of `(time, width)` or `(batch, time, width)`, with any lookahead.

    Joined, the results of `push` and `flush` equal `row_conv` on the whole. The caller may reuse a chunk's memory.

    Args:
        weight: As for `row_conv`, like all the other arguments. The stream follows updates of `weight` and `bias`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: A shape or an option is wrong.
    """

    def __init__(
        self,
        weight: Any,
        *,
        lookback: int,
        dilation: int = 1,
        bias: Any = None,
        activation: activations.Argument = None,
    ) -> None:
        checks.given("weight", weight)
        filter = filter_of(lookback, activation, dilation)
        self._lookback = filter.lookback
        self._weight = weight = as_array("weight", weight)
        # Stored pickles hold these attributes, so their names must stay.
        self._context, width = planner.filter_shape(weight, self._lookback)
        bias = None if bias is None else as_array("bias", bias)
        checks.shape("bias", bias, (width,))
        self._options: dict[str, Any] = {"bias": bias, "activation": activation, "dilation": filter.dilation}
        self._nothing = (weight if weight.ndim == 2 else weight[:, 0].T)[:0]
        self._history: Any = None  # The last (context - 1) * dilation rows, with zeros before the first.
        self._batch: tuple[int, ...] = ()
        self._owed = 0  # Rows that were pushed, and whose results wait for their lookahead.

    def push(self, chunk: Any) -> Any:
        """Take the next rows, and return those whose lookahead is now complete: possibly none.

        Raises:
            ValueError: The chunk's width is not the filter's, or its batch is not that of the last chunk.
        """
        chunk = as_array("chunk", chunk)
        if self._history is not None and tuple(chunk.shape[:-2]) != self._batch:
            expected = ", ".join(map(str, (*self._batch, "time", self._history.shape[-1])))
            raise ValueError(f"chunk must have shape ({expected}) until the next flush, not {tuple(chunk.shape)}")
        # A causal filter gives the same rows, late by the lookahead.
        causal = self._context - 1
        late, self._history = row_conv(
            chunk, self._weight, lookback=causal, state=self._history, return_state=True, **self._options
        )
        self._batch, pending = tuple(chunk.shape[:-2]), self._owed + chunk.shape[-2]
        self._owed = min(pending, (causal - self._lookback) * self._options.get("dilation", 1))
        return _last(late, pending - self._owed)

    def flush(self) -> Any:
        """Return the remaining rows, as the end of the signal, and start afresh."""
        if self._history is None:
            return self._nothing
        rows = row_conv(self._history, self._weight, lookback=self._lookback, **self._options)
        rest = _last(rows if self._batch else rows[0], self._owed)
        self._history, self._owed, self._nothing = None, 0, _last(rest, 0)
        return rest


def _last(rows: Any, count: int) -> Any:
    time = rows.shape[-2]
    if count == time:
        return rows
    kept = slice(time - count, time) if count else slice(0, 0)
    return rows[kept] if rows.ndim == 2 else rows[:, kept]
