"""`convert(model, keep_logits=False)`: a language model's head and loss without the logits between them."""

import copy
import pickle

import pytest
import torch
from nn.support import language_model, on_each_device
from torch import nn

import eaves.nn

transformers = pytest.importorskip("transformers")


def converted(model, **options):
    return eaves.nn.convert(copy.deepcopy(model), keep_logits=False, **options)


def batch(device="cpu", rows=2):
    tokens = torch.randint(101, (rows, 9), generator=torch.Generator().manual_seed(0)).to(device)
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens % 4 == 0, -100), "use_cache": False}


def step(model, **arguments):
    """The loss and the gradients, and then the logits."""
    torch.manual_seed(0)
    output = model(**arguments)
    leaves = [each for each in model.parameters() if each.requires_grad]
    return (output.loss, torch.autograd.grad(3 * output.loss, leaves, allow_unused=True)), output.logits


def assert_trains_alike(model, original, *, has_logits=False, **arguments):
    arguments = batch(next(original.parameters()).device) | arguments
    (found, logits), (expected, expected_logits) = step(model, **arguments), step(original, **arguments)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(logits, expected_logits if has_logits else None)


def fused_with_loss(model):
    (row,) = [row for row in eaves.nn.summary(model) if row.name.endswith(":loss_function")]
    assert row.converted
    return row.fused


@on_each_device
@pytest.mark.parametrize(
    ("name", "settings", "steps"),
    [
        ("LlamaForCausalLM", {"tie_word_embeddings": True}, ()),
        ("GPT2LMHeadModel", {}, ()),
        ("PhiForCausalLM", {}, ()),
        ("MixtralForCausalLM", {"output_router_logits": True, "experts_implementation": "eager"}, ()),
        ("CohereForCausalLM", {"logit_scale": 3.0}, ("scale",)),
        ("GraniteForCausalLM", {"logits_scaling": 0.25}, ("scale",)),
        ("Gemma2ForCausalLM", {"final_logit_softcapping": 0.1, "head_dim": 8}, ("scale", "softcap")),
    ],
)
def test_a_model_that_trains_makes_no_logits(name, settings, steps, device):
    original = language_model(name, **settings).to(device).train()
    model = converted(original)
    assert fused_with_loss(model) == ("linear", *steps)
    assert_trains_alike(model, original)


@pytest.fixture
def llama():
    return language_model("LlamaForCausalLM").train()


def test_the_arguments_of_the_loss_are_followed(llama):
    shift_labels = batch()["input_ids"].flip(1)
    arguments = {"num_items_in_batch": torch.tensor(7), "shift_labels": shift_labels, "ignore_index": 3}
    assert_trains_alike(converted(llama), llama, **arguments)
    with pytest.raises(IndexError, match="out of bounds"):
        converted(llama)(**batch() | {"labels": torch.full((2, 9), 101)})


def test_evaluation_generation_and_a_call_without_labels_get_their_logits(llama):
    model, tokens = converted(llama), batch()["input_ids"]
    torch.testing.assert_close(model(tokens).logits, llama(tokens).logits)
    found, expected = (each.generate(tokens, max_new_tokens=2, do_sample=False) for each in (model, llama))
    assert torch.equal(found, expected)
    assert_trains_alike(model.eval(), llama.eval(), has_logits=True)
    assert fused_with_loss(model) == ()


def test_copies_keep_the_setting_and_convert_and_revert_end_it(llama):
    model = converted(llama)
    assert_trains_alike(pickle.loads(pickle.dumps(model)), llama)
    assert_trains_alike(eaves.nn.convert(copy.deepcopy(model)), llama, has_logits=True)
    assert b"eaves" not in pickle.dumps(eaves.nn.revert(model))
    with pytest.warns(UserWarning, match="keep_logits=False has no effect"):
        converted(nn.Softmax(1))


@on_each_device
def test_under_autocast(llama, device):
    with torch.autocast(device, torch.bfloat16):
        (found, logits), (expected, _) = (step(each.to(device), **batch(device)) for each in (converted(llama), llama))
    assert logits is None
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.02)


class Quantized(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, (64 * self.weight).round() / 64)


def with_lora(model, *targets):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(
        model, peft.LoraConfig(target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
    )


@pytest.mark.parametrize("change", ["hook", "lora", "quantized", "skipped"])
def test_a_head_that_is_no_plain_linear_layer_is_called(llama, change):
    if change == "quantized":
        llama.lm_head.__class__ = Quantized
    original = with_lora(llama, "lm_head") if change == "lora" else llama
    model = converted(original, skip="lm_head" if change == "skipped" else ())
    for each in (model, original) if change == "hook" else ():
        each.lm_head.register_forward_hook(lambda module, args, logits: 2 * logits)
    assert fused_with_loss(model) == ()
    assert_trains_alike(model, original, has_logits=True)


@pytest.mark.parametrize("is_converted_first", [False, True])
def test_lora_elsewhere_leaves_the_frozen_head_fused(llama, is_converted_first):
    def adapted(model):
        torch.manual_seed(0)
        return with_lora(model, "q_proj", "v_proj")

    original = adapted(copy.deepcopy(llama))
    assert_trains_alike(adapted(converted(llama)) if is_converted_first else converted(original), original)


def test_with_gradient_checkpointing(llama):
    model = converted(llama)
    model.gradient_checkpointing_enable()
    assert_trains_alike(model, llama)


class Custom(transformers.LlamaForCausalLM):
    """Each `variant` is something that a model's own code may do round its head."""

    def forward(self, input_ids, labels=None, use_cache=None, variant=None):
        hidden = self.model(input_ids, use_cache=use_cache).last_hidden_state.clone()
        with torch.autocast("cpu", torch.bfloat16, enabled=variant == "autocast"):
            logits = self.lm_head(hidden)
        if variant == "overwritten":
            hidden.zero_()
        elif variant == "widened":
            logits = 2 * torch.tanh(logits.float().contiguous() * 9) / 3
        elif variant == "capped twice":
            logits = (9 * logits).tanh().tanh()
        elif variant == "negated":
            logits = logits * -1
        elif variant == "divisor":
            logits = 0.01 / logits
        elif variant == "tensor":
            logits = logits * self.model.norm.weight.sum()
        elif variant == "masked":
            logits[..., 100] = -9
        loss = self.loss_function(logits, labels, 101)
        if variant == "read later":
            loss = loss + logits.logsumexp(-1).square().mean()
        return transformers.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)


@pytest.mark.parametrize(
    "variant",
    ["overwritten", "widened", "autocast", "capped twice", "negated", "divisor", "tensor", "masked", "read later"],
)
def test_other_code_round_the_head_gets_its_own_result(llama, variant):
    llama.__class__ = Custom
    llama.lm_head.requires_grad_(variant != "overwritten")  # PyTorch keeps the input of a head that trains.
    assert_trains_alike(converted(llama), llama, has_logits=variant not in ("overwritten", "widened"), variant=variant)


def test_under_the_compiler():
    original = language_model("Gemma2ForCausalLM", final_logit_softcapping=0.1, head_dim=8).train()
    torch.compiler.reset()
    assert_trains_alike(torch.compile(converted(original), fullgraph=True, backend="aot_eager"), original)
