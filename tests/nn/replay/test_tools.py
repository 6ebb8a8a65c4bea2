"""A replayed model under the tools that copy, wrap, compile and export models."""

import copy
import pickle

import pytest
import torch
from replaying import Net, block, compare, linear, status, train, with_graphs
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode

from eaves.nn import replay, revert
from eaves.nn.replay import call, captures


def with_a_wait(self, x):
    return self.body(x) * x.max().item()


class OwnState(nn.Sequential):
    """Like a module of Lightning's, it pickles all its attributes."""

    def __getstate__(self):
        return dict(vars(self))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("make", [block, lambda: Net(with_a_wait, body=OwnState(*block())), lambda: OwnState(*block())])
def test_a_copy_captures_again(device, duplicate, make):
    def loop(model, batch):
        seen, other = train(model, batch), duplicate(model)
        copies.append(other)
        return seen, train(other, batch), train(model, batch, 1)

    copies = []
    compare(make(), loop, device)
    assert list(replay.statuses(copies[1]).values())[-1].replayed


def test_an_average_of_the_weights(device):
    def loop(model, batch):
        averages.append(average := torch.optim.swa_utils.AveragedModel(model, use_buffers=True).eval())
        seen = []
        for _ in range(6):
            seen.append(train(model, batch, 1))
            average.update_parameters(model)
            with torch.no_grad():
                seen.append(average(batch()))
        return seen

    averages = []
    compare(nn.Sequential(linear(), nn.Tanh(), linear()), loop, device)
    assert status(averages[1].module).replayed


def test_a_replica_runs_with_its_own_weights(device):
    def loop(model, batch):
        seen, replica = train(model, batch), model._replicate_for_data_parallel()
        replica.weight, replica.bias = model.weight * 2, None
        return seen, replica(batch())

    compare(linear(), loop, device)


def test_compiling_exporting_and_tracing(device):
    def loop(model, batch):
        seen, x = train(model, batch), batch()
        torch.compiler.reset()
        seen += train(torch.compile(model, backend="aot_eager", fullgraph=True), batch, 2)
        seen += train(torch.compile(nn.Sequential(model), backend="aot_eager", fullgraph=True), batch, 2)
        model.eval()
        exported = [torch.export.export(model, (x,), strict=strict).module() for strict in (False, True)]
        others = torch.jit.trace(model, x), torch.jit.script(model), torch.fx.symbolic_trace(model)
        with FlopCounterMode(display=False) as counter:
            model(x)
        seen.append([each(x) for each in (*exported, *others)])
        return seen, counter.get_total_flops(), train(model.train(), batch)

    assert status(compare(block(), loop, device)).replayed


def test_transforms(device):
    def loop(model, batch):
        seen, weights = train(model, batch), {name: 2 * each for name, each in model.named_parameters()}
        seen += [torch.func.functional_call(model, weights, batch()) for _ in range(4)]
        return seen, torch.vmap(model)(batch(2, 3, 4)), torch.func.jvp(model, (batch(),), (batch(),))

    compare(linear(), loop, device)


def test_dynamo_keeps_its_settings_and_the_models_code_stays_uncompiled(device):
    from torch._dynamo import config, eval_frame

    torch.compiler.reset()
    before = config.get_config_copy()
    assert status(compare(Net(lambda self, x: self.body(x), body=block()), train, device)).replayed
    assert config.get_config_copy() == before
    assert not eval_frame._debug_get_cache_entry_list(Net.forward.__code__)


def test_reverting_leaves_nothing_of_eaves(device):
    model = compare(Net(with_a_wait, body=block()), train, device)
    assert b"eaves" not in pickle.dumps(revert(model))


@pytest.fixture
def one_rank(device):
    distributed.init_process_group(
        "nccl" if device == "cuda" else "gloo", rank=0, world_size=1, store=distributed.HashStore()
    )
    yield
    distributed.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
def test_gradients_are_reduced_while_backward_goes_on(device, monkeypatch):
    events, run_stage = [], call.Call.run_stage
    monkeypatch.setattr(captures, "_FEWEST_STAGE_BYTES", 0)
    monkeypatch.setattr(call.Call, "run_stage", lambda *arguments: events.append("graph") or run_stage(*arguments))

    def reduce(_, bucket):
        events.append("reduce")
        return distributed.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

    def loop(model, batch):
        wrapped = DistributedDataParallel(model, bucket_cap_mb=1e-4)
        wrapped.register_comm_hook(None, reduce)
        seen = train(wrapped, batch)
        with wrapped.no_sync():
            wrapped(batch()).sum().backward()
        events.clear()
        wrapped(batch()).sum().backward()
        return seen

    assert status(compare(nn.Sequential(block(), block()), loop, device)).replayed
    assert events.count("graph") > 2
    assert "graph" in events[events.index("reduce") :]


@pytest.mark.usefixtures("one_rank")
def test_unused_parameters_under_distributed_data_parallel(device, monkeypatch):
    def loop(model, batch):
        return train(
            DistributedDataParallel(model, find_unused_parameters=True), batch, 8, lambda y: y[0].square().mean()
        )

    monkeypatch.setattr(captures, "_FEWEST_STAGE_BYTES", 0)
    model = Net(lambda self, x: (self.main(x), self.auxiliary(x)), main=block(), auxiliary=block(), spare=linear())
    assert status(compare(model, loop, device)).replayed


@pytest.mark.usefixtures("one_rank")
def test_a_sharded_model_says_that_it_is_not_replayed(device):
    from torch.distributed.fsdp import fully_shard

    mesh = distributed.init_device_mesh(device, (1,))
    model = with_graphs(fully_shard(block().to(device), mesh=mesh))
    train(model, lambda size: torch.randn(size, 4, device=device))
    assert status(model) == (False, "FSDP moves the parameters at every step")


@pytest.mark.cuda
def test_other_streams_and_the_callers_own_graph():
    def loop(model, batch):
        seen, stream, graph, x = train(model, batch), torch.cuda.Stream(), torch.cuda.CUDAGraph(), batch()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), torch.no_grad():
            seen += [model(x) for _ in range(4)]
            with torch.cuda.graph(graph, stream=stream):
                y = model(x)
        graph.replay()
        return seen, y, train(model, batch)

    assert status(compare(block(), loop, "cuda")).replayed
