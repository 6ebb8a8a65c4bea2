"""`eaves bench --model` and `--tiny-calls`."""

import json

import pytest
from typer.testing import CliRunner

from eaves.cli import app


def bench(arguments, *paths):
    return CliRunner().invoke(app, ["bench", *arguments.split(), *map(str, paths)])


def test_converted_model_follows_the_loss_of_the_eager_one(tmp_path):
    pytest.importorskip("torchvision")
    result = bench("--model resnet50 --batch 2 --steps 2 --variants eager,converted --json", tmp_path / "run.json")
    assert result.exit_code == 0, result.output
    saved = json.loads((tmp_path / "run.json").read_text())
    assert (saved["format"], saved["kind"], saved["run"]["batch"]) == (1, "model", 2)
    eager, converted = saved["results"]
    assert eager["losses"][1] < eager["losses"][0]
    assert converted["losses"] == pytest.approx(eager["losses"], rel=1e-4)


def test_tiny_calls_cover_each_layer_and_phase(tmp_path, monkeypatch):
    monkeypatch.setattr("eaves.bench.tiny_calls._CALLS", 1)
    result = bench("--tiny-calls --json", tmp_path / "calls.json")
    assert result.exit_code == 0, result.output
    saved = json.loads((tmp_path / "calls.json").read_text())
    assert (saved["format"], saved["kind"], saved["backend"]) == (1, "tiny_calls", "cpu")
    timed = {(cost["name"], cost["training"]) for cost in saved["results"]}
    assert timed >= {(name, training) for name in ("softmax", "lrn", "batch_norm", "row_conv") for training in (0, 1)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model vgg", "resnet50"),
        ("--model resnet50 --variants fast", "converted"),
        ("--model resnet50 --steps 1", "steps"),
        ("--model resnet50 --tiny-calls", "alone"),
        ("--tiny-calls --device numpy", "cuda"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(arguments, message):
    result = bench(arguments)
    assert result.exit_code == 2
    assert message in result.output
