"""Export, ONNX, TorchScript, fx and Inductor's freezing get the graph that the original gives."""

import io
import re
import warnings

import pytest
import torch
import torch._inductor.config
from nn.support import WIDTH, Residual, block_with, conv, images, original_and_converted
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental import optimization
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import eaves.nn

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def with_a_group_norm(self, x):
    return F.relu(self.norm(x) + x)


@pytest.fixture
def pair():
    last = block_with(with_a_group_norm, norm=nn.GroupNorm(2, WIDTH))
    model = nn.Sequential(conv(), nn.BatchNorm2d(WIDTH), nn.ReLU(), Residual(project=True), last, nn.Softmax(1))
    return [each.float().eval() for each in original_and_converted(model)]


def kinds(graph):
    return re.findall(r"= (\w+::\w+)", str(graph))


def onnx_nodes(model, x):
    onnx, file = pytest.importorskip("onnx"), io.BytesIO()
    torch.onnx.export(model, (x,), file, dynamo=False)
    return [node.op_type for node in onnx.load_from_string(file.getvalue()).graph.node]


def exported_nodes(model, x, strict):
    nodes = torch.export.export(model, (x,), strict=strict).graph.nodes
    return [str(node.target) for node in nodes if node.op == "call_function"]


TOOLS = {
    "trace and freeze": lambda model, x: kinds(torch.jit.freeze(torch.jit.trace(model, x)).graph),
    "script and freeze": lambda model, x: kinds(torch.jit.freeze(torch.jit.script(model[:4].eval())).graph),
    "onnx": onnx_nodes,
    "strict export": lambda model, x: exported_nodes(model, x, True),
    "export": lambda model, x: exported_nodes(model, x, False),
    "fx folding": lambda model, x: optimization.fuse(model).code,
}


@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_gets_the_graph_of_the_original(pair, tool):
    original, converted = pair
    x = images(dtype=torch.float32)
    results = []
    for model in (original, converted):
        with warnings.catch_warnings(record=True, action="always") as caught:
            graph = TOOLS[tool](model, x)
        results.append((graph, [str(each.message) for each in caught if each.category is torch.jit.TracerWarning]))
    assert results[1] == results[0]
    with eaves.explain() as launches:
        converted(x)
    assert launches


def test_inductors_freezing_meets_pytorchs_layers(pair):
    def targets(model):
        counter = CompileCounterWithBackend("eager")
        torch.compiler.reset()
        with torch.no_grad(), torch._inductor.config.patch(freezing=True):
            torch.compile(model, backend=counter, fullgraph=True)(images(dtype=torch.float32))
        return [str(node.target) for node in counter.graphs[0].graph.nodes if node.op == "call_function"]

    original, converted = pair
    assert targets(converted) == targets(original)


def test_a_layer_that_was_converted_alone_scripts_and_traces_as_its_original():
    criterion, inputs = eaves.nn.convert(nn.CrossEntropyLoss()), (torch.randn(4, 5), torch.arange(4))
    for form in (torch.jit.script(criterion), torch.jit.trace(criterion, inputs)):
        assert "aten::cross_entropy_loss" in kinds(form.inlined_graph)
        torch.testing.assert_close(form(*inputs), criterion(*inputs))


@pytest.mark.parametrize(
    "build", [eaves.nn.Conv1d, lambda *args, **kwargs: eaves.nn.convert(nn.Sequential(nn.Conv1d(*args, **kwargs)))]
)
def test_the_flop_counter_counts_a_depthwise_convolution(build):
    model = build(8, 8, 3, padding=1, groups=8)
    with FlopCounterMode(display=False) as counter:
        model(torch.randn(1, 8, 100))
    assert counter.get_total_flops() == 4800


def test_a_pipeline_is_told_to_pass_its_modules():
    class Pipeline:
        def __init__(self):
            self.unet, self.vae, self.steps = Residual(), Residual(), 20

    with pytest.raises(TypeError, match=r"not a Pipeline: pass each of its modules \(model.unet, model.vae\)"):
        eaves.nn.convert(Pipeline())
