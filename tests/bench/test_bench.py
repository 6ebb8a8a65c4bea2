"""The benchmark's workloads, checks, arithmetic and files. No test depends on how long anything takes."""

import json
import os
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

import eaves
from eaves.bench import trial
from eaves.bench.chart import save_chart
from eaves.bench.devices import find_devices, open_device
from eaves.bench.layers import LAYERS, layer_of
from eaves.bench.measure import measure
from eaves.bench.peers import choose_peers
from eaves.bench.peers import numpy as numpy_peer
from eaves.bench.results import Report, Result, Timing
from eaves.bench.workloads import CHECKS, PACKAGED, SWEEPS, draw_workloads, load_workloads, select, sweep_workloads
from eaves.runtime.dtypes import bfloat16

SOFTMAX = {"op": "softmax", "shape": [40, 33]}
HEAD = {"op": "linear_cross_entropy", "shape": [300, 16], "classes": 200}
BLOCKED = {"name": "bn-blocked", "op": "batch_norm", "shape": [3, 4, 5, 5, 16], "channel_axis": [1, 4], "relu": True}
SMALL = [workload | {"dtype": "float32"} for workload in (*json.loads(CHECKS.read_text()), BLOCKED)]


def first_device(name):
    devices = find_devices(name)
    if not devices:
        required = name == "opencl" and os.environ.get("EAVES_REQUIRE_OPENCL")
        (pytest.fail if required else pytest.skip)(f"no {name} device")
    return devices[0]


@pytest.fixture(params=["numpy", "cpu", "cuda", "opencl"])
def device(request):
    return first_device(request.param)


def timed(op, position=None, **shares):
    timings = {name: {"forward": Timing(1 / share, share, None)} for name, share in shares.items()}
    return Result({"op": op} if position is None else {"op": op, "position": position}, timings=timings)


@pytest.mark.parametrize("is_gpu", [False, True])
def test_every_listed_workload_is_valid_and_has_its_own_name(is_gpu):
    for workloads in (load_workloads(PACKAGED, is_gpu), *(sweep_workloads(name, is_gpu) for name in SWEEPS)):
        assert len({workload["name"] for workload in workloads}) == len(workloads)
        assert all(layer_of(workload).tensor_size > 100_000 for workload in workloads)


@pytest.mark.parametrize("is_gpu", [False, True])
def test_draws_are_valid_varied_and_follow_their_seed(is_gpu):
    draws = draw_workloads(200, 0, is_gpu)
    layers = list(map(layer_of, draws))
    assert {layer.op for layer in layers} == set(LAYERS)
    assert all(1 << 20 <= layer.tensor_size < 1 << 29 for layer in layers)
    assert len({layer.layout for layer in layers}) == 3
    assert len({tuple(layer.shape) for layer in layers}) > 150
    assert draw_workloads(30, 0, is_gpu) == draws[:30] != draw_workloads(30, 1, is_gpu)


def test_margins_over_pytorch_come_worst_first():
    results = [timed("lrn", eaves=0.8, torch=0.1), timed("lrn", eaves=0.9), timed("softmax", eaves=0.4, torch=0.5)]
    margins = Report("cpu", "", {}, True, results).margins()
    assert [(margin.result.name, margin.speed_up) for margin in margins] == [("softmax", 0.8), ("lrn", 8)]


def test_workloads_are_selected_by_glob_or_layer():
    names = [workload["name"] for workload in select(load_workloads(PACKAGED, False), ["*-router", "lrn"])]
    assert names == ["softmax-router", "lrn-alexnet-1", "lrn-googlenet", "lrn-within-cifar"]


@pytest.mark.parametrize(
    ("options", "passes"),
    [({}, [2, 5]), ({"residual": True}, [3, 7]), ({"residual": True, "training": False}, [3])],
)
def test_the_copy_floor_counts_each_tensor_once(options, passes):
    assert list(layer_of({"op": "batch_norm", "shape": [2, 3], **options}).passes.values()) == passes


def test_a_tiled_array_reads_back_through_any_slice(device):
    block = np.arange(7).astype(bfloat16)
    expected = np.resize(block, (3, 4, 5)).transpose(0, 2, 1)[1:, ::2, 3:]
    found = device.download(device.tile(block, (3, 4, 5), (0, 2, 1))[1:, ::2, 3:])
    assert found.dtype == bfloat16
    assert np.array_equal(found, expected)


def test_a_reduced_loss_is_checked_on_any_device(device):
    workload = {"op": "cross_entropy", "shape": [9, 1024], "reduction": "mean"}
    assert not measure(workload, device, timed=False).failures


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_head_is_timed_beside_its_products_where_there_are_tensors(device, dtype):
    peers = ["torch", *(["numpy", "onnxruntime"] if device.backend == "cpu" else ["cudnn"])]
    result = measure(HEAD | {"dtype": dtype}, device, peers)
    assert not result.failures
    if device.has_tensors:
        timing = result.timings["eaves"]["train"]
        assert timing.share * timing.seconds == pytest.approx(result.copy_seconds)
    else:
        assert "tensors" in result.skipped


@pytest.mark.parametrize(("changed", "blamed"), [(0, "dx:"), (1, "dlinear_weight:")])
def test_a_heads_wrong_gradient_is_caught(changed, blamed, monkeypatch):
    right = eaves.linear_cross_entropy

    def wrong(*tensors):
        tensors = [each + 0 for each in tensors]
        if tensors[changed].requires_grad:
            tensors[changed].register_hook(lambda gradient: 1.1 * gradient)
        return right(*tensors)

    monkeypatch.setattr(eaves, "linear_cross_entropy", wrong)
    assert blamed in measure(HEAD | {"dtype": "bfloat16"}, open_device("cpu"), timed=False).failures["eaves"]


def test_a_workload_is_timed_beside_a_copy(device):
    result = measure(SOFTMAX, device, ["cudnn"] if device.backend == "cuda" else [])
    assert not result.failures
    assert result.kernels
    for phase, copies in (("forward", 1), ("train", 2.5)):
        timing = result.timings["eaves"][phase]
        assert timing.share * timing.seconds == pytest.approx(result.copy_seconds * copies)
        assert (timing.launch_seconds is None) == (device.backend == "cpu")


def test_a_workload_too_large_is_skipped_with_the_reason(device):
    result = measure({"op": "softmax", "shape": [1 << 30, 1 << 20]}, device)
    assert "GB" in result.skipped
    assert not result.timings


@pytest.mark.parametrize("name", ["cpu", "cuda"])
@pytest.mark.parametrize("workload", SMALL, ids=lambda workload: workload["name"])
def test_eaves_and_the_peers_pass_on_a_sample(workload, name, monkeypatch):
    monkeypatch.setattr(trial, "SAMPLE_SIZE", 700)
    peers = ["torch", "cudnn"] if name == "cuda" else ["torch", "numpy", "onnxruntime"]
    assert not measure(workload, first_device(name), peers, timed=False).failures


@pytest.mark.parametrize(("function", "blamed"), [("softmax", "y:"), ("softmax_backward", "dx:")])
def test_one_wrong_value_in_the_last_row_is_caught(function, blamed, monkeypatch):
    right = getattr(eaves, function)

    def wrong(*arguments):
        result = right(*arguments)
        result[-1, -1] += 1e-5
        return result

    monkeypatch.setattr(trial, "SAMPLE_SIZE", 100)
    monkeypatch.setattr(eaves, function, wrong)
    assert blamed in measure(SOFTMAX, open_device("numpy"), timed=False).failures["eaves"]


@pytest.mark.parametrize(
    ("forward", "message"), [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: np.zeros(SOFTMAX["shape"]), "off by 100%")]
)
def test_a_failing_peer_is_noted_and_the_next_still_runs(forward, message, monkeypatch):
    monkeypatch.setattr(numpy_peer, "contenders", lambda _: [trial.Contender(forward)])
    result = measure(SOFTMAX, open_device("numpy"), ["numpy", "onnxruntime"])
    assert message in result.failures["numpy"]
    assert list(result.shares("forward")) == ["eaves", "onnxruntime"]


def test_numpy_is_a_peer_where_pytorch_is_not():
    assert choose_peers(open_device("cpu")) == ["torch", "compile", "onnxruntime"]
    assert choose_peers(open_device("numpy")) == ["onnxruntime", "numpy"]


def test_summaries_are_geometric_means_over_the_workloads_that_a_peer_ran():
    results = [
        timed("lrn", eaves=0.8, torch=0.1, compile=0.4),
        timed("lrn", eaves=0.2, torch=0.1, compile=0.05),
        timed("lrn", eaves=0.4),
        timed("softmax", eaves=0.5),
    ]
    summaries = Report("cpu", "", {}, True, results).summaries()
    assert summaries["lrn", "forward"] == pytest.approx((0.4, 4, 2))
    assert summaries["softmax", "forward"] == (0.5, None, None)


def test_a_stored_report_of_format_1_opens_whole():
    path = Path(__file__).with_name("bench-format-1.json")
    stored = json.loads(path.read_text())
    assert {"format": 1, "kind": "workloads", **asdict(Report.load(path))} == stored


def test_a_report_survives_json_and_another_format_is_refused(tmp_path):
    path = tmp_path / "report.json"
    report = Report("cpu", "a processor", {"eaves": "1"}, True, [timed("lrn", eaves=0.8), Result(SOFTMAX, "too large")])
    report.save(path)
    assert Report.load(path) == report
    path.write_text('{"format": 99}')
    with pytest.raises(ValueError, match="format 99"):
        Report.load(path)


@pytest.mark.parametrize(("positions", "axis_label"), [((None, None), "share of copy speed"), ((2, 8), "row width")])
def test_charts_name_their_axes_and_contenders(positions, axis_label, tmp_path):
    results = [timed("softmax", position, eaves=0.9, cudnn=0.5) for position in positions]
    save_chart(Report("cuda", "a GPU", {}, True, results), tmp_path / "chart.svg")
    assert all(text in (tmp_path / "chart.svg").read_text() for text in (axis_label, "Eaves", "cuDNN", "a GPU"))
