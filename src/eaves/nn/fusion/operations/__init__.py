"""The operations: one file for each layer or family of steps. Importing one registers its calls in `calls.py`."""

from eaves.nn.fusion.operations import (  # noqa: F401
    activation,
    arithmetic,
    batch_norm,
    conv1d,
    depthwise,
    elementwise,
    group_norm,
    head,
    layer_norm,
    linear,
    loss,
    lrn,
    pool,
    resize,
    softmax,
    written_activation,
)
