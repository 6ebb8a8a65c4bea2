"""Results and gradients of replayed calls belong to the caller, and autograd treats them as any others."""

import pytest
import torch
from replaying import Net, block, compare, gradients, linear, status, train, with_graphs
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


def scale(device, weight):
    model = Net(lambda self, x: self.w * x, w=nn.Parameter(torch.tensor([weight])))
    model = with_graphs(model.to(device))
    for _ in range(4):
        model(torch.ones(1, device=device)).backward()
    model.zero_grad()
    assert status(model).replayed
    return model


def two_heads():
    def forward(self, x):
        x = self.trunk(x)
        return self.main(x), self.auxiliary(x)

    return Net(forward, trunk=block(), main=linear(), auxiliary=block())


def first_head(results):
    return results[0].square().mean()


def features_and_loss():
    def forward(self, x):
        first = self.first(x)
        second = self.second(first).tanh()
        return first, second, (first * second).mean()

    return Net(forward, first=block(), second=linear())


def test_gradients_accumulate(device):
    model = scale(device, 3.0)
    for x in (1.0, 10.0):
        model(torch.tensor([x], device=device)).backward()
    assert model.w.grad.item() == 11


def test_two_calls_before_one_backward(device):
    model = scale(device, 2.0)
    for _ in range(2):
        model.zero_grad()
        a, b = (model(torch.tensor([x], device=device)) for x in (1.0, 5.0))
        assert status(model).replayed
        (a + b).backward()
        assert (a.item(), b.item(), model.w.grad.item()) == (2, 10, 6)


def test_more_waiting_calls_than_pools_and_backward_in_any_order(device):
    def loop(model, batch):
        seen = train(model, batch)
        results = [model(batch()) for _ in range(6)]
        with torch.no_grad():
            seen.append(model(batch()))
        for index in (2, 0, 5, 1, 4, 3):
            results[index].square().sum().backward()
            seen.append(gradients(model))
        return seen, train(model, batch)

    assert status(compare(block(), loop, device)).replayed


def test_a_result_that_is_dropped_frees_its_pool(device, recordings):
    def loop(model, batch):
        return [model(batch()).sum().item() for _ in range(8)], train(model, batch)

    assert status(compare(block(), loop, device)).replayed
    assert len(recordings) == 1


def test_an_ignored_head_keeps_no_gradient(device, recordings):
    model = compare(two_heads(), lambda model, batch: train(model, batch, 9, first_head), device)
    assert status(model).replayed
    assert all(weight.grad is None for weight in model.auxiliary.parameters())
    assert len(recordings) == 2  # The first one guessed that both heads count.


def test_the_loss_uses_other_heads_from_step_to_step(device):
    def loop(model, batch):
        losses = (first_head, lambda y: y[1].square().mean(), lambda y: (y[0] - y[1]).square().mean())
        return [train(model, batch, 1, losses[step]) for step in (0, 1, 2, 2, 0, 0, 0, 1, 2, 0, 1)]

    assert status(compare(two_heads(), loop, device)).replayed


def test_a_hook_on_an_ignored_weight_is_not_called(device):
    def loop(model, batch):
        seen = train(model, batch, loss=first_head)
        model.auxiliary[0].weight.register_hook(lambda gradient: gradient * 2)
        return seen, train(model, batch, loss=first_head)

    assert "hook" in status(compare(two_heads(), loop, device)).reason


def test_hooks_on_weights_and_gradients_of_arguments(device):
    def loop(model, batch):
        model[0].weight.register_hook(lambda gradient: gradient * 2)
        arguments = [batch().requires_grad_() for _ in range(5)]
        for x in arguments:
            model(x).square().sum().backward()
        return [x.grad for x in arguments], torch.autograd.grad(model(x).sum(), [x, model[3].weight])

    assert status(compare(block(), loop, device)).replayed


@pytest.mark.parametrize("way", ["retain_grad", "hook", "grad", "in the loss", "alone"])
def test_the_gradient_of_a_result_that_led_to_another(device, way):
    def loop(model, batch):
        seen = train(model, batch, loss=lambda y: y[2])
        for place in (0, 1):
            y = model(batch())
            if way == "grad":
                seen.append(torch.autograd.grad(y[2], y[:2]))
                continue
            if way == "retain_grad":
                y[place].retain_grad()
            if way == "hook":
                y[place].register_hook(lambda gradient: seen.append(gradient) or gradient * 3)
            own = y[place].square().sum()
            {"in the loss": y[2] + own, "alone": own}.get(way, y[2] + y[1].sum()).backward()
            seen.append((y[place].grad if way == "retain_grad" else None, gradients(model)))
        return seen

    assert status(compare(features_and_loss(), loop, device)).replayed


def test_a_second_backward_under_retain_graph(device):
    def loop(model, batch):
        seen, y = train(model, batch), model(batch())
        y.sum().backward(retain_graph=True)
        model(batch()).sum().backward()
        y.square().sum().backward()
        return seen

    assert status(compare(block(), loop, device)).replayed


def test_a_backward_from_python_through_a_norm_of_the_argument(device):
    def loop(model, batch):
        return [model(batch()).square().mean().backward(retain_graph=True) for _ in range(4)]

    model = Net(lambda self, x: self.layer(self.norm(x)), layer=linear(), norm=nn.BatchNorm1d(4))
    assert status(compare(model, loop, device)).replayed


def test_a_second_backward_of_attention_with_dropout(device):
    def forward(self, x):
        x = self.project(x)
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.3)

    model, x = with_graphs(Net(forward, project=linear(16, 16)).to(device)), torch.randn(2, 2, 8, 16, device=device)
    for _ in range(4):
        y = model(x).square().sum()
        without_graph = torch.autograd.grad(y, model.project.weight, retain_graph=True)
        torch.testing.assert_close(torch.autograd.grad(y, model.project.weight), without_graph)
    assert status(model).replayed


def test_what_cannot_be_differentiated_again_names_the_remedy(device):
    model, x = scale(device, 2.0), torch.ones(1, device=device)
    with pytest.raises(RuntimeError, match="graph=False"):
        torch.autograd.grad(model(x), model.w, create_graph=True)
    y = model(x)
    y.backward()
    with pytest.raises(RuntimeError, match="graph=False"):
        y.backward()


def test_a_weight_that_changes_before_backward_raises_as_it_would(device):
    model = compare(block(), train, device)
    y = model(torch.randn(3, 4, dtype=torch.float64, device=device))
    with torch.no_grad():
        model[3].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize(
    "results",
    [
        lambda y: y.chunk(2, 1),
        lambda y: (y, y[:, 0]),
        lambda y: (y.detach(), y),
        lambda y: (y.t(), y.argmax(1)),
        lambda y: (y[:, ::2], y.sum(0).expand(2, 4)),
    ],
    ids=["chunks", "a view", "detached", "transposed", "gaps and repeats"],
)
def test_results_keep_their_strides_and_aliases(device, results):
    def loop(model, batch):
        seen = train(model, batch, loss=lambda y: sum(each.square().sum() for each in y))
        y = model(batch())
        with torch.no_grad():
            y[0].mul_(2)
        return seen, [each.detach() for each in y]

    assert status(compare(Net(lambda self, x: results(self.layer(x)), layer=linear()), loop, device)).replayed


def test_arguments_of_any_strides(device):
    def loop(model, batch):
        forms = (lambda: batch(4, 3).t(), lambda: batch(5, 9)[:, 1::2], lambda: batch(1).expand(6, 4))
        return [train(model, lambda _, form=form: form(), 3) for form in forms]

    assert status(compare(nn.Sequential(linear(), nn.Tanh(), linear()), loop, device)).replayed


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.saved_tensors[0]


def test_a_function_with_its_own_backward(device):
    model = Net(lambda self, x: Reverse.apply(self.layer(x)).tanh(), layer=linear())
    assert status(compare(model, train, device)).replayed


@pytest.mark.parametrize(
    ("dropout", "is_reentrant", "is_replayed"), [(0, False, True), (0.5, False, False), (0.5, True, False)]
)
def test_checkpoints(device, dropout, is_reentrant, is_replayed):
    def forward(self, x):
        return self.last(checkpoint(self.middle, self.first(x), use_reentrant=is_reentrant))

    model = Net(forward, first=block(), middle=block().append(nn.Dropout(dropout)), last=linear())
    model = compare(model, lambda model, batch: train(model, batch, 8), device)
    assert status(model, "middle").replayed == is_replayed, status(model)
    assert status(model, "first").replayed


def test_a_checkpoint_around_the_model(device):
    def loop(model, batch):
        seen = train(model, batch)
        for is_reentrant in (False, True):
            checkpoint(model, batch().requires_grad_(), use_reentrant=is_reentrant).sum().backward()
        return seen

    assert "checkpoint" in status(compare(block(), loop, device)).reason
