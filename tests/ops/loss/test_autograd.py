"""The losses on tensors: gradients of each order, backward in place, and PyTorch's compilers."""

import pytest

import eaves

torch = pytest.importorskip("torch")

from operators import opcheck  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402


@pytest.fixture
def tensors(torch_backend):
    """x and its targets, of which one is ignored."""
    torch.manual_seed(0)
    x = torch.randn(2, 5, 3, dtype=torch.float64, device=torch_backend.device, requires_grad=True)
    return x, torch.tensor([[0, -100, 4], [2, 2, 1]], device=x.device)


def with_every_option(x, target):
    weight = torch.arange(1, 6, device=x.device, dtype=x.dtype)
    return eaves.cross_entropy(x, target, 1, weight=weight, label_smoothing=0.1, z_loss=0.1, scale=0.7, softcap=2.0)


def with_entropy(x, index):
    return eaves.log_prob(x, index, 1, scale=1.3, return_entropy=True)


def step(function, x, *others):
    results = function(x, *others)
    results = results if isinstance(results, tuple) else (results,)
    return *results, *torch.autograd.grad(sum(each.sin().sum() for each in results), x)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.3])
def test_values_and_gradients_are_pytorchs(tensors, reduction, smoothing):
    x, _ = tensors
    options = {"weight": torch.rand(5).to(x), "reduction": reduction, "label_smoothing": smoothing}
    with eaves.explain() as launches:
        ours = step(lambda *each: eaves.cross_entropy(*each, 1, **options), *tensors)
    torch.testing.assert_close(ours, step(lambda *each: functional.cross_entropy(*each, **options), *tensors))
    assert launches[-1].kernel.endswith("backward")


@pytest.mark.parametrize("function", [with_every_option, with_entropy])
def test_first_and_second_derivatives(tensors, function):
    x, target = tensors
    assert torch.autograd.gradcheck(lambda x: function(x, target), x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda x: function(x, target), x)


@pytest.mark.parametrize("function", [with_every_option, with_entropy])
def test_the_decomposition_agrees_on_masked_classes_and_ignored_rows(tensors, function):
    x, target = tensors
    with torch.no_grad():
        x[0, :, 1], x[1, 3] = torch.nan, -torch.inf

    def total(x):
        results = function(x, target)
        return sum(results).sum() if isinstance(results, tuple) else results

    (expected,) = torch.autograd.grad(total(x), x)
    assert expected.isfinite().all()
    torch.testing.assert_close(torch.autograd.grad(total(x), x, create_graph=True), (expected,))
    torch.testing.assert_close(torch.func.grad_and_value(total)(x), (expected, total(x)))


@pytest.mark.parametrize("function", [with_every_option, with_entropy])
def test_compiled_as_one_graph_for_any_batch(tensors, function):
    x, target = tensors
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for repeats in (1, 3):
        arguments = x.repeat(repeats, 1, 1), target.repeat(repeats, 1)
        with eaves.explain() as launches:
            torch.testing.assert_close(step(compiled, *arguments), step(function, *arguments))
        assert sum(launch.kernel.endswith("backward") for launch in launches) == 2


def test_the_operators_are_well_formed(tensors):
    def calls():
        eaves.cross_entropy(*tensors, 1, return_saved=True)[0].backward()
        eaves.log_prob(*tensors, 1, softcap=2.0, return_entropy=True)

    assert opcheck(calls) == ["loss", "loss_backward", "loss"]


def test_export_gives_pytorchs_own_operations(tensors):
    class Loss(nn.Module):
        def forward(self, x, target):
            return with_every_option(x, target), *with_entropy(x, target)

    exported = torch.export.export(Loss(), tensors)
    assert "eaves" not in {getattr(node.target, "namespace", "") for node in exported.graph.nodes}
    torch.testing.assert_close(exported.module()(*tensors), Loss()(*tensors))


def test_a_wrong_target_on_the_cpu_is_refused_at_every_call():
    x, target = torch.randn(4, 3), torch.zeros(4, dtype=torch.int64)
    for function in (eaves.cross_entropy, torch.compile(eaves.cross_entropy, backend="aot_eager")):
        function(x, target)
        with pytest.raises(ValueError, match="but holds 3"):
            function(x, target + 3)


def test_a_weight_that_wants_a_gradient_is_refused(tensors):
    x, target = tensors
    with pytest.raises(ValueError, match="weight must not require a gradient"):
        eaves.cross_entropy(x, target, 1, weight=torch.ones(5).to(x).requires_grad_())


def test_training_keeps_only_x_and_the_target(tensors):
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.data_ptr()), lambda _: None):
        eaves.cross_entropy(*tensors, 1)
    assert kept == [each.data_ptr() for each in tensors]


def in_place(x, target):
    return eaves.cross_entropy(x, target, 1, inplace_backward=True)


@pytest.mark.parametrize("part", [lambda x: x, lambda x: x[..., :-1]], ids=["whole", "slice"])
def test_backward_in_place_writes_over_x(tensors, part):
    leaf, target = tensors
    (expected,) = torch.autograd.grad(functional.cross_entropy(part(leaf * 2), part(target)), leaf)
    for _ in range(2):
        x = part(leaf * 2)
        torch.testing.assert_close(torch.autograd.grad(in_place(x, part(target)), leaf), (expected,))
        torch.testing.assert_close(2 * x, part(expected))


@pytest.mark.parametrize(
    "make",
    [lambda leaf: leaf, lambda leaf: leaf.view(2, 5, 3), lambda leaf: (leaf[:1] * 2).expand(2, 5, 3)],
    ids=["leaf", "view of a leaf", "overlapping"],
)
def test_backward_in_place_spares_what_it_must(tensors, make):
    leaf, target = tensors
    x = make(leaf)
    before, expected = x.detach().clone(), torch.autograd.grad(functional.cross_entropy(make(leaf), target), leaf)
    torch.testing.assert_close(torch.autograd.grad(in_place(x, target), leaf), expected)
    assert torch.equal(x, before)


def test_backward_in_place_never_gives_a_wrong_gradient(tensors):
    leaf, target = tensors
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        in_place(leaf.tanh(), target).backward()
    expected = torch.autograd.grad(functional.cross_entropy(leaf.tanh(), target), leaf)
    checkpointed = checkpoint(lambda h: in_place(h.tanh(), target), leaf, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(checkpointed, leaf), expected)
    torch.testing.assert_close(torch.autograd.grad(in_place(leaf.tanh(), target), leaf, create_graph=True), expected)
    compiled = torch.compile(lambda h: in_place(h.tanh(), target), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(torch.autograd.grad(compiled(leaf), leaf), expected)


def test_out_is_refused_while_autograd_records(tensors):
    x, target = tensors
    _, saved = eaves.cross_entropy(x, target, 1, return_saved=True)
    with pytest.raises(ValueError, match="autograd is recording"):
        eaves.cross_entropy_backward(1.0, x, saved, out=x)


def test_a_step_replays_in_a_cuda_graph_with_new_targets():
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    x, target = torch.randn(8, 3000, device="cuda"), torch.zeros(8, dtype=torch.int64, device="cuda")

    def train(function):
        return step(function, x.detach().requires_grad_(), target)

    train(eaves.cross_entropy)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = train(eaves.cross_entropy)
    target.random_(3000)[::2] = -100
    graph.replay()
    torch.testing.assert_close(results, train(functional.cross_entropy))


@pytest.mark.parametrize("wrong", [5, -1, 2**32])
@pytest.mark.parametrize(
    "loss",
    [
        lambda x, target: eaves.cross_entropy(x, target, 1),
        lambda x, target: eaves.cross_entropy(x, target, 1, weight=x.new_zeros(5), label_smoothing=1, reduction="none"),
        with_every_option,
        with_entropy,
    ],
)
def test_a_repeated_call_on_the_cpu_still_refuses_a_target_that_is_no_class(loss, wrong):
    x, target = torch.ones(2, 5, 3, dtype=torch.float64, requires_grad=True), torch.tensor([[0, -100, 4], [2, 2, 1]])
    loss(x, target)
    target[1, 2] = wrong
    with pytest.raises(ValueError, match=f"but holds {wrong}"):
        loss(x, target)


def test_a_nan_logit_is_not_taken_for_a_wrong_target():
    assert eaves.cross_entropy(torch.tensor([[0, torch.nan]]), torch.tensor([0])).isnan()
