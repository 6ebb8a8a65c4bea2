"""Which forwards are fused, which are not, and that each gives its old result either way."""

import math
import warnings

import pytest
import torch
from nn.support import assert_equal_in_float64, block_with, compare, images, original_and_converted, train_once
from torch import nn
from torch.nn import functional as F

import eaves.nn

FORWARDS = []


def expect(*calls):
    """Register a forward over `Block`'s children, with what each of its batch norms should be fused with."""

    def register(forward):
        FORWARDS.append(pytest.param(forward, list(calls), id=forward.__name__))
        return forward

    return register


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


@expect("add+silu")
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


@expect("relu")
def branch_on_data(self, x):
    y = F.relu(self.bn(x))
    return y if x.sum() > 0 else -y


@expect("relu")
def branch_on_type(self, x):
    return F.relu(self.bn(x)) * (2 if isinstance(x, torch.Tensor) else 3)


@expect("relu")
def branch_on_grad_mode(self, x):
    return F.relu(self.bn(x)) * (2 if torch.is_grad_enabled() else 3)


@expect("relu")
def dtype_looked_up_in_a_set(self, x):
    return F.relu(self.bn(x)) * (2 if x.dtype in {torch.float64, torch.float32} else 3)


@expect("relu")
def dtype_in_a_string(self, x):
    return F.relu(self.bn(x)) * len(f"{x.dtype}")


@expect("relu")
def identity_of_tensors(self, x):
    return F.relu(self.bn(x)) * (2 if x.contiguous() is x else 3)


def nothing(x):
    return None


@expect("relu")
def result_that_is_none(self, x):
    extra = nothing(x)
    return F.relu(self.bn(x)) * (2 if extra is None else 3)


@expect("relu")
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


@expect("relu")
def caught_exception(self, x):
    y = F.relu(self.bn(x))
    try:
        return y.view(7, -1)
    except RuntimeError:
        return y


def append_double(values):
    values.append(values[0] * 2)


@expect("relu")
def list_changed_by_a_callee(self, x):
    values = [F.relu(self.bn(x))]
    append_double(values)
    return values


@expect("relu6", "relu6", "relu6", "hardswish", "gelu", "gelu_tanh", "leaky_relu", "leaky_relu", "relu")
def other_activations(self, x):
    x = F.relu6(self.bn(x))
    x = F.hardtanh(self.bn(x), 0, 6, inplace=True)
    x = F.hardtanh_(self.bn(x), min_val=0.0, max_val=6.0)
    x = F.hardswish(self.bn(x), True)
    x = F.gelu(self.bn(x))
    x = F.gelu(self.bn(x), approximate="tanh")
    x = F.leaky_relu(self.bn(x), negative_slope=-0.3)
    x = F.leaky_relu_(self.bn(x), 0.2)
    return F.relu(input=self.bn(input=x))


@expect("", "", "")
def activations_without_a_kernel(self, x):
    return F.hardtanh(self.bn(x)), F.mish(self.bn(x)), F.elu(self.bn(x))


@expect("relu")
def match_statement(self, x):
    y = self.bn(x).relu()
    match x.shape:
        case (_, _, _, _):
            return 2 * y
        case _:
            return y


@expect("", "add", "add+relu")
def sum_in_a_loop(self, x):
    total = None
    for norm in (self.bn, self.bn2, self.bn):
        total = norm(x) if total is None else total + norm(x)
    return F.relu(total)


@expect("add+relu")
def several_residuals_and_a_zero(self, x):
    other = self.side(x)
    return F.relu(self.bn(x) + x + 0 + other)


@expect("add+relu")
def added_into_a_product(self, x):
    y = x * self.scale
    y += self.bn(x)
    return F.relu(y)


@expect("")
def added_into_a_product_that_is_kept(self, x):
    kept = y = x * self.scale
    y += self.bn(x)
    return F.relu(y), kept


@expect("", "")
def read_by_the_next_iteration(self, x):
    y = x
    for _ in range(2):
        x = x + y
        y = self.bn(x)
        x = F.relu(y)
    return x


@expect("")
def read_after_a_break(self, x):
    while True:
        y = self.bn(x)
        x = F.relu(y)
        if self.scale:
            break
        y = x
    return x, y


@expect("")
def read_by_a_handler(self, x):
    try:
        y = self.bn(x)
        z = F.relu(y)
        y = z.view(7, -1)
    except RuntimeError:
        y *= 2
    return y, z


@expect("")
def read_by_a_closure(self, x):
    y = self.bn(x)
    z = F.relu(y)
    return z, (lambda: y)()


@expect("")
def norm_inside_a_with_block_and_activation_outside(self, x):
    with torch.no_grad():
        y = self.bn(x)
    return F.relu(y) * x


@expect("relu", "relu")
def inside_a_with_block_and_a_comprehension(self, x):
    with torch.enable_grad():
        y = self.bn(x)
        y = F.relu(y)
    return [F.relu(norm(y)) for norm in [self.bn2]]


@expect("relu", "relu")
def children_found_by_name(self, x):
    for suffix in ["", 2]:
        y = getattr(self, f"bn{suffix}")(x)
        x = getattr(self, "re" + "lu")(y)
    return x


@expect("", "")
def added_in_place_by_each_turn_of_a_comprehension(self, x):
    y = self.side(x)
    return [y.add_(self.bn(x)) for _ in range(2)]


@expect("", "relu")
def result_that_is_never_used(self, x):
    self.bn2(x)
    return F.relu(self.bn(x))


@expect("")
def statistics_in_a_condition(self, x):
    y = self.bn(x)
    if self.bn.num_batches_tracked > 0:
        return F.relu(y)
    return y


@expect("relu")
def operators_and_assignments_in_place(self, x):
    y, counts, self.total = self.relu(self.bn(x)) / 2, [1, 2], 3
    y **= 2
    counts[:1] += [5]
    counts[-1] |= 4
    self.total //= 2
    y = y.clone()
    y[:, 1:, 0] *= counts[1] - counts[2] % 5 + self.total
    return y @ x.mT


@expect("add+relu")
def arguments_unpacked(self, x):
    given, named = [x], {"inplace": False}
    return F.relu(self.bn(*given) + x, **named)


@expect("")
def error_in_a_handler(self, x):
    try:
        try:
            x.view(7, -1)
        except RuntimeError:
            y = self.bn(x)
            y = F.relu(y)
            raise
    except RuntimeError:
        return y


@pytest.mark.parametrize(("forward", "calls"), FORWARDS)
def test_result_is_unchanged(forward, calls):
    original, converted = original_and_converted(block_with(forward))
    for training in (True, False):
        assert compare(original.train(training), converted.train(training)) == calls


def test_a_forward_that_reads_its_frame_runs_as_it_is():
    def forward(self, x):
        y = F.relu(self.bn(x))
        return y * len(locals())

    with pytest.warns(UserWarning, match="forward uses locals"):
        assert compare(*original_and_converted(nn.Sequential(block_with(forward), nn.BatchNorm2d(4)))) == [""]


def test_a_warning_names_the_models_own_line():
    def forward(self, x):
        message = f"{x.shape}"
        warnings.warn(message, stacklevel=1)
        return F.relu(self.bn(x))

    with pytest.warns(UserWarning, match="Size") as caught:
        eaves.nn.convert(block_with(forward).double())(images())
    assert [each.filename for each in caught] == [__file__]


def with_methods_of_tensors(self, x):
    y, axes = self.relu(self.bn(x.sin())), (0, 1, 3, 2)
    count, (first, second) = y.size(0), y.chunk(2, dim=1)
    y = y.permute(*axes).reshape(count, -1).type_as(x).mul(self.conv.weight.sum()).to(dtype=x.dtype)
    return y.flatten(1), first.mean(axes[2:]), torch.mean(second, 1), (first * second).view_as(second)


def with_methods_of_containers(self, x):
    outputs, named = [], {}
    outputs.append(self.relu(self.bn(x)))
    outputs.extend([x * 2])
    named.update({"x": x})
    name = "-".join(["a", "b"])
    return torch.cat(outputs, dim=1), named.get(name.replace(name, "x"))


@pytest.mark.parametrize("forward", [with_methods_of_tensors, with_methods_of_containers])
def test_other_methods_compile_to_one_graph(forward):
    original, converted = original_and_converted(block_with(forward))
    assert eaves.nn.summary(converted)[0].fused == ("relu",)
    x = images()
    compiled = torch.compile(converted, fullgraph=True, backend="eager")
    assert_equal_in_float64(train_once(compiled, x), train_once(original, x))


def test_an_attribute_of_the_instance_hides_the_child_of_its_name():
    model, x = eaves.nn.convert(block_with(modules)), images(dtype=torch.float32)
    vars(model)["silu"] = torch.zeros_like
    assert not model(x).any()
