"""What `convert` keeps, what it leaves alone, and what may be done to a model afterwards."""

import copy
import gc
import inspect
import pickle
import pickletools
import weakref
from pathlib import Path

import pytest
import torch
from nn.support import (
    NETWORK_CALLS,
    WIDTH,
    Residual,
    assert_equal_in_float64,
    block_with,
    compare,
    conv,
    images,
    network,
    norm_calls,
    on_each_device,
    original_and_converted,
)
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval, parametrize, prune

import eaves
import eaves.nn

FUSED = ["relu", "add+relu"]


@on_each_device
def test_converted_network_trains_like_the_original(device):
    original, converted = (model.to(device) for model in original_and_converted(network()))
    for training in (True, True, False):
        calls = compare(original.train(training), converted.train(training), images(device=device))
        # In training on a GPU, PyTorch keeps the tiny norm that has nothing to fuse.
        assert calls == [each for each in NETWORK_CALLS if each or not (training and device == "cuda")]


@on_each_device
def test_converted_network_runs_our_kernels_and_no_separate_add_or_activation(device):
    model = eaves.nn.convert(network()).to(device)
    with eaves.explain() as launches:
        y = model(images(dtype=torch.float32, device=device))
    pending, steps = [y.grad_fn], set()
    while pending:
        steps.add(type(step := pending.pop()).__name__)
        pending += [earlier for earlier, _ in step.next_functions if earlier is not None]
    assert {launch.backend for launch in launches} == {device}
    assert not steps & {"AddBackward0", "ReluBackward0", "SiluBackward0", "NativeBatchNormBackward0"}


def test_model_keeps_its_identity():
    def public(module):
        return {name for name in vars(module) if not name.startswith("_eaves")}

    model = network()
    model.note = "kept"
    modules, parameters, keys = list(model.modules()), list(model.parameters()), list(model.state_dict())
    classes, attributes, text = [type(m) for m in modules], [public(m) for m in modules], repr(model)
    assert eaves.nn.convert(model) is model
    assert list(model.modules()) == modules
    assert all(map(isinstance, modules, classes))
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert (list(model.state_dict()), [public(m) for m in modules], repr(model)) == (keys, attributes, text)
    assert inspect.signature(model[1].forward) == inspect.signature(Residual().forward)


def test_only_the_blocks_that_call_a_layer_or_carry_a_fusion_change_class():
    class Wrapper(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            return self.inner(x)

    class Activation(nn.Module):
        def forward(self, x):
            return x.relu()

    body = nn.Sequential(conv(), nn.BatchNorm2d(WIDTH), Activation(), Wrapper(nn.Flatten()))
    original, converted = original_and_converted(Wrapper(body))
    pairs = zip(converted.named_modules(), original.modules(), strict=True)
    assert [name for (name, ours), theirs in pairs if type(ours) is not type(theirs)] == ["inner"]
    assert compare(original, converted) == ["relu"]


def test_optimizer_made_earlier_still_trains():
    original = network().double()
    models = [original, copy.deepcopy(original)]
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9) for model in models]
    eaves.nn.convert(models[1])
    for x in (images(), images(), images()):
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            model(x)[:, 0].mean().backward()
            optimizer.step()
    assert_equal_in_float64(models[1].state_dict(), original.state_dict())


def test_converting_runs_nothing():
    model, fired = network(), []
    for module in model.modules():
        module.register_forward_pre_hook(lambda *_: fired.append(1))
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    eaves.nn.convert(model)
    assert not fired
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)


def test_children_keep_their_meaning_when_called_alone():
    original, converted = original_and_converted(network())
    for name, calls in {"0.1": [], "1.bn": [], "1": FUSED, "2.downsample": [""]}.items():
        assert compare(original.get_submodule(name), converted.get_submodule(name)) == calls
    assert compare(original[0][:2], converted[0][:2]) == [""]


def replica(model):
    """What DataParallel makes for each GPU."""
    made = model._replicate_for_data_parallel()
    made._parameters = dict(model._parameters)
    made._modules = {name: replica(child) for name, child in model._modules.items()}
    return made


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(copy.copy, id="copy"),
        pytest.param(copy.deepcopy, id="deepcopy"),
        pytest.param(lambda model: pickle.loads(pickle.dumps(model)), id="pickle"),
        pytest.param(eaves.nn.convert, id="convert"),
        pytest.param(replica, id="replica"),
        pytest.param(lambda model: model.eval().train(), id="modes"),
        pytest.param(lambda model: model.to(memory_format=torch.channels_last), id="to"),
    ],
)
def test_fusion_survives(change):
    original, converted = original_and_converted(network())
    assert compare(original, change(converted)) == NETWORK_CALLS


def test_copy_is_independent_and_freed_without_the_collector():
    _, converted = original_and_converted(Residual())
    duplicate = copy.deepcopy(converted)
    duplicate(images())
    assert (duplicate.bn.num_batches_tracked, converted.bn.num_batches_tracked) == (1, 0)
    gc.collect()
    alive = weakref.ref(duplicate)
    del duplicate
    assert alive() is None


def test_pickle_names_only_what_will_stay():
    stored = pickle.dumps(eaves.nn.convert(network()), protocol=2)
    names = {argument for opcode, argument, _ in pickletools.genops(stored) if opcode.name == "GLOBAL"}
    assert {name for name in names if "eaves" in name} == {"eaves.nn _new_block"}


@pytest.mark.parametrize("name", eaves.nn.__all__)
def test_source_of_each_public_name_can_be_read(name):
    assert f" {name}(" in inspect.getsource(getattr(eaves.nn, name))


def test_pickle_of_the_first_release_opens_fused():
    stored = torch.load(Path(__file__).with_name("converted-0.1.pt"), weights_only=False)
    with eaves.explain() as launches:
        assert_equal_in_float64(stored["model"](stored["x"]), stored["y"])
    assert norm_calls(launches) == ["relu"]


@pytest.mark.parametrize(("child", "calls"), [("bn", ["add+relu"]), ("bn2", ["relu"]), ("relu", ["", "add"])])
@pytest.mark.parametrize("hooked_first", [False, True])
def test_a_child_with_a_hook_is_called_as_it_is(child, calls, hooked_first):
    original, converted = original_and_converted(Residual())
    handles = [getattr(m, child).register_forward_hook(lambda _, __, y: y * 3) for m in (original, converted)]
    if hooked_first:
        eaves.nn.convert(converted)
    assert compare(original, converted) == calls
    for handle in handles:
        handle.remove()
    assert compare(original, converted) == FUSED


@pytest.mark.parametrize("kind", ["forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_every_kind_of_hook_fires(kind):
    model, fired = eaves.nn.convert(nn.Sequential(conv(), nn.BatchNorm2d(WIDTH), nn.ReLU()).double()), []
    getattr(model[1], f"register_{kind}")(lambda *_: fired.append(kind))
    model(images()).sum().backward()
    assert fired == [kind]


def test_global_hook_sees_every_module():
    _, converted = original_and_converted(Residual())
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        converted(images())
    assert (seen.count(converted.bn), seen.count(converted.relu)) == (1, 2)


def test_hook_on_another_child_keeps_the_fusion():
    original, converted = original_and_converted(Residual())
    for model in (original, converted):
        model.conv.register_forward_hook(lambda _, __, y: y * 3)
    assert compare(original, converted) == FUSED


def test_hook_that_keeps_a_result_sees_it_overwritten_as_before():
    kept, x = [], images()
    for model in original_and_converted(Residual(project=True)):
        model.bn2.register_forward_hook(lambda _, __, y: kept.append(y))
        model(x)
    assert_equal_in_float64(*kept)


def fold(block):
    block.eval()
    block.conv, block.bn = fuse_conv_bn_eval(block.conv, block.bn), nn.Identity()


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


CHANGES = {
    "folded": fold,
    "norm swapped": lambda block: setattr(block, "bn2", nn.GroupNorm(2, WIDTH).double()),
    "activation swapped": lambda block: setattr(block, "relu", nn.Tanh()),
    "None became a child": lambda block: setattr(block, "downsample", nn.Tanh()),
    "forward replaced on a child": lambda block: setattr(block.relu, "forward", torch.tanh),
    "pruned": lambda block: prune.l1_unstructured(block.bn, "weight", 2),
    "parametrized": lambda block: parametrize.register_parametrization(block.bn, "weight", Doubled()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_changed_child_is_obeyed(change):
    original, converted = original_and_converted(Residual())
    change(original)
    change(converted)
    assert compare(original, converted) != FUSED or isinstance(converted.bn2, nn.GroupNorm)
    compare(original, eaves.nn.convert(converted))


def test_frozen_batch_norm_stays_fused():
    original, converted = original_and_converted(Residual())
    original.bn.eval()
    converted.bn.eval()
    assert compare(original, converted) == FUSED


def test_sequential_that_grows_or_shrinks():
    for change, calls in [(lambda layers: layers.append(nn.Tanh()), ["relu"]), (lambda layers: layers.pop(-1), [""])]:
        original, converted = original_and_converted(nn.Sequential(nn.BatchNorm2d(WIDTH), nn.ReLU()))
        change(original)
        change(converted)
        assert compare(original, converted) == calls


class Scaled(Residual):
    def forward(self, x):
        return self.finish(self.relu(self.bn(x)))

    def finish(self, y):
        return y * self.scale


def test_changed_attribute_is_obeyed():
    original, converted = original_and_converted(Scaled())
    assert compare(original, converted) == ["relu"]
    original.scale = converted.scale = 5.0
    assert compare(original, converted) == ["relu"]


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (Scaled, "forward", lambda self, x: -self.bn(x)),
        (Scaled, "finish", lambda self, y: -y),
        (nn.functional, "relu", lambda x, inplace: x.tanh()),
    ],
)
def test_patched_code_is_obeyed(monkeypatch, owner, name, value):
    pair = original_and_converted(Scaled())
    monkeypatch.setattr(owner, name, value)
    assert compare(*pair) == {"forward": [], "finish": ["relu"], "relu": [""]}[name]


class ShiftedNorm(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) - 1


class LeakyRelu(nn.ReLU):
    def forward(self, x):
        return nn.functional.leaky_relu(x)


def test_subclasses_with_their_own_forward_keep_their_meaning():
    model = nn.Sequential(ShiftedNorm(WIDTH), nn.ReLU(), nn.BatchNorm2d(WIDTH), LeakyRelu())
    original, converted = original_and_converted(model)
    assert type(converted[0]) is ShiftedNorm
    assert compare(original, converted) == ["leaky_relu"]


def test_shared_block_and_bare_layer():
    block = Residual()
    assert compare(*original_and_converted(nn.Sequential(block, block))) == FUSED * 2
    assert type(eaves.nn.convert(nn.Softmax(1))) is eaves.nn.Softmax


def test_torch_fx_can_trace_a_converted_model():
    original, converted = original_and_converted(network())
    x = images()
    assert_equal_in_float64(torch.fx.symbolic_trace(converted)(x), original(x))


def test_swapping_the_head_unfuses_nothing():
    def forward(self, x):
        return self.fc(self.bn(self.conv(x)).relu())

    original, converted = original_and_converted(block_with(forward, fc=nn.Linear(2, 2)))
    original.fc = converted.fc = nn.Identity()
    assert compare(original, converted) == ["relu"]


def test_nothing_of_a_deleted_model_is_kept():
    class Local(Residual):
        def forward(self, x):
            return self.scaled(self.bn(x).relu())

    model = Local().double()
    model.scaled = lambda y, model=model: y * model.conv.bias[0]
    with eaves.explain() as launches:
        eaves.nn.convert(model)(images())
    assert norm_calls(launches) == ["relu"]
    references = [weakref.ref(each) for each in (model.conv.bias, type(model), Local)]
    del model, Local
    for _ in range(2):
        gc.collect()
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.parametrize(
    "change", [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_graph_module_fuses_as_the_model_that_it_came_from(change):
    original = network().double()
    converted = eaves.nn.convert(torch.fx.symbolic_trace(copy.deepcopy(original)))
    assert compare(torch.fx.symbolic_trace(original), change(converted)) == NETWORK_CALLS
    assert b"eaves" not in pickle.dumps(eaves.nn.revert(converted))


def test_sync_installs_the_group_and_keeps_an_existing_one():
    ours, theirs = object(), object()
    model = nn.Sequential(nn.BatchNorm1d(3), eaves.nn.BatchNorm2d(3), nn.SyncBatchNorm(3, process_group=theirs))
    eaves.nn.convert(model, sync=True, group=ours)
    assert [(type(m), m.process_group) for m in model] == [(eaves.nn.SyncBatchNorm, g) for g in (ours, ours, theirs)]


def test_sync_without_a_process_group_is_the_plain_network():
    original, converted = original_and_converted(network())
    eaves.nn.convert(converted, sync=True)
    assert compare(original, converted) == compare(original.eval(), converted.eval()) == NETWORK_CALLS


def test_sync_warns_of_a_batch_norm_that_it_must_leave():
    with pytest.warns(UserWarning, match="0 is not synchronized"):
        eaves.nn.convert(nn.Sequential(ShiftedNorm(WIDTH), nn.Softmax(1)), sync=True)


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, not a dict"):
        eaves.nn.convert({})
    with pytest.raises(TypeError, match="skip must hold module classes and patterns of names, not a ReLU"):
        eaves.nn.convert(network(), skip=[nn.ReLU()])
    with pytest.raises(ValueError, match="without sync=True"):
        eaves.nn.convert(network(), group=object())
