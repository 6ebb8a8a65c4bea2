"""Synchronized batch norm against one process on the joined data."""

import copy
import os

import numpy as np
import pytest
import torch
from backends import Torch, float16, float32, float64, random
from batch_norm_cases import Case, channels_last
from ranks import Ranks, counting_collectives

import eaves
from eaves.ops.batch_norm import planner


def train_share(rank, group, device, case, cuts, manual):
    backend, rows = Torch(device), slice(*[0, *cuts, None][rank : rank + 2])
    # Odd ranks hold their share in another order.
    arrange = channels_last if rank % 2 else np.asarray
    x, dy, residual = (a if a is None else backend.put(arrange(a[rows])) for a in (case.x, case.dy, case.residual))
    mean, var, weight, bias = map(backend.put, case.parameters)
    leaves = [each.requires_grad_(not manual) for each in (x, weight, bias, residual) if each is not None]
    options = {"residual": residual, "lengths": case.lengths and case.lengths[rows], "group": group, **case.options}
    with counting_collectives() as sent:
        y, saved = eaves.distributed.batch_norm(x, mean, var, weight, bias, return_saved=True, **options)
        gradients = eaves.batch_norm_backward(dy, x, saved) if manual else torch.autograd.grad(y, leaves, dy)
    found = {"y": y, "running_mean": mean, "running_var": var, "mean": saved.mean, "var": saved.var}
    found |= zip(("dx", "dweight", "dbias", "dresidual"), gradients[: len(leaves)], strict=False)
    return {name: backend.get(tensor) for name, tensor in found.items()}, sent


def check(ranks, device, case, cuts, manual=False):
    shares, sent = zip(*ranks.run(train_share, device, case, cuts, manual, size=len(cuts) + 1), strict=True)
    joined = {}
    for name in shares[0]:
        parts = [share[name] for share in shares]
        if name in ("y", "dx", "dresidual"):
            joined[name] = np.concatenate(parts)
        elif name in ("dweight", "dbias"):
            joined[name] = sum(parts)
        else:
            assert len({part.tobytes() for part in parts}) == 1, f"the ranks disagree on {name}"
            joined[name] = parts[0]
    case.compare(joined)
    row = joined["mean"].nbytes
    assert all(each == ([8 + 3 * row + -3 * row % 8, 2 * row] if case.training else []) for each in sent)


@pytest.mark.parametrize(
    ("shape", "dtype", "cuts", "options"),
    [
        ((7, 5, 6, 6), float32, [2], {}),
        ((7, 16, 6, 6), float32, [3, 3], {"activation": "relu", "residual": True}),
        ((7, 3, 9), float32, [0, 1, 5], {"activation": "silu", "lengths": [9, 0, 3, 9, 1, 0, 0]}),
        ((7, 5, 6, 6), float32, [2], {"training": False}),
        ((9, 4), float64, [1, 8], {}),
    ],
)
def test_unequal_and_empty_shares(ranks, device, shape, dtype, cuts, options):
    check(ranks, device, Case(random(shape, dtype), **options), cuts)


def test_the_backward_function_synchronizes_too(ranks, device):
    check(ranks, device, Case(random((7, 16, 6, 6)), activation="relu", residual=True), [3], manual=True)


def test_ranks_whose_means_dwarf_the_spread(ranks, device):
    check(ranks, device, Case(random((7, 5, 6, 6)) + np.float32(1e5)), [1, 4])


def test_more_float16_values_than_float16_can_count(ranks, device):
    check(ranks, device, Case(random((4, 2, 40_000), float16, scale=300)), [1])


def track(rank, group, device, shares, momentum):
    backend = Torch(device)
    norm = eaves.nn.SyncBatchNorm(1, momentum=momentum, affine=False, process_group=group, device=device)
    norm.num_batches_tracked.fill_(9)
    norm(backend.put(np.array(shares[rank], float32))[:, None])
    return norm.running_mean.item(), norm.running_var.item(), norm.num_batches_tracked.item()


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize(
    ("shares", "expected"), [([[0], [], [3, 6]], (0.3, 1.8, 10)), ([[], [5]], (0.5, 1, 10)), ([[], []], (0, 1, 10))]
)
def test_ranks_with_one_value_or_none(ranks, device, shares, expected, momentum):
    assert ranks.run(track, device, shares, momentum, size=len(shares)) == [pytest.approx(expected)] * len(shares)


def test_counts_are_sent_as_exact_integers(device):
    x = torch.ones(2**24 + 1, 1, dtype=torch.float16, device=device)
    assert planner.summarise(x, None, (1,))[:2].view(torch.int64).item() == 2**24 + 1


def curvature(x, function, **options):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(function(x, activation="silu", **options).pow(3).sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)[0]


def curvature_of_share(rank, group, x):
    return curvature(torch.tensor(x).split(3)[rank], eaves.distributed.batch_norm, group=group).numpy()


def test_second_derivatives(ranks):
    x = random((5, 2, 3), float64)
    expected = curvature(torch.tensor(x), eaves.batch_norm)
    np.testing.assert_allclose(np.concatenate(ranks.run(curvature_of_share, x, size=2)), expected, rtol=1e-8)


def test_without_a_group_it_is_the_plain_function():
    x = random((5, 4))
    np.testing.assert_array_equal(eaves.distributed.batch_norm(x), eaves.batch_norm(x))


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (torch.nn.Conv2d(4, 4, 3, padding=1, bias=False) for _ in range(2))
        self.first_norm, self.second_norm = torch.nn.BatchNorm2d(4), torch.nn.BatchNorm2d(4, momentum=None)

    def forward(self, x):
        return torch.relu(self.second_norm(self.second(torch.relu(self.first_norm(self.first(x))))) + x)


def train_network(rank, group, device, cuts):
    """Both the converted network on this rank's shares, and PyTorch's own on the whole batches."""
    torch.manual_seed(0)
    whole, batches = Block().to(device, torch.float64), torch.randn(3, 7, 4, 5, 5).to(device, torch.float64)
    converted = eaves.nn.convert(copy.deepcopy(whole), sync=True, group=group)
    parallel = torch.nn.parallel.DistributedDataParallel(converted, process_group=group)
    shares = batches.tensor_split(cuts, 1)
    for model, inputs, scale in ((whole, batches, 1), (parallel, shares[rank], len(shares))):
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        for x in inputs:
            optimizer.zero_grad()
            (model(x).square().sum() * scale).backward()
            optimizer.step()
    torch.testing.assert_close(converted.state_dict(), whole.state_dict(), rtol=1e-9, atol=1e-10)
    return type(converted.first_norm)


@pytest.mark.parametrize("cuts", [[2], [1, 3, 6]])
def test_a_converted_network_under_distributed_data_parallel(ranks, device, cuts):
    assert set(ranks.run(train_network, device, cuts, size=len(cuts) + 1)) == {eaves.nn.SyncBatchNorm}


def wrap_pytorchs_module(rank, group):
    eaves.nn.SyncBatchNorm(2)
    with pytest.raises(ValueError, match="only work with GPU modules"):
        torch.nn.parallel.DistributedDataParallel(torch.nn.SyncBatchNorm(2), process_group=group)


def test_pytorchs_own_module_is_still_refused_on_cpus(ranks):
    ranks.run(wrap_pytorchs_module, size=2)


def lose_a_rank(rank, group):
    module, x = eaves.nn.SyncBatchNorm(3), torch.randn(4, 3)
    module(x)
    before = copy.deepcopy(module.state_dict())
    torch.distributed.barrier()
    if rank == 1:
        os._exit(1)
    with pytest.raises(RuntimeError):
        module(x)
    return all(torch.equal(tensor, before[name]) for name, tensor in module.state_dict().items())


def test_when_a_rank_dies_the_others_raise_and_keep_their_statistics():
    with Ranks(3, timeout=20) as ranks:
        assert ranks.run(lose_a_rank) == [True, None, True]


def test_one_nccl_rank_on_cuda(nccl_rank):
    check(nccl_rank, "cuda", Case(channels_last(random((32, 64, 14, 14))), activation="relu", residual=True), [])


def replay_a_step(rank, group, case):
    backend, graph = Torch("cuda"), torch.cuda.CUDAGraph()
    x, dy, mean, var, weight, bias = map(backend.put, (case.x, case.dy, *case.parameters))

    def step(x, mean, var):
        y = eaves.distributed.batch_norm(x, mean, var, weight, bias, group=group, **case.options)
        return y.detach(), *torch.autograd.grad(y, x, dy)

    step(x.clone().requires_grad_(), mean.clone(), var.clone())
    source = torch.zeros_like(x).requires_grad_()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        y, dx = step(source, mean, var)
    source.detach().copy_(x)
    graph.replay()
    return {name: backend.get(tensor) for name, tensor in {"y": y, "dx": dx, "running_var": var}.items()}


def test_a_cuda_graph_captures_the_collectives(nccl_rank):
    case = Case(channels_last(random((32, 64, 14, 14))), activation="relu")
    case.compare(*nccl_rank.run(replay_a_step, case))
