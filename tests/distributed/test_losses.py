"""The sharded losses against the definition on the joined logits."""

import copy

import numpy as np
import pytest
import torch
from backends import Torch, bfloat16, float32, float64, random
from loss_cases import FORMULAS, targets_for
from nn.support import language_model
from ranks import counting_collectives

import eaves
from eaves.ops.loss import reference
from eaves.runtime.accuracy import assert_close


def train_shard(rank, group, device, name, x, target, axis, cuts, gradients, options):
    backend, shard = Torch(device), np.split(x, cuts, axis)[rank]
    if "weight" in options:
        options = options | {"weight": backend.put(np.split(options["weight"], cuts)[rank])}
    # Odd ranks hold their shard in Fortran order, which must not renumber its rows, and write their gradient over it.
    leaf = backend.put(np.asfortranarray(shard) if rank % 2 else shard).requires_grad_()
    options = options | {"offset": [0, *cuts][rank], "group": group, "inplace_backward": rank % 2}
    with counting_collectives() as sent:
        results = getattr(eaves.distributed, name)(logits := leaf.clone(), backend.put(target), axis, **options)
        results = results if isinstance(results, tuple) else (results,)
        torch.autograd.backward(results, [backend.put(each) for each in gradients])
    assert torch.equal(logits, leaf.grad if rank % 2 else leaf)
    return [backend.get(each) for each in results], backend.get(leaf.grad), sent


def check(ranks, device, x, axis, cuts, formula):
    target, options, real = targets_for(x, axis), dict(FORMULAS[formula]), float64 if x.dtype == float64 else float32
    name = "log_prob" if "return_entropy" in options else "cross_entropy"
    if "weight" in options:
        options["weight"] = np.linspace(0, 2, x.shape[axis])
    *expected, saved = getattr(reference, name)(x, target, axis, return_saved=True, **options)
    dy, *dentropy = gradients = [random(np.shape(each.value), real, seed=seed) for seed, each in enumerate(expected)]
    outcomes = ranks.run(train_shard, device, name, x, target, axis, cuts, gradients, options, size=len(cuts) + 1)
    results, dxs, sent = zip(*outcomes, strict=True)
    for on_each_rank, definition in zip(zip(*results, strict=True), expected, strict=True):
        assert len({each.tobytes() for each in on_each_rank}) == 1
        assert_close(on_each_rank[0], definition)
    more = {"dentropy": dentropy[0]} if dentropy else {}
    assert_close(np.concatenate(dxs, axis), getattr(reference, f"{name}_backward")(dy, x, saved, **more))
    assert all(each == [8 * real.itemsize * target.size] for each in sent)


@pytest.mark.parametrize("formula", FORMULAS)
def test_each_formula_with_unequal_and_empty_shards(ranks, device, formula):
    check(ranks, device, random((3, 5, 100), scale=3), -1, [37, 37, 99], formula)


@pytest.mark.parametrize(
    ("shape", "axis", "cuts", "dtype"),
    [((3, 90_001), -1, [0, 70_000], bfloat16), ((2, 21, 4, 8), 1, [4], float64), ((0, 5), -1, [2], float32)],
)
def test_other_shapes(ranks, device, shape, axis, cuts, dtype):
    check(ranks, device, random(shape, dtype, scale=3), axis, cuts, "weighted")


def test_a_shard_of_nothing_but_masked_classes(ranks, device):
    x = random((6, 100))
    x[:, 50:] = -np.inf
    check(ranks, device, x, -1, [50], "entropy")


def test_one_nccl_rank_on_cuda(nccl_rank):
    check(nccl_rank, "cuda", random((5, 3000)), -1, [], "mean")


def three_logits(rank, group, target):
    x = torch.tensor([[[1.0]], [[]], [[2.0, 3.0]]][rank])
    try:
        return eaves.distributed.cross_entropy(x, [target], offset=[0, 1, 1][rank], group=group).item()
    except ValueError as error:
        return str(error)


def test_every_rank_gets_the_loss_or_the_error(ranks):
    assert ranks.run(three_logits, 2, size=3) == pytest.approx([0.407606] * 3)
    assert all("exactly one rank's shard" in message for message in ranks.run(three_logits, 3, size=3))


def with_dtensors(rank, group):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    torch.manual_seed(0)
    mesh, x, target = init_device_mesh("cpu", (4,)), torch.randn(4, 8), torch.arange(4)
    sharded = distribute_tensor(x, mesh, [Shard(1)])
    with pytest.raises(TypeError, match=r"eaves\.distributed"):
        eaves.cross_entropy(sharded, target)
    with pytest.raises(TypeError, match="to_local"):
        eaves.distributed.cross_entropy(sharded, target, offset=0)
    loss = eaves.cross_entropy(sharded, distribute_tensor(target, mesh, [Replicate()]))
    torch.testing.assert_close(loss.full_tensor(), eaves.cross_entropy(x, target))


def test_a_dtensor_gets_the_right_result_or_directions(ranks):
    ranks.run(with_dtensors)


def test_without_a_group_it_is_the_plain_function():
    x, target = torch.from_numpy(random((3, 8))), [1, 2, 3]
    assert torch.equal(eaves.distributed.cross_entropy(x, target, offset=0), eaves.cross_entropy(x, target))
    assert torch.equal(eaves.distributed.log_prob(x, target, offset=0), eaves.log_prob(x, target))
    with pytest.raises(ValueError, match="offset must be 0 without a process group"):
        eaves.distributed.log_prob(x, target, offset=8)


def train_without_logits(rank, group, wrapper):
    """Returns whether the logits were left out. The head is tied to the embedding."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    original, outcomes = language_model("LlamaForCausalLM", tie_word_embeddings=True).train(), []
    tokens = torch.randint(101, (2, 2, 2, 9))[rank]
    for model in (original, eaves.nn.convert(copy.deepcopy(original), keep_logits=False)):
        if wrapper == "fully_shard":
            for block in (*model.model.layers, model):
                fully_shard(block, mesh=DeviceMesh.from_group(group, "cpu"), reshard_after_forward=True)
        else:
            model = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
        for batch in tokens:
            output = model(batch, labels=batch, use_cache=False)
            output.loss.backward()
        gradients = [each.grad.to_local() if wrapper == "fully_shard" else each.grad for each in model.parameters()]
        outcomes.append((output.loss, gradients))
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-5)
    return output.logits is None


@pytest.mark.parametrize("wrapper", ["DistributedDataParallel", "fully_shard"])
def test_a_language_model_without_logits_on_two_ranks(ranks, wrapper):
    pytest.importorskip("transformers")
    assert ranks.run(train_without_logits, wrapper, size=2) == [True, True]
