"""The fusions between the norms, under DistributedDataParallel with each rank's own statistics."""

import copy
from unittest import mock

import torch
from nn.fusion.test_forks import Dense, group_norm_network, pre_activation_network, residual_network
from nn.fusion.test_pooled_norm import stem
from nn.support import assert_equal_in_float64, channels_last_pair, graph_nodes

from eaves.nn.fusion import neighbours


def train_with_every_fusion(rank, group):
    """Returns the autograd nodes of the converted model."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(stem(), residual_network(), pre_activation_network(), group_norm_network(), Dense())
    original, converted, x = channels_last_pair(model, "cpu")
    x = (x + rank * x.sin()).requires_grad_()
    with mock.patch.multiple(neighbours, DEVICE_TYPE="cpu", FEWEST_ELEMENTS=1):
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
