"""Which calls of `interpolate` run on Eaves, and that all give what PyTorch's do."""

import copy

import pytest
import torch
from nn.support import WIDTH, as_large_on, block_with, channels_last_pair, compare, graph_nodes, needs_gpu
from torch import nn
from torch.nn import functional as F

import eaves.nn

TAKEN = [
    {"scale_factor": 2},
    {"size": (28, 12)},
    {"size": 17, "mode": "bilinear"},
    {"size": [9, 20], "mode": "bilinear", "align_corners": True},
    {"scale_factor": (1.7, 2.0), "mode": "bilinear", "align_corners": False},
]
LEFT = [
    {"scale_factor": 3},
    {"size": (4, 12), "mode": "bilinear"},
    {"scale_factor": 2, "mode": "bicubic"},
    {"scale_factor": 2, "mode": "bilinear", "antialias": True},
    {"scale_factor": 1.7, "mode": "bilinear", "recompute_scale_factor": True},
]


def resizing(**options):
    def forward(self, x):
        return F.interpolate(self.bn(x), **options)

    return block_with(forward)


@pytest.mark.parametrize("options", TAKEN + LEFT, ids=str)
def test_calls(as_if_large, options):
    model = resizing(**options)
    original, converted, x = channels_last_pair(model, as_if_large)
    for each in (x, x.contiguous()):
        compare(original, converted, each)
        assert converted(each).stride() == original(each).stride()
    assert ("EavesResizeBackward" in graph_nodes(converted(x))) == (options in TAKEN)


def test_the_module(as_if_large):
    original, converted, x = channels_last_pair(
        nn.Sequential(nn.Conv2d(WIDTH, 2, 1), nn.Upsample(None, 2), nn.BatchNorm2d(2)), as_if_large
    )
    compare(original, converted, x)
    assert "EavesResizeBackward" in graph_nodes(converted(x))


def test_pytorch_words_the_errors(as_if_large):
    model = resizing(scale_factor=2, align_corners=True)
    _, converted, x = channels_last_pair(model, as_if_large)
    with pytest.raises(ValueError, match="align_corners option can only be set"):
        converted(x)


@needs_gpu
def test_the_type_under_autocast():
    original = nn.Sequential(nn.BatchNorm2d(WIDTH), nn.Upsample(None, 2, "bilinear")).cuda()
    converted, x = eaves.nn.convert(copy.deepcopy(original)), torch.randn(2, WIDTH, 5, 6, device="cuda").half()
    with as_large_on("cuda"), torch.autocast("cuda"):
        torch.testing.assert_close(converted(x), original(x), rtol=2e-3, atol=2e-3)
        assert "EavesResizeBackward" in graph_nodes(converted(x))
