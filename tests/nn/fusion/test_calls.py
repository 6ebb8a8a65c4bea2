"""Calls of functions run on Eaves as modules do, and have rows in `summary`."""

import copy

import pytest
import torch
from nn.support import WIDTH, block_with, compare, images, on_each_device, original_and_converted
from torch import nn
from torch.nn import CrossEntropyLoss
from torch.nn import functional as F

import eaves.nn


def rows(model):
    return {row.name: (row.converted, row.fused, row.condition) for row in eaves.nn.summary(model) if ":" in row.name}


def batch_norm(self, x):
    norm = self.bn
    y = F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias, self.training, momentum=0.3)
    return F.relu(y + x)


def group_norm(self, x):
    return F.group_norm(input=x, num_groups=2, weight=self.bn.weight * 2).relu()


def instance_norm(self, x):
    return F.silu(F.instance_norm(x, eps=1e-3))


@on_each_device
@pytest.mark.parametrize(
    ("forward", "fused"), [(batch_norm, "add+relu"), (group_norm, "relu"), (instance_norm, "silu")]
)
def test_a_call_of_a_norm_is_fused(forward, fused, device):
    original, converted = (each.to(device) for each in original_and_converted(nn.Sequential(block_with(forward))))
    for training in (True, False):
        assert compare(original.train(training), converted.train(training), images(device=device)) == [fused]
    assert rows(converted) == {f"0:{forward.__name__}": (True, tuple(fused.split("+")), None)}
    assert rows(original) == {f"0:{forward.__name__}": (False, (), None)}


def softmax(self, x):
    return (
        F.softmax(x, dim=1),
        torch.softmax(x, -1),
        x.softmax(2),
        F.softmax(x.half(), 1, dtype=torch.float32).round(decimals=3),
    )


def log_softmax(self, x):
    return F.log_softmax(x, 1), torch.log_softmax(x, dim=0), (x * 2).log_softmax(dim=-1)


def local_response_norm(self, x):
    return (F.local_response_norm(x, 2, alpha=0.5),)


def cross_entropy(self, x):
    target = x.argmin(1)
    return F.cross_entropy(x, target), F.cross_entropy(x, target, self.bn.running_var, reduction="none", ignore_index=1)


@on_each_device
@pytest.mark.parametrize("forward", [softmax, log_softmax, local_response_norm, cross_entropy])
def test_each_other_call_runs_on_eaves(forward, device):
    original, converted = (each.to(device) for each in original_and_converted(block_with(forward)))
    x = images(device=device)
    with eaves.explain() as launches:
        results = converted(x.requires_grad_())
    assert launches
    assert all("Eaves" in type(each.grad_fn).__name__ for each in results[:3])
    compare(original, converted, x)
    assert rows(converted) == {f":{forward.__name__}": (True, (), None)}


def loss_of(logits, labels):
    return F.cross_entropy(logits, labels, label_smoothing=0.1)


def built_inside(self, x, labels=None):
    logits = self.conv(x)
    if labels is not None:
        criterion = CrossEntropyLoss(ignore_index=self.ignored)
        return criterion(logits, labels)
    return logits


def in_a_helper_function(self, x, labels=None):
    logits = self.conv(x)
    if labels is None:
        return logits
    return loss_of(logits, labels)


@pytest.mark.parametrize("forward", [built_inside, in_a_helper_function])
def test_a_loss_that_needs_labels(forward):
    original, converted = original_and_converted(block_with(forward, ignored=2))
    labels = torch.randint(WIDTH, (3, 5, 2))
    torch.compiler.reset()
    for model in (converted, copy.deepcopy(converted), torch.compile(converted, fullgraph=True, backend="aot_eager")):
        for options in ({}, {"labels": labels}):
            with eaves.explain() as launches:
                compare(original, model, **options)
            assert bool(launches) == bool(options)
    assert rows(converted) == {":cross_entropy": (True, (), "when the model is given labels")}
    assert "(1 only under a condition)" in repr(eaves.nn.summary(converted))


def test_the_loss_of_a_segmentation_model_of_transformers():
    transformers = pytest.importorskip("transformers")
    sizes = {
        "depths": [1],
        "sr_ratios": [1],
        "hidden_sizes": [8],
        "patch_sizes": [3],
        "strides": [2],
        "mlp_ratios": [1],
    }
    config = transformers.SegformerConfig(
        num_encoder_blocks=1, num_attention_heads=[1], decoder_hidden_size=8, num_labels=3, **sizes
    )
    original, converted = original_and_converted(transformers.SegformerForSemanticSegmentation(config))
    x, labels = torch.randn(2, 3, 8, 8, dtype=torch.float64), torch.randint(3, (2, 8, 8))
    compare(original, converted, x, labels=labels)
    assert "Eaves" in type(converted(x, labels=labels).loss.grad_fn).__name__
    assert rows(converted)[":cross_entropy"] == (True, (), "when the model is given labels")


def test_a_bad_target_gets_the_error_of_pytorch():
    converted = eaves.nn.convert(block_with(built_inside, ignored=-100).double())
    with pytest.raises(IndexError, match="Target 7 is out of bounds"):
        converted(images(), torch.full((3, 5, 2), 7))


def test_a_subclass_that_calls_the_function_keeps_its_class_and_is_fused():
    class Doubling(nn.GroupNorm):
        def forward(self, x):
            return F.group_norm(x, self.num_groups, 2 * self.weight, self.bias)

    original, converted = original_and_converted(nn.Sequential(Doubling(2, WIDTH), nn.SiLU()))
    assert type(converted[0]) is Doubling
    assert compare(original, converted) == ["silu"]
    assert [(row.name, row.converted, row.fused) for row in eaves.nn.summary(converted)] == [("0", True, ("silu",))]


def test_a_patched_function_is_called(monkeypatch):
    original, converted = original_and_converted(block_with(group_norm))
    function = F.group_norm
    monkeypatch.setattr(F, "group_norm", lambda **arguments: function(**arguments) + 1)
    assert compare(original, converted) == []
    assert not any(row.converted for row in eaves.nn.summary(converted) if ":" in row.name)


@pytest.mark.parametrize(("axis", "runs_on_eaves"), [(1, True), (-1, False)])
def test_the_softmax_of_attention_is_left_to_the_compiler(axis, runs_on_eaves):
    model, x = eaves.nn.convert(nn.Sequential(nn.Softmax(axis))), torch.randn(2, 3, 5, 5)
    torch.compiler.reset()
    with eaves.explain() as launches:
        torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(x), x.softmax(axis))
    assert bool(launches) == runs_on_eaves
