"""The fusions between the norms, under DistributedDataParallel with each rank's own statistics."""

import copy

import pytest
import torch
from nn.fusion.test_aliases import Dense, group_norm_network, pre_activation_network, residual_network
from nn.fusion.test_pooled_norm import stem
from nn.support import (
    WIDTH,
    Residual,
    as_large_on,
    assert_equal_in_float64,
    block_with,
    channels_last_pair,
    conv,
    graph_nodes,
    images,
    norm_calls,
    original_and_converted,
)

import eaves.nn


def train_with_every_fusion(rank, group):
    """Returns the autograd nodes of the converted model."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(stem(), residual_network(), pre_activation_network(), group_norm_network(), Dense())
    original, converted, x = channels_last_pair(model, "cpu")
    x = (x + rank * x.sin()).requires_grad_()
    with as_large_on("cpu"):
        for each in (original, converted):
            parallel = torch.nn.parallel.DistributedDataParallel(each, process_group=group, find_unused_parameters=True)
            optimizer = torch.optim.SGD(each.parameters(), lr=1e-3)
            for _ in range(3):
                optimizer.zero_grad()
                parallel(x).sin().sum().backward()
                optimizer.step()
        assert_equal_in_float64(converted.state_dict(), original.state_dict())
        return set(graph_nodes(copy.deepcopy(converted)(x)))


def test_a_converted_model_trains_as_the_original_does(ranks):
    fusions = {
        f"Eaves{name}Backward"
        for name in (
            "BatchNormMaxPool",
            "BatchNormWithAliasOfY",
            "BatchNormWithAliasOfX",
            "BatchNormPair",
            "GroupNormWithAlias",
        )
    }
    for nodes in ranks.run(train_with_every_fusion, size=2):
        assert fusions <= nodes


def with_an_auxiliary_head(self, x):
    y = self.conv(x)
    return self.bn2(y), self.relu(self.bn(self.side(y)))


def train_without_the_auxiliary_loss(rank, group):
    torch.manual_seed(0)
    _, converted = original_and_converted(block_with(with_an_auxiliary_head))
    before, optimizer = converted.bn.weight.detach().clone(), torch.optim.AdamW(converted.parameters(), lr=0.1)
    parallel = torch.nn.parallel.DistributedDataParallel(converted, process_group=group, find_unused_parameters=True)
    for _ in range(2):
        optimizer.zero_grad()
        result, _ = parallel(images() + rank)
        result.sin().sum().backward()
        optimizer.step()
    return converted.bn.weight.grad is None, torch.equal(converted.bn.weight, before)


def test_weight_decay_leaves_a_head_that_the_loss_ignores_alone(ranks):
    assert ranks.run(train_without_the_auxiliary_loss, size=2) == [(True, True)] * 2


def train_sharded(rank, group, converted_first):
    """Returns what the norms fuse, what `summary` says of that, and what is left of Eaves after `revert`."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import FSDPModule, fully_shard

    torch.manual_seed(0)
    stem = torch.nn.Sequential(conv(), torch.nn.BatchNorm2d(WIDTH), torch.nn.SiLU())
    original, converted = original_and_converted(torch.nn.Sequential(stem, Residual(), Residual(project=True)))
    converted = converted if converted_first else eaves.nn.revert(converted)
    for model in (original, converted):
        for block in (*model, model):
            fully_shard(block, mesh=DeviceMesh.from_group(group, "cpu"))
    converted, x = converted if converted_first else eaves.nn.convert(converted), images() + rank

    def step(model):
        with eaves.explain() as launches:
            y = model(x)
        y.sin().sum().backward()
        return (y, [parameter.grad.to_local() for parameter in model.parameters()]), norm_calls(launches)

    (found, calls), (expected, _) = step(converted), step(original)
    assert_equal_in_float64(found, expected)
    listed = ["+".join(row.fused) for row in eaves.nn.summary(converted)]
    eaves.nn.revert(converted)
    assert [type(each).__mro__[1:] for each in (*converted, converted)] == [
        type(each).__mro__[1:] for each in (*original, original)
    ]
    assert isinstance(converted[1], FSDPModule)
    return calls, listed, step(converted)[1]


@pytest.mark.parametrize("converted_first", [False, True])
def test_fully_shard_before_or_after_convert(ranks, converted_first):
    fused = ["silu", "relu", "add+relu", "relu", "", "add+relu"]
    assert ranks.run(train_sharded, converted_first, size=2) == [(fused, fused, [])] * 2
