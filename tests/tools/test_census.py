"""Small models of each library: their norms are fused, and their results are unchanged."""

import pytest

pytest.importorskip("torch")

import census
import census_layer_norms

# For each model: how many of its norms an activation follows.
NORMS = {
    "torchvision/resnet18": 17,
    "torchvision/mobilenet_v3_small": 23,
    "torchvision/densenet121": 121,
    "torchvision/fasterrcnn_mobilenet_v3_large_320_fpn": 31,
    "torchvision/lraspp_mobilenet_v3_large": 32,
    "timm/efficientnet_b0": 33,
    "timm/regnetx_002": 40,
    "timm/hrnet_w18_small": 67,
    "timm/repvgg_a0": 22,
    "transformers/MobileNetV2Model": 35,
    "transformers/DetrModel": 49,
    "ultralytics/yolo11n": 77,
    "diffusers/AutoencoderKL": 22,
    "diffusers/UNet2DModel": 17,
    "monai/DynUNet-residual": 10,
    "monai/SegResNet": 25,
    "monai/BasicUNet": 18,
}


@pytest.mark.parametrize("name", NORMS)
def test_every_norm_is_fused(name):
    pytest.importorskip(name.split("/")[0])
    count = census.count(name)
    assert count.fused == count.total == NORMS[name]


@pytest.mark.parametrize(
    "name", ["torchvision/resnet18", "timm/regnetx_002", "diffusers/UNet2DModel", "monai/SegResNet"]
)
def test_no_result_changes(name):
    pytest.importorskip(name.split("/")[0])
    census.check(name)


def test_the_count_comes_from_what_runs(monkeypatch):
    pytest.importorskip("torchvision")
    convert = census.eaves.nn.convert
    monkeypatch.setattr(census.eaves.nn, "convert", lambda model: convert(model, skip="layer4"))
    assert census.count("torchvision/resnet18").fused == 13


@pytest.mark.parametrize(
    ("name", "norms"),
    [("timm/convnext_atto", 9), ("transformers/T5Model", 12), ("diffusers/FluxTransformer2DModel", 20)],
)
def test_every_layer_norm_runs_on_eaves(name, norms):
    pytest.importorskip(name.split("/")[0])
    assert census_layer_norms.count(name) == (norms, norms)
