"""The calls that are compared: each layer forward and backward, in shapes that reach each of its kernels.

The arrays are never read or written, so that their size costs no memory.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any

import ml_dtypes  # noqa: F401 (It gives NumPy the name "bfloat16".)
import numpy as np

import eaves


@dataclass
class Call:
    step: Callable[..., None]
    """Runs forward and backward, given a function that makes arrays like `x`, and the options."""
    shape: tuple[int, ...]
    dtype: str = "float32"
    layout: str = "contiguous"
    options: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.shape} {self.dtype} {self.layout} {self.options}"

    def run(self) -> None:
        self.step(self._array, **self.options)

    def _array(self) -> np.ndarray:
        axes = list(range(len(self.shape)))
        order = {"channels_last": [0, *axes[2:], 1], "transposed": axes[:-2] + axes[-2:][::-1]}.get(self.layout, axes)
        step = 2 if self.layout == "stepped" else 1
        itemsize = np.dtype(self.dtype).itemsize
        memory = np.empty(prod(self.shape) * step * itemsize + 128, np.uint8)
        start = -memory.ctypes.data % 64 + {"offset": itemsize, "unaligned": 1}.get(self.layout, 0)
        flat = np.ndarray(prod(self.shape), self.dtype, memory, start, (step * itemsize,))
        return flat.reshape([self.shape[axis] for axis in order]).transpose(np.argsort(order))


def _vector(shape: int | tuple[int, ...], dtype: Any = "float32") -> np.ndarray:
    return Call(print, tuple(np.atleast_1d(shape)), np.dtype(dtype).name)._array()


def _softmax(like_x: Callable[[], np.ndarray], log: bool = False, axis: Any = -1, **options: Any) -> None:
    name = "log_softmax" if log else "softmax"
    y = getattr(eaves, name)(like_x(), axis, out=like_x() if "accumulate" in options else None, **options)
    getattr(eaves, f"{name}_backward")(like_x(), y, axis)


def softmax() -> Iterator[Call]:
    for width in (2, 8, 21, 197, 1024, 5003, 50257, 128256, 1_000_000):
        yield Call(_softmax, ((32 << 20) // width, width), "bfloat16", options={"log": width > 5003})
    for shape in [(4 << 20, 8), (64, 1000), (8, 128256), (2048, 4096), (0, 5)]:
        yield Call(_softmax, shape)
    for shape, axis in [((16, 21, 512, 512), 1), ((3000, 9000), 0), ((21843, 49), 0), ((32, 64, 32, 32), (1, 2, 3))]:
        yield Call(_softmax, shape, options={"axis": axis})
    yield Call(_softmax, (32, 150, 128, 128), "float16", options={"axis": 1, "log": True})
    yield Call(_softmax, (4096, 1024), "float64")
    for layout in ("offset", "unaligned", "stepped", "transposed"):
        yield Call(_softmax, (4096, 1024), layout=layout)
    for options in [{"algorithm": "fast"}, {"zero_masked_rows": True}, {"dtype": "float16"}, {"accumulate": 0.5}]:
        yield Call(_softmax, (4096, 1024), options=options)


def _loss(like_x: Callable[[], np.ndarray], axis: int = -1, weighted: bool = False, **options: Any) -> None:
    x, name = like_x(), "log_prob" if "return_entropy" in options else "cross_entropy"
    target = _vector(tuple(np.delete(x.shape, axis)), "int64")
    target[...] = 0  # Those on the host are checked.
    options |= {"weight": _vector(x.shape[axis])} if weighted else {}
    y, *entropy, saved = getattr(eaves, name)(x, target, axis, return_saved=True, **options)
    getattr(eaves, f"{name}_backward")(y, x, saved, **dict(zip(["dentropy"], entropy, strict=False)))


def loss() -> Iterator[Call]:
    for shape in [(1 << 20, 19), (65536, 1000), (4096, 50257), (8, 151936)]:
        yield Call(_loss, shape, "bfloat16")
    yield Call(_loss, (16, 150, 128, 128), options={"axis": 1, "weighted": True, "label_smoothing": 0.1})
    yield Call(_loss, (9000, 300), options={"axis": 0, "reduction": "none"})
    yield Call(_loss, (2048, 262144), "bfloat16", options={"softcap": 30.0})
    yield Call(_loss, (4096, 151936), "bfloat16", options={"return_entropy": True})


def _lrn(like_x: Callable[[], np.ndarray], return_scale: bool = False, **options: Any) -> None:
    eaves.lrn(like_x(), return_scale=return_scale, **options)
    eaves.lrn_backward(like_x(), like_x(), **options)


def lrn() -> Iterator[Call]:
    for layout, dtype in [("contiguous", "float32"), ("channels_last", "float16")]:
        for region in ("across", "within"):
            for size in (3, 5, 21):
                yield Call(_lrn, (128, 96, 55, 55), dtype, layout, {"size": size, "region": region})
        yield Call(_lrn, (64, 3, 224, 224), dtype, layout)
    for options in [{"size": (2, 1)}, {"beta": 0.6}, {"return_scale": True}]:
        yield Call(_lrn, (128, 96, 55, 55), options=options)
    yield Call(_lrn, (4, 16, 32, 32, 32), "float64", options={"size": 3, "region": "within"})


def _batch_norm(
    like_x: Callable[[], np.ndarray],
    training: bool = True,
    residual: bool = False,
    padded: bool = False,
    **options: Any,
) -> None:
    x = like_x()
    channels = prod(x.shape[axis] for axis in np.atleast_1d(options.get("channel_axis", 1)))
    parameters = [_vector(channels) for _ in range(4)]
    options |= {"residual": like_x() if residual else None, "lengths": [9] * len(x) if padded else None}
    if x.dtype == np.int8:
        eaves.batch_norm(x, *parameters, out=like_x(), **options)
        return
    _, saved = eaves.batch_norm(x, *parameters, training, return_saved=True, **options)
    eaves.batch_norm_backward(like_x(), x, saved)


def _group_norm(like_x: Callable[[], np.ndarray], groups: int, residual: bool = False, **options: Any) -> None:
    x = like_x()
    parameters = _vector(x.shape[1]), _vector(x.shape[1])
    _, saved = eaves.group_norm(
        x, groups, *parameters, residual=like_x() if residual else None, return_saved=True, **options
    )
    eaves.group_norm_backward(like_x(), x, saved)


def group_norm() -> Iterator[Call]:
    for layout, dtype in [("contiguous", "float32"), ("channels_last", "bfloat16")]:
        for shape in [(8, 128, 256, 256), (32, 320, 64, 64), (64, 1280, 16, 16), (64, 96, 17, 17), (256, 512, 7, 7)]:
            yield Call(_group_norm, shape, dtype, layout, {"groups": 32, "activation": "silu"})
        yield Call(_group_norm, (64, 256, 56, 56), dtype, layout, {"groups": 1, "activation": "relu", "residual": True})
    yield Call(_group_norm, (1 << 16, 320), "float16", options={"groups": 32})


def _layer_norm(like_x: Callable[[], np.ndarray], rms: bool = False, skip: bool = False) -> None:
    x, name = like_x(), "rms_norm" if rms else "layer_norm"
    options = {"axis": 1, "skip": like_x() if skip else None, "return_sum": True, "return_saved": True}
    _, s, saved = getattr(eaves, name)(x, x.shape[1], _vector(x.shape[1]), **options)
    getattr(eaves, f"{name}_backward")(like_x(), s, saved, dsum=like_x() if skip else None)


def layer_norm() -> Iterator[Call]:
    for shape in [(1 << 18, 96), (8192, 768), (4096, 777), (4096, 4096), (512, 32768), (4, 1 << 20), (8, 192, 56, 56)]:
        yield Call(_layer_norm, shape, "float32")
        yield Call(_layer_norm, shape, "bfloat16", options={"rms": True, "skip": True})


def batch_norm() -> Iterator[Call]:
    shapes = [(256, 64, 112, 112), (256, 256, 14, 14), (256, 2048, 7, 7), (64, 65, 17, 17), (64, 3, 56, 56)]
    for layout, dtype in [("contiguous", "float32"), ("channels_last", "bfloat16")]:
        for shape in shapes:
            yield Call(_batch_norm, shape, dtype, layout, {"activation": "relu"})
        for options in [
            {},
            {"activation": "relu", "residual": True},
            {"activation": "silu"},
            {"activation": "relu", "training": False},
        ]:
            yield Call(_batch_norm, (64, 256, 56, 56), dtype, layout, options)
    yield Call(_batch_norm, (1 << 20, 64), "float64")
    yield Call(_batch_norm, (32, 256, 1000), "float16", options={"padded": True})
    yield Call(_batch_norm, (32, 16, 28, 28, 16), options={"channel_axis": (1, 4)})
    yield Call(_batch_norm, (32, 64, 28, 28), "int8", options={"activation": "relu"})


def _row_conv(
    like_x: Callable[[], np.ndarray], context: int, bias: bool = False, state: bool = False, **options: Any
) -> None:
    x = like_x()
    width = x.shape[-1]
    starts = np.linspace(0, len(x), 33).astype(np.int32) if x.ndim == 2 else None
    options = {"lookback": context - 1, "bias": _vector(width, x.dtype) if bias else None} | options
    options["state"] = _vector((len(x), context - 1, width), x.dtype) if state else None
    weight = _vector((context, width), x.dtype)
    eaves.row_conv(x, weight, starts, return_state=state, **options)
    eaves.row_conv_backward(like_x(), x, weight, starts, **options)


def row_conv() -> Iterator[Call]:
    for context, dtype in [(1, "float32"), (4, "bfloat16"), (20, "float32"), (20, "float16"), (80, "float32")]:
        yield Call(_row_conv, (32768, 1024), dtype, options={"context": context, "lookback": 0})
    for layout in ("contiguous", "transposed"):
        for options in [{}, {"bias": True, "activation": "silu"}, {"state": True}]:
            yield Call(_row_conv, (8, 2048, 2048), "bfloat16", layout, {"context": 4, **options})
    for context in (31, 51):
        yield Call(_row_conv, (32, 1001, 512), layout="transposed", options={"context": context, "lookback": 15})
    yield Call(_row_conv, (4, 1000, 33), "float64", options={"context": 5, "lengths": [1000, 0, 7, 500]})
    yield Call(_row_conv, (1 << 20, 1), options={"context": 5})
    for layout in ("contiguous", "transposed"):
        yield Call(_row_conv, (16, 4000, 512), layout=layout, options={"context": 3, "dilation": 64})


def _depthwise_conv(like_x: Callable[[], np.ndarray], size: int, **options: Any) -> None:
    x = like_x()
    weight, options = _vector((x.shape[1], 1, *[size] * (x.ndim - 2))), {"padding": size // 2, **options}
    eaves.depthwise_conv_backward(eaves.depthwise_conv(x, weight, **options), x, weight, **options)


def depthwise_conv() -> Iterator[Call]:
    for layout in ("channels_last", "contiguous"):
        for size, stride in [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (13, 1)]:
            yield Call(_depthwise_conv, (64, 96, 56, 56), "bfloat16", layout, {"size": size, "stride": stride})
        yield Call(_depthwise_conv, (8, 58, 75, 75), "float32", layout, {"size": 3, "activation": "silu"})
        yield Call(_depthwise_conv, (2, 64, 48, 48, 48), "float16", layout, {"size": 3})


def _pool(like_x: Callable[[], np.ndarray], is_max: bool) -> None:
    """Only `convert` reaches pooling, so this calls its planners."""
    from eaves.ops.pool import planner, problem

    x, options = like_x(), problem.Options((3, 3), (2, 2), (1, 1), False, is_max)
    planner.backward(*planner.forward(x, None, options, True), None, None, options, x.shape)


def pool() -> Iterator[Call]:
    for is_max in (True, False):
        yield Call(_pool, (256, 64, 112, 112), "bfloat16", "channels_last", {"is_max": is_max})


CALLS = {
    calls.__name__: calls
    for calls in (softmax, loss, lrn, batch_norm, group_norm, layer_norm, row_conv, depthwise_conv, pool)
}
