"""Batch norm on PyTorch tensors: gradients, the operators, and the decomposition."""

from contextlib import nullcontext

import numpy as np
import pytest
from backends import bfloat16, kernels_of, random
from batch_norm_cases import Case, channels_last, counted_step

import eaves

torch = pytest.importorskip("torch")

from operators import opcheck  # noqa: E402

FUSIONS = [(None, False), (None, True), ("relu", False), ("relu", True), ("silu", True)]


def tensors(backend, case):
    """x, running mean and variance, weight, bias and residual."""
    made = [
        array if array is None else backend.put(array).clone() for array in (case.x, *case.parameters, case.residual)
    ]
    return [each if each is None else each.requires_grad_(place not in (1, 2)) for place, each in enumerate(made)]


def train(backend, case, function=eaves.batch_norm):
    x, mean, var, weight, bias, residual = tensors(backend, case)
    y = function(x, mean, var, weight, bias, residual=residual, lengths=case.lengths, **case.options)
    y.backward(backend.put(case.dy))
    found = {"y": y, "running_mean": mean, "running_var": var, "dx": x.grad, "dweight": weight.grad, "dbias": bias.grad}
    found |= {} if residual is None else {"dresidual": residual.grad}
    case.compare({name: backend.get(tensor) for name, tensor in found.items()})


def decomposed(is_decomposed):
    """Forward-mode differentiation takes the way that other devices do."""
    return torch.autograd.forward_ad.dual_level() if is_decomposed else nullcontext()


@pytest.fixture
def decomposition():
    with decomposed(True), eaves.explain() as launches:
        yield
    assert not launches


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("activation", "residual"), FUSIONS)
def test_gradients(torch_backend, activation, residual, training):
    train(torch_backend, Case(random((6, 20, 7, 9)), activation=activation, residual=residual, training=training))


@pytest.mark.parametrize("lengths", [None, [5, 0, 2]])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("activation", "residual"), FUSIONS)
def test_the_decomposition(torch_backend, decomposition, activation, residual, training, lengths):
    x = random((3, 4, 5), bfloat16)
    if lengths:
        x[1] = np.nan
    train(torch_backend, Case(x, activation=activation, residual=residual, training=training, lengths=lengths))


def test_the_decomposition_keeps_a_large_mean_out_of_the_variance(torch_backend, decomposition):
    train(torch_backend, Case(random((500, 3, 4)) + np.float32(1e5), channel_axis=(1, 2)))


@pytest.mark.parametrize(
    ("activation", "residual", "training", "lengths"),
    [
        ("relu", True, True, None),
        ("relu", False, False, None),
        ("silu", True, True, [3, 0, 2]),
        (None, True, True, None),
    ],
)
def test_first_and_second_derivatives(torch_backend, activation, residual, training, lengths):
    case = Case(random((3, 2, 3), "f8"), residual=True)
    x, mean, var, *rest = tensors(torch_backend, case)
    given = (None, None) if training else (mean, var)

    def layer(x, weight, bias, addend):
        options = {"residual": addend if residual else None, "activation": activation, "lengths": lengths}
        return eaves.batch_norm(x, *given, weight, bias, **options)

    assert torch.autograd.gradcheck(layer, (x, *rest), check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(layer, (x, *rest))


@pytest.mark.parametrize("shape", [(3, 8, 5, 6), (3, 5, 3, 3)])
def test_the_mask_means_the_same_to_the_kernels_and_the_decomposition(torch_backend, shape):
    case = Case(channels_last(random(shape)), activation="relu", residual=True)
    for decomposes_forward in (True, False):
        x, mean, var, weight, bias, residual = (each.detach() for each in tensors(torch_backend, case))
        with decomposed(decomposes_forward):
            y, saved = eaves.batch_norm(
                x, mean, var, weight, bias, residual=residual, return_saved=True, **case.options
            )
        with decomposed(not decomposes_forward):
            gradients = eaves.batch_norm_backward(torch_backend.put(case.dy), x, saved)
        case.compare({name: torch_backend.get(each) for name, each in {"y": y, **gradients._asdict()}.items()})


@pytest.mark.parametrize("training", [True, False])
def test_compiles_to_our_kernels(torch_backend, training):
    torch.compiler.reset()
    compiled = torch.compile(eaves.batch_norm, fullgraph=True, dynamic=training, backend="aot_eager")
    with eaves.explain() as launches:
        train(
            torch_backend,
            Case(channels_last(random((4, 16, 3, 5))), activation="relu", residual=True, training=training),
            compiled,
        )
    assert {"forward", "backward"} <= set(kernels_of(launches)) or kernels_of(launches).count("columns") >= 2


def test_compiles_with_lengths_and_a_count_of_batches(torch_backend):
    batches = torch_backend.put(np.array(9))

    def layer(*arguments, training, channel_axis, **options):
        return counted_step(*arguments, None, batches, **options)

    train(
        torch_backend,
        Case(random((3, 4, 5)), lengths=[5, 0, 2]),
        torch.compile(layer, fullgraph=True, backend="aot_eager"),
    )
    assert batches.item() == 10


def test_opcheck(torch_backend):
    x, mean, var, weight, bias, residual = tensors(
        torch_backend, Case(channels_last(random((2, 4, 3, 3))), residual=True)
    )

    def calls():
        eaves.batch_norm(x, mean, var, weight, bias, True, residual=residual, activation="relu").sum().backward()
        eaves.batch_norm(x.detach(), mean, var)
        eaves.batch_norm_saved(x.detach(), mean, var, training=True)

    assert opcheck(calls) == ["batch_norm_training", "batch_norm_backward", "batch_norm", "batch_norm_from_moments"]


def test_vmap_of_grad(torch_backend):
    x = torch_backend.put(random((3, 5, 2, 4)))
    gradient = torch.func.grad(lambda x: eaves.batch_norm(x, activation="silu").square().sum())
    for sample, found in zip(x, torch.func.vmap(gradient)(x), strict=True):
        leaf = sample.clone().requires_grad_()
        eaves.batch_norm(leaf, activation="silu").square().sum().backward()
        torch.testing.assert_close(found, leaf.grad)


def test_meta_tensors_are_checked():
    x = torch.empty(2, 3, 4, 5, device="meta").to(memory_format=torch.channels_last)
    assert eaves.batch_norm(x).stride() == x.stride()
    with pytest.raises(ValueError, match="weight must have shape"):
        eaves.batch_norm(x, weight=torch.empty(4, device="meta"))


def test_autograd_keeps_neither_y_nor_the_residual(torch_backend):
    x, mean, var, weight, bias, residual = tensors(torch_backend, Case(random((6, 20, 7, 9)), residual=True))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        y = eaves.batch_norm(x, mean, var, weight, bias, True, residual=residual, activation="relu")
    assert sum(tensor.nbytes for tensor in kept) == x.nbytes + x.numel() // 8 + weight.nbytes
    y.mul_(2).sum().backward()


def test_refusals(torch_backend):
    x = tensors(torch_backend, Case(random((99, 12))))[0]
    with pytest.raises(ValueError, match="autograd is recording"):
        eaves.batch_norm(x, out=torch.empty_like(x))
    with pytest.raises(TypeError, match="x must have dtype"):
        eaves.batch_norm(x.to(torch.int8), [0] * 12, [1] * 12)
    with pytest.raises(TypeError, match="running_mean is written to"):
        eaves.batch_norm(x, [0] * 12, [1] * 12, training=True)


def test_quantized_in_the_decomposition(torch_backend, decomposition):
    x = torch_backend.put(np.array([[1], [3], [-100]], np.int8))
    assert eaves.batch_norm(x, [0], [1], [1.5], eps=1e-30, out=x).ravel().tolist() == [2, 4, -128]


@pytest.mark.parametrize("torch_backend", ["cuda"], indirect=True)
@pytest.mark.parametrize("shape", [(32, 64, 14, 14), (4, 8, 3, 3)])
def test_a_cuda_graph_replays_a_training_step(torch_backend, shape):
    case = Case(channels_last(random(shape, bfloat16)), activation="relu", residual=True)
    x, mean, var, weight, bias, residual = tensors(torch_backend, case)
    dy, batches, graph = torch_backend.put(case.dy), torch_backend.put(np.array(0)), torch.cuda.CUDAGraph()

    def step(x, mean, var):
        y = counted_step(x, mean, var, weight, bias, 0.1, batches, residual=residual, activation="relu")
        return y.detach(), *torch.autograd.grad(y, x, dy)

    step(x, mean.clone(), var.clone())
    source = torch.zeros_like(x).requires_grad_()
    with torch.cuda.graph(graph):
        y, dx = step(source, mean, var)
    source.detach().copy_(x.detach())
    graph.replay()
    case.compare({name: torch_backend.get(each) for name, each in {"y": y, "dx": dx, "running_var": var}.items()})
    assert batches.item() == 2


def test_hooks_that_round_what_autograd_saves_spare_the_count(torch_backend):
    x = torch_backend.put(np.resize(np.float32([-1, 1]), (70000, 1))).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float):
        y = eaves.batch_norm(x, training=True)
    y.backward(torch.ones_like(y))
    assert x.grad.abs().max() < 1e-6


@pytest.mark.parametrize(("size", "expected"), [(1e18, 1.0), (1e30, np.nan)])
def test_the_decomposition_where_squares_overflow(size, expected):
    signs = torch.tensor([[-1.0], [1.0]]).repeat(500, 1)
    y = torch.func.vmap(eaves.batch_norm)((signs * size)[None])
    torch.testing.assert_close(y[0], signs * expected, equal_nan=True)


@pytest.mark.parametrize("is_decomposed", [False, True])
def test_statistics_that_want_a_gradient_are_refused(torch_backend, is_decomposed):
    x, mean, var = (torch_backend.put(np.ones(shape, np.float32)) for shape in ((4, 3), 3, 3))
    with decomposed(is_decomposed):
        eaves.batch_norm(x, mean, var)
        with pytest.raises(ValueError, match="running_mean must not require a gradient"):
            eaves.batch_norm(x, mean.requires_grad_(), var)
        with torch.no_grad():
            assert not eaves.batch_norm(x, mean, var).any()


@pytest.mark.parametrize("activation", [None, "relu", ("leaky_relu", -0.5)])
def test_a_frozen_layer_keeps_no_more_than_a_mask(torch_backend, activation):
    case = Case(channels_last(random((2, 8, 5, 5))), activation=activation, training=False)
    x, *parameters = map(torch_backend.put, (case.x, *case.parameters))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        y = eaves.batch_norm(x.requires_grad_(), *parameters, **case.options)
    assert sum(tensor.nbytes for tensor in kept) == parameters[0].nbytes + bool(activation) * x.numel() // 8
    y.backward(torch_backend.put(np.ascontiguousarray(case.dy)))
    case.compare({"y": torch_backend.get(y.detach()), "dx": torch_backend.get(x.grad)})


@pytest.mark.parametrize("compiles", [False, True])
def test_a_frozen_layer_keeps_its_memory_order_under_a_broadcast_gradient(torch_backend, compiles):
    def layer(x):
        return eaves.batch_norm(x, x.new_zeros(8), x.new_full((8,), 3.0), training=False, eps=1.0)

    x = torch.randn(2, 5, 5, 8, device=torch_backend.device).movedim(-1, 1).requires_grad_()
    traced = torch.compile(lambda x: layer(x).sum(), backend="aot_eager", fullgraph=True)
    (dx,) = torch.autograd.grad(traced(x) if compiles else layer(x).sum(), x)
    assert dx.stride() == x.stride()
    assert (dx == 0.5).all()


def test_a_weight_keeps_its_hook_under_a_checkpoint():
    weight, calls = torch.ones(3, requires_grad=True), []
    weight.register_hook(calls.append)
    for _ in range(2):
        y = torch.utils.checkpoint.checkpoint(eaves.batch_norm, torch.randn(4, 3), weight=weight, use_reentrant=False)
        y.sum().backward()
    assert len(calls) == 2


def test_a_recomputation_updates_the_statistics_under_a_dispatch_mode():
    from torch.utils.flop_counter import FlopCounterMode

    x, layers = torch.randn(4, 3), [eaves.nn.BatchNorm1d(3), torch.nn.BatchNorm1d(3)]
    for layer in layers:
        with FlopCounterMode(display=False):
            torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False).sum().backward()
    assert layers[0].num_batches_tracked == 2
    torch.testing.assert_close(*(layer.state_dict() for layer in layers))
