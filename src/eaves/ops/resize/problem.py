"""How the pixels of a resized image map to those of its source."""

from typing import NamedTuple


class Options(NamedTuple):
    """The meanings are those of PyTorch's `interpolate`."""

    is_linear: bool
    """Otherwise each pixel is that of the nearest source."""
    aligns_corners: bool
    height_factor: float | None = None
    width_factor: float | None = None
    """Where the caller gave a factor, the pixels lie that much closer, whatever the rounded length."""

    def step(self, axis: int, length: int, result_length: int) -> float:
        """How far apart two neighbouring results lie in the source, along the height (0) or the width (1)."""
        if self.aligns_corners:
            return (length - 1) / (result_length - 1) if result_length > 1 else 0.0
        factor = self.width_factor if axis else self.height_factor
        return 1 / factor if factor else length / result_length
