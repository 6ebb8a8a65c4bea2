"""Layer and RMS norm on tensors: gradients of each order, what is kept, autocast, and PyTorch's compilers."""

import pytest
from backends import kernels_of

import eaves

torch = pytest.importorskip("torch")

from operators import opcheck  # noqa: E402
from torch.nn import functional  # noqa: E402

EITHER = pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])


@pytest.fixture
def tensors(torch_backend):
    """x, skip, weight and bias."""
    torch.manual_seed(0)
    shapes = (2, 3, 6), (2, 3, 6), (6,), (6,)
    return [torch.randn(shape, dtype=torch.float64, device=torch_backend.device).requires_grad_() for shape in shapes]


def ours(x, skip, weight, bias, name="layer_norm", activation="silu"):
    options = {"bias": bias, "eps": 1e-5, "skip": skip, "activation": activation}
    return getattr(eaves, name)(x, 6, weight, **options, return_sum=True)


def theirs(x, skip, weight, bias, name="layer_norm"):
    s = x + skip
    return functional.silu(getattr(functional, name)(s, [6], weight, eps=1e-5) + bias), s


def step(function, tensors, *options):
    y, s = function(*tensors, *options)
    return y, s, torch.autograd.grad((y.sin() * s).sum(), tensors)


@EITHER
def test_values_and_gradients_are_pytorchs_in_one_pass_each_way(tensors, name):
    with eaves.explain() as launches:
        torch.testing.assert_close(step(ours, tensors, name), step(theirs, tensors, name))
    assert [kernel for kernel in kernels_of(launches) if kernel != "sum_terms"] == ["forward", "backward"]


@pytest.mark.parametrize(("name", "activation"), [("layer_norm", "leaky_relu"), ("rms_norm", "silu")])
def test_first_and_second_derivatives(tensors, name, activation):
    """The checks also differentiate each result alone, and with gradients that are undefined."""

    def function(*tensors):
        return ours(*tensors, name, activation)

    assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


def test_a_second_derivative_flows_through_a_sum_that_was_not_returned(tensors):
    assert torch.autograd.gradgradcheck(lambda x, skip: eaves.rms_norm(x, 6, skip=skip), tensors[:2], fast_mode=True)


def test_parameters_get_no_gradient_if_only_the_sum_is_used(tensors):
    _, s = ours(*tensors)
    s.backward(torch.ones_like(s))
    x, skip, weight, bias = tensors
    assert weight.grad is bias.grad is None
    assert x.grad.tolist() == skip.grad.tolist() == torch.ones_like(x).tolist()
    assert x.grad.data_ptr() != skip.grad.data_ptr()


def test_frozen_parameters_cost_no_gradient(tensors):
    x, skip, weight, bias = tensors
    y, _ = ours(x, skip, weight.detach(), bias.detach())
    with eaves.explain() as launches:
        y.backward(y.detach())
    assert kernels_of(launches) == ["backward"]


@pytest.mark.parametrize("narrower", [0, 1])
def test_each_term_gets_its_gradient_in_its_own_type_from_the_kernel(tensors, narrower):
    terms = [
        each.detach().to(torch.bfloat16 if index == narrower else torch.float32)
        for index, each in enumerate(tensors[:2])
    ]
    x, skip = (each.requires_grad_() for each in terms)
    dy = torch.randn_like(x, dtype=torch.float32)
    with eaves.explain() as launches:
        found = torch.autograd.grad(eaves.layer_norm(x, 6, skip=skip), terms, dy)
    torch.testing.assert_close(found, torch.autograd.grad(functional.layer_norm(x + skip, [6]), terms, dy))
    assert launches[-1].arguments["cast_dx"].itemsize == 2


def test_the_explicit_backward_is_autograds(tensors):
    x, skip, weight, bias = tensors
    options = {"skip": skip, "activation": "relu", "return_sum": True, "return_saved": True}
    y, s, saved = eaves.layer_norm(x, 6, weight, bias, **options)
    expected = torch.autograd.grad((y, s), (x, weight, bias), (x, skip))
    for is_recording in (True, False):
        with torch.set_grad_enabled(is_recording):
            torch.testing.assert_close(tuple(eaves.layer_norm_backward(x, s, saved, dsum=skip)), expected)


def test_training_keeps_only_the_sum(tensors):
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        _, s = ours(*tensors)
    assert [each.data_ptr() for each in kept if each.ndim > 1] == [s.data_ptr()]


@EITHER
def test_autocast_gives_pytorchs_type_without_a_copy(torch_backend, name):
    x = torch.randn(2, 8, dtype=torch.bfloat16, device=torch_backend.device)
    with torch.autocast(torch_backend.device, torch.bfloat16), eaves.explain() as launches:
        torch.testing.assert_close(getattr(eaves, name)(x, 8), getattr(functional, name)(x, [8]))
        assert getattr(eaves, name)(x.float(), 8, dtype=torch.bfloat16).dtype == torch.bfloat16
    assert kernels_of(launches) == ["forward"] * 2


def test_the_operators_pass_opcheck(tensors):
    x, skip, weight, bias = tensors
    transposed = x.transpose(0, 1), skip.transpose(0, 1), weight, bias
    assert opcheck(lambda: step(ours, transposed)) == ["layer_norm", "layer_norm_backward"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_keeps_the_kernels_in_one_graph(tensors, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    with eaves.explain() as launches:
        torch.testing.assert_close(step(compiled, tensors), step(theirs, tensors))
    assert {"forward", "backward"} <= set(kernels_of(launches))


@EITHER
def test_vmap_gives_each_samples_gradient(tensors, name):
    x, skip, weight, bias = tensors

    def per_sample(function):
        gradient = torch.func.grad(lambda weight, x, skip: function(x, skip, weight, bias, name)[0].sum())
        return torch.vmap(gradient, (None, 0, 0))(weight, x, skip)

    torch.testing.assert_close(per_sample(ours), per_sample(theirs))


@EITHER
def test_a_device_without_kernels_runs_pytorchs_own_layer(tensors, name, monkeypatch):
    x, skip, weight, _ = tensors
    expected = getattr(functional, name)(x + skip, [6], weight, eps=1e-5)
    for module in ("routing", "operator"):
        monkeypatch.setattr(f"eaves.runtime.pytorch.{module}.has_kernels", lambda _: False)
    torch.compiler.reset()
    compiled = torch.compile(lambda: ours(*tensors, name), fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(), theirs(*tensors, name))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = getattr(eaves, name)(x, 6, weight, eps=1e-5, skip=skip)
    torch.testing.assert_close(found, expected)
    assert f"aten::{name}" in [event.name for event in profile.events()]
