"""The edits of a trace leave out steps and move casts, and the caller sees nothing of that."""

import copy
from collections import Counter

import pytest
import torch
from nn.support import as_large_on, needs_gpu
from replaying import Net, compare, gradients, linear, status, train, with_graphs
from torch import nn
from torch.nn import functional as F

from eaves.nn import convert
from eaves.nn.fusion import sizes
from eaves.nn.replay import interpreter

LAST = torch.channels_last


@pytest.fixture
def programs(monkeypatch):
    """Each program that was run, with the types of its inputs."""
    seen, run = [], interpreter.run

    def spy(program, inputs):
        seen.append((program, [each.dtype for each in inputs]))
        return run(program, inputs)

    monkeypatch.setattr(interpreter, "run", spy)
    return seen


def steps_of(programs):
    program, _ = programs[-1]
    return Counter(getattr(node.target, "__name__", node.target) for node in program.graph.graph.nodes)


def images(batch, channels=4):
    return lambda size: batch(size, channels, 6, 8).contiguous(memory_format=LAST)


def scaled_by_one(self, x):
    return self.second(F.pad(self.first(x) / 1.0, (0, 0)) * 1)


def written_afterwards(self, x):
    y = self.first(x)
    kept = y * 1
    return y.add_(1) * self.second(kept)


def returned(self, x):
    y = self.second(self.first(x))
    return y, (y / 1).view(-1)


def copy_of_statistics(self, x):
    before = self.norm.running_mean * 1
    return self.second(self.norm(self.first(x)) + before)


@pytest.mark.parametrize(
    ("forward", "kept"), [(scaled_by_one, 0), (written_afterwards, 2), (returned, 1), (copy_of_statistics, 1)]
)
def test_a_step_that_only_copies_is_left_out_unless_that_would_show(device, forward, kept, programs):
    def loss(y):
        first, *others = y if isinstance(y, tuple) else (y,)
        assert all(each.data_ptr() != first.data_ptr() for each in others)
        return first.square().mean()

    model = Net(forward, first=linear(), second=linear(), norm=nn.BatchNorm1d(4))
    assert status(compare(model, lambda model, batch: train(model, batch, loss=loss), device)).replayed
    steps = steps_of(programs)
    assert steps["mul"] + steps["truediv"] + steps["pad"] == kept


@pytest.mark.parametrize(("weights", "kept"), [(LAST, 0), (torch.contiguous_format, 1)])
def test_a_layout_that_the_convolution_would_undo_is_not_made(device, weights, kept, programs):
    first, second = nn.Conv2d(4, 4, 3).to(memory_format=LAST), nn.Conv2d(4, 4, 3).to(memory_format=weights)
    model = Net(lambda self, x: self.second(self.first(x).contiguous()), first=first, second=second)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        compare(model, lambda model, batch: train(model, images(batch)), device, torch.float32, rtol=1e-4, atol=1e-4)
    assert steps_of(programs)["contiguous"] == kept


def attention(self, x, after):
    q, k, v = (layer(x).view(-1, 5, 2, 2).transpose(1, 2).contiguous() for layer in self.heads)
    return self.last(after(F.scaled_dot_product_attention(q, k, v)))


@pytest.mark.parametrize(
    ("after", "copies"),
    [
        (lambda y: y.transpose(1, 2).reshape(-1, 5, 4), 0),
        (lambda y: y.reshape(y.shape).transpose(1, 2).contiguous().view(-1, 5, 4), 1),
        (lambda y: y.flatten(1)[:, :4], 3),
    ],
)
def test_heads_stay_interleaved_if_the_result_of_attention_is_to_be(device, after, copies, programs):
    heads = nn.ModuleList(linear() for _ in range(3))
    model = Net(lambda self, x: attention(self, x, after), heads=heads, last=linear())
    compare(model, lambda model, batch: train(model, lambda size: batch(size, 5, 4)), device)
    assert steps_of(programs)["contiguous"] == copies


def after_a_convolution(self, x, last):
    x = F.dropout(self.first(x).permute(0, 2, 1) + self.positions, 0.0, self.training)
    for _ in range(2):
        x = x + self.second(self.norm(x))
    return last(self, x)


@pytest.mark.parametrize(
    ("last", "copies"),
    [
        (lambda self, x: self.norm(x), 1),
        (lambda self, x: x, 0),
        (lambda self, x: x.permute(0, 2, 1).view(-1, 20), 0),
        (lambda self, x: self.norm(x.add_(1)), 0),
    ],
)
def test_a_transposed_residual_stream_is_made_contiguous_unless_that_would_show(device, last, copies, programs):
    layers = {"first": nn.Conv1d(3, 4, 1), "second": linear(), "norm": nn.LayerNorm(4)}
    model = Net(lambda self, x: after_a_convolution(self, x, last), **layers, positions=nn.Parameter(torch.rand(5, 4)))
    compare(model, lambda model, batch: train(model, lambda size: batch(size, 3, 5)), device)
    assert steps_of(programs)["contiguous"] == copies


def test_padding_goes_into_a_depthwise_convolution(device, programs):
    def forward(self, x):
        return self.second(F.pad(self.norm(self.first(x)).relu(), (0, 1, 1, 2)))

    layers = {"first": nn.Conv2d(4, 16, 1), "norm": nn.BatchNorm2d(16), "second": nn.Conv2d(16, 16, 3, 2, groups=16)}
    model = Net(forward, **layers).to(memory_format=LAST)
    with as_large_on(device), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        compare(model, lambda model, batch: train(model, images(batch)), device, torch.float32, rtol=1e-4, atol=1e-4)
    assert (steps_of(programs)["pad"], steps_of(programs)["padded_conv2d"]) == (0, 1)


def assert_same_under_autocast(model, x, **tolerances):
    replayed = with_graphs(copy.deepcopy(model))
    for _ in range(5):
        outcomes = []
        for each in (replayed, model):
            each.zero_grad()
            with torch.autocast(x.device.type, torch.bfloat16):
                y = each(x)
            y.float().square().sum().backward()
            outcomes.append((y, gradients(each)))
            with torch.no_grad():
                for weight in each.parameters():
                    weight.mul_(0.9)
        torch.testing.assert_close(*outcomes, check_stride=True, **tolerances)
    assert status(replayed).replayed


@pytest.mark.parametrize("graph", [False, True])
def test_the_gradients_of_many_layers_of_one_input_are_added_in_float32(device, graph):
    """In bfloat16, a sum of ones stops growing at 256."""

    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.head = nn.LayerNorm(4), nn.Linear(4, 1, bias=False).requires_grad_(False)

        def forward(self, x):
            shared, results = x.clone(), []
            for _ in range(260):
                results.append(self.head(shared))
            return torch.stack(results), self.norm(x.detach())

    model = Heads().to(device)
    nn.init.ones_(model.head.weight)
    with as_large_on(device):
        convert(model, graph=graph)
        for _ in range(4):
            x = torch.randn(2, 4, device=device, requires_grad=True)
            with torch.autocast(device, torch.bfloat16):
                model(x)[0].sum().backward()
    assert not graph or status(model).replayed
    assert torch.equal(x.grad, torch.full_like(x, 260))


@pytest.mark.parametrize("of_images", [LAST, torch.contiguous_format])
@pytest.mark.parametrize("of_weight", [LAST, torch.contiguous_format])
@pytest.mark.parametrize(("stride", "width", "count"), [((4, 6), 12, 1), ((4, 6), 13, 0), ((4, 3), 12, 0)])
def test_patches_are_embedded_by_a_product(device, of_images, of_weight, stride, width, count, programs, monkeypatch):
    monkeypatch.setattr(sizes, "FEWEST_ELEMENTS_IN_GRAPH", 1)
    layer = nn.Conv2d(3, 8, (4, 6), stride).to(device, memory_format=of_weight)
    x = torch.randn(2, 3, 8, width, device=device).contiguous(memory_format=of_images)
    with as_large_on(device):
        assert_same_under_autocast(Net(lambda self, x: self.layer(x), layer=layer), x, rtol=0.02, atol=0.05)
    assert steps_of(programs)["_embed_patches"] == count


def test_weights_are_cast_together_at_every_call(device, programs):
    def forward(self, x):
        return self.twice(self.twice(self.once(self.frozen(x)))) + self.read(x) * self.read.weight[0]

    model = Net(forward, once=linear(), twice=linear(), read=linear(), frozen=linear().requires_grad_(False)).to(device)
    assert_same_under_autocast(model, torch.randn(3, 4, device=device), rtol=0, atol=0)
    _, types = programs[-1]
    assert types.count(torch.bfloat16) == 3


@needs_gpu
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_an_enlarged_image_is_made_in_the_type_of_its_convolution(mode, programs):
    def forward(self, x):
        y = self.first(x)
        parts = [F.interpolate(each, (6, 8), mode=mode) for each in (F.avg_pool2d(y, 2), y)]
        return self.second(torch.cat([*parts, x], 1))

    model = Net(forward, first=nn.Conv2d(4, 8, 1), second=nn.Conv2d(20, 8, 1)).cuda().to(memory_format=LAST)
    x = torch.randn(3, 4, 6, 8, device="cuda").contiguous(memory_format=LAST)
    assert_same_under_autocast(model, x, rtol=0.02, atol=0.05)
    assert [steps_of(programs)[name] for name in ("interpolate", "_resize_as", "_join_as")] == [0, 1, 1]


@needs_gpu
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_a_model_sees_the_type_that_autocast_gives_a_resized_image(mode):
    def forward(self, x):
        y = F.interpolate(self.first(x), scale_factor=2, mode=mode)
        return y, torch.finfo(y.dtype).eps * y

    model, x = Net(forward, first=nn.Conv2d(4, 8, 1)).cuda(), torch.randn(3, 4, 6, 8, device="cuda")
    replayed = with_graphs(copy.deepcopy(model))
    with torch.autocast("cuda", torch.bfloat16), torch.no_grad():
        for _ in range(5):
            torch.testing.assert_close(replayed(x), model(x), rtol=1e-5, atol=1e-9)
    assert status(replayed).replayed
