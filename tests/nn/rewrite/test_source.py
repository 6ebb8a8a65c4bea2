"""Rewritten methods come from source that matches the running code, and show that source when they fail."""

import runpy
import subprocess
import sys
import traceback

import pytest
from nn.support import Residual, compare, images, original_and_converted

import eaves.nn

SOURCE = """
from torch import nn
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn = nn.BatchNorm2d(4)
    def forward(self, x):
        return self.bn(x).relu() * 2
"""


@pytest.mark.parametrize(
    "on_disk", [SOURCE.replace("* 2", "* 3"), "this is no (Python", ""], ids=["edited", "broken", "gone"]
)
def test_a_file_that_has_changed_since_its_import_is_not_trusted(tmp_path, on_disk):
    path = tmp_path / "block.py"
    path.write_text(SOURCE)
    block_class = runpy.run_path(str(path))["Block"]
    path.write_text(on_disk)
    obstacle = "the source of Block.forward is not available"
    with pytest.warns(UserWarning, match=obstacle), pytest.warns(UserWarning, match="found nothing"):
        original, converted = original_and_converted(block_class())
    assert compare(original, converted) == []
    row = eaves.nn.summary(converted)[0]
    assert (row.converted, row.reason) == (False, obstacle)


def test_a_class_on_the_command_line():
    script = f"{SOURCE}import eaves\nprint(eaves.nn.summary(eaves.nn.convert(Block()))[0].fused)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "('relu',)"


def test_a_traceback_shows_the_original_line_and_all_generated_ones():
    with pytest.raises(RuntimeError) as caught:
        eaves.nn.convert(Residual())(images()[:, :2])
    frames = traceback.extract_tb(caught.tb)
    assert "out = self.relu(self.bn(self.conv(x)))" in [frame.line for frame in frames]
    assert all(frame.line for frame in frames)
    assert any(frame.filename.startswith("<eaves generated") for frame in frames)


def test_a_file_as_an_editor_on_windows_saves_it(tmp_path):
    path = tmp_path / "block.py"
    path.write_text(SOURCE.replace("* 2", '* len("\u03b3\u03b2")'), "utf-8-sig", newline="\r\n")
    original, converted = original_and_converted(runpy.run_path(str(path))["Block"]())
    assert eaves.nn.summary(converted)[0].fused == ("relu",)
    compare(original, converted, images())
