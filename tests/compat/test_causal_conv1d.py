"""The drop-in for the `causal-conv1d` package, against the behaviour that it documents."""

import numpy as np
import pytest
from backends import bfloat16, float64, kernels_of, random
from row_conv_checks import on, transposed

import eaves
from eaves.ops.row_conv import reference
from eaves.runtime.accuracy import assert_close

torch = pytest.importorskip("torch")

from eaves.compat import causal_conv1d_fn, causal_conv1d_update  # noqa: E402

F = torch.nn.functional


def tensors(backend, *shapes, requires_grad=False):
    made = (backend.put(random(shape, float64, seed=seed)).clone() for seed, shape in enumerate(shapes))
    return [each.requires_grad_(requires_grad) for each in made]


def test_the_worked_examples(torch_backend):
    def tensor(values, dtype=torch.float32):
        return torch.tensor(values, dtype=dtype, device=torch_backend.device)

    weight = tensor([[1, 10, 100]])
    y = causal_conv1d_fn(tensor([[[1, 2, 3, 4, 5]]]), weight, None, tensor([[7, 7, 7, 2, -1]], torch.int32))
    assert y.tolist() == [[[100, 210, 321, 400, 0]]]
    y = causal_conv1d_fn(tensor([[[1, 2, 3]]]), weight[:, :2], None, tensor([[0, 0, 1]], torch.int32), tensor([[[5]]]))
    assert y.tolist() == [[[15, 21, 30]]]
    ring = tensor([4], torch.int32)
    for before, seqlens, after in (
        ([9, 1, 2], None, [1, 2, 3]),
        ([np.nan, 1, 2], None, [1, 2, 3]),
        ([2, 9, 1], ring, [2, 3, 1]),
    ):
        state = tensor([[before]])
        assert causal_conv1d_update(tensor([[3]]), state, weight, None, None, seqlens).tolist() == [[321]]
        assert state.tolist() == [[after]]


@pytest.mark.parametrize("layout", [np.array, transposed])
@pytest.mark.parametrize("context", [1, 4, 7])
def test_it_is_a_padded_convolution_in_the_order_of_x(torch_backend, layout, context):
    x = torch_backend.put(layout(random((2, 5, 9), float64)))
    weight, bias = tensors(torch_backend, (5, context), (5,))
    y = causal_conv1d_fn(x, weight, bias, activation="swish")
    torch.testing.assert_close(y, F.silu(F.conv1d(x, weight[:, None], bias, padding=context - 1, groups=5)[..., :9]))
    assert y.stride() == x.stride()


def test_autocast_leaves_the_type_alone(torch_backend):
    x, weight = (each.float() for each in tensors(torch_backend, (2, 5, 9), (5, 4)))
    with torch.autocast(torch_backend.device, torch.bfloat16):
        assert causal_conv1d_fn(x, weight).dtype == torch.float32


@pytest.mark.parametrize("shares_memory", [False, True])
def test_chunks_join_to_the_whole_with_their_gradients(torch_backend, shares_memory):
    leaves = x, weight, bias, initial = tensors(torch_backend, (2, 5, 9), (5, 4), (5,), (2, 5, 3), requires_grad=True)
    pieces, states = [], initial.clone()
    for chunk in x.split([1, 6, 2], 2):
        out = states if shares_memory else None
        y, states = causal_conv1d_fn(chunk, weight, bias, None, states, True, out, "silu")
        assert out is None or states is out
        pieces.append(y)
    whole = F.silu(F.conv1d(torch.cat([initial, x], 2), weight[:, None], bias, groups=5))
    found, expected = torch.cat([*pieces, states], 2), torch.cat([whole, x[..., -3:]], 2)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), leaves) for each in (found, expected)))


def test_one_buffer_takes_the_final_states_of_every_training_step(torch_backend):
    x, weight = tensors(torch_backend, (2, 5, 9), (5, 4), requires_grad=True)
    cache = x.new_zeros(3, 5, 3)
    for _ in range(2):
        before = cache[1:].clone()
        y, states = causal_conv1d_fn(x, weight, None, None, cache[1:], True, cache[1:])
        whole = F.conv1d(torch.cat([before, x], 2), weight[:, None], groups=5)
        losses = y.square().sum() + states.sum(), whole.square().sum() + x[..., -3:].sum()
        torch.testing.assert_close(*(torch.autograd.grad(loss, (x, weight)) for loss in losses))
        assert not cache.requires_grad
        assert torch.equal(cache[1:], x[..., -3:])


def saved_elements(function):
    """How much autograd keeps for backward. Memory that several tensors view counts once."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes() // tensor.itemsize
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        result = function()
    return result, sum(storages.values())


def test_taps_that_reach_past_the_data_cost_nothing_under_seq_idx():
    x, weight = (torch.randn(shape, requires_grad=True) for shape in ((2, 8, 50), (8, 3000)))
    seq_idx, short = torch.arange(50).expand(2, 50) // 40, weight[:, -50:].clone()
    found, cost = saved_elements(lambda: causal_conv1d_fn(x, weight, None, seq_idx))
    expected, cost_of_short = saved_elements(lambda: causal_conv1d_fn(x, short, None, seq_idx))
    assert cost - weight.numel() <= cost_of_short
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), (x, weight)) for y in (found, expected)))


def test_with_a_state_the_cost_of_seq_idx_grows_as_the_context_does():
    def cost(context):
        x, weight, state = (torch.ones(1, 2, size, requires_grad=True) for size in (5, context, context - 1))
        return saved_elements(lambda: causal_conv1d_fn(x, weight[0], None, torch.zeros(1, 5).int(), state))[1]

    assert cost(400) <= 10 * cost(40)


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("context", [3, 33])
def test_seq_idx_has_first_and_second_derivatives(torch_backend, context, has_state):
    shapes = (2, 2, 7), (2, context), (2,), *[(2, 2, context - 1)] * has_state
    leaves = tensors(torch_backend, *shapes, requires_grad=True)
    numbers = np.array([[0, 0, 1, 0, -1, 0, 0], [5, 5, 5, 2, 2, -3, -3]], np.int32)

    def function(x, weight, bias, *state):
        return causal_conv1d_fn(x, weight, bias, torch_backend.put(numbers), *state, activation="silu")

    x, weight, bias, *state = (torch_backend.get(each.detach()) for each in leaves)
    options = {"bias": bias, "activation": "silu", "seq_idx": numbers, "state": state[0].mT if state else None}
    wanted = reference.row_conv(x.mT, weight.T, lookback=context - 1, **options)
    assert_close(torch_backend.get(function(*leaves).detach().mT), wanted)
    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)
    plain, recorded = (
        torch.autograd.grad(function(*leaves).sum(), leaves, create_graph=each) for each in (False, True)
    )
    torch.testing.assert_close(plain, recorded)


@pytest.mark.parametrize("is_ring", [False, True])
def test_decoding_continues_a_prefill(torch_backend, is_ring):
    x, weight, bias = tensors(torch_backend, (2, 5, 12), (5, 4), (5,))
    state, seen, pieces = x.new_zeros(2, 5, 5), torch.zeros(2, dtype=torch.int32, device=x.device), []
    for chunk in x.split([7, 1, 1, 3], 2):
        version = state._version
        with eaves.explain() as launches:
            pieces.append(causal_conv1d_update(chunk, state, weight, bias, "silu", seen if is_ring else None))
        assert len(launches) == 1
        assert state._version > version
        seen += chunk.shape[2]
    torch.testing.assert_close(torch.cat(pieces, 2), causal_conv1d_fn(x, weight, bias, activation="silu"))


@pytest.mark.parametrize("shape", [(3, 5), (3, 5, 2), (3, 5, 9)])
@pytest.mark.parametrize("ring", [None, [1, -2, 9]])
def test_a_step_that_autograd_records_is_the_definition_too(torch_backend, shape, ring):
    arguments = {"x": random(shape, float64), "conv_state": random((4, 5, 6), float64, seed=1)}
    arguments |= {"weight": random((5, 4), float64, seed=2), "bias": random(5, float64), "activation": "silu"}
    arguments |= {"cache_seqlens": ring and np.array(ring), "conv_state_indices": np.array([3, 4, 0])}
    given = on(torch_backend, arguments)
    y = causal_conv1d_update(**given | {"x": given["x"].clone().requires_grad_()})
    assert y.requires_grad
    assert not given["conv_state"].requires_grad
    for result, wanted in zip(
        (y.detach(), given["conv_state"]), reference.causal_conv1d_update(**arguments), strict=True
    ):
        assert_close(torch_backend.get(result), wanted)


def test_both_compile_to_our_kernels(torch_backend):
    x, weight, state = tensors(torch_backend, (2, 5, 6), (5, 4), (3, 5, 4))
    seq_idx = torch.tensor([[0, 0, 0, 1, 1, -1]] * 2, dtype=torch.int32, device=x.device)
    slots = torch.tensor([2, 0], dtype=torch.int32, device=x.device)

    def step(x, weight, state):
        y = causal_conv1d_fn(x, weight, seq_idx=seq_idx, activation="silu")
        _, final = causal_conv1d_fn(x, weight, return_final_states=True)
        return y, final, causal_conv1d_update(x[..., 0].detach(), state, weight.detach(), conv_state_indices=slots)

    def results(function):
        leaf, own = x.clone().requires_grad_(), state.clone()
        y, final, last = function(leaf, weight, own)
        return y, last, own, torch.autograd.grad(y.square().sum() + final.square().sum(), leaf)

    torch.compiler.reset()
    with eaves.explain() as launches:
        found = results(torch.compile(step, fullgraph=True, backend="aot_eager"))
    torch.testing.assert_close(found, results(step))
    assert kernels_of(launches).count("link") == 2
    assert sum(kernel.startswith("update") for kernel in kernels_of(launches)) == 1
    torch.library.opcheck(torch.ops.eaves.row_conv_update.default, (x, state, weight, None, slots, slots, "silu", 0.0))


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_a_graph_reads_the_numbers_and_slots_of_each_replay(backend):
    shapes = (2, 64, 200), (64, 4), (5, 64, 4)
    x, weight, state = (backend.put(random(shape, bfloat16, seed=seed)) for seed, shape in enumerate(shapes))
    seq_idx, slots = torch.zeros(2, 200, dtype=torch.int32, device="cuda"), torch.arange(2, device="cuda")

    def step(state):
        return causal_conv1d_fn(x, weight, None, seq_idx), causal_conv1d_update(
            x[..., 0], state, weight, conv_state_indices=slots
        )

    step(state)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step(state)
    seq_idx[:, 77:], slots[:] = 1, torch.tensor([4, -1])
    own = state.clone()
    graph.replay()
    torch.testing.assert_close((*found, state), (*step(own), own), rtol=0, atol=0)


X, WEIGHT, STATE = torch.ones(2, 5, 6), torch.ones(5, 4), torch.zeros(2, 5, 3)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": X[0]}, ValueError, r"x must have shape \(batch, width, time\)"),
        ({"x": X.numpy()}, TypeError, "x must be a tensor"),
        ({"x": X.int()}, TypeError, "x must have dtype"),
        ({"weight": WEIGHT.T}, ValueError, r"weight must have shape \(5, context\)"),
        ({"bias": torch.ones(4)}, ValueError, r"bias must have shape \(5,\)"),
        ({"seq_idx": torch.zeros(2, 6)}, TypeError, "seq_idx must have dtype int32 or int64"),
        ({"seq_idx": torch.zeros(2, 5).int()}, ValueError, r"seq_idx must have shape \(2, 6\)"),
        ({"seq_idx": torch.zeros(2, 6).int(), "return_final_states": True}, ValueError, "cannot be combined"),
        ({"initial_states": STATE.mT}, ValueError, r"initial_states must have shape \(2, 5, 3\)"),
        ({"final_states_out": STATE[:1], "return_final_states": True}, ValueError, "final_states_out must have shape"),
        ({"activation": "tanh"}, ValueError, "activation must be one of"),
    ],
)
def test_errors(change, error, message):
    with pytest.raises(error, match=message):
        causal_conv1d_fn(**{"x": X, "weight": WEIGHT} | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": X[0, 0]}, ValueError, r"x must have shape \(batch, width\) or"),
        ({"conv_state": STATE[..., :2]}, ValueError, r"conv_state must have shape \(2, 5, n\) with n at least 3"),
        ({"conv_state": STATE[:1]}, ValueError, "conv_state must have shape"),
        ({"conv_state": STATE[:1].expand(2, 5, 3)}, ValueError, "conv_state must not overlap itself"),
        ({"cache_seqlens": torch.zeros(3).int()}, ValueError, r"cache_seqlens must have shape \(2,\)"),
        ({"conv_state_indices": [0, 1]}, TypeError, "conv_state_indices must be a tensor"),
    ],
)
def test_errors_of_a_step_leave_the_state_alone(change, error, message):
    with pytest.raises(error, match=message):
        causal_conv1d_update(**{"x": X, "conv_state": STATE, "weight": WEIGHT} | change)
    assert not STATE.any()
