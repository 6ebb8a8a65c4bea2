"""A linear layer of an odd width runs on a padded weight, and the caller sees nothing of that."""

import copy

import pytest
import torch
from nn.support import graph_nodes
from torch import nn
from torch.nn import functional as F

import eaves.nn
from eaves.nn.fusion.operations.padded_linear import FEWEST_FEATURES, FEWEST_ROWS


class Classifier(nn.Module):
    def __init__(self, width, bias=True, features=FEWEST_FEATURES):
        super().__init__()
        self.norm, self.head = nn.LayerNorm(features, elementwise_affine=False), nn.Linear(features, width, bias)

    def forward(self, x, labels):
        logits = self.head(self.norm(x))
        return logits, F.cross_entropy(logits.view(-1, logits.shape[-1]), labels.view(-1))


def is_padded(model, device, rows=FEWEST_ROWS, autocast=True):
    """This also compares the results and the gradients with the original's."""
    model, outcomes = model.to(device), []
    x = torch.randn(2, rows // 2, model.head.in_features, device=device, dtype=model.head.weight.dtype).requires_grad_()
    labels = torch.randint(model.head.out_features, x.shape[:2], device=device)
    for each in (model, eaves.nn.convert(copy.deepcopy(model))):
        with torch.autocast(device, torch.bfloat16, autocast):
            logits, loss = each(x, labels)
        outcomes.append((logits, *torch.autograd.grad(loss, [x, *each.parameters()])))
    for expected, found in zip(*outcomes, strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=0.02 * expected.abs().max().item(), check_stride=True)
    return "ConstantPadNdBackward0" in graph_nodes(logits)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("width", [13, 20])
def test_under_autocast(as_if_large, width, bias):
    assert is_padded(Classifier(width, bias), as_if_large)


def test_with_half_weights(as_if_large):
    assert is_padded(Classifier(13).bfloat16(), as_if_large, autocast=False)


def test_where_padding_would_not_pay(as_if_large):
    assert not is_padded(Classifier(16), as_if_large)
    assert not is_padded(Classifier(13), as_if_large, autocast=False)
    assert not is_padded(Classifier(13), as_if_large, rows=FEWEST_ROWS // 2)
    assert not is_padded(Classifier(13, features=FEWEST_FEATURES // 2), as_if_large)
