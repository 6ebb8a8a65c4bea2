"""The norms and the stochastic depth of other libraries."""

import copy
import pickle
from pkgutil import resolve_name

import pytest
import torch
from nn.support import WIDTH, block_with, compare, conv, images, on_each_device, original_and_converted
from torch import nn

import eaves.nn

timm_layers = pytest.importorskip("timm.layers.norm_act")
ops = pytest.importorskip("torchvision.ops")
pytest.importorskip("transformers")

NORMS = {
    "timm.layers:BatchNormAct2d": "relu",
    "timm.layers.norm_act:FrozenBatchNormAct2d": "relu",
    "timm.layers:GroupNorm1Act": "relu",
    "timm.layers:GroupNorm1": "silu",
    "torchvision.ops:FrozenBatchNorm2d": "silu",
    "transformers.models.detr.modeling_detr:DetrFrozenBatchNorm2d": "silu",
    "transformers.models.rt_detr.modeling_rt_detr:RTDetrFrozenBatchNorm2d": "silu",
}


def stem(name):
    return nn.Sequential(conv(), resolve_name(name)(WIDTH), nn.SiLU())


@on_each_device
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_fused_and_survives_a_pickle_and_revert(name, device):
    original, converted = (model.to(device) for model in original_and_converted(stem(name)))
    converted = pickle.loads(pickle.dumps(converted))
    for training in (True, False):
        assert compare(original.train(training), converted.train(training), images(device=device)) == [NORMS[name]]
    assert [(row.name, row.converted, row.fused) for row in eaves.nn.summary(converted)] == [
        ("1", True, (NORMS[name],))
    ]
    assert type(converted[1]) is resolve_name(name)
    assert b"eaves" not in pickle.dumps(eaves.nn.revert(converted))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", NORMS)
def test_a_converted_model_scripts_traces_and_compiles_as_its_original(name):
    (original, converted), x = original_and_converted(stem(name).eval()), images()
    torch.compiler.reset()
    compiled = torch.compile(converted, fullgraph=True, backend="aot_eager")
    for form in (torch.jit.script(converted), torch.fx.symbolic_trace(converted), compiled):
        torch.testing.assert_close(form(x), original(x))
    assert eaves.nn.summary(converted)[0].fused


@on_each_device
@pytest.mark.parametrize("name", NORMS)
def test_autocast_gives_the_type_of_the_original(name, device):
    original, x = stem(name).to(device), images(dtype=torch.float32, device=device)
    converted = eaves.nn.convert(copy.deepcopy(original))
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(converted(x), original(x), rtol=2**-6, atol=1e-5)


def test_a_timm_norm_without_an_activation_takes_its_parents():
    def forward(self, x):
        return self.relu(self.depth(self.norm(x)) + x)

    for depth in (resolve_name("timm.layers:DropPath")(0.5), ops.StochasticDepth(0.5, "row")):
        block = block_with(forward, norm=timm_layers.BatchNormAct2d(WIDTH, apply_act=False), depth=depth)
        original, converted = original_and_converted(block)
        assert compare(original, converted) == [""]
        assert compare(original.eval(), converted.eval()) == ["add+relu"]


def test_sync_gives_a_timm_norm_its_synchronized_kin():
    original, converted = original_and_converted(stem("timm.layers:BatchNormAct2d"), sync=True)
    converted = pickle.loads(pickle.dumps(converted))
    assert compare(original, converted) == ["relu"]
    with converted[1].register_forward_hook(lambda *_: None):  # Every rank must send Eaves' messages.
        assert compare(original, converted) == [""]
    assert type(eaves.nn.revert(converted)[1]) is timm_layers.SyncBatchNormAct
    assert compare(original.eval(), eaves.nn.convert(converted).eval()) == ["relu"]


def other_arithmetic(self, x):
    return x * self.weight.reshape(1, -1, 1, 1) - self.bias.reshape(1, -1, 1, 1)


def other_names(self, x):
    return x.tanh()


@pytest.mark.parametrize("forward", [other_arithmetic, other_names])
@pytest.mark.parametrize("name", NORMS)
def test_an_adapter_steps_aside_when_the_library_changes(monkeypatch, name, forward):
    earlier = original_and_converted(stem(name))
    monkeypatch.setattr(resolve_name(name), "forward", forward)
    with pytest.warns(UserWarning, match="found nothing"):
        later = original_and_converted(stem(name))
    for original, converted in (earlier, later):
        assert compare(original, converted) == []
        assert not eaves.nn.summary(converted)[0].converted


def test_a_frozen_norm_whose_buffer_learns_runs_its_own_code():
    original, converted = original_and_converted(stem("torchvision.ops:FrozenBatchNorm2d"))
    x = images()
    variances = [model[1].running_var.requires_grad_() for model in (converted, original)]
    found, expected = torch.autograd.grad(converted(x).sum() + original(x).sum(), variances)
    torch.testing.assert_close(found, expected)
