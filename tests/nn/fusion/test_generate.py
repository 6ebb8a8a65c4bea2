"""A small step of `generate` runs the model's own code, and a large one is fused."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from nn.support import on_each_device

import eaves.nn
from eaves.nn.fusion.evaluator import Evaluator

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "pad_token_id": 0, "decoder_start_token_id": 0}
HEADS = {"num_attention_heads": 2}
DECODER = HEADS | {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8}
MODELS = {
    "qwen3": DECODER,
    "mixtral": DECODER | {"num_local_experts": 2},
    "gpt2": HEADS,
    "bloom": HEADS,
    "mamba": {"state_size": 4},
    "t5": HEADS | {"d_ff": 32, "d_kv": 8, "num_layers": 2},
}


def tiny(name, device="cpu"):
    kind = transformers.AutoModelForSeq2SeqLM if name == "t5" else transformers.AutoModelForCausalLM
    return kind.from_config(transformers.AutoConfig.for_model(name, **SIZES, **MODELS[name])).to(device).eval()


def logits(model, tokens, **options):
    options |= {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(tokens, attention_mask=torch.ones_like(tokens), **options).logits)


@pytest.fixture
def entered(monkeypatch):
    """The functions that have run in rewritten form."""
    functions, enter = [], Evaluator.enter
    monkeypatch.setattr(Evaluator, "enter", lambda self, *call: functions.append(call[0]) or enter(self, *call))
    return functions


@on_each_device
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("graph", [False, True])
def test_small_steps_run_no_rewritten_code(name, graph, device, entered):
    original, tokens = tiny(name, device), torch.randint(1, 50, (2, 4), device=device)
    converted = eaves.nn.convert(copy.deepcopy(original), graph=graph)
    if name == "t5":  # Its encoder runs before the steps, and the size of its prompt does not count for them.
        converted.encoder.register_forward_hook(lambda *_: entered.clear())
        logits(converted, tokens.repeat(1, 600 if device == "cuda" else 10))
        assert not entered
    assert torch.equal(logits(converted, tokens), logits(original, tokens))
    assert not entered
    converted(input_ids=tokens, labels=tokens)
    assert entered


def test_steps_without_a_cache_count_too(entered):
    logits(eaves.nn.convert(tiny("gpt2")), torch.randint(1, 50, (1, 4)), use_cache=False)
    assert not entered


@pytest.mark.parametrize("name", ["qwen3", "t5"])
def test_large_steps_are_fused(as_if_large, name):
    original, tokens = tiny(name, as_if_large), torch.randint(1, 50, (2, 6), device=as_if_large)
    with eaves.explain() as launches:
        found = logits(eaves.nn.convert(copy.deepcopy(original)), tokens)
    assert launches
    torch.testing.assert_close(found, logits(original, tokens), rtol=1e-4, atol=1e-4)


def test_a_step_affects_neither_other_threads_nor_the_calls_after_it(entered):
    model, other = (eaves.nn.convert(tiny("gpt2")) for _ in range(2))
    tokens = torch.randint(1, 50, (1, 4))

    def is_rewritten():
        entered.clear()
        other(input_ids=tokens, labels=tokens)
        return bool(entered)

    def interrupt(*_):
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(is_rewritten).result()
        raise KeyboardInterrupt

    model.lm_head.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        logits(model, tokens)
    assert is_rewritten()


@pytest.mark.parametrize("compiles_blocks", [False, True])
def test_a_compiled_model_generates_alike(compiles_blocks):
    original, tokens = tiny("qwen3"), torch.randint(1, 50, (1, 4))
    converted = eaves.nn.convert(copy.deepcopy(original))
    torch.compiler.reset()
    for module in converted.model.layers if compiles_blocks else [converted]:
        module.compile(backend="eager", fullgraph=True)
    torch.testing.assert_close(*(logits(each, tokens, cache_implementation="static") for each in (converted, original)))
