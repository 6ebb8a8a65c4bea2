"""Layer and RMS norms in converted models: PyTorch's own, and those that models write out."""

import copy
import pickle

import pytest
import torch
from nn.support import aliases_read, compare, graph_nodes, original_and_converted, scramble
from torch import nn
from torch.nn import functional as F

import eaves.nn
from eaves.nn.fusion import evaluator, transformers

WIDTH = 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.rms = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH, 1e-6)
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x = x + self.first(self.norm(x))
        x = x + self.second(self.rms(x))
        return F.silu(F.layer_norm(x, [WIDTH]))


def tokens(device="cpu", dtype=torch.float64, count=3):
    return torch.randn(2, count, WIDTH, dtype=dtype, device=device)


def test_modules_and_calls_run_on_eaves(as_if_large):
    original, converted = (each.to(as_if_large) for each in original_and_converted(Block()))
    assert compare(original, converted, tokens(as_if_large)) == ["", "", "silu"]
    assert [(row.name, row.converted, row.fused, row.condition) for row in eaves.nn.summary(converted)] == [
        (":layer_norm", True, ("add", "silu"), "when its input is large"),
        ("norm", True, (), "when its input is large"),
        ("rms", True, (), "when its input is large"),
    ]
    assert type(converted.norm) is nn.LayerNorm


@pytest.mark.parametrize("restored", [lambda model: model, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_block_runs_its_original_code_on_a_small_input(restored, monkeypatch):
    original, converted = original_and_converted(nn.Sequential(Block(), Block()))
    converted, large = restored(converted), transformers.FEWEST_ELEMENTS["cpu"] // (2 * WIDTH)
    assert len(compare(original, converted, tokens(count=large))) == 6
    monkeypatch.setattr(evaluator, "Evaluator", None)
    assert compare(original, converted, tokens(count=large - 1)) == []


def test_a_block_with_another_fusion_is_rewritten_at_any_size():
    original_and_converted(nn.Sequential(Block()))
    original, converted = original_and_converted(nn.Sequential(Block(), nn.BatchNorm1d(3), nn.ReLU()))
    assert compare(original, converted, tokens()) == ["relu"]


def test_the_compiler_meets_pytorchs_norms(as_if_large):
    graphs, model = [], eaves.nn.convert(Block().to(as_if_large))
    torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)(
        tokens(as_if_large, torch.float32)
    )
    assert "layer_norm" in graphs[0].code
    assert "eaves" not in graphs[0].code


def test_backward_adds_the_gradient_of_the_stream(as_if_large):
    _, converted = original_and_converted(Block())
    y = converted.to(as_if_large)(tokens(as_if_large).requires_grad_())
    assert aliases_read(y) == ["EavesLayerNormWithAliasBackward"]


def test_a_sum_that_the_caller_gets_has_its_whole_gradient(as_if_large):
    def forward(self, x):
        total = x + self.first(x)
        return total + self.second(self.norm(total)), total

    gradients, x = [], tokens(as_if_large)
    for model in original_and_converted(type("Custom", (Block,), {"forward": forward})()):
        y, total = model.to(as_if_large)(x)
        gradients += torch.autograd.grad(y.sin().sum(), total)
    torch.testing.assert_close(*gradients)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, (self.q, self.k, self.v) = nn.LayerNorm(WIDTH), (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.between = None

    def forward(self, x):
        x = self.norm(x)
        shape = (*x.shape[:-1], 2, -1)
        q = self.q(x).view(shape).transpose(1, 2)
        if self.between == "method":
            x.mul_(2)
        elif self.between == "operator":
            x *= 2
        k, v = self.k(x).view(shape).transpose(1, 2), self.v(x).view(shape).transpose(1, 2)
        return q * k + v


def under_autocast(model, device):
    """The converted model's result and launches."""
    original, x = scramble(model).to(device), tokens(device, torch.float32)
    converted = eaves.nn.convert(copy.deepcopy(original))
    with torch.autocast(device, torch.bfloat16), eaves.explain() as launches:
        torch.testing.assert_close(y := converted(x), original(x), rtol=0.03, atol=0.03)
    return y, launches


def test_a_linear_layer_gets_its_input_in_autocasts_type(as_if_large):
    _, launches = under_autocast(Block(), as_if_large)
    assert [launch.arguments["out"].itemsize for launch in launches] == [2, 2, 4]


@pytest.mark.parametrize(("between", "casts"), [(None, 1), ("method", 2), ("operator", 2)])
def test_three_linear_layers_share_a_cast_unless_their_input_changes(as_if_large, between, casts):
    model = Attention()
    model.between = between
    y, _ = under_autocast(model, as_if_large)
    assert graph_nodes(y).count("ToCopyBackward0") == casts + len(list(model.parameters())) - 2


def of_transformers(path):
    module, _, name = path.rpartition(".")
    return getattr(pytest.importorskip(f"transformers.models.{module}.modeling_{module}"), name)


WRITTEN = {
    "llama": lambda: of_transformers("llama.LlamaRMSNorm")(WIDTH),
    "gemma": lambda: of_transformers("gemma.GemmaRMSNorm")(WIDTH),
    "t5": lambda: of_transformers("t5.T5LayerNorm")(WIDTH),
    "cohere": lambda: of_transformers("cohere.CohereLayerNorm")(WIDTH),
    "diffusers": lambda: pytest.importorskip("diffusers.models.normalization").RMSNorm(WIDTH, 1e-6, bias=True),
    "video": lambda: pytest.importorskip("diffusers.models.autoencoders.autoencoder_kl_wan").WanRMS_norm(WIDTH),
}


@pytest.mark.parametrize("types", [(torch.float32,) * 2, (torch.bfloat16, torch.float32), (torch.float32, torch.half)])
@pytest.mark.parametrize("name", WRITTEN)
def test_a_written_norm_keeps_its_values_type_and_order(as_if_large, name, types):
    x_type, weight_type = types
    original = scramble(nn.Sequential(WRITTEN[name]())).to(as_if_large, weight_type)
    converted, x = eaves.nn.convert(copy.deepcopy(original)), tokens(as_if_large, x_type).transpose(0, 1)
    x = (x.transpose(1, 2).unsqueeze(2).transpose(1, 2).movedim(2, 1) if name == "video" else x).requires_grad_()
    with eaves.explain() as launches:
        results = [model(x) for model in (converted, original)]
    assert [launch.kernel for launch in launches if "copy" not in launch.kernel] == ["forward"]
    tolerance = 1e-5 if weight_type is x_type else 0.05
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance, check_stride=True)
    pairs = zip((converted, original), results, strict=True)
    gradients = [torch.autograd.grad(y, [x, *model.parameters()], x.to(y.dtype).cos()) for model, y in pairs]
    torch.testing.assert_close(*gradients, rtol=tolerance, atol=tolerance)


def test_gemmas_one_is_added_in_float32(as_if_large):
    model = nn.Sequential(WRITTEN["gemma"]())
    model[0].weight = nn.Parameter(torch.full((2,), 2**-8, dtype=torch.bfloat16, device=as_if_large))
    with eaves.explain() as launches:
        y = eaves.nn.convert(model)(torch.tensor([3.0, 4.0], device=as_if_large))
    assert launches
    assert y.tolist() == pytest.approx([0.851843, 1.13579], rel=1e-5)


def own(forward):
    """A model of one norm that a user has written."""
    norm = type("Own", (nn.Module,), {"forward": forward})()
    norm.weight, norm.eps = nn.Parameter(torch.rand(WIDTH)), 1e-6
    return nn.Sequential(norm)


def rms(self, x):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.weight


@pytest.mark.parametrize(("dtype", "runs"), [(torch.float32, 1), (torch.half, 0), (torch.float64, 0)])
def test_a_users_norm_is_taken_in_the_types_for_which_it_is_exact(as_if_large, dtype, runs):
    model, x = own(rms).to(as_if_large), 300 * tokens(as_if_large, dtype)
    expected = model(x)
    with eaves.explain() as launches:
        torch.testing.assert_close(eaves.nn.convert(model)(x), expected)
    assert len(launches) == runs


def test_the_input_of_a_written_norm_may_be_overwritten(as_if_large):
    def forward(self, x):
        x = x * 2
        y = self.norm(x)
        return y + x.sin_()

    original = type("Custom", (nn.Module,), {"forward": forward})()
    original.norm, x = WRITTEN["llama"]().to(as_if_large), tokens(as_if_large, torch.bfloat16).requires_grad_()
    models = original, eaves.nn.convert(copy.deepcopy(original))
    torch.testing.assert_close(*(torch.autograd.grad(each(x).sum(), x) for each in models), rtol=0.05, atol=0.05)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + self.eps) * self.weight,
        lambda self, x: x * torch.rsqrt(x.pow(2).mean(2, keepdim=True) + self.eps) * self.weight,
        lambda self, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + self.eps) * self.weight,
        lambda self, x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-9) * self.weight,
        lambda self, x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * self.weight * self.training,
        lambda self, x: x if x.mean() < -9 else x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps),
    ],
    ids=["another axis", "a fixed axis", "eps outside the root", "a hidden eps", "another attribute", "a branch"],
)
def test_a_norm_that_computes_something_else_is_not_taken(forward):
    with pytest.warns(UserWarning, match="found nothing"):
        eaves.nn.convert(own(forward))
