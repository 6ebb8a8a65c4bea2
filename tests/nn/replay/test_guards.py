"""Whatever a model's Python code reads is guarded, and whatever it writes is written at every call."""

import random
import re

import pytest
import torch
from replaying import LONG_AFTER_CAPTURE, Net, block, compare, linear, status, train, with_graphs
from torch import nn

K = 1.0


def before_and_after(change):
    def loop(model, batch):
        before = train(model, batch)
        change(model)
        return before, train(model, batch)

    return loop


def test_capturing_leaves_no_trace_in_statistics_or_generators(device):
    model = compare(block(), train, device)
    assert status(model).replayed
    assert model[1].num_batches_tracked == LONG_AFTER_CAPTURE


def test_dropout_draws_anew_and_backward_uses_the_same_mask(device):
    model = Net(lambda self, x: self.drop(self.w * x), drop=nn.Dropout(), w=nn.Parameter(torch.ones(256)))
    model, masks = with_graphs(model.to(device)), set()
    for _ in range(LONG_AFTER_CAPTURE):
        y = model(torch.ones(256, device=device))
        assert torch.equal(torch.autograd.grad(y.sum(), model.w)[0], y)
        masks.add(tuple(y.tolist()))
    assert status(model).replayed
    assert len(masks) == LONG_AFTER_CAPTURE


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model[0].weight, "data", torch.full_like(model[0].weight, 5).tril()),
        lambda model: model.load_state_dict({k: v + 1 for k, v in model.state_dict().items()}, assign=True),
        lambda model: setattr(model[1], "running_mean", model[1].running_mean + 1),
        lambda model: model[0].requires_grad_(False),
        lambda model: model[1].eval(),
        lambda model: setattr(model[1], "momentum", 0.5),
        lambda model: model.__setitem__(2, nn.Tanh()),
        lambda model: setattr(model[2], "forward", torch.sin),
    ],
    ids=["data", "assign", "buffer", "frozen", "eval", "momentum", "layer", "instance's forward"],
)
def test_a_change_to_the_model(device, change):
    assert status(compare(block(), before_and_after(change), device)).replayed


def test_half(device):
    def loop(model, batch):
        before = train(model, batch)
        model.half()
        return [y for y, _ in before], [model(batch().half()).detach() for _ in range(4)]

    assert status(compare(linear(), loop, device, torch.float32)).replayed


def test_each_step_under_autocast_sees_the_updated_weights(device):
    def loop(model, batch):
        optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.3), []
        for _ in range(LONG_AFTER_CAPTURE):
            with torch.autocast(device, torch.bfloat16):
                seen.append(model(batch()))
            seen[-1].float().square().mean().backward()
            optimizer.step()
        return seen, model(batch())

    assert status(compare(nn.Sequential(linear(), nn.Tanh(), linear()), loop, device, torch.float32)).replayed


@pytest.mark.parametrize("kind", ["method", "code", "property"])
def test_a_change_to_a_class(device, kind):
    class Scaled(nn.Linear):
        factor = property(lambda self: 2)

        def forward(self, x):
            return nn.Linear.forward(self, x) * self.factor

    def edited(self, x):
        return nn.Linear.forward(self, x).sin()

    owner, name, value = {
        "method": (nn.Tanh, "forward", lambda self, x: x.cos()),
        "code": (Scaled.forward, "__code__", edited.__code__),
        "property": (Scaled, "factor", property(lambda self: 3)),
    }[kind]

    def loop(model, batch):
        with pytest.MonkeyPatch.context() as patch:
            return before_and_after(lambda _: patch.setattr(owner, name, value))(model, batch)

    assert status(compare(nn.Sequential(Scaled(4, 4), nn.Tanh()), loop, device)).replayed


@pytest.mark.parametrize("is_global", [False, True])
def test_a_setting_changes_once_and_then_at_every_step(device, is_global, recordings):
    def loop(model, batch):
        seen = []
        with pytest.MonkeyPatch.context() as patch:
            for step, k in enumerate([1.0] * 5 + [0.5] * 3 + [step / 100 for step in range(12)]):
                patch.setitem(globals() if is_global else vars(model), "K", k)
                seen.append(train(model, batch, 1))
                assert step != 7 or not recordings or status(model).replayed
        return seen

    model = compare(Net(lambda self, x: self.K * K * self.body(x), K=1.0, body=block()), loop, device)
    line = r" at .*test_guards.py:\d+" if torch.__version__ >= (2, 9) else ""  # PyTorch 2.8 notes none for a float.
    assert re.search(rf"keeps changing: `.*K.* == 0.01`{line}", status(model).reason)
    assert status(model, "body").replayed
    assert len(recordings) == 5  # The model has four, and its block has one.


def store(self, x):
    self.last = 2 * self.layer(x)
    return self.layer(x).sin()


def count(self, x):
    self.calls += 1
    return self.layer(x)


def append(self, x):
    self.history.append(self.layer(x))
    return self.history[-1].sin()


def average(self, x):
    self.last = 0.9 * self.last + x.mean()
    return self.layer(x) * self.last


@pytest.mark.parametrize("forward", [store, count, append, average])
def test_what_forward_writes(device, forward):
    def loop(model, batch):
        model.last = batch().sum()
        return [(train(model, batch, 1), model.last, model.calls, list(model.history)) for _ in range(9)]

    model = compare(Net(forward, layer=block(), calls=0, history=[]), loop, device)
    assert status(model, "layer").replayed


def test_a_forward_without_operations_has_its_effects_once(device):
    def loop(model, batch):
        return [model(batch()) for _ in range(LONG_AFTER_CAPTURE)], model.calls

    compare(Net(count, layer=nn.Identity(), calls=0), loop, device)


def test_a_buffer_that_forward_replaces(device, recordings):
    model = Net(average, layer=linear())
    model.register_buffer("last", torch.zeros(()))
    assert status(compare(model, lambda model, batch: train(model, batch, 12), device)).replayed
    assert len(recordings) == 2


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.first(x) if random.random() < 0.5 else self.second(self.first(x)),
        lambda self, x: self.first(x) * random.random(),
    ],
    ids=["skips a layer", "scales"],
)
def test_python_draws_at_every_call(device, forward):
    model = compare(Net(forward, first=block(), second=block()), lambda model, batch: train(model, batch, 12), device)
    assert not status(model).replayed
    assert status(model, "first").replayed


@pytest.mark.parametrize("name", ["", "2"])
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "global"])
@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_a_hook_is_called_while_it_is_there(device, name, kind):
    def loop(model, batch):
        seen, calls = train(model, batch), []
        for_all = nn.modules.module.register_module_forward_hook
        register = getattr(model.get_submodule(name), f"register_{kind}", for_all)
        with register(lambda *arguments: calls.append(arguments[-1])):
            seen += train(model, batch, 4)
        assert len(calls) >= 4
        return seen, train(model, batch, 3), calls

    assert status(compare(block(), loop, device)).replayed


@pytest.mark.parametrize(
    "change", [lambda x: x.mul_(2), lambda x: x[0].zero_(), lambda x: x.data.clamp_(-1, 1)], ids=["all", "row", "data"]
)
def test_forward_changes_its_argument(device, change):
    def loop(model, batch):
        arguments = [batch() for _ in range(LONG_AFTER_CAPTURE)]
        return [model(x) for x in arguments], arguments

    def forward(self, x):
        change(x)
        return self.layer(x)

    assert status(compare(Net(forward, layer=block()), loop, device), "layer").replayed


def test_forward_changes_its_weights(device):
    model = Net(lambda self, x: self.table(x.argmax(1)) * x, table=nn.Embedding(4, 4, max_norm=0.5))
    assert status(compare(model, train, device)).replayed


def test_statistics_that_are_plain_attributes(device):
    def loop(model, batch):
        model.mean, model.var = batch()[0], batch()[0].exp()
        return train(model, batch), model.mean, model.var

    def forward(self, x):
        return nn.functional.batch_norm(self.layer(x), self.mean, self.var, training=True)

    assert not status(compare(Net(forward, layer=linear()), loop, device)).replayed


def test_a_constant_made_in_forward(device):
    model = Net(lambda self, x: self.layer(x) * x.new_tensor([1, 2, 3, 4]).add_(1), layer=linear())
    assert status(compare(model, train, device)).replayed


def test_a_view_of_an_argument_stays_one(device):
    def loop(model, batch):
        for _ in range(LONG_AFTER_CAPTURE):
            _, row = model(x := batch())
            row.zero_()
        return x

    compare(Net(lambda self, x: (self.layer(x), x[0]), layer=linear()), loop, device)
