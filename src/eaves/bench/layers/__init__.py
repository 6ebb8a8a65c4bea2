"""Workloads as layers. Each layer has one file here, and one entry in `LAYERS`."""

from collections.abc import Sequence
from dataclasses import fields
from types import UnionType
from typing import Any, get_args, get_origin

from eaves.bench.layers.base import Arrays, Layer, Workload
from eaves.bench.layers.batch_norm import BatchNorm
from eaves.bench.layers.conv1d import CausalConv1d, DecodeStep, Depthwise
from eaves.bench.layers.depthwise_conv import DepthwiseConv
from eaves.bench.layers.group_norm import GroupNorm
from eaves.bench.layers.head import LinearCrossEntropy
from eaves.bench.layers.layer_norm import LayerNorm
from eaves.bench.layers.loss import CrossEntropy, LogProb
from eaves.bench.layers.lrn import Lrn
from eaves.bench.layers.row_conv import RowConv
from eaves.bench.layers.softmax import Softmax

__all__ = ["LAYERS", "Arrays", "Layer", "Workload", "layer_of", "name_of"]

LAYERS: dict[str, type[Layer]] = {
    layer.op: layer
    for layer in (
        Softmax,
        Lrn,
        BatchNorm,
        GroupNorm,
        LayerNorm,
        RowConv,
        CrossEntropy,
        LogProb,
        Depthwise,
        CausalConv1d,
        DecodeStep,
        DepthwiseConv,
        LinearCrossEntropy,
    )
}


_LABELS = {"op": str, "name": str | int, "series": str | int, "position": float}
"""The keys of a workload that are no fields of its layer, with their types."""


def layer_of(workload: Workload) -> Layer:
    """The layer that a workload describes.

    Raises:
        ValueError: It describes none. The message names the workload and what is wrong with it.
    """
    op = workload.get("op")
    try:
        if not isinstance(op, str) or op not in LAYERS:
            raise ValueError(f"op is {op!r}, and should be one of {', '.join(LAYERS)}.")
        types = _LABELS | {field.name: field.type for field in fields(LAYERS[op])}
        for key, value in workload.items():
            if key not in types:
                raise ValueError(f"{key} is no key of {op}, which has {', '.join(types)}.")
            if not _has_type(value, types[key]):
                raise ValueError(f"{key} is {value!r}, and should be of the type {_type_name(types[key])}.")
        layer = LAYERS[op](**{key: value for key, value in workload.items() if key not in _LABELS})
        layer.check_options()
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name_of(workload)}: {error}") from None
    return layer


def name_of(workload: Workload) -> str:
    return str(workload.get("name", workload.get("op")))


def _has_type(value: object, annotation: Any) -> bool:
    """Whether a value from JSON fits a field. An integer will do for a float or a bool."""
    if get_origin(annotation) is UnionType:
        return any(_has_type(value, member) for member in get_args(annotation))
    if get_origin(annotation) is Sequence:
        return isinstance(value, list | tuple) and all(_has_type(item, *get_args(annotation)) for item in value)
    return isinstance(value, int | annotation if annotation in (float, bool) else annotation)


def _type_name(annotation: Any) -> str:
    return annotation.__name__ if isinstance(annotation, type) else str(annotation).replace("collections.abc.", "")
