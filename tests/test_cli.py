"""The `eaves` command and the demo, as a user runs them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import eaves
from eaves.bench.results import Report
from eaves.bench.workloads import CHECKS
from eaves.cli import app
from eaves.runtime import cache

DEMO = Path(__file__).parents[1] / "examples" / "digits.py"
NARROW = {"COLUMNS": "24"}


def run(command, *paths):
    return CliRunner().invoke(app, [*command.split(), *map(str, paths)])


def assert_refused(result, message):
    """A usage error, before any workload has run."""
    assert result.exit_code == 2
    assert message in " ".join(result.output.replace("│", "").split())
    assert "forward" not in result.output


def run_python(*arguments):
    """The output, and the top-level packages that were imported."""
    done = subprocess.run([sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, check=True)
    return done.stdout, set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))


def test_info_shows_devices_versions_and_the_cache():
    result = run("info")
    assert result.exit_code == 0
    assert all(text in result.output for text in ("threads", np.__version__, str(cache.folder())))


def test_tables_print_in_a_code_page_that_lacks_their_characters():
    """The table is too wide for the terminal, and an ellipsis would mark the cut."""
    result = CliRunner(charset="cp437").invoke(app, ["check", "--device", "numpy", "log-softmax-long"], env=NARROW)
    assert result.exit_code == 0, result.exception
    assert "?" in result.output


def test_check_passes_every_layer():
    result = run("check --device cpu")
    assert result.exit_code == 0, result.output
    assert result.output.count(" ok") == len(json.loads(CHECKS.read_text()))


def test_onnx_runtime_stores_no_telemetry(tmp_path, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    command = "-m eaves bench --device numpy --peers onnxruntime --op softmax --shape 4,9 --json"
    run_python(*command.split(), tmp_path / "run")
    assert "onnxruntime" in Report.load(tmp_path / "run").results[0].timings
    assert {path.name for path in tmp_path.iterdir()} <= {"run", "eaves"}


@pytest.mark.parametrize("command", ["check softmax-rows", "bench --peers none --shape 4,9"])
def test_a_mismatch_gives_exit_status_1(command, monkeypatch):
    monkeypatch.setattr(eaves, "softmax", eaves.log_softmax)
    result = run(f"{command} --device numpy")
    assert result.exit_code == 1
    assert "out of tolerance" in " ".join(result.output.split())


def test_bench_takes_one_shape_and_writes_json_and_a_chart(tmp_path):
    command = "bench --peers torch --shape 2,5,6,7 --dtype bfloat16 --set axis=1 --set layout=channels_last --json"
    result = run(command, tmp_path / "report.json", "--chart", tmp_path / "chart.png")
    assert result.exit_code == 0, result.output
    assert "Geometric means" in result.output
    (measured,) = Report.load(tmp_path / "report.json").results
    assert (measured.workload["axis"], measured.workload["layout"]) == (1, "channels_last")
    assert list(measured.shares("train")) == ["eaves", "torch"]
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_bench_on_numpy_reads_a_file_and_leaves_pytorch_alone(tmp_path):
    shapes = {"huge": [1 << 30, 1 << 20], "small": [4, 9]}
    workloads = [{"name": name, "op": "softmax", "shape": shape} for name, shape in shapes.items()]
    path = tmp_path / "workloads.json"
    path.write_text(json.dumps({"cpu": workloads}))
    output, imported = run_python("-m", "eaves", "bench", "--device=numpy", "--peers=numpy", f"--workloads={path}")
    assert "huge was skipped" in output
    assert "small: forward" in output
    assert "numpy" in imported
    assert "torch" not in imported


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nothing-*", "No workload matches"),
        ("--peers cudnn", "cannot run here"),
        ("--sweep nothing", "softmax-widths"),
        ("--shape 4x9", "joined by commas"),
        ("--shape 4,0", "positive lengths"),
        ("--shape 4,9 --op pool", "batch_norm"),
        ("--shape 4,9 --dtype int8", "bfloat16"),
        ("--shape 4,9 --set colour=red", "colour"),
        ("--op lrn", "need --shape"),
        ("--json no/such/folder/report.json", "no folder"),
        ("--chart chart.doc", ".png"),
        ("--workloads .", "cannot be read"),
        ("--workloads no/such/file.json", "cannot be read"),
        ("--shape 4,9 --json .", "cannot be written"),
        (f"--shape 4,9 --chart {'x' * 300}.png", "cannot be written"),
        ("--sweep random --draws 0", "1 or more"),
        ("--graph", "need --model"),
    ],
)
def test_bench_refuses_bad_arguments_before_it_runs(arguments, message):
    assert_refused(run(f"bench --device numpy {arguments}"), message)


def after_a_good_one(workload):
    return json.dumps({"cpu": [{"op": "softmax", "shape": [4, 9]}, workload]}).encode()


BAD_FILES = {
    "empty": (b"", "not JSON"),
    "binary": (b"\x89PNG\xff", "not JSON"),
    "too-deep": (b"[" * 100_000, "not JSON"),
    "a-number": (b"3", "no list of workloads"),
    "a-list": (b'["cpu"]', "no list of workloads"),
    "no-workloads": (b'{"cpu": []}', "no list of workloads"),
    "one-bare-workload": (b'{"cpu": {"op": "lrn"}}', "no list of workloads"),
    "a-string": (after_a_good_one("lrn"), "should be an object"),
    "op": (after_a_good_one({"op": ["lrn"]}), "should be one of"),
    "shape": (after_a_good_one({"op": "softmax", "shape": [4.5, 9]}), "Sequence[int]"),
    "position": (after_a_good_one({"op": "softmax", "shape": [4, 9], "position": "first"}), "float"),
    "axis": (after_a_good_one({"op": "softmax", "shape": [4, 9], "axis": 2}), "axis 2"),
    "window": (after_a_good_one({"name": "mine", "op": "lrn", "shape": [4, 9], "size": 0}), "mine: size must"),
    "activation": (after_a_good_one({"op": "batch_norm", "shape": [4, 9], "activation": "sine"}), "'sine'"),
    "lookback": (after_a_good_one({"op": "row_conv", "shape": [4, 9], "lookback": 4}), "lookback"),
}


@pytest.mark.parametrize(("content", "message"), BAD_FILES.values(), ids=BAD_FILES)
def test_bench_refuses_a_file_that_it_cannot_understand(content, message, tmp_path):
    (tmp_path / "workloads.json").write_bytes(content)
    assert_refused(run("bench --device numpy --workloads", tmp_path / "workloads.json"), message)


def test_a_refused_run_leaves_the_output_files_as_they_were(tmp_path):
    (tmp_path / "old.json").write_text("kept")
    result = run("bench --device numpy --shape 4,0 --json", tmp_path / "old.json", "--chart", tmp_path / "new.png")
    assert_refused(result, "positive lengths")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.json": "kept"}


def test_the_random_sweep_lists_the_worst_beside_pytorch(monkeypatch):
    monkeypatch.setattr("eaves.bench.workloads._tensor_bytes", lambda is_gpu: 1 << 20)
    result = run("bench softmax-0 --sweep random --seed 1")
    assert result.exit_code == 0, result.output
    assert "The worst beside eager PyTorch" in result.output
    assert "of 1 workloads are slower" in result.output


def test_the_demo_learns_the_digits_without_pytorch():
    output, imported = run_python(DEMO)
    assert float(re.search(r"([\d.]+)% of \d+ held-out digits", output)[1]) >= 95
    assert "eaves" in imported
    assert "torch" not in imported
