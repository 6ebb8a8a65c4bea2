"""A converted model's layers keep their classes, so whatever patches, inspects or quantizes them meets PyTorch's."""

import copy

import pytest
import torch
from nn.support import WIDTH, block_with, compare, conv, images, original_and_converted
from scripts import finish, start
from torch import nn
from torch.ao import quantization
from torch.nn import functional as F
from torch.nn.utils import parametrize

import eaves.nn
from eaves.runtime.pytorch import routing

LAYERS = {
    "BatchNorm1d": lambda: nn.BatchNorm1d(WIDTH),
    "SyncBatchNorm": lambda: nn.SyncBatchNorm(WIDTH),
    "GroupNorm": lambda: nn.GroupNorm(2, WIDTH),
    "InstanceNorm1d": lambda: nn.InstanceNorm1d(WIDTH, affine=True),
    "Conv1d": lambda: nn.Conv1d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH),
    "Softmax": lambda: nn.Softmax(1),
    "LogSoftmax": lambda: nn.LogSoftmax(1),
    "LocalResponseNorm": lambda: nn.LocalResponseNorm(2, 0.5),
}
each_layer = pytest.mark.parametrize("name", LAYERS)
pytestmark = pytest.mark.filterwarnings("ignore:eaves.nn.convert found nothing", "ignore::DeprecationWarning")


def sequences():
    return torch.randn(3, WIDTH, 20, dtype=torch.float64)


def runs_on_eaves(original, converted, x):
    with eaves.explain() as launches:
        compare(original, converted, x)
    return bool(launches)


@each_layer
def test_a_layer_is_untouched_and_runs_on_eaves(name):
    original, converted = original_and_converted(nn.Sequential(LAYERS[name](), nn.ReLU()))
    assert [(type(each), vars(each).keys()) for each in converted] == [
        (type(each), vars(each).keys()) for each in original
    ]
    assert runs_on_eaves(original, converted, sequences())
    assert eaves.nn.summary(converted)[0].converted


@each_layer
@pytest.mark.parametrize("alone", [False, True], ids=["in a model", "alone"])
@pytest.mark.parametrize("patched_first", [False, True])
def test_a_patch_of_the_class_is_obeyed(monkeypatch, name, alone, patched_first):
    model = LAYERS[name]() if alone else nn.Sequential(LAYERS[name](), nn.ReLU())
    pair = None if patched_first else original_and_converted(model)
    with monkeypatch.context() as patches:
        forward = getattr(nn, name).forward
        patches.setattr(getattr(nn, name), "forward", lambda self, x: 2 * forward(self, x))
        pair = pair or original_and_converted(model)
        assert not runs_on_eaves(*pair, sequences())
        row = eaves.nn.summary(pair[1])[0]
        assert (row.converted, row.reason) == (False, "it runs code that has been patched")
    assert runs_on_eaves(*pair, sequences()) or (alone and patched_first)


@pytest.mark.parametrize(
    ("owner", "name", "calls"),
    [(F, "batch_norm", []), (torch, "batch_norm", []), (torch, "relu", [""]), (nn.Conv2d, "_conv_forward", ["relu"])],
)
def test_a_patch_of_what_a_layer_calls_is_obeyed(monkeypatch, owner, name, calls):
    pair, function = (
        original_and_converted(nn.Sequential(conv(), nn.BatchNorm2d(WIDTH), nn.ReLU())),
        getattr(owner, name),
    )
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: function(*args, **kwargs).sin())
    assert compare(*pair) == calls


PATCHED_BEFORE_IMPORT = """
import copy, torch
from torch import nn
from torch.nn import functional as F
for layer in (nn.Conv2d, nn.ReLU, nn.GroupNorm):
    layer.forward = lambda self, x, forward=layer.forward: forward(self, x) + 1
F.silu = F.gelu
import eaves.nn
layers = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.BatchNorm2d(4), nn.SiLU(), nn.GroupNorm(2, 4)
model = nn.Sequential(*layers)
F.silu = lambda x, inplace: F.gelu(x)
converted, x = eaves.nn.convert(copy.deepcopy(model)), torch.randn(3, 4, 5, 2)
torch.testing.assert_close(converted(x), model(x))
print(*[(row.converted, row.fused) for row in eaves.nn.summary(converted)], sep="\\n")
"""


def test_a_patch_from_before_the_import_is_obeyed(tmp_path):
    assert finish(start(PATCHED_BEFORE_IMPORT, tmp_path)) == ["(True,", "())", "(True,", "())", "(False,", "())"]


def test_a_mode_sees_the_functions_that_the_original_calls():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return 2 * result if function is F.batch_norm else result

    def forward(self, x):
        y = self.relu(self.bn(x))
        with Doubling():
            y = self.silu(self.bn2(y))
        return self.relu(self.bn(y))

    assert compare(*original_and_converted(block_with(forward))) == ["relu", "relu"]


def test_a_default_device_is_no_obstacle():
    with torch.device("cpu"):
        assert compare(*original_and_converted(nn.Sequential(nn.BatchNorm2d(WIDTH), nn.ReLU()))) == ["relu"]


def test_a_model_that_freezes_its_norms_by_their_exact_class():
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            for module in self.modules():
                if type(module) == nn.BatchNorm2d:  # noqa: E721
                    module.eval()
            return self

    original, converted = original_and_converted(Frozen(conv(), nn.BatchNorm2d(WIDTH), nn.ReLU()))
    assert compare(original.train(), converted.train()) == ["relu"]
    assert converted[1].num_batches_tracked == 0


def test_tools_that_look_layers_up_by_class_find_them():
    """Opacus finds the batch norms that it must refuse so, and Captum its rules, which it applies through hooks."""
    model = nn.Sequential(conv(), nn.BatchNorm2d(WIDTH, track_running_stats=False), nn.ReLU(), nn.Softmax(1))
    original, converted = original_and_converted(model)
    rules = {nn.BatchNorm2d: 2.0, nn.Softmax: 3.0}
    for each in (original, converted):
        found = [module for module in each.modules() if type(module) in rules]
        assert len(found) == 2
        for module in found:
            module.register_full_backward_hook(lambda module, dx, _: (rules[type(module)] * dx[0],))
    assert compare(original, converted) == []


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("converted_first", [False, True])
def test_quantization_gives_the_model_that_the_original_gives(converted_first):
    layers = conv(), nn.BatchNorm2d(WIDTH), nn.ReLU(), nn.GroupNorm(2, WIDTH)
    model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
    x, results = images(dtype=torch.float32), []
    for change in (lambda each: each, eaves.nn.convert):
        each = change(copy.deepcopy(model)) if converted_first else copy.deepcopy(model)
        each.qconfig = quantization.default_qconfig
        each = change(quantization.prepare(quantization.fuse_modules(each, ["1", "2", "3"])))
        each(x)
        quantized = quantization.convert(each)
        results.append(([type(module) for module in quantized], quantized(x)))
    (expected_classes, expected), (classes, found) = results
    assert classes == expected_classes
    assert torch.equal(found, expected)


@pytest.mark.parametrize("name", ["GroupNorm", "Conv1d", "BatchNorm1d", "InstanceNorm1d"])
@pytest.mark.parametrize("alone", [False, True], ids=["in a model", "alone"])
def test_a_parametrization_runs_once_for_each_call(name, alone):
    class Counting(nn.Module):
        calls = 0

        def forward(self, weight):
            self.calls += 1
            return 2 * weight

    layer, counting = LAYERS[name]().double(), Counting()
    model = eaves.nn.convert(layer if alone else nn.Sequential(layer, nn.ReLU()))
    parametrize.register_parametrization(layer, "weight", counting)
    before = counting.calls
    model(sequences())
    assert counting.calls == before + 1
    eaves.nn.revert(model)
    assert type(parametrize.remove_parametrizations(layer, "weight")) is getattr(nn, name)


@pytest.mark.parametrize("alone", [False, True], ids=["in a model", "alone"])
def test_offloading_and_its_removal_leave_nothing_of_eaves_after_revert(alone):
    accelerate = pytest.importorskip("accelerate")
    layer, x = nn.InstanceNorm1d(WIDTH, affine=True), sequences()
    original, converted = original_and_converted(layer if alone else nn.Sequential(layer, nn.ReLU()))
    accelerate.cpu_offload(converted, "cpu")
    accelerate.hooks.remove_hook_from_module(converted, recurse=True)
    assert runs_on_eaves(original, converted, x)
    assert not runs_on_eaves(original, eaves.nn.revert(converted), x)


def test_a_device_without_kernels_runs_the_operators_of_the_original():
    def operators(model):
        x = images(device="meta").requires_grad_()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            model.to("meta")(x).sum().backward()
        return [event.name for event in profile.events() if event.name.startswith(("aten::", "eaves::"))]

    model = nn.Sequential(conv(), nn.BatchNorm2d(WIDTH), nn.ReLU(), nn.GroupNorm(2, WIDTH), nn.Softmax(1))
    original, converted = original_and_converted(model)
    assert operators(converted) == operators(original)


@pytest.mark.cuda
def test_a_cuda_card_without_kernels_runs_pytorchs_layers(monkeypatch):
    monkeypatch.setattr(routing, "_has_kernels_or_warns", lambda *_: False)
    original, converted = (
        each.cuda() for each in original_and_converted(nn.Sequential(nn.BatchNorm2d(WIDTH), nn.ReLU()))
    )
    x = images(device="cuda")
    assert compare(original, converted, x) == []
    assert type(converted(x).grad_fn) is type(original(x).grad_fn)
    assert eaves.nn.summary(converted)[0].reason == "Eaves has no kernels for cuda:0"


def test_a_tensor_subclass_meets_pytorchs_functions():
    class Noting(torch.Tensor):
        functions = ()

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            cls.functions += (function,)
            return super().__torch_function__(function, types, args, kwargs)

    for model in original_and_converted(nn.Sequential(conv(), nn.BatchNorm2d(WIDTH), nn.ReLU(), nn.Softmax(1))):
        Noting.functions = ()
        assert type(model(images().as_subclass(Noting))) is Noting
        assert {F.conv2d, F.batch_norm, F.relu, F.softmax} <= set(Noting.functions)


def test_a_momentum_that_is_a_tensor():
    pair = original_and_converted(nn.Sequential(nn.BatchNorm2d(WIDTH, momentum=torch.tensor(0.25)), nn.ReLU()))
    assert compare(*pair) == ["relu"]


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (nn.BatchNorm2d(WIDTH), torch.ones(2, WIDTH, 3)),
        (nn.BatchNorm2d(WIDTH), torch.ones(2, WIDTH + 1, 3, 3)),
        (nn.BatchNorm2d(WIDTH), torch.ones(1, WIDTH, 1, 1)),
        (nn.BatchNorm2d(WIDTH), torch.ones(2, WIDTH, 3, 3, dtype=torch.float64)),
        (nn.GroupNorm(2, WIDTH), torch.ones(2, WIDTH, 3, dtype=torch.float64)),
        (nn.GroupNorm(2, WIDTH), torch.ones(2, 6, 3)),
        (nn.InstanceNorm1d(WIDTH), torch.ones(2, WIDTH, 1)),
        (nn.Softmax(3), torch.ones(2, 3)),
        (nn.Softmax(1), torch.ones(2, 3, dtype=torch.int64)),
    ],
    ids=str,
)
def test_a_bad_input_gets_the_error_of_the_original(layer, x):
    errors = []
    for change in (lambda model: model, eaves.nn.convert):
        model = change(nn.Sequential(copy.deepcopy(layer), nn.ReLU()))
        with pytest.raises(Exception) as caught:  # noqa: PT011
            model(x)
        errors.append(
            (caught.type, str(caught.value), {name: each.tolist() for name, each in model.state_dict().items()})
        )
    assert errors[0] == errors[1]
