"""Rewritten code follows the original through reloads, copies, decorators and the wrappers of other tools."""

import copy
import functools
import pickle
import runpy
from abc import ABC

import pytest
import torch
from nn.support import WIDTH, Block, Residual, block_with, compare, conv, images, original_and_converted
from torch import nn
from torch.nn import functional as F

import eaves.nn
from eaves.nn.rewrite.entries import call_without_entries

FUSED = ["relu", "add+relu"]


def fusions(model):
    return ["+".join(row.fused) for row in eaves.nn.summary(model)]


def test_code_that_is_swapped_as_a_notebook_reloads_it():
    def forward(self, x, gain=2):
        return F.relu(self.bn(x)) * gain

    def edited(self, x, gain=3):
        return F.silu(self.bn(x)) - gain

    block = block_with(forward)
    earlier = original_and_converted(block)
    assert compare(*earlier) == ["relu"]
    forward.__code__, forward.__defaults__ = edited.__code__, edited.__defaults__
    assert compare(*earlier) == compare(*original_and_converted(type(block)())) == ["silu"]


def test_a_patch_may_bring_parameters_of_its_own(monkeypatch):
    class Local(Residual):
        pass

    pair = original_and_converted(Local())
    monkeypatch.setattr(Local, "forward", lambda self, x, gain=2: gain * self.conv(x), raising=False)
    compare(*pair, gain=3)


class WithKeywords(Block):
    def forward(self, x, gain=2, shift=0, *, power=1, **ignored):
        return (gain * F.relu(self.bn(x)) + shift) ** power


def test_a_patch_may_bring_defaults_of_its_own(monkeypatch):
    original, converted = original_and_converted(WithKeywords())
    assert compare(original, converted, shift=1) == ["relu"]
    assert compare(original, torch.compile(converted, backend="eager", fullgraph=True), shift=1) == ["relu"]
    monkeypatch.setattr(WithKeywords, "forward", lambda self, x, gain=3, shift=0, power=2: gain * x**power + shift)
    compare(original, converted, shift=1)


@pytest.mark.parametrize("change", ["none", "patch", "reload"])
@pytest.mark.parametrize("kwargs", [{}, {"shift": 1}, {"gain": 5, "power": 3, "other": None}])
def test_an_entry_passes_on_what_it_was_given(change, kwargs):
    def forward(self, x, gain=2, shift=0, *, power=1, **ignored):
        return (gain * F.relu(self.bn(x)) + shift) ** power

    def reordered(self, x, shift=4, gain=3, *, power=2, **ignored):
        return gain * x**power + shift

    (original, converted), x = original_and_converted(block_with(forward)), images()
    if change == "patch":
        type(original).forward = reordered
    elif change == "reload":
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            setattr(forward, name, getattr(reordered, name))
    torch.testing.assert_close(converted(x, **kwargs), original(x, **kwargs))
    with eaves.explain() as launches:
        assert torch.equal(call_without_entries(converted, (x,), kwargs), original(x, **kwargs))
    assert not launches


def with_a_keyword(self, x, *, gain=2):
    return gain * F.relu(self.bn(x))


def with_only_keywords(self, **inputs):
    return F.relu(self.bn(inputs["x"]))


def with_each_kind_of_parameter(self, x, /, y=None, z=1, *more, gain=2, **named):
    return gain * F.relu(self.bn(x)) + more[0] - named["shift"] / z


@pytest.mark.parametrize("forward", [with_a_keyword, with_only_keywords, with_each_kind_of_parameter])
def test_torch_fx_traces_a_model_that_takes_keywords(forward):
    assert len({torch.fx.symbolic_trace(each).code for each in original_and_converted(block_with(forward))}) == 1


def test_a_class_that_is_allowed_in_the_graph_compiles_and_follows_a_patch():
    allowed = torch.compiler.allow_in_graph(type("Allowed", (Residual,), {}))
    original, converted = original_and_converted(nn.Sequential(allowed()))
    torch.compiler.reset()
    compiled = torch.compile(converted, backend="eager", fullgraph=True)
    assert compare(original, compiled) == FUSED
    allowed.forward = lambda self, x: 3 * self.conv(x)
    compare(original, compiled)


def test_a_method_that_names_its_base_class():
    class Longer(Residual):
        def forward(self, x):
            return Residual.forward(self, x) + 1

    assert compare(*original_and_converted(Longer())) == FUSED


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_child_that_is_torchscript_is_called_as_it_is():
    model = nn.Sequential(nn.BatchNorm2d(WIDTH), torch.jit.script(stem()[:3]), nn.BatchNorm2d(WIDTH), nn.SiLU())
    assert compare(*original_and_converted(model)) == ["", "silu"]


@pytest.mark.parametrize("descriptor", [property, functools.cached_property])
def test_a_descriptor_sees_the_updated_statistics(descriptor):
    class Reading(Block):
        @descriptor
        def mean(self):
            return self.bn.running_mean.sum()

        def forward(self, x):
            y = self.bn(x)
            mean = self.mean
            return F.relu(y) * mean

    assert compare(*original_and_converted(Reading())) == [""]


def test_a_getattr_of_the_models_own_sees_the_updated_statistics():
    class Reading(Block):
        def __getattr__(self, name):
            return self.bn.running_mean.sum() if name == "mean" else super().__getattr__(name)

        def forward(self, x):
            y = self.bn(x)
            mean = self.mean
            return F.relu(y) * mean

    assert compare(*original_and_converted(Reading())) == [""]
    Reading.forward = Residual.forward
    Reading.downsample = None
    assert compare(*original_and_converted(Reading())) == FUSED


def test_a_norm_before_an_exception_has_updated_its_statistics():
    def forward(self, x):
        y = self.bn(x)
        gain = self.table["gain"]
        return F.relu(y) * gain

    pair, x = original_and_converted(block_with(forward, table={})), images()
    for model in pair:
        with pytest.raises(KeyError):
            model(x)
    torch.testing.assert_close(*[model.state_dict() for model in pair])


ANNOTATED = """
from __future__ import annotations
from typing import TYPE_CHECKING
from torch import nn
if TYPE_CHECKING:
    from torch import Tensor

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn = nn.BatchNorm2d(4)

    def forward(self, x: Tensor, *, gain: Tensor | None = None) -> Tensor:
        def half(t: Tensor) -> Tensor:
            return t / 2
        y: Tensor = self.bn(x).relu()
        return half(y)
"""


def run_file(tmp_path, source, **options):
    (path := tmp_path / "block.py").write_text(source)
    return runpy.run_path(str(path), **options)["Block"]


@pytest.mark.parametrize("is_lazy", [False, True], ids=["future import", "lazy annotations"])
def test_annotations_of_names_that_exist_only_for_type_checking(tmp_path, is_lazy):
    if is_lazy:
        pytest.importorskip("annotationlib", reason="annotations are lazy from Python 3.14 on")
    source = ANNOTATED.replace("from __future__ import annotations", "") if is_lazy else ANNOTATED
    assert compare(*original_and_converted(run_file(tmp_path, source)())) == ["relu"]


def test_a_class_of_the_main_module_through_cloudpickle(tmp_path):
    cloudpickle = pytest.importorskip("cloudpickle")
    original, converted = original_and_converted(run_file(tmp_path, ANNOTATED, run_name="__main__")())
    copied = pickle.loads(cloudpickle.dumps(converted))
    assert compare(copy.deepcopy(original), copied) == compare(original, converted) == ["relu"]


def counted(function):
    @functools.wraps(function)
    def wrapper(self, *args, **kwargs):
        wrapper.calls.append(function.__code__.co_varnames[: function.__code__.co_argcount])
        return function(self, *args, **kwargs) * 2

    wrapper.calls = []
    return wrapper


class Decorated(Block):
    @torch.enable_grad()
    @counted
    def forward(self, x):
        return self.finish(F.relu(self.bn(x)))

    @torch.no_grad()
    def finish(self, y):
        return F.silu(self.bn2(y))


def test_decorators_that_use_wraps_run_once_round_the_fused_code():
    original, converted = original_and_converted(nn.Sequential(Decorated()))
    calls, x = Decorated.forward.calls, images()
    calls.clear()
    with eaves.explain() as launches:
        y = converted(x)
    assert calls == [("self", "x")]
    assert launches
    assert not y.requires_grad
    torch.testing.assert_close(y, original(x))
    assert fusions(converted) == ["relu", "silu"]
    compiled = torch.compile(converted, backend="eager", fullgraph=True)
    with eaves.explain() as compiled_launches:
        torch.testing.assert_close(compiled(x), original(x))
    assert compiled_launches


def test_a_decorator_that_cannot_be_copied_leaves_pytorchs_layers_and_warns():
    def hiding(function):
        table = {"function": function}
        return functools.wraps(function)(lambda *args: table["function"](*args))

    @hiding
    def forward(self, x):
        return F.relu(self.bn(x))

    with pytest.warns(UserWarning, match="has a decorator that Eaves cannot see through"):
        original, converted = original_and_converted(nn.Sequential(block_with(forward), nn.BatchNorm2d(WIDTH)))
    assert compare(original, converted) == [""]
    assert [row.converted for row in eaves.nn.summary(converted)] == [False, False, True]


def test_a_class_that_registers_its_subclasses_notices_none():
    class Registered(Residual, ABC):
        def __init_subclass__(cls):
            raise RuntimeError("the name is taken")

    assert compare(*original_and_converted(Registered())) == FUSED


def test_a_block_with_a_metaclass_keeps_its_class_and_is_entered_from_its_parent():
    class Special(Residual, metaclass=type("Meta", (type,), {})):
        def forward(self, x):
            return self.relu(self.bn(x))

    original, converted = original_and_converted(nn.Sequential(Special()))
    assert type(converted[0]) is Special
    assert compare(original, converted) == ["relu"]
    with pytest.warns(UserWarning, match="Special has a metaclass"), pytest.warns(UserWarning, match="found nothing"):
        assert compare(*original_and_converted(Special())) == []


def test_a_method_that_forward_does_not_call_is_fused_too():
    class Trained(Block):
        def training_step(self, x):
            return self.silu(self.bn(x))

    original, converted = original_and_converted(Trained())
    assert compare(*(nn.Sequential(Calling(each)) for each in (original, converted))) == ["silu"]
    row = eaves.nn.summary(converted)[0]
    assert (row.fused, row.condition) == (("silu",), "when training_step is called")


class Calling(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model.training_step(x)


def stem():
    return nn.Sequential(conv(), nn.BatchNorm2d(WIDTH), nn.ReLU(), Residual())


@pytest.mark.parametrize("converted_first", [False, True])
def test_accelerates_hooks_after_their_removal(converted_first):
    accelerate = pytest.importorskip("accelerate")
    original, converted = original_and_converted(stem())
    converted = converted if converted_first else eaves.nn.revert(converted)
    accelerate.cpu_offload(converted, "cpu")
    accelerate.hooks.remove_hook_from_module(converted, recurse=True)
    converted = converted if converted_first else eaves.nn.convert(converted)
    assert compare(original, converted) == fusions(converted) == ["relu", *FUSED]
    assert compare(original, eaves.nn.revert(converted)) == []


@pytest.mark.parametrize("converted_first", [False, True])
def test_a_forward_that_accelerate_has_wrapped(converted_first):
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)  # An earlier trainer may have set it.
    accelerator, x = accelerate.Accelerator(cpu=True, mixed_precision="bf16"), images(dtype=torch.float32)
    try:
        original = accelerator.prepare(copy.deepcopy(model := stem()))
        converted = (
            accelerator.prepare(eaves.nn.convert(model))
            if converted_first
            else eaves.nn.convert(accelerator.prepare(model))
        )
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert fusions(converted) == ["relu", *FUSED]
    for runs_on_eaves in (True, False):
        with eaves.explain() as launches:
            torch.testing.assert_close(converted(x), original(x), rtol=2**-5, atol=2**-4)
        assert bool(launches) == runs_on_eaves
        eaves.nn.revert(converted)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_the_layers_of_transformers_fuse_and_still_checkpoint(checkpoints):
    transformers = pytest.importorskip("transformers")
    modeling = transformers.models.wav2vec2.modeling_wav2vec2
    config = transformers.Wav2Vec2Config(conv_dim=[WIDTH], conv_stride=[2], conv_kernel=[3])
    original, converted = original_and_converted(nn.Sequential(modeling.Wav2Vec2GroupNormConvLayer(config)))
    regions = []
    for model in (original, converted):
        model[0].gradient_checkpointing = checkpoints
        model[0]._gradient_checkpointing_func = lambda function, *args: regions.append(1) or function(*args)
    x = torch.randn(2, 1, 30, dtype=torch.float64)
    assert compare(original, converted, x) == fusions(converted) == ["gelu"]
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert compare(original, converted, x) == []
    assert len(regions) == (4 if checkpoints else 0)
