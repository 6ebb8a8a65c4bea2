"""One ordinary call of each layer, for tests of what they all promise. Each takes `(any, 6, any)` arrays."""

import numpy as np

import eaves

SHAPE = (4, 6, 40)
_WINDOWS = np.cos(np.arange(18.0)).reshape(6, 1, 3)

CALLS = {
    "softmax": lambda x, **options: eaves.softmax(x, **options),
    "lrn": lambda x, **options: eaves.lrn(x, 3, 1.0, **options),
    "batch_norm": lambda x, **options: eaves.batch_norm(x, None, None, np.arange(6.0), activation="relu", **options),
    "group_norm": lambda x, **options: eaves.group_norm(x, 2, np.arange(6.0), activation="silu", **options),
    "cross_entropy": lambda x, **options: _gradient_of_loss(eaves.cross_entropy, x, **options),
    "log_prob": lambda x, **options: _gradient_of_loss(eaves.log_prob, x, **options),
    "layer_norm": lambda x, **options: eaves.layer_norm(x, 6, np.arange(6.0), axis=1, **options),
    "depthwise_conv": lambda x, **options: eaves.depthwise_conv(x, _WINDOWS, padding=1, **options),
    "row_conv": lambda x, **options: eaves.row_conv(x, _taps(x), lookback=1, **options),
}


def _taps(x):
    width = x.shape[-1] if hasattr(x, "shape") else SHAPE[-1]
    return np.cos(np.arange(3.0 * width)).reshape(3, width)


def _gradient_of_loss(loss, x, **options):
    """A loss has no result of the size of x, so this runs both directions and returns dx."""
    shape = x.shape if isinstance(getattr(x, "shape", None), tuple) else SHAPE
    target = np.indices((shape[0], shape[-1])).sum(0) % 6
    y, saved = loss(x, target, 1, return_saved=True)
    return getattr(eaves, f"{loss.__name__}_backward")(y, x, saved, **options)
