"""The layers under each of PyTorch's tools, against the same layers called eagerly."""

import copy
import logging
import sys

import pytest
import torch
import torch._inductor.config
from nn.support import (
    WIDTH,
    Residual,
    assert_equal_in_float64,
    images,
    needs_gpu,
    network,
    on_each_device,
    original_and_converted,
    scramble,
    train_once,
)
from torch import func, nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.variables.builder import VariableBuilder
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import eaves
import eaves.nn


class Layer(nn.Module):
    """Holds what a function needs beside its input, which is (batch, WIDTH, time)."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight, self.bias = nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.zeros(WIDTH))
        self.taps = nn.Parameter(torch.randn(WIDTH, 1, 3))
        self.mean, self.var = nn.Buffer(torch.zeros(WIDTH)), nn.Buffer(torch.ones(WIDTH))

    def forward(self, x):
        return self.function(self, x)

    @property
    def norm_arguments(self):
        return self.mean, self.var, self.weight, self.bias, self.training


def lengths_for(x):
    return torch.arange(x.shape[0], device=x.device) % 3 + 2


def packed_row_conv(layer, x):
    starts = torch.arange(x.shape[0] + 1, device=x.device) * x.shape[2]
    return eaves.row_conv(x.mT.flatten(0, 1), layer.taps, starts, lookback=1)


def chained_row_conv(layer, x):
    rows = x.mT
    options = {"bias": layer.bias, "activation": "silu", "lengths": lengths_for(x), "state": rows[:, :2].cos()}
    y, state = eaves.row_conv(rows, layer.taps, lookback=2, return_state=True, **options)
    return torch.cat([y, state], 1)


FUNCTIONS = {
    "softmax": lambda layer, x: eaves.softmax(x, 1),
    "log_softmax": lambda layer, x: eaves.log_softmax(x, (1, 2)),
    "lrn": lambda layer, x: eaves.lrn(x, 2, 0.5),
    "batch_norm": lambda layer, x: eaves.batch_norm(x, *layer.norm_arguments, residual=x.cos(), activation="relu"),
    "padded_batch_norm": lambda layer, x: eaves.batch_norm(
        x, weight=layer.weight, residual=x.cos(), activation="silu", lengths=lengths_for(x)
    ),
    "packed_row_conv": packed_row_conv,
    "chained_row_conv": chained_row_conv,
}


def converted_layers():
    norms = nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.BatchNorm1d(WIDTH, momentum=None), nn.SiLU()
    return eaves.nn.convert(nn.Sequential(*norms, nn.LocalResponseNorm(3, 0.5), nn.Softmax(1)))


@pytest.fixture(params=[*FUNCTIONS, "modules"])
def layer(request, device):
    made = converted_layers() if request.param == "modules" else Layer(FUNCTIONS[request.param])
    return scramble(made.to(device, torch.float64))


@pytest.fixture(autouse=True)
def _forget_compilations():
    yield
    torch.compiler.reset()


def frames(device, batch=3, time=5):
    return torch.randn(batch, WIDTH, time, dtype=torch.float64, device=device)


def assert_same_step(model, expected_model, x):
    assert_equal_in_float64(*(train_once(each, x) for each in (model, expected_model)))


def as_function(layer):
    """The layer as a pure function of its input and parameters."""
    names = [name for name, _ in layer.named_parameters()]
    return lambda x, *parameters: func.functional_call(layer, dict(zip(names, parameters, strict=True)), (x,))


@on_each_device
def test_tracing_does_not_read_the_table_of_modules(layer, device, monkeypatch):
    """Any thread's import changes it, and the tracer fails on a dictionary that changes under it."""
    traced, wrap = [], VariableBuilder._wrap
    monkeypatch.setattr(VariableBuilder, "_wrap", lambda builder, value: traced.append(value) or wrap(builder, value))
    torch.compile(layer, backend="eager", fullgraph=True)(frames(device))
    assert traced
    assert not any(value is sys.modules for value in traced)


@on_each_device
def test_compiles_whole_and_once_for_every_shape(layer, device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(copy.deepcopy(layer), fullgraph=True, dynamic=True, backend=counter)
    assert_same_step(compiled, layer, frames(device, 3, 5))
    compilations = counter.frame_count
    assert_same_step(compiled, layer, frames(device, 7, 6))
    assert counter.frame_count == compilations
    assert any(str(node.target).startswith("eaves.") for node in counter.graphs[-1].graph.nodes)


@on_each_device
def test_converted_network_under_inductor(device):
    original, converted = (
        m.to(device, memory_format=torch.channels_last) for m in original_and_converted(Residual(True))
    )
    x = images(device=device).contiguous(memory_format=torch.channels_last)
    # Probing for vector instructions and precompiling their headers would take most of a minute.
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}):
        assert_same_step(torch.compile(converted, fullgraph=True), original, x)


def test_inductor_does_not_describe_our_operators(caplog, monkeypatch):
    """Up to PyTorch 2.11, that takes exponential time in the depth of a network's skip connections."""
    monkeypatch.setattr(logging.getLogger("torch._inductor"), "propagate", True)
    x = torch.randn(4, 8)
    options = {"force_disable_caches": True, "cpp.vec_isa_ok": False}
    with caplog.at_level(logging.INFO, "torch._inductor.graph"), torch._inductor.config.patch(options):
        torch.testing.assert_close(torch.compile(eaves.softmax, fullgraph=True)(x), x.softmax(-1))
    assert not [message for message in caplog.messages if "implicit fallback" in message]


def test_compiled_network_stays_fused_and_notices_a_swapped_child():
    original, converted = original_and_converted(Residual())
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(converted, fullgraph=True, backend=counter)
    assert_same_step(compiled, original, images())
    assert not any("relu" in str(node.target) for node in counter.graphs[-1].graph.nodes)
    original.relu = converted.relu = nn.Tanh()
    assert_same_step(compiled, original, images())


def test_graph_break_inside_a_fused_block():
    original, converted = original_and_converted(Residual())
    converted.side.forward = torch.compiler.disable(converted.side.forward)
    assert_same_step(torch.compile(converted, backend="aot_eager"), original, images())


BESIDE_PYTORCH = {
    "softmax": (lambda layer, x: eaves.softmax(x, 1), lambda layer, x: x.softmax(1)),
    "log_softmax": (lambda layer, x: eaves.log_softmax(x, 1), lambda layer, x: x.log_softmax(1)),
    "lrn": (lambda layer, x: eaves.lrn(x, 3), lambda layer, x: F.local_response_norm(x, 3)),
    "lrn_of_images": (
        lambda layer, x: eaves.lrn(x[..., None], 3),
        lambda layer, x: F.local_response_norm(x[..., None], 3),
    ),
    "batch_norm": (
        lambda layer, x: eaves.batch_norm(x, *layer.norm_arguments),
        lambda layer, x: F.batch_norm(x, *layer.norm_arguments),
    ),
    "row_conv": (
        lambda layer, x: eaves.row_conv(x.mT, layer.taps, lookback=1, bias=layer.bias).mT,
        lambda layer, x: F.conv1d(x, layer.taps, layer.bias, padding=1, groups=WIDTH),
    ),
}


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("pair", BESIDE_PYTORCH.values(), ids=BESIDE_PYTORCH)
def test_autocast_gives_the_types_that_pytorch_gives(device, dtype, pair):
    layer, x = Layer(None).to(device), frames(device).to(dtype).requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        ours, theirs = (function(layer, x) for function in pair)
    # PyTorch rounds to bfloat16 between its steps, so the values agree only to a few units of that.
    torch.testing.assert_close(ours, theirs, rtol=2**-5, atol=2**-5)
    ours.sum().backward()
    assert x.grad.dtype == dtype


@on_each_device
def test_converted_network_under_autocast(device):
    original, converted = (model.to(device, torch.float32) for model in original_and_converted(network()))
    for part in (slice(1), slice(1, 2), slice(3), slice(None)):  # The second adds float32 to bfloat16, in place.
        with torch.autocast(device, torch.bfloat16):
            x = images(dtype=torch.float32, device=device)
            assert converted[part](x).dtype == original[part](x).dtype


def on_a_side_stream(function):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        result = function()
    torch.cuda.current_stream().wait_stream(stream)
    return result


def outputs_and_gradients(layer, x):
    x = x.detach().requires_grad_()
    y = layer(x)
    return y.detach(), torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()], materialize_grads=True)


@needs_gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_cuda_graph_replays_forward_and_backward(layer, device):
    eager, x = copy.deepcopy(layer), frames(device)
    on_a_side_stream(lambda: [outputs_and_gradients(each, x) for each in (layer, eager)])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = outputs_and_gradients(layer, x)
    for _ in range(2):
        x.copy_(frames(device))
        graph.replay()
        assert_equal_in_float64(replayed, outputs_and_gradients(eager, x))
        assert_equal_in_float64(layer.state_dict(), eager.state_dict())


@needs_gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_runs_on_the_current_stream_without_waiting(layer, device):
    x, late = frames(device), torch.zeros_like(frames(device))
    expected = outputs_and_gradients(copy.deepcopy(layer), x)

    def after_a_delay():
        # A kernel on any other stream would run before its input has been written.
        torch.cuda._sleep(100_000_000)
        return outputs_and_gradients(layer, late.copy_(x))

    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = on_a_side_stream(after_a_delay)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_equal_in_float64(actual, expected)


@on_each_device
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(layer, device, reentrant):
    x = frames(device).requires_grad_()
    _, expected = outputs_and_gradients(layer, x)
    checkpoint(layer, x, use_reentrant=reentrant).sin().sum().backward()
    actual = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in (x, *layer.parameters())]
    assert_equal_in_float64(actual, expected)


@on_each_device
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(layer, device, mode):
    recording, x = copy.deepcopy(layer), frames(device)
    with mode():
        layer = copy.deepcopy(layer)  # Under inference_mode, these tensors have no version to bump.
        y = layer(x.clone())
    assert not y.requires_grad
    assert_equal_in_float64((y, layer.state_dict()), (recording(x), recording.state_dict()))


@pytest.mark.parametrize("device", ["cpu"])
def test_meta_tensors(layer, device):
    def layouts(x):
        y, gradients = outputs_and_gradients(layer.to(x.device), x)
        return y.stride(), [(tensor.shape, tensor.dtype) for tensor in (y, *gradients)]

    for module in layer.modules():
        module.momentum = 0.1  # PyTorch's layer runs on meta tensors, and could not read its count of batches.
    assert layouts(frames(device)) == layouts(frames("meta"))


@on_each_device
def test_func_grad(layer, device):
    # As with PyTorch's own batch norm, a transform cannot update running statistics.
    x, parameters, function = frames(device), tuple(layer.parameters()), as_function(layer.eval())
    gradient = func.grad(lambda *inputs: function(*inputs).sin().sum(), tuple(range(1 + len(parameters))))
    assert_equal_in_float64(gradient(x, *parameters), outputs_and_gradients(layer, x)[1])


@on_each_device
def test_func_vmap_of_values_and_of_gradients(layer, device):
    batches = torch.stack([frames(device), frames(device)])
    expected = [outputs_and_gradients(layer.eval(), x) for x in batches]
    assert_equal_in_float64(func.vmap(layer)(batches), torch.stack([y for y, _ in expected]))
    gradients = func.vmap(func.grad(lambda x: layer(x).sin().sum()))(batches)
    assert_equal_in_float64(gradients, torch.stack([each[0] for _, each in expected]))


def test_func_vmap_of_a_channels_last_network():
    original, converted = (model.eval() for model in original_and_converted(Residual(project=True)))
    batches = torch.randn(2, 3, 5, 2, WIDTH, dtype=torch.float64).movedim(-1, 2)
    assert_equal_in_float64(func.vmap(converted)(batches), torch.stack([original(x) for x in batches]))


@on_each_device
@pytest.mark.parametrize("training", [True, False])
def test_first_and_second_derivatives(layer, device, training):
    function, inputs = as_function(layer.train(training)), (frames(device).requires_grad_(), *layer.parameters())
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@on_each_device
def test_export_holds_only_standard_operators_and_keeps_its_gradients(layer, device):
    batch = torch.export.Dim("batch", min=2, max=1024)
    program = torch.export.export(layer.eval(), (frames(device),), dynamic_shapes=[{0: batch}])
    assert not any("eaves" in str(node.target) for node in program.graph.nodes)
    x = frames(device, batch=6)
    assert_equal_in_float64(outputs_and_gradients(program.module(), x), outputs_and_gradients(layer, x))


@on_each_device
@pytest.mark.parametrize("strict", [False, True])
def test_converted_network_exports_for_training(device, strict):
    original, converted = (model.to(device) for model in original_and_converted(Residual(project=True)))
    exported = torch.export.export(converted, (images(device=device),), strict=strict).module()
    x = images(device=device)
    assert_equal_in_float64(exported(x), original(x))
    assert_equal_in_float64(exported.state_dict(), original.state_dict())


def test_converted_network_exports_to_standard_onnx():
    pytest.importorskip("onnxscript")
    pytest.importorskip("onnxruntime")
    model = scramble(nn.Sequential(network(), nn.Flatten(2), eaves.nn.RowConv(10, 3, lookback=2))).eval()
    x = images(dtype=torch.float32)
    expected = model(x)
    program = torch.onnx.export(eaves.nn.convert(model), (x,), verbose=False)
    assert {node.domain for node in program.model.graph} == {""}
    torch.testing.assert_close(program(x)[0], expected, rtol=1e-5, atol=1e-5)


class OperatorCalls(TorchDispatchMode):
    """Collects each call of one of our operators, with copies of its arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "eaves":
            recording = "backward" not in operator.name()
            copies = tree_map_only(
                torch.Tensor, lambda t: t.detach().clone().requires_grad_(t.requires_grad and recording), args
            )
            self.calls.append((operator, copies, kwargs))
        return operator(*args, **kwargs or {})


@on_each_device
def test_opcheck(layer, device):
    with OperatorCalls() as seen:
        outputs_and_gradients(layer, frames(device))
    distinct = {operator: (args, kwargs) for operator, args, kwargs in seen.calls}
    assert len(distinct) >= 2  # forward and backward
    for operator, (args, kwargs) in distinct.items():
        torch.library.opcheck(operator, args, kwargs)


WRITES = {
    "softmax": lambda x, target: eaves.softmax(x, out=target),
    "log_softmax": lambda x, target: eaves.log_softmax(x, out=target),
    "softmax_backward": lambda x, target: eaves.softmax_backward(x, x, out=target),
    "lrn": lambda x, target: eaves.lrn(x, out=target),
    "lrn_backward": lambda x, target: eaves.lrn_backward(x, x, out=target),
    "batch_norm": lambda x, target: eaves.batch_norm(x, out=target),
    "row_conv": lambda x, target: eaves.row_conv(x, x[0], lookback=0, out=target),
    "row_conv_backward": lambda x, target: eaves.row_conv_backward(
        x, x, x[0], lookback=0, out=(target, None, None, None)
    ),
}


@on_each_device
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_autograd_notices_a_write(device, write):
    target = frames(device)
    product = (frames(device).requires_grad_() * target).sum()
    write(frames(device), target)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@on_each_device
def test_training_bumps_the_versions_that_pytorch_bumps(device):
    """PyTorch's layer keeps its running statistics for backward, so a bump would break an earlier call of it."""
    norms = [module.BatchNorm1d(WIDTH, device=device, dtype=torch.float64) for module in (eaves.nn, nn)]
    bumps = []
    for norm in norms:
        before = [buffer._version for buffer in norm.buffers()]
        norm(frames(device))
        bumps.append([buffer._version > version for buffer, version in zip(norm.buffers(), before, strict=True)])
    assert bumps[0] == bumps[1]


@on_each_device
def test_two_forward_passes_before_one_backward(device):
    """As in a GAN: the second pass moves the statistics, which must not upset the first one's backward."""
    gradients, x, other = [], images(device=device), images(device=device)
    for model in original_and_converted(Residual()):
        (model.to(device)(x) * model(other)).sin().sum().backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    assert_equal_in_float64(*gradients)
