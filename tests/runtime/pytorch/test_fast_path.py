"""A repeated call on tensors skips its checks. Whatever differs from the call before must still be noticed."""

import gc
import weakref
from contextlib import nullcontext
from unittest import mock

import pytest

import eaves
from eaves.runtime.program import Planned

torch = pytest.importorskip("torch")

from torch.autograd import forward_ad  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.nn import functional  # noqa: E402

from eaves.runtime.pytorch.call_cache import CallCache  # noqa: E402

SHAPE = (6, 6, 16)


def layers(device):
    weight, taps = torch.linspace(1, 2, 6, device=device), torch.linspace(-1, 1, 48, device=device).view(3, 16)
    return {
        "softmax": eaves.softmax,
        "lrn": lambda x: eaves.lrn(x, 3, 1.0),
        "batch_norm": lambda x: eaves.batch_norm(x, weight=weight, activation="relu"),
        "row_conv": lambda x: eaves.row_conv(x, taps, lookback=1),
        "row_conv_step": lambda x: eaves.row_conv(x, taps, lookback=2, return_state=True)[0],
    }


@pytest.fixture
def fresh(torch_backend):
    return lambda shape=SHAPE: torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(torch_backend.device)


@pytest.fixture(params=layers("cpu"))
def layer(request, torch_backend, fresh):
    """It has been called before, with and without gradients."""
    call = layers(torch_backend.device)[request.param]
    call(fresh())
    call(fresh().requires_grad_()).backward(fresh())
    return call


def without_the_cache():
    return mock.patch.object(CallCache, "find", return_value=None)


def outcome(layer, x, dy=None):
    y = layer(x)
    if not y.requires_grad:
        return y, y.stride()
    return y, y.stride(), torch.autograd.grad(y, x, y.detach().sin() if dy is None else dy)


def test_a_repeat_is_not_planned_again_and_is_still_explained(layer, fresh):
    with without_the_cache(), eaves.explain() as expected:
        y = layer(fresh())
    with mock.patch.object(Planned, "prepare", side_effect=AssertionError), eaves.explain() as launches:
        assert torch.equal(layer(fresh()), y)
    assert launches == expected


def shifted(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


CHANGES = {
    "dtype": lambda x: x.double(),
    "strides": lambda x: x.transpose(0, 1),
    "alignment": shifted,
    "negated": lambda x: torch._neg_view(x),
    "parameter": torch.nn.Parameter,
}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_another_kind_of_input(layer, fresh, change, trains):
    x = CHANGES[change](fresh()).requires_grad_(trains)
    clean = x.detach().resolve_neg().clone().requires_grad_(trains)
    with without_the_cache():
        expected = outcome(layer, clean)
    found = outcome(layer, x)
    torch.testing.assert_close(found[::2], expected[::2], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("change", ["strides", "alignment", "negated"])
def test_another_kind_of_gradient(layer, fresh, change):
    x, dy = fresh().requires_grad_(), CHANGES[change](fresh().cos())
    found, expected = (outcome(layer, x, each) for each in (dy, dy.resolve_neg().contiguous().clone()))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_another_shape_of_the_same_size(fresh):
    for shape in [(4, 24), (24, 4), (4, 24)]:
        torch.testing.assert_close(eaves.softmax(fresh(shape)), fresh(shape).softmax(-1))


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode", "bfloat16", "float16"])
def test_another_mode(layer, fresh, mode):
    x = fresh().requires_grad_()
    with torch.autocast(x.device.type, getattr(torch, mode)) if "16" in mode else getattr(torch, mode)():
        y = layer(x)
        with without_the_cache():
            expected = layer(x)
    assert (y.requires_grad, y.is_inference()) == ("16" in mode, mode == "inference_mode")
    torch.testing.assert_close(y, expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", [make_fx, lambda layer: lambda x: torch.jit.trace(layer, x, check_trace=False)])
def test_tracers_see_a_repeat(layer, fresh, tracer):
    traced = tracer(lambda x: layer(x))(fresh())
    torch.testing.assert_close(traced(fresh().cos()), layer(fresh().cos()), atol=2e-3, rtol=2e-3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forward_mode_sees_a_repeat(layer, fresh):
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(layer(forward_ad.make_dual(fresh(), fresh().cos()))).tangent
    torch.testing.assert_close(tangent, torch.func.jvp(layer, (fresh(),), (fresh().cos(),))[1])


def test_a_transform_may_capture_a_tensor_that_needs_a_gradient(layer, fresh):
    x = fresh().requires_grad_()
    found = torch.func.grad(lambda scale: (scale * layer(x)).sum())(fresh())
    torch.testing.assert_close(found, layer(x), atol=2e-3, rtol=2e-3)


def test_optional_tensors_come_and_go(fresh):
    x, first, second = fresh(), fresh(6), fresh(6).cos()
    for weight, bias in 2 * [(first, None), (None, first), (first, second), (first, first), (None, None)]:
        expected = functional.batch_norm(
            x.cpu(), None, None, *(p if p is None else p.cpu() for p in (weight, bias)), True
        )
        torch.testing.assert_close(eaves.batch_norm(x, None, None, weight, bias).cpu(), expected)


def test_parameters_are_frozen_and_thawed(fresh):
    x, weight = fresh().requires_grad_(), fresh(6)
    for learns in (False, True, False):
        weight.requires_grad_(learns).grad = None
        eaves.batch_norm(x, weight=weight).square().sum().backward()
        assert (weight.grad is not None) == learns


def test_a_repeat_bumps_only_the_version_of_out_and_notices_overlap(fresh):
    x, mean, var = fresh((8, 32)), fresh(32), fresh(32)
    out = fresh((8, 32))
    for version in (1, 2):
        eaves.batch_norm(x, mean, var, training=True, out=out)
        assert (out._version, mean._version, var._version) == (version, 0, 0)
    block = fresh(48)
    with pytest.raises(ValueError, match="must not overlap"):
        eaves.batch_norm(x, block[:32], block[16:], training=True)
    assert torch.equal(block, fresh(48))


def test_a_repeat_with_out_over_its_input(fresh):
    taps, block = fresh((3, 16)), fresh((41, 16))
    expected = eaves.row_conv(block[:40], taps, lookback=2, out=fresh((40, 16)))
    torch.testing.assert_close(eaves.row_conv(block[:40], taps, lookback=2, out=block[1:]), expected)


def test_host_lengths_are_checked_each_time(fresh):
    calls = [
        lambda lengths: eaves.batch_norm(fresh(), lengths=lengths),
        lambda lengths: eaves.row_conv(fresh(), fresh((2, 16)), lookback=1, lengths=lengths),
        lambda lengths: eaves.row_conv(fresh(), fresh((2, 16)), lookback=1, lengths=lengths, return_state=True),
    ]
    for call in calls:
        for length in (5, 5, 17):
            with pytest.raises(ValueError, match="lengths must lie") if length == 17 else nullcontext():
                call(torch.full((6,), length))


def test_a_repeat_notices_freed_storage(layer, fresh):
    x = fresh()
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="x must have memory"):
        layer(x)


def test_no_tensor_is_kept(layer, fresh):
    x = fresh((5, 6, 16)).requires_grad_()
    gc.disable()
    try:
        y = layer(x)
        y.sum().backward()
        references = [weakref.ref(tensor) for tensor in (x, y, x.grad)]
        del x, y
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_a_repeat_runs_on_the_current_stream(layer, fresh):
    x = fresh()
    if not x.is_cuda:
        pytest.skip("no streams")
    late, expected = torch.zeros_like(x), layer(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        assert torch.equal(layer(late.copy_(x)), expected)


def test_tensors_run_on_pytorchs_own_openmp_threads():
    from eaves.runtime.cpu import launcher

    assert "parallel backend: OpenMP" in torch.__config__.parallel_info()
    assert launcher._openmp_function() != 0
