"""`eaves bench --model` and `--tiny-calls`."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from eaves.bench.layers import LAYERS
from eaves.bench.models import comparison, profile, survey
from eaves.bench.models.catalog import MODELS
from eaves.bench.models.results import Measurement, ModelRun
from eaves.cli import app


def bench(arguments, *paths):
    return CliRunner().invoke(app, ["bench", *arguments.split(), *map(str, paths)])


def test_converted_model_follows_the_loss_of_the_eager_one(tmp_path):
    pytest.importorskip("torchvision")
    arguments = "--model resnet18 --batch 8 --steps 2 --variants eager,converted --jobs 2 --warm-caches"
    result = bench(f"{arguments} --json", tmp_path / "run.json", "--chart", tmp_path / "run.svg")
    assert result.exit_code == 0, result.output
    assert all(text in (tmp_path / "run.svg").read_text() for text in ("resnet18, batch 8", "after convert", " ms"))
    saved = json.loads((tmp_path / "run.json").read_text())
    assert (saved["format"], saved["kind"], saved["run"]["batch"]) == (1, "model", 8)
    eager, converted = saved["results"]
    assert eager["losses"][1] < eager["losses"][0]
    assert converted["losses"] == pytest.approx(eager["losses"], rel=1e-4)
    assert eager["convert_seconds"] is None
    assert all(converted[key] > 0 for key in ("step_seconds", "first_step_seconds", "convert_seconds", "peak_bytes"))


@pytest.mark.cuda
def test_a_step_replays_as_a_cuda_graph(tmp_path):
    arguments = "--device cuda --model decoder --batch 1 --steps 7 --variants converted,replayed --graph --warm-caches"
    result = bench(f"{arguments} --profile --json", tmp_path / "run.json")
    assert result.exit_code == 0, result.output
    converted, replayed = json.loads((tmp_path / "run.json").read_text())["results"]
    assert converted["graph_seconds"] > 0
    assert replayed["capture_seconds"] > 0
    assert all(each["gpu_seconds"]["Eaves"] > 0 for each in (converted, replayed))
    assert replayed["losses"] == pytest.approx(converted["losses"], rel=1e-2)


def test_kernels_add_up_by_kind():
    kernels = {
        "eaves_depthwise_conv_slide": 1.0,
        "eaves_softmax_rows": 2.0,
        "sm90_xmma_wgrad_implicit_gemm_bf16": 4.0,
        "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>>": 0.5,
        "a_new_kernel": 0.25,
    }
    kinds = [("convolution", 4), ("Eaves", 3), ("adds", 0.5), ("other", 0.25)]
    assert list(profile.by_kind(kernels).items()) == kinds


@pytest.fixture
def calls(monkeypatch):
    """The calls that workers get. These stand-ins run in threads. Converted needs all the memory, and both fails."""
    log = []

    class Executor(ThreadPoolExecutor):
        def __init__(self, count, context, start, arguments):
            super().__init__(count)
            self.run, variant, _ = arguments
            self.result = Measurement(variant)

        def submit(self, _, method, *arguments):
            return super().submit(self.answer, method, *arguments)

        def answer(self, method, *arguments):
            log.append((self.result.variant, method, *arguments))
            if self.result.variant == "both":
                raise RuntimeError("no compiler")
            if self.result.variant != "converted" or arguments == (1.0,):
                self.result.losses = [1.0]
            return self.result

    monkeypatch.setattr(comparison, "ProcessPoolExecutor", Executor)
    return log


def test_variants_prepare_first_and_then_take_turns(calls):
    variants = ("eager", "converted")
    run = ModelRun(
        model="decoder", device="cuda", batch=1, training=True, steps=9, variants=variants, graph=True, jobs=2
    )
    list(comparison.compare([run]))
    assert sorted(calls[:2]) == [("converted", "prepare", 0.425), ("eager", "prepare", 0.425)]
    assert calls[2:] == [
        ("converted", "prepare", 1.0),
        *((variant, "take_steps", count) for count in (6, 2) for variant in variants),
        *((variant, "replay_graph") for variant in variants),
    ]


def test_several_models_share_a_file_and_outlast_a_failing_variant(calls, tmp_path):
    result = bench("--model decoder,resnet50,encoder_3d --variants both,eager --jobs 2 --json", tmp_path / "run.json")
    assert result.exit_code == 1
    saved = json.loads((tmp_path / "run.json").read_text())
    assert (saved["format"], saved["kind"]) == (1, "models")
    assert [each["run"]["batch"] for each in saved["results"]] == [8, 32, 2]
    for each in saved["results"]:
        failed, eager = each["results"]
        assert "no compiler" in failed["failure"]
        assert (eager["failure"], eager["losses"]) == (None, [1.0])


@pytest.mark.parametrize("name", MODELS)
def test_every_model_gives_a_loss_that_reaches_all_its_weights(name, monkeypatch):
    pytest.importorskip(MODELS[name].package)
    if MODELS[name].package == "transformers":  # This function reads values, which meta tensors lack.
        monkeypatch.setattr("transformers.masking_utils.find_packed_sequence_indices", lambda _: None)
    with torch.device("cpu" if name == "yolo11s" else "meta"):  # The detector reads its strides as it is built.
        task = MODELS[name].build(2, "meta")
    task.loss(task.model, *task.batch).backward()
    assert all(weight.grad is not None for weight in task.model.parameters() if weight.requires_grad)


def test_the_survey_times_each_case_and_skips_a_model_without_its_package(tmp_path, monkeypatch, capsys):
    pytest.importorskip("torchvision")
    monkeypatch.setattr(survey, "ProcessPoolExecutor", lambda count, context: ThreadPoolExecutor(count))
    monkeypatch.setattr(survey, "SMALL_BATCH", 2)
    monkeypatch.setattr(survey, "_FEWEST_TURNS", 1)
    monkeypatch.setitem(MODELS, "resnet18", replace(MODELS["resnet18"], usual_batch=3))
    monkeypatch.setitem(MODELS, "gpt2", replace(MODELS["gpt2"], package="a_missing_package"))
    survey.main("resnet18,gpt2", device="cpu", seconds=0, json_file=tmp_path / "run.json")
    assert "gpt2 is skipped" in capsys.readouterr().out
    results = json.loads((tmp_path / "run.json").read_text())["results"]
    cases = [(each["run"]["batch"], each["run"]["training"]) for each in results]
    assert cases == [(3, True), (2, True), (3, False), (2, False)]
    for each in results:
        assert [result["variant"] for result in each["results"] if result["step_seconds"] > 0] == ["eager", "converted"]


def test_tiny_calls_cover_each_layer_and_phase(tmp_path, monkeypatch):
    monkeypatch.setattr("eaves.bench.tiny_calls._CALLS", 1)
    result = bench("--tiny-calls --json", tmp_path / "calls.json")
    assert result.exit_code == 0, result.output
    saved = json.loads((tmp_path / "calls.json").read_text())
    assert (saved["format"], saved["kind"], saved["backend"]) == (1, "tiny_calls", "cpu")
    timed = {(cost["name"], cost["training"]) for cost in saved["results"]}
    assert timed >= {
        (name, training) for name in LAYERS.keys() - {"decode_step", "linear_cross_entropy"} for training in (0, 1)
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model vgg", "resnet50"),
        ("--model resnet50 --variants fast", "converted"),
        ("--model resnet50 --batch many", "usual"),
        ("--model resnet50 --jobs 0", "jobs"),
        ("--model resnet50 --graph", "cuda"),
        ("--model resnet50 --profile", "cuda"),
        ("--model resnet50 --variants eager,replayed", "cuda"),
        ("--model resnet50 --steps 1", "steps"),
        ("--model resnet50 --tiny-calls", "alone"),
        ("--tiny-calls --device numpy", "cuda"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(arguments, message):
    result = bench(arguments)
    assert result.exit_code == 2
    assert message in result.output
