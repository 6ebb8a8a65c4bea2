"""A graph holds the kernels that the converted model would have run, and `summary` says what is replayed."""

import copy
from collections import Counter

import pytest
import torch
from nn.support import as_large_on, language_model
from replaying import Net, block, compare, gradients, status, train
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import eaves
from eaves.nn import convert, summary
from eaves.nn.replay import interpreter


class Operators(TorchDispatchMode):
    """Counts Eaves' operators, and those of PyTorch's that a fusion would take the place of."""

    FUSED = ("eaves", "norm", "relu", "silu", "add.", "add_.", "aten.cat", "pool", "softmax", "aten._to_copy")

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        is_count = "foreach" in str(operator) or (operator is torch.ops.aten.add_.Tensor and args[0].ndim == 0)
        if any(word in str(operator) for word in self.FUSED) and not is_count:
            self.counts[str(operator)] += 1
        return operator(*args, **kwargs or {})


def residual_network():
    resnet = pytest.importorskip("torchvision").models.resnet
    shortcut = nn.Sequential(nn.Conv2d(8, 16, 1, bias=False), nn.BatchNorm2d(16))
    stem = nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*stem, resnet.BasicBlock(8, 16, downsample=shortcut), resnet.BasicBlock(16, 16))


def dense_network():
    return pytest.importorskip("torchvision").models.densenet._DenseBlock(3, 4, 2, 4, 0.0)


class DiffusionBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)
        self.norm, self.drop = nn.GroupNorm(2, 4), nn.Dropout(0.0)

    def forward(self, x):
        return x + self.second(self.drop(F.silu(self.norm(self.first(x)))))


class OtherLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.lrn = nn.InstanceNorm2d(4, affine=True), nn.LocalResponseNorm(3)
        self.pool, self.conv = nn.AdaptiveAvgPool2d(1), nn.Conv1d(4, 4, 3, padding=1, groups=4)
        self.softmax, self.loss = nn.Softmax(1), nn.CrossEntropyLoss(reduction="none")

    def forward(self, x):
        x = self.lrn(F.leaky_relu(self.norm(x)))
        x = self.softmax(F.silu(self.conv((x * self.pool(x).sigmoid()).flatten(2))))
        return self.loss(x, x.argmax(1))


@pytest.fixture
def operators_of_programs(monkeypatch):
    """The operators that the latest program ran."""
    counts, run = Counter(), interpreter.run

    def counting(program, inputs):
        with Operators() as operators:
            outputs = run(program, inputs)
        counts.clear()
        counts.update(operators.counts)
        return outputs

    monkeypatch.setattr(interpreter, "run", counting)
    return counts


@pytest.mark.parametrize("make", [residual_network, dense_network, DiffusionBlock, OtherLayers])
def test_a_graph_has_the_fusions_of_the_converted_model(device, make, operators_of_programs):
    def images(batch):
        return lambda size: batch(size, 4, 8, 8).contiguous(memory_format=torch.channels_last)

    model = make().to(memory_format=torch.channels_last)
    with as_large_on(device):
        assert status(compare(model, lambda model, batch: train(model, images(batch), 4), device)).replayed
        x = images(lambda *shape: torch.randn(shape, dtype=torch.float64, device=device))(3)
        converted = convert(copy.deepcopy(model))
        with Operators() as operators:
            converted(x)
    assert any(name.startswith("eaves") for name in operators.counts)
    assert operators_of_programs == operators.counts


def test_a_language_models_loss_makes_no_wide_copy_of_the_logits(device, operators_of_programs):
    def forward(self, x, labels):
        logits = self.head(x)
        return F.cross_entropy(logits.float().view(-1, 8), labels.view(-1), ignore_index=0, reduction="sum"), logits

    def loop(model, batch):
        return train(Net(lambda self, x: self.model(x, x.argmax(2)), model=model), lambda _: batch(2, 5, 4), 4, sum_of)

    def sum_of(results):
        return results[0] / 10

    model = compare(Net(forward, head=nn.Linear(4, 8)), loop, device, torch.float16, rtol=2e-3, atol=2e-3)
    assert status(model).replayed
    assert [name for name in operators_of_programs if "eaves" not in name] == []
    assert operators_of_programs


def test_a_language_model_that_drops_its_logits_is_replayed_without_them(device):
    original = language_model("Gemma2ForCausalLM", final_logit_softcapping=0.1, head_dim=8).to(device).train()
    model = convert(copy.deepcopy(original), graph=True, keep_logits=False)
    for scale in range(1, 6):
        tokens = torch.randint(101, (2, 9), device=device)
        found, expected = outputs = [each(tokens, labels=tokens, use_cache=False) for each in (model, original)]
        for output in outputs:
            (scale * output.loss).backward()
        assert found.logits is None
        torch.testing.assert_close(
            (found.loss, gradients(model)), (expected.loss, gradients(original)), rtol=1e-4, atol=1e-5
        )
    assert status(model).replayed


def test_modules_of_eaves_are_replayed(device):
    model = nn.Sequential(nn.Linear(4, 4), eaves.nn.BatchNorm1d(4), eaves.nn.Softmax(1))
    assert status(compare(model, train, device)).replayed


def test_a_skipped_module_runs_as_it_is(device, operators_of_programs):
    model = convert(nn.Sequential(block(), block()).to(device), skip="0.1", graph=True)
    train(model, lambda size: torch.randn(size, 4, device=device))
    assert [(row.converted, row.replayed) for row in summary(model)] == [(False, False), (True, True)]
    assert not any("aten" in name for name in operators_of_programs if "norm" in name)


def waits(self, x):
    return self.norm(self.body(x)) * x.max().item()


def test_summary_says_what_is_replayed_and_which_line_stopped_the_rest(device):
    model = Net(waits, body=block(), norm=nn.BatchNorm1d(4)).to(device)
    assert "replayed" not in str(summary(convert(model)))
    before = summary(convert(model, graph=True))
    assert [row.replayed for row in before] == [None, None]
    assert str(before).endswith("not captured yet: the model")

    train(model, lambda size: torch.randn(size, 4, device=device))
    rows = summary(model)
    assert rows == [row._replace(replayed=replayed) for row, replayed in zip(before, (True, False), strict=True)]
    line = f"{__file__}:{waits.__code__.co_firstlineno + 1}"
    assert str(rows).splitlines()[-2:] == [
        f"not replayed as a whole: the model, because it waits for the GPU to read a value at {line}",
        "replayed: body",
    ]
    assert [row.replayed for row in summary(convert(model))] == [None, None]
