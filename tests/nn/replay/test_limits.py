"""Replay takes bounded memory and time, and gives way to the model's own code."""

import gc
import weakref

import pytest
import torch
from replaying import Net, block, compare, linear, status, train, with_graphs
from torch import nn

from eaves.nn import revert
from eaves.nn.replay import interpreter
from eaves.nn.replay.recorder import RECORDERS


def deep():
    return nn.Sequential(*(layer for _ in range(8) for layer in (linear(), nn.Tanh())))


def epoch(model, batch, size=3, mode=torch.no_grad):
    seen = [train(model.train(), batch, 4, size=size), train(model, batch, 1, size=size - 1)]
    with mode():
        return seen, [model.eval()(batch(each)) for each in (size, size, size, size - 1)]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_later_epochs_capture_nothing(device, recordings, mode):
    def loop(model, batch):
        first, captured = epoch(model, batch, mode=mode), len(recordings)
        later = [epoch(model, batch, mode=mode) for _ in range(2)]
        assert len(recordings) == captured
        return first, later

    assert status(compare(block(), loop, device)).replayed
    assert len(recordings) == 4


def test_validation_in_inference_mode_may_come_first(device, cpu_recorder):
    def loop(model, batch):
        with torch.inference_mode():
            seen = [model.eval()(batch()) for _ in range(4)]
        seen.append(train(model.train(), batch))
        assert len(cpu_recorder.pools) <= 1
        return seen

    assert status(compare(block(), loop, device)).replayed


def test_all_the_graphs_of_a_model_share_one_set_of_activations(cpu_recorder):
    model, activation_bytes = with_graphs(deep()), 1000 * 4 * 4
    epoch(model, lambda size: torch.randn(size, 4), size=1000)
    assert status(model).replayed
    # Eager keeps the input and eight activations, and has two or three more tensors at work.
    assert 9 * activation_bytes < cpu_recorder.reserved_bytes() < 13 * activation_bytes


def test_a_tensor_that_outlives_a_warm_up_is_not_left_in_the_pool(device, monkeypatch):
    kept, run = {}, interpreter.run

    def caching(program, inputs):
        if program not in kept:
            kept[program] = torch.ones(3, 4, dtype=torch.float64, device=device)
        return run(program, inputs)

    monkeypatch.setattr(interpreter, "run", caching)
    assert status(compare(block(), lambda *arguments: (epoch(*arguments), train(*arguments)), device)).replayed
    assert len(kept) > 1
    assert all(torch.equal(each, torch.ones_like(each)) for each in kept.values())


def test_sizes_that_keep_changing_stop_being_captured_and_free_the_pool(device, recordings, cpu_recorder):
    def loop(model, batch):
        seen = train(model, batch), [train(model, batch, 1, size=size) for size in range(4, 30)]
        assert cpu_recorder.reserved_bytes() == 0
        return seen

    model = compare(block(), loop, device)
    assert not status(model).replayed
    assert len(recordings) == 4


def test_sizes_that_each_recur_are_captured_only_so_often(device, recordings):
    compare(linear(), lambda model, batch: [train(model, batch, 4, size=size) for size in range(2, 16)], device)
    assert len(recordings) == 8


def test_weights_that_keep_moving_stop_being_captured(device, recordings):
    def loop(model, batch):
        old = []
        for _ in range(30):
            old.append(model.weight.data)
            model.weight.data = old[-1] * 0.9
            train(model, batch, 1)

    assert "addresses" in status(compare(linear(), loop, device)).reason
    assert len(recordings) == 16


def waits(self, x):
    y = self.second(self.first(x))
    return y / y.abs().max().item()


def branches(self, x):
    y = self.second(self.first(x))
    return y if y.sum() > 0 else -y


def selects(self, x):
    y = self.second(self.first(x))
    return y[y > 0]


def uploads(self, x):
    y = self.second(self.first(x))
    return y[:, [2, 0]]


@pytest.mark.parametrize("forward", [waits, branches, selects, uploads])
def test_the_blocks_around_a_wait_are_replayed(device, forward):
    model = Net(forward, first=block(), second=nn.Sequential(block(), block()))
    model = compare(model, lambda *arguments: (train(*arguments), forward is waits and epoch(*arguments)), device)
    assert f"{__file__}:{forward.__code__.co_firstlineno + 2}" in status(model).reason
    assert [status(model, name).replayed for name in ("", "first.1", "second.1.1")] == [False, True, True]


def test_a_block_that_is_called_from_elsewhere_runs_its_own_code(device, recordings):
    model = compare(Net(waits, first=block(), second=block()), train, device)
    captured = len(recordings)
    for _ in range(4):
        model.first(torch.randn(7, 4, dtype=torch.float64, device=device))
    assert len(recordings) == captured == 2


def test_labels_of_changing_size_leave_the_blocks_replayed(device):
    def loop(model, batch):
        return [model({"images": batch(20), "labels": batch(step + 1)}).backward() for step in range(10)]

    model = Net(lambda self, x: self.body(x["images"]).square().sum() * x["labels"].mean(), body=block())
    assert status(compare(model, loop, device), "body").replayed


@pytest.mark.parametrize("fault", ["memory", "wait"])
def test_a_capture_that_fails_warns_once_and_the_model_runs_on(device, fault, monkeypatch):
    runs, run = [], interpreter.run

    def failing(program, inputs):
        runs.append(outputs := run(program, inputs))
        if len(runs) % 2 == 0 and fault == "memory":  # Every second run is recorded.
            raise torch.OutOfMemoryError("out of memory")
        return outputs if len(runs) % 2 else outputs[0].sum().item()

    def loop(model, batch):
        return [train(model, batch, size=size) for size in (3, 5)]

    monkeypatch.setattr(interpreter, "run", failing)
    with pytest.warns(UserWarning, match="without a CUDA graph") as caught:
        model = compare(block().append(nn.Dropout()), loop, device)
    monkeypatch.setattr(interpreter, "run", run)
    assert len(caught) == 1
    assert "capture failed" in status(model).reason
    assert status(compare(block(), train, device)).replayed


def test_an_error_in_the_model_is_its_own(device):
    model = compare(block(), train, device)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(torch.randn(3, 5, dtype=torch.float64, device=device))


def test_a_sparse_gradient_stays_sparse(device):
    model = Net(lambda self, x: self.table(x.argmax(1)), table=nn.Embedding(4, 4, sparse=True))
    model = with_graphs(model.to(device))
    train(model, lambda size: torch.randn(size, 4, device=device))
    assert model.table.weight.grad.is_sparse


def test_without_cuda_the_model_runs_its_own_code():
    assert "cpu" not in RECORDERS
    assert status(compare(block(), train, "cpu")) == (False, "the model is not on a CUDA device")


@pytest.mark.parametrize("way", ["revert", "delete"])
def test_graphs_are_freed(cpu_recorder, way):
    model = compare(block(), train, "cpu")
    assert cpu_recorder.reserved_bytes() > 0
    if way == "revert":
        revert(model)
    else:
        weight, model = weakref.ref(model[0].weight), None
        gc.collect()
        assert weight() is None
    assert cpu_recorder.reserved_bytes() == 0
