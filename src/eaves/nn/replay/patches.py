"""Runs the convolution that embeds an image's patches, as ViT's and ConvNeXt's first one does, as a linear layer.

cuDNN has no fast kernel for three channels under a large window. Patches that do not overlap need only one copy to
become the rows of a matrix, and that copy also makes autocast's cast.
"""

import torch
from torch import Tensor, fx
from torch.nn import functional

from eaves.nn.convolution import gives_channels_last
from eaves.nn.fusion import sizes
from eaves.nn.inputs import HALVES, suggests_channels_last
from eaves.nn.replay.nodes import apply_edits, arguments, example_of, is_steady, replace_with

_MOST_CHANNELS = 4
_SMALLEST_PATCH = 4


def embed_by_product(graph: fx.Graph) -> None:
    apply_edits(graph, _patch_embedding)


def _patch_embedding(layer: fx.Node) -> None:
    match arguments(layer, "conv2d"):
        case [x, weight, bias, [*stride], [0, 0], [1, 1], 1] if is_steady(x) and example_of(x).ndim == 4:
            images, result, (_, channels, *window) = example_of(x), example_of(layer), example_of(weight).shape
        case _:
            return
    has_patches = window == stride and min(window) >= _SMALLEST_PATCH and channels <= _MOST_CHANNELS
    is_covered = all(side % length == 0 for side, length in zip(images.shape[2:], window, strict=True))
    is_large = images.device.type == sizes.DEVICE_TYPE and images.numel() >= sizes.FEWEST_ELEMENTS_IN_GRAPH
    if has_patches and is_covered and is_large and result.dtype in HALVES:
        replace_with(layer, _embed_patches, x, weight, bias, result.dtype)


def _embed_patches(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    _, _, height, width = weight.shape
    patches = x.unflatten(3, (-1, width)).unflatten(2, (-1, height)).permute(0, 2, 4, 1, 3, 5)
    is_channels_last = gives_channels_last(x, weight)
    if suggests_channels_last(x):  # The copy is fastest if it keeps the order within a patch.
        patches, weight = patches.movedim(3, -1), weight.movedim(1, -1)
    rows = patches.to(dtype, memory_format=torch.contiguous_format, copy=True).flatten(3)
    y = functional.linear(rows, weight.flatten(1), bias).movedim(-1, 1)
    return y if is_channels_last else y.contiguous()
