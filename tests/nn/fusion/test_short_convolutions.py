"""`convert` on the language models of `transformers` that have short causal convolutions."""

import copy
import inspect
import pickle

import pytest
import torch
from nn.support import on_each_device

import eaves.nn
from eaves.nn.fusion.transformers import FEWEST_ELEMENTS

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 61, "hidden_size": 32, "num_hidden_layers": 2}
ATTENTION = {"intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
MODELS = {
    "mamba": {"state_size": 4},
    "falcon_mamba": {"state_size": 4},
    "mamba2": {"state_size": 4, "num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 4},
    "jamba": ATTENTION | {"attn_layer_offset": 1, "attn_layer_period": 2, "num_experts": 1, "num_experts_per_tok": 1},
    "bamba": ATTENTION | {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 4},
    "lfm2": ATTENTION | {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": ATTENTION
    | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16, "mlp_only_layers": [0, 1]}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2},
}


def tiny(name):
    config = transformers.AutoConfig.for_model(name, **SIZES, **MODELS[name], initializer_range=0.3)
    return transformers.AutoModelForCausalLM.from_config(config)


def convolutions(launches):
    """How many filtered whole sequences, and how many were decoding steps."""
    steps = sum(launch.kernel.startswith("update") for launch in launches)
    return sum(launch.kernel == "flat" or {"out", "state"} <= {*launch.arguments} for launch in launches), steps


def train(model, tokens):
    with eaves.explain() as launches:
        output = model.train()(tokens, labels=tokens, use_cache=False)
    return (output.logits, torch.autograd.grad(output.loss, list(model.parameters()))), convolutions(launches)


def generate(model, tokens):
    mask = torch.ones_like(tokens)
    mask[0, :2] = 0
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    with eaves.explain() as launches:
        output = model.eval().generate(tokens, attention_mask=mask, do_sample=False, **options)
    return (output.sequences, output.logits), convolutions(launches)


@on_each_device
@pytest.mark.parametrize("name", MODELS)
def test_logits_gradients_and_generations_match(name, device, monkeypatch):
    monkeypatch.setitem(FEWEST_ELEMENTS, device, 1)  # Small steps of generate run the original code.
    original, tokens = tiny(name).to(device), torch.randint(3, 61, (2, 9), device=device)
    converted = eaves.nn.convert(copy.deepcopy(original))
    layers = [row for row in eaves.nn.summary(converted) if row.name.endswith(":causal_conv1d_fn")]
    assert layers
    assert all(row.converted for row in layers)
    for run, steps in ((train, 0), (generate, 5)):
        with torch.backends.cudnn.flags(allow_tf32=False):
            (found, ran), (expected, untouched) = run(converted, tokens), run(original, tokens)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
        assert (ran, untouched) == ((len(layers), steps * len(layers)), (0, 0))


def test_it_pickles_compiles_and_reverts():
    original, tokens = tiny("lfm2"), torch.randint(3, 61, (2, 9))
    converted, (expected, _) = eaves.nn.convert(copy.deepcopy(original)), train(original, tokens)
    torch.compiler.reset()
    for model in (pickle.loads(pickle.dumps(converted)), torch.compile(converted, fullgraph=True, backend="aot_eager")):
        found, ran = train(model, tokens)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
        assert ran == (1, 0)
    layer, their_layer = converted.model.layers[0].conv, original.model.layers[0].conv
    assert inspect.signature(layer.forward) == inspect.signature(their_layer.forward)
    assert b"eaves" not in pickle.dumps(eaves.nn.revert(converted))
    assert type(layer) is type(their_layer)


def test_packed_sequences_stay_apart():
    layer = eaves.nn.convert(tiny("lfm2")).model.layers[0].conv
    x, seq_idx = torch.randn(1, 9, 32), torch.tensor([[0] * 4 + [1] * 5], dtype=torch.int32)
    torch.testing.assert_close(layer(x, seq_idx=seq_idx), torch.cat([layer(x[:, :4]), layer(x[:, 4:])], 1))


@torch.no_grad()
def test_packed_sequences_stay_apart_in_a_small_prefill():
    model, tokens = eaves.nn.convert(tiny("lfm2")).eval(), torch.randint(3, 61, (1, 9))
    packing = {"seq_idx": torch.tensor([[0] * 4 + [1] * 5], dtype=torch.int32), "use_cache": False}
    last = model(tokens, **packing, logits_to_keep=1).logits
    torch.testing.assert_close(last, model(tokens, **packing).logits[:, -1:])
    assert not torch.allclose(last, model(tokens).logits[:, -1:])


def test_a_changed_function_is_left_alone(monkeypatch):
    from transformers.models.lfm2 import modeling_lfm2

    original, x = tiny("lfm2").model.layers[0].conv, torch.randn(1, 9, 32)
    converted, theirs = eaves.nn.convert(copy.deepcopy(original)), modeling_lfm2.causal_conv1d_fn
    monkeypatch.setattr(modeling_lfm2, "causal_conv1d_fn", lambda *args, **kwargs: 2 * theirs(*args, **kwargs))
    with eaves.explain() as launches:
        torch.testing.assert_close(converted(x), original(x))
    assert not launches
    assert ":causal_conv1d_fn" not in [row.name for row in eaves.nn.summary(converted) if row.converted]


def test_a_function_that_kernelize_has_replaced_is_called():
    kernels = pytest.importorskip("kernels")

    class Doubling(torch.nn.Module):
        def forward(self, hidden_states, weight, bias=None, activation=None, dilation=1, **kwargs):
            return 2 * hidden_states

    class Repository:
        def load(self):
            return Doubling

    original, x = tiny("lfm2").model.layers[0].conv, torch.randn(1, 9, 32)
    converted, before = eaves.nn.convert(copy.deepcopy(original)), original(x)
    with kernels.use_kernel_mapping({"causal_conv1d_fn": {"cpu": Repository()}}, inherit_mapping=False):
        for layer in (original, converted):
            kernels.kernelize(layer, mode=kernels.Mode.INFERENCE, device="cpu")
    assert not torch.allclose(original(x), before)
    torch.testing.assert_close(converted(x), original(x))
