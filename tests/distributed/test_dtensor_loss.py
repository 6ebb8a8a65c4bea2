"""`causal_lm_loss` under PyTorch's own tensor parallelism."""

import pytest
import torch
from torch.distributed.tensor import DeviceMesh, DTensor, Shard
from torch.distributed.tensor.parallel import loss_parallel

from eaves.compat import causal_lm_loss


def train_shard(rank, group, logits, labels, items):
    shard = logits.chunk(2, -1)[rank].clone().requires_grad_()
    whole = DTensor.from_local(shard, DeviceMesh.from_group(group, "cpu"), [Shard(2)])
    with loss_parallel():
        loss = causal_lm_loss(whole, labels, logits.shape[-1], items)
        loss.backward()
    return loss.full_tensor().item(), shard.grad.tolist()


@pytest.mark.parametrize("items", [None, 8])
def test_sharded_logits_take_ordinary_labels(ranks, items):
    logits = torch.randn(2, 4, 10, generator=torch.Generator().manual_seed(0))
    labels = torch.tensor([[1, 9, -100, 4], [0, 5, 2, 7]])
    losses, gradients = zip(*ranks.run(train_shard, logits, labels, items, size=2), strict=True)
    rows = logits.requires_grad_()[:, :-1].flatten(0, 1)
    expected = torch.nn.functional.cross_entropy(rows, labels[:, 1:].flatten(), reduction="sum") / (items or 5)
    assert losses == pytest.approx([expected.item()] * 2)
    torch.testing.assert_close(torch.cat([*map(torch.tensor, gradients)], -1), *torch.autograd.grad(expected, logits))
