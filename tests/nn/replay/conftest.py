import pytest
import torch
from cpu_graphs import CpuRecorder

from eaves.nn.replay import captures
from eaves.nn.replay.recorder import RECORDERS


@pytest.fixture
def cpu_recorder(monkeypatch):
    recorder = CpuRecorder()
    monkeypatch.setitem(RECORDERS, "cpu", lambda device: recorder)
    return recorder


@pytest.fixture(params=["cpu", "cuda"])
def device(request, cpu_recorder):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return request.param


@pytest.fixture
def recordings(monkeypatch):
    """A list that gains an item for each capture that is begun."""
    begun, capture = [], captures.Capture
    monkeypatch.setattr(captures, "Capture", lambda *arguments: begun.append(None) or capture(*arguments))
    return begun
