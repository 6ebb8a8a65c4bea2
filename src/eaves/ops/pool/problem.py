"""A pooling window, and the size of what it gives."""

from typing import NamedTuple

LARGEST_WINDOW = 25
"""The kernels unroll the window, and hold all its vectors at once."""


class Options(NamedTuple):
    """Each pair is for the height and then the width. The meanings are those of PyTorch."""

    size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    ceil_mode: bool
    is_max: bool
    counts_padding: bool = False
    """Whether an average divides by the padding's elements too."""

    def pooled_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        batch, channels, *plane = shape
        return batch, channels, *[self._pooled_length(axis, length) for axis, length in enumerate(plane)]

    def _pooled_length(self, axis: int, length: int) -> int:
        size, stride, padding = self.size[axis], self.stride[axis], self.padding[axis]
        last = (length + 2 * padding - size + (stride - 1 if self.ceil_mode else 0)) // stride
        # No window may start in the padding at the end.
        return last if last * stride >= length + padding else last + 1
