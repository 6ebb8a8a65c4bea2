"""What `convert` does with depthwise convolutions of images and volumes."""

import copy
from unittest import mock

import pytest
import torch
from nn.support import as_large_on, graph_nodes, needs_gpu, on_each_device, original_and_converted, train_once
from torch import nn
from torch.nn import functional as F

import eaves.nn

WIDTH = 16


def depthwise(size=3, kind=nn.Conv2d, **options):
    return kind(WIDTH, WIDTH, size, groups=WIDTH, **{"padding": size // 2} | options)


def activations_run(model, x):
    """The activation of each depthwise convolution that runs forward on Eaves."""
    with eaves.explain() as launches:
        model(x)
    ran = [launch.constants for launch in launches if launch.kernel in ("convolve", "slide", "direct")]
    return [str(each.get("activation", each.get("ACTIVATION"))) for each in ran]


def assert_same_step(ours, theirs, x):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found, expected = train_once(ours, x), train_once(theirs, x)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    assert found["outputs"][0].stride() == expected["outputs"][0].stride()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.normed, self.mirrored = depthwise(), depthwise(bias=False), depthwise(padding_mode="reflect")
        self.norm, self.act = nn.BatchNorm2d(WIDTH), nn.ReLU6(inplace=True)
        self.window = nn.Parameter(torch.randn(WIDTH, 1, 3, 3))

    def forward(self, x):
        x = self.act(self.first(x))
        x = x + self.act(self.norm(self.normed(x)))
        return F.silu(F.conv2d(self.mirrored(x), self.window, stride=2, padding=1, groups=WIDTH))


@on_each_device
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_modules_and_calls_run_on_eaves_with_their_activations(memory_format, device):
    theirs, x = Block().to(device, memory_format=memory_format), torch.randn(2, WIDTH, 5, 29, device=device)
    ours = eaves.nn.convert(copy.deepcopy(theirs))
    with as_large_on(device if device == "cuda" else None):
        assert_same_step(ours, theirs, x)
        assert activations_run(ours, x) == ["relu6", "identity", "silu"]
    assert type(ours.first) is nn.Conv2d
    rows = eaves.nn.summary(ours)
    assert [(row.name, row.converted, row.fused, row.reason) for row in rows] == [
        (":conv2d", True, ("silu",), None),
        ("first", True, ("relu6",), None),
        ("normed", True, (), "no activation follows it directly"),
        ("mirrored", False, (), "it does not pad with zeros"),
        ("norm", True, ("relu6",), None),
    ]
    assert rows[1].condition.startswith("when its input is large")


@pytest.mark.parametrize(
    ("layer", "lengths"), [(depthwise(kind=nn.Conv3d), (3, 4, 8)), (depthwise(kind=nn.Conv1d, stride=2), (30,))]
)
def test_volumes_and_strided_lines(layer, lengths):
    theirs, x = nn.Sequential(layer, nn.ReLU()), torch.randn(2, WIDTH, *lengths)
    ours = eaves.nn.convert(copy.deepcopy(theirs))
    assert_same_step(ours, theirs, x)
    assert activations_run(ours, x) == ["relu"]


def test_a_cpu_keeps_pytorch_for_narrow_planes_and_small_inference():
    model = eaves.nn.convert(nn.Sequential(depthwise(), nn.ReLU6()))
    assert activations_run(model, torch.randn(2, WIDTH, 4, 4)) == []
    with torch.no_grad():
        assert activations_run(model, torch.randn(2, WIDTH, 20, 20)) == []
        assert activations_run(model, torch.randn(1, WIDTH, 512, 512)) == ["relu6"]


def test_a_module_of_eaves_runs_on_eaves_at_any_size():
    model = eaves.nn.convert(nn.Sequential(depthwise(kind=eaves.nn.Conv2d), nn.ReLU6()))
    assert activations_run(model, torch.randn(2, WIDTH, 4, 4)) == ["relu6"]


@needs_gpu
def test_a_gpu_keeps_pytorch_for_small_inputs_and_other_windows():
    model, x = eaves.nn.convert(nn.Sequential(depthwise(), depthwise(13)).cuda()), torch.randn(2, WIDTH, 5, 29).cuda()
    assert activations_run(model, x) == []
    with as_large_on("cuda"):
        assert activations_run(model, x) == ["identity"]
    assert [row.converted for row in eaves.nn.summary(model)] == [True, False]


class Overwrites(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = depthwise()

    def forward(self, x):
        x = x.cos()
        x += F.silu(self.conv(x))
        return x


def test_an_input_that_autocast_would_have_copied_may_be_overwritten():
    theirs, x = Overwrites(), torch.randn(2, WIDTH, 5, 29)
    ours = eaves.nn.convert(copy.deepcopy(theirs))
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = (train_once(model, x)["gradients"] for model in (ours, theirs))
        assert activations_run(ours, x) == ["silu"]
    for each, wanted in zip(found, expected, strict=True):
        torch.testing.assert_close(each, wanted, rtol=0, atol=0.03 * wanted.abs().max().item())


def test_timms_same_padding():
    layers = pytest.importorskip("timm.layers")
    theirs = nn.Sequential(depthwise(kind=layers.Conv2dSame, stride=2), nn.BatchNorm2d(WIDTH), nn.SiLU())
    ours, x = eaves.nn.convert(copy.deepcopy(theirs)), torch.randn(2, WIDTH, 6, 29)
    assert_same_step(ours, theirs, x)
    assert activations_run(ours, x) == ["identity"]
    assert all(row.converted for row in eaves.nn.summary(ours))
    assert not any("Pad" in name for name in graph_nodes(ours(x.requires_grad_())))


def inverted_residual(activation, convolution):
    norms = [nn.BatchNorm2d(WIDTH) for _ in range(2)]
    return nn.Sequential(nn.Conv2d(4, WIDTH, 1), norms[0], activation, convolution, norms[1], activation)


def same_convolution():
    return depthwise(kind=pytest.importorskip("timm.layers").Conv2dSame, stride=2, bias=False)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("activation", "convolution"),
    [(nn.ReLU6(True), depthwise), (nn.LeakyReLU(0.2), same_convolution), (nn.SiLU(), lambda: depthwise(5))],
)
def test_the_norms_round_it_are_fused(as_if_large, activation, convolution, training):
    model = inverted_residual(activation, convolution()).train(training)
    theirs, ours = (
        each.to(as_if_large, torch.float32, memory_format=torch.channels_last) for each in original_and_converted(model)
    )
    x, is_small = torch.randn(2, 4, 6, 29, device=as_if_large), model[3].kernel_size == (3, 3)
    assert_same_step(ours, theirs, x)
    assert ("EavesBatchNormDepthwiseBackward" in graph_nodes(ours(x))) == (training and is_small)
    theirs(x)
    with (
        torch.no_grad(),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        mock.patch("eaves.nn.fusion.operations.depthwise._FEWEST_FOR_CPU_INFERENCE", 0),
    ):
        with eaves.explain() as launches:
            y = ours(x)
        torch.testing.assert_close(y, theirs(x), rtol=1e-4, atol=1e-4)
    if as_if_large == "cuda" and not training and is_small:
        assert [launch.kernel for launch in launches][-2:] == ["make_table", "slide"]
        assert {"before_mean", "after_mean"} <= {name for name, each in launches[-2].arguments.items() if each}


def test_a_converted_block_compiles_to_one_graph():
    theirs, x = Block(), torch.randn(2, WIDTH, 5, 29)
    ours = torch.compile(eaves.nn.convert(copy.deepcopy(theirs)), fullgraph=True, backend="aot_eager")
    assert_same_step(ours, theirs, x)
    assert activations_run(ours, x) == ["relu6", "identity", "silu"]
