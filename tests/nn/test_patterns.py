"""Which forwards are fused, which are not, and that each gives its old result either way."""

import math
import random

import pytest
import torch
from nn.support import WIDTH, Block, Residual, batch_norm_calls, compare, conv, images, original_and_converted
from torch import nn
from torch.nn import functional as F

import eaves.nn

FORWARDS = []
GAIN = 2.0
STEPS = 0


def expect(*calls):
    """Register a forward over `Block`'s children, with what each of its batch norms should be fused with."""

    def register(forward):
        FORWARDS.append(pytest.param(forward, list(calls), id=forward.__name__))
        return forward

    return register


def block_with(forward, **attributes):
    block = type("Custom", (Block,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(block, name, value)
    return block


@expect("relu", "silu")
def modules(self, x):
    return self.silu(self.bn2(self.relu(self.bn(x))))


@expect("relu", "relu", "relu", "relu", "relu", "relu", "silu")
def functions_and_methods(self, x):
    x = F.relu(self.bn(x))
    x = F.relu(self.bn(x), True)
    x = torch.relu(self.bn(x))
    x = F.relu_(self.bn(x))
    x = self.bn(x).relu()
    x = self.bn(x).relu_()
    return nn.functional.silu(self.bn(x), inplace=True)


@expect("add", "add", "add", "add", "add")
def adds(self, x):
    y = self.bn(x) + x
    y = x + self.bn(y)
    y = torch.add(self.bn(y), x)
    y = self.bn(y).add(x)
    return self.bn(y).add_(x)


@expect("add+relu")
def in_place_statements(self, x):
    y = self.bn(x)
    y.add_(x)
    self.relu(y)
    return y


@expect("add+silu")
def add_and_silu(self, x):
    return self.silu(self.bn(self.conv(x)) + x)


@expect("add")
def residual_overwritten_after_silu(self, x):
    residual = self.side(x)
    y = self.silu(self.bn(x) + residual)
    residual *= 2
    return y, residual


@expect("add")
def alias_sees_in_place_add(self, x):
    y = self.bn(x)
    alias = y
    y += x
    return F.relu(y), alias


@expect("relu")
def in_place_add_beside_the_pattern(self, x):
    y = self.conv(x)
    view = y.flatten(2)
    y += F.relu(self.bn(x))
    return view


@expect("relu")
def in_place_add_on_a_number(self, x):
    rows = x.shape[0]
    more = rows
    more += 1
    return F.relu(self.bn(x)) * rows + more


@expect("")
def added_into_the_input(self, x):
    x += self.bn(self.conv(x * 2))
    return self.relu(x)


@expect("add+relu")
def added_into_a_private_tensor(self, x):
    y = self.side(x)
    y += self.bn(self.conv(x))
    return self.relu(y)


@expect("")
def second_consumer_of_the_norm(self, x):
    y = self.bn(x)
    return F.relu(y), y


@expect("add")
def second_consumer_of_the_sum(self, x):
    y = self.bn(x) + x
    return F.relu(y) * y


@expect("")
def view_taken_before_in_place_relu(self, x):
    y = self.bn(x)
    view = y.flatten(1)
    y.relu_()
    return view


@expect("", "", "")
def adds_that_are_not_plain(self, x):
    y = self.bn(x)
    return F.relu(y + y), F.relu(self.bn(x) + 1), F.relu(torch.add(self.bn(x), x, alpha=3))


@expect("", "")
def adds_that_broadcast(self, x):
    mean = x.mean(0, keepdim=True)
    return F.relu(self.bn(x) + mean), F.relu(self.bn2(mean) + x)


@expect("")
def add_of_another_type(self, x):
    narrow = x.float()
    return F.relu(self.bn(x) + narrow)


@expect("")
def add_of_a_size(self, x):
    rows = x.size(0)
    return F.relu(self.bn(x) + rows)


@expect("")
def add_that_decides_the_memory_order(self, x):
    residual = x.mT.contiguous().mT
    return F.relu(residual + self.bn(x)).mT.view(-1)


@expect("add+relu")
def residual_made_after_the_norm(self, x):
    return F.relu(self.bn(self.conv(x)) + self.side(x))


@expect("", "add+relu")
def one_norm_on_both_sides(self, x):
    return F.relu(self.bn(self.conv(x)) + self.bn(self.side(x)))


@expect("")
def statistics_read_after_the_norm(self, x):
    return F.relu(self.bn(self.conv(x)) + x * self.bn.running_mean.sum())


@expect("relu")
def random_numbers(self, x):
    return F.dropout(F.relu(self.bn(x)), 0.5, self.training) + torch.rand(1, dtype=torch.float64) * math.pi


@expect("relu")
def containers_and_loops(self, x):
    parts = [layer(x) for layer in (self.conv, self.side)]
    for index in range(2):
        parts.append(x[:, :, 1:].sum() * index + x)
    y = F.relu(self.bn(sum(parts)))
    return {"joined": torch.cat([y, *parts], 1), "rest": [y[..., 0], self.scale]}


@expect("")
def branch_on_data(self, x):
    y = F.relu(self.bn(x))
    return y if x.sum() > 0 else -y


@expect("")
def branch_on_type(self, x):
    return F.relu(self.bn(x)) * (2 if isinstance(x, torch.Tensor) else 3)


@expect("")
def branch_on_grad_mode(self, x):
    return F.relu(self.bn(x)) * (2 if torch.is_grad_enabled() else 3)


@expect("")
def dtype_looked_up_in_a_set(self, x):
    return F.relu(self.bn(x)) * (2 if x.dtype in {torch.float64, torch.float32} else 3)


@expect("")
def dtype_in_a_string(self, x):
    return F.relu(self.bn(x)) * len(f"{x.dtype}")


@expect("")
def identity_of_tensors(self, x):
    return F.relu(self.bn(x)) * (2 if x.contiguous() is x else 3)


def nothing(x):
    return None


@expect("")
def result_that_is_none(self, x):
    extra = nothing(x)
    return F.relu(self.bn(x)) * (2 if extra is None else 3)


@expect("")
def without_gradients(self, x):
    with torch.no_grad():
        gate = self.side(x)
    return F.relu(self.bn(x)) * gate


@expect("")
def gradients_switched_off_before_the_activation(self, x):
    y = self.bn(x)
    torch.set_grad_enabled(False)
    y = F.relu(y)
    torch.set_grad_enabled(True)
    return y * x


@expect("")
def caught_exception(self, x):
    y = F.relu(self.bn(x))
    try:
        return y.view(7, -1)
    except RuntimeError:
        return y


def append_double(values):
    values.append(values[0] * 2)


@expect("")
def list_changed_by_a_callee(self, x):
    values = [F.relu(self.bn(x))]
    append_double(values)
    return values


@pytest.mark.parametrize(("forward", "calls"), FORWARDS)
def test_result_is_unchanged(forward, calls):
    original, converted = original_and_converted(block_with(forward))
    for training in (True, False):
        assert compare(original.train(training), converted.train(training)) == calls


def test_add_that_promotes_keeps_the_wider_type():
    def forward(self, x, residual):
        return F.relu(self.bn(x) + residual)

    block = eaves.nn.convert(block_with(forward))
    with batch_norm_calls() as calls:
        assert block(images(dtype=torch.float32), images(dtype=torch.float32)).dtype == torch.float32
        assert block(images(dtype=torch.float32), images()).dtype == torch.float64
    assert calls == ["add+relu", ""]


def test_input_overwritten_between_the_norm_and_the_add():
    def forward(self, x):
        return F.relu(self.bn(x) + x.mul_(3))

    original, converted = original_and_converted(block_with(forward))
    x = images()
    with torch.no_grad():
        torch.testing.assert_close(converted(x.clone()), original(x.clone()))


def test_each_training_mode_has_its_own_graph():
    def forward(self, x):
        y = self.bn(x)
        return F.relu(y) if self.training else F.silu(y + x)

    original, converted = original_and_converted(block_with(forward).eval())
    assert not converted.training
    assert compare(original, converted) == ["add+silu"]
    assert compare(original.train(), converted.train()) == ["relu"]
    original.bn.eval()
    converted.bn.eval()
    assert compare(original, converted) == ["relu"]


def test_options_run_fused_only_at_their_defaults():
    def forward(self, x, gate=None, *more, gain=1, **named):
        y = F.relu(self.bn(x)) * gain + len(more) + len(named)
        return y if gate is None else y * gate

    pair = original_and_converted(block_with(forward))
    assert compare(*pair) == compare(*pair, gate=None, gain=1) == ["relu"]
    assert compare(*pair, images(), images()) == compare(*pair, gain=3) == compare(*pair, other=1) == [""]


def test_required_argument_may_be_none():
    def forward(self, x, *, gate):
        y = F.relu(self.bn(x))
        return y if gate is None else y * gate

    pair = original_and_converted(block_with(forward))
    assert compare(*pair, gate=images()) == ["relu"]
    assert compare(*pair, gate=None) == [""]


def test_methods_properties_and_super_are_followed():
    class Skip(nn.Sequential):
        @property
        def activation(self):
            return self.function

        def finish(self, y):
            return self.activation(y)

        def forward(self, x):
            return self.finish(super().forward(x) + x)

    block = Skip(conv(), nn.BatchNorm2d(WIDTH))
    block.function = F.relu
    original, converted = original_and_converted(block)
    assert compare(original, converted) == ["add+relu"]
    original.function = converted.function = torch.tanh
    assert compare(original, converted) == [""]


def test_model_that_cannot_be_traced_whole_still_gains():
    def forward(self, x):
        return self.inner(x if x.sum() > 0 else -x)

    assert compare(*original_and_converted(block_with(forward, inner=Residual()))) == ["relu", "add+relu"]


def test_child_that_cannot_be_traced_is_called_as_it_is():
    model = nn.Sequential(block_with(branch_on_data), nn.BatchNorm2d(WIDTH), nn.ReLU())
    assert compare(*original_and_converted(model)) == ["", "relu"]


def test_attribute_set_by_the_forward_is_still_set():
    def forward(self, x):
        self.scale += 1
        return F.relu(self.bn(x)) * self.scale

    original, converted = original_and_converted(block_with(forward))
    assert converted.scale == 2
    compare(original, converted)
    assert converted.scale == 3


def test_list_appended_to_by_the_forward_still_grows():
    def forward(self, x):
        self.seen.append(1)
        return F.relu(self.bn(x))

    original, converted = original_and_converted(block_with(forward, seen=[]))
    compare(original, converted)
    assert converted.seen == [1]


def test_attribute_that_a_child_sets_is_read_afresh():
    class Counter(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x

    def forward(self, x):
        return F.relu(self.bn(self.counter(x))) * self.counter.calls

    compare(*original_and_converted(block_with(forward, counter=Counter())))


def test_globals_and_closures_are_read_afresh(monkeypatch):
    def reads_global(self, x):
        return F.relu(self.bn(x)) * GAIN

    def reads_closure(self, x):
        return F.relu(self.bn(x)) * gain

    gain = 2
    pairs = [original_and_converted(block_with(forward)) for forward in (reads_global, reads_closure)]
    gain = 5
    monkeypatch.setitem(globals(), "GAIN", 5.0)
    for pair in pairs:
        compare(*pair)


def test_global_set_by_the_forward_is_not_set_by_tracing():
    def forward(self, x):
        global STEPS
        STEPS = 1
        return F.relu(self.bn(x))

    _, converted = original_and_converted(block_with(forward))
    assert STEPS == 0
    converted(images())
    assert STEPS == 1


def test_python_random_numbers_are_drawn_at_each_call():
    def forward(self, x):
        return F.relu(self.bn(x)) * random.random()

    state = random.getstate()
    _, converted = original_and_converted(block_with(forward))
    assert random.getstate() == state
    x = images()
    assert not torch.equal(converted(x), converted(x))
