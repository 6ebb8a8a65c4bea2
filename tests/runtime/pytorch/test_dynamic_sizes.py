"""Sizes that keep changing are served by traces, which must give exactly what planning gives."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
from cards import CARDS

import eaves

torch = pytest.importorskip("torch")

from changing_sizes import compare_launches, counting_plans, layers, new_input, new_sizes, train, without_the_cache  # noqa: E402


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize("name", layers("cpu"))
def test_new_sizes_are_not_planned_and_have_the_bits_of_planned_ones(torch_backend, name, is_channels_last):
    layer, served = layers(torch_backend.device)[name], 0
    for size in new_sizes(60, 5, 64):
        x = new_input(*size, is_channels_last, torch.randn, device=torch_backend.device)
        with counting_plans() as plan:
            found = train(layer, x)
        served += not plan.called
        with without_the_cache():
            expected = train(layer, x)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)
    assert served >= 25


@pytest.fixture
def traced(torch_backend):
    """A norm whose calls come from traces by now, and a maker of inputs with a size that it has not met."""
    device = torch_backend.device
    norm = eaves.nn.BatchNorm1d(7, device=device)
    for time in range(101, 133, 2):
        norm(torch.randn(3, 7, time, device=device))
    with counting_plans() as plan:
        norm(torch.randn(3, 7, 135, device=device))
    assert not plan.called
    return norm, lambda *shape: torch.randn(shape, device=device)


def test_a_trace_refuses_what_the_planner_refuses(traced):
    norm, fresh = traced
    with pytest.raises(ValueError, match="weight must have shape"):
        norm(fresh(3, 8, 137))
    x = fresh(3, 7, 137)
    norm.running_var = norm.running_mean
    with pytest.raises(ValueError, match="must not overlap"):
        norm(x)


@pytest.mark.parametrize("change", ["shifted", "sliced", "float64", "short", "holds the running mean"])
def test_a_trace_notices_another_kind_of_input(traced, change):
    norm, fresh = traced
    x = {
        "shifted": lambda: fresh(3 * 7 * 139 + 1)[1:].view(3, 7, 139),
        "sliced": lambda: fresh(3, 7, 278)[..., ::2],
        "float64": lambda: fresh(3, 7, 139).double(),
        "short": lambda: fresh(3, 7, 1),
    }.get(change, lambda: fresh(3, 7, 139))()
    if change == "holds the running mean":
        norm.running_mean = x.view(-1)[2896:2903]
    expected = torch.nn.functional.batch_norm(x.clone(), None, None, training=True)
    torch.testing.assert_close(norm(x), expected)


def test_explain_shows_the_launches_of_a_new_size(traced):
    norm, fresh = traced
    with eaves.explain() as launches:
        norm(fresh(3, 7, 141))
    assert launches[-1].arguments["x"].size == 3 * 7 * 141


@pytest.mark.parametrize("card", ["A100", "RTX5090"])
def test_traces_give_a_gpu_the_planned_launches(card):
    # It runs in a new process, so that no plan that runs nothing stays cached.
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        served = process.submit(compare_launches, CARDS[card]).result()
    assert min(served.values()) >= 25, served
