"""Group norm on tensors: gradients of each order, what is kept, autocast, and PyTorch's compilers."""

import pytest

import eaves
from eaves.runtime.program import Planned

torch = pytest.importorskip("torch")

from operators import opcheck  # noqa: E402
from torch.nn import functional  # noqa: E402


@pytest.fixture
def tensors(torch_backend):
    """x, weight, bias and residual."""
    torch.manual_seed(0)
    shapes = (2, 3, 6), (6,), (6,), (2, 3, 6)
    made = [torch.randn(shape, dtype=torch.float64, device=torch_backend.device) for shape in shapes]
    return [(each.mT if each.ndim == 3 else each).requires_grad_() for each in made]


def ours(x, weight, bias, residual, activation="silu"):
    return eaves.group_norm(x, 2, weight, bias, residual=residual, activation=activation)


def theirs(x, weight, bias, residual):
    return functional.silu(functional.group_norm(x, 2, weight, bias) + residual)


def step(function, tensors):
    y = function(*tensors)
    return y, torch.autograd.grad(y.sin().sum(), tensors)


def test_values_and_gradients_are_pytorchs(tensors):
    with eaves.explain() as launches:
        torch.testing.assert_close(step(ours, tensors), step(theirs, tensors))
    assert launches


def test_a_new_eps_is_not_planned_again(tensors, monkeypatch):
    def with_eps(function, eps):
        return step(lambda x, weight, bias: function(x, 2, weight, bias, eps), tensors[:3])

    for eps in (1e-5, 0.5, 0):
        torch.testing.assert_close(with_eps(eaves.group_norm, eps), with_eps(functional.group_norm, eps))
        monkeypatch.setattr(Planned, "plan", None)


@pytest.mark.parametrize("activation", [None, "leaky_relu", "silu"])
def test_first_and_second_derivatives(tensors, activation):
    assert torch.autograd.gradcheck(lambda *each: ours(*each, activation), tensors, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda *each: ours(*each, activation), tensors)


def test_the_explicit_backward_is_autograds(tensors):
    x, weight, bias, residual = tensors
    y, saved = eaves.group_norm(x, 2, weight, bias, residual=residual, activation="silu", return_saved=True)
    expected = torch.autograd.grad(y, tensors, x)
    torch.testing.assert_close(tuple(eaves.group_norm_backward(x, x, saved)), expected)
    with torch.no_grad():
        torch.testing.assert_close(tuple(eaves.group_norm_backward(x, x, saved)), expected)
        residual += 1
        with pytest.raises(ValueError, match="residual has been changed"):
            eaves.group_norm_backward(x, x, saved)


@pytest.mark.parametrize("activation", [None, "silu"])
def test_training_keeps_x_and_at_most_the_residual(tensors, activation):
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        ours(*tensors, activation)
    x, _, _, residual = tensors
    expected = [x, residual] if activation else [x]
    assert [each.data_ptr() for each in kept if each.ndim > 1] == [each.data_ptr() for each in expected]


def test_autocast_gives_pytorchs_type_without_a_copy(torch_backend):
    x = torch.randn(2, 6, 8, dtype=torch.bfloat16, device=torch_backend.device)
    with torch.autocast(torch_backend.device, torch.bfloat16), eaves.explain() as launches:
        torch.testing.assert_close(eaves.group_norm(x, 2), functional.group_norm(x, 2))
        assert eaves.group_norm(x, 2, dtype=torch.bfloat16).dtype == torch.bfloat16
    assert "copy" not in [launch.kernel for launch in launches]


def test_the_operators_pass_opcheck(tensors):
    assert opcheck(lambda: ours(*tensors).sum().backward()) == ["group_norm", "group_norm_backward"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_keeps_the_kernels_in_one_graph(tensors, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    with eaves.explain() as launches:
        torch.testing.assert_close(step(compiled, tensors), step(theirs, tensors))
    assert "parameter_gradients" in [launch.kernel for launch in launches]


def test_vmap_gives_each_samples_gradient(tensors):
    x, weight, bias, residual = tensors

    def per_sample(function):
        gradient = torch.func.grad(lambda weight, x, residual: function(x[None], weight, bias, residual[None]).sum())
        return torch.vmap(gradient, (None, 0, 0))(weight, x, residual)

    torch.testing.assert_close(per_sample(ours), per_sample(theirs))
