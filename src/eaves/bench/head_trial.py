"""The check of a head and its loss. A mean needs every row, so the definition runs on the device, in PyTorch."""

from functools import cached_property
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from eaves.bench.devices.base import Array
from eaves.bench.trial import Contender, Trial, assert_named_close
from eaves.runtime.accuracy import Expected

_BLOCK_ROWS = 256
_SAMPLED = 64
"""The gradients are checked in about this many rows of x, and as many of the weight."""


class HeadTrial(Trial):
    def check(self, contender: Contender) -> None:
        assert contender.train is not None
        self._compare("y", contender.forward())
        for name, result in contender.train().items():
            self._compare(name, result)

    def _sample(self, name: str, array: Array) -> NDArray[Any]:
        part = array[_sampled(len(array))] if array.ndim else array
        return self.device.download(part) if isinstance(part, Tensor) else part

    def _compare(self, name: str, result: Tensor) -> None:
        assert_named_close(name, self._sample(name, result), self._expected[name])

    @cached_property
    def _expected(self) -> dict[str, Expected]:
        x, weight, target = self.inputs["x"], self.inputs["linear_weight"], self.inputs["target"]
        rows, classes = _sampled(len(x)), _sampled(len(weight))
        losses, columns = [], []
        for block, targets in zip(x.split(_BLOCK_ROWS), target.split(_BLOCK_ROWS), strict=True):
            loss, dlogits = _definition(block, weight, targets)
            losses.append(loss)
            columns.append(dlogits[:, classes].clone())
        y = self.device.download(torch.cat(losses).mean())
        return {
            "y": Expected(y, y),
            "dx": self._product(_definition(x[rows], weight, target[rows])[1], weight),
            "dlinear_weight": self._product(torch.cat(columns).T, x),
        }

    def _product(self, dlogits: Tensor, other: Tensor) -> Expected:
        """The logits and their gradient are both rounded to the type of x before they are used."""
        dlogits, wide, info = dlogits / len(self.inputs["x"]), other.double(), torch.finfo(other.dtype)
        value, size = dlogits @ wide, dlogits.abs() @ wide.abs()
        slack = 2 * info.eps * size + info.eps * info.smallest_normal * wide.abs().sum(0)
        return Expected(*map(self.device.download, (value, size, slack)))


def _definition(x: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its gradient with respect to the logits, in float64."""
    log_p, index = (x @ weight.T).double().log_softmax(1), target[:, None]
    return -log_p.gather(1, index), log_p.exp().scatter_add(1, index, -torch.ones_like(index, dtype=log_p.dtype))


def _sampled(length: int) -> slice:
    """Evenly spaced, and up to the last index."""
    step = max(1, length // _SAMPLED)
    return slice((length - 1) % step, None, step)
