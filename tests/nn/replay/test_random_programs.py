"""No generated program can tell that it is replayed. `--hypothesis-profile long` tries many more."""

import copy

import pytest
import torch
from hypothesis import assume, given, note, settings
from hypothesis import strategies as st
from nn.programs import generate
from nn.support import WIDTH, as_large_on, scramble
from nn.test_random_programs import assert_close, observe
from replaying import with_graphs

from eaves.nn.replay import replayer


@pytest.fixture(autouse=True)
def _capture_at_once(monkeypatch):
    monkeypatch.setattr(replayer, "CALLS_BEFORE_TRACE", 0)


@settings(max_examples=settings().max_examples // 40)
@given(seed=st.integers(0, 2**32 - 1))
def test_a_random_program_cannot_tell(device, seed):
    torch.manual_seed(seed)
    model, source = generate(seed)
    note(source)
    assume(".sum() > 0" not in source)
    model.bn3.momentum = model.child.bn3.momentum = 0.3  # A cumulative average reads its counter on the host.
    model = scramble(model.to(device, torch.float64)).to(memory_format=torch.channels_last)
    x = torch.randn(3, WIDTH, 3, 4, dtype=torch.float64, device=device).contiguous(memory_format=torch.channels_last)
    original = copy.deepcopy(model)
    try:
        _, plain_gradients, _ = observe(copy.deepcopy(model), x, seed, checkpoints=False)
        values, gradients, structure = observe(original, x, seed)
        assert_close(gradients, plain_gradients)
    except (RuntimeError, AssertionError):
        assume(False)
    with as_large_on(device if seed % 2 else None):
        found_values, found_gradients, found_structure = observe(with_graphs(model), x, seed)
    assert found_structure == structure
    assert_close(found_values, values)
    assert_close(found_gradients, gradients)
    assert_close(model.state_dict(), original.state_dict())
