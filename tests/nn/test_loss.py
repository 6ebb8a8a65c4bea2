"""The cross entropy module beside its namesake, and `convert` on causal language models."""

import copy
import pickle

import pytest
import torch
from nn.support import language_model, on_each_device
from torch import nn

import eaves.nn
from eaves.compat import causal_lm_loss


def step(module, x, target):
    x = x.detach().requires_grad_()
    with eaves.explain() as launches:
        loss = module(x, target)
        return (loss, *torch.autograd.grad(loss.sum(), x)), bool(launches)


@on_each_device
@pytest.mark.parametrize("shape", [(5,), (4, 5), (2, 5, 3, 4)], ids=str)
@pytest.mark.parametrize("options", [{}, {"reduction": "none", "label_smoothing": 0.1, "ignore_index": 1}], ids=str)
def test_values_and_gradients_are_the_namesakes(shape, options, device):
    theirs = nn.CrossEntropyLoss(torch.rand(5), **options).to(device)
    ours = eaves.nn.convert(copy.deepcopy(theirs))
    x = torch.randn(shape, device=device)
    target = x.argmin(min(x.ndim - 1, 1))
    (found, ran), (expected, _) = step(ours, x, target), step(theirs, x, target)
    torch.testing.assert_close(found, expected)
    assert ran
    assert list(ours.state_dict()) == ["weight"]


@on_each_device
@pytest.mark.parametrize("autocast", [False, True])
def test_the_type_is_the_namesakes(autocast, device):
    x, target = torch.randn(4, 5, device=device).bfloat16(), torch.arange(4, device=device)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        assert eaves.nn.CrossEntropyLoss()(x, target).dtype == nn.CrossEntropyLoss()(x, target).dtype


def test_the_namesake_takes_probabilities_and_words_its_own_errors():
    x, probabilities = torch.randn(4, 5), torch.rand(4, 5).softmax(1)
    found, ran = step(eaves.nn.CrossEntropyLoss(), x, probabilities)
    torch.testing.assert_close(found, step(nn.CrossEntropyLoss(), x, probabilities)[0])
    assert not ran
    with pytest.raises(ValueError, match="batch_size"):
        eaves.nn.CrossEntropyLoss()(x, torch.arange(3))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.criterion = nn.Linear(3, 5), nn.CrossEntropyLoss()

    def forward(self, x, target):
        return self.criterion(self.linear(x), target)


def test_a_converted_model_still_scripts_traces_and_compiles():
    model, inputs = Classifier(), (torch.randn(4, 3), torch.arange(4))
    expected = model(*inputs)
    assert [(row.name, row.converted) for row in eaves.nn.summary(eaves.nn.convert(model))] == [("criterion", True)]
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for form in (torch.jit.script(model), torch.fx.symbolic_trace(model), compiled):
        torch.testing.assert_close(form(*inputs), expected)
    assert type(eaves.nn.revert(model).criterion) is nn.CrossEntropyLoss


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def tiny(name="GPT2LMHeadModel"):
    return language_model(name).eval()


def tokens_and_labels(rows=2):
    tokens = torch.randint(101, (rows, 9))
    return {"input_ids": tokens, "labels": tokens.masked_fill(torch.rand(rows, 9) < 0.3, -100)}


@pytest.mark.parametrize(
    "more",
    [{}, {"num_items_in_batch": 7}, {"num_items_in_batch": torch.tensor(7), "ignore_index": 3, "use_cache": True}],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_causal_loss_is_that_of_transformers(transformers, more, dtype):
    from transformers.loss.loss_utils import ForCausalLMLoss

    logits, labels = torch.randn(2, 9, 11, dtype=dtype), torch.randint(11, (2, 9))
    for shifted in ({}, {"shift_labels": labels.flatten()}):
        (found, ran), (expected, _) = (
            step(lambda x, y, loss=loss, shifted=shifted: loss(x, y, 11, **more, **shifted), logits, labels)
            for loss in (causal_lm_loss, ForCausalLMLoss)
        )
        torch.testing.assert_close(found, expected, rtol=1e-2 if dtype is torch.bfloat16 else 1e-5, atol=1e-7)
        assert ran


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM"])
def test_convert_gives_one_language_model_the_loss(transformers, name):
    original, batch = tiny(name), tokens_and_labels()
    converted = eaves.nn.convert(copy.deepcopy(original))
    (row,) = [row for row in eaves.nn.summary(converted) if row.name.endswith("loss_function")]
    assert (row.name, row.converted, row.condition) == (":loss_function", True, "when the model is given labels")

    def train(model):
        with eaves.explain() as launches:
            output = model(**batch)
            gradients = torch.autograd.grad(output.loss, list(model.parameters()))
        return (output.loss, output.logits, gradients), bool(launches)

    expected, ran = train(original)
    assert not ran
    for model in (converted, pickle.loads(pickle.dumps(converted))):
        found, ran = train(model)
        torch.testing.assert_close(found, expected)
        assert ran
    assert b"eaves" not in pickle.dumps(eaves.nn.revert(converted))


def runs_our_loss(model):
    with eaves.explain() as launches:
        model(**tokens_and_labels())
    listed = any(row.converted for row in eaves.nn.summary(model) if row.name.endswith("loss_function"))
    assert listed == any("target" in launch.arguments for launch in launches)
    return listed


@pytest.mark.filterwarnings("ignore:eaves.nn.convert found nothing")
def test_convert_leaves_other_losses_alone(transformers, monkeypatch):
    for name in ("GPT2Model", "LlamaForSequenceClassification"):
        assert not any("loss_function" in row.name for row in eaves.nn.summary(tiny(name)))

    model = eaves.nn.convert(tiny())
    assert runs_our_loss(model)
    with monkeypatch.context() as patches:
        patches.setattr("transformers.loss.loss_utils.fixed_cross_entropy", lambda *_, **__: 0)
        assert not runs_our_loss(model)
    assert runs_our_loss(model)
    model.loss_function = own = lambda *_, **__: 0
    assert not runs_our_loss(model)
    assert eaves.nn.revert(model).loss_function is own


@pytest.mark.parametrize("keep_logits", [True, False])
def test_the_trainer_with_gradient_accumulation(transformers, tmp_path, keep_logits):
    pytest.importorskip("accelerate")
    original, batch = tiny("LlamaForCausalLM"), tokens_and_labels(24)
    rows = [{name: values[row] for name, values in batch.items()} for row in range(24)]
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "num_train_epochs": 1}
    arguments = transformers.TrainingArguments(
        tmp_path, **settings, optim="sgd", learning_rate=0.5, logging_steps=1, save_strategy="no", report_to=[]
    )

    def train(model):
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        with eaves.explain() as launches:
            trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return (torch.tensor(losses), model.state_dict()), bool(launches)

    (found, ran), (expected, _) = (
        train(eaves.nn.convert(copy.deepcopy(original), keep_logits=keep_logits)),
        train(original),
    )
    torch.testing.assert_close(found, expected)
    assert ran


def masked_model(transformers):
    return language_model("BertForMaskedLM"), tokens_and_labels()


def sequence_to_sequence_model(transformers):
    config = transformers.T5Config(
        vocab_size=101, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config), tokens_and_labels()


def speech_model(transformers):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    settings = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    settings |= {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")}
    config = transformers.WhisperConfig(vocab_size=101, d_model=16, num_mel_bins=4, max_source_positions=4, **settings)
    batch = {"input_features": torch.randn(2, 4, 8), "labels": tokens_and_labels()["labels"]}
    return transformers.WhisperForConditionalGeneration(config), batch


def segmentation_model(transformers):
    config = transformers.SegformerConfig(
        num_encoder_blocks=1, depths=[1], hidden_sizes=[8], sr_ratios=[1], decoder_hidden_size=8, num_labels=5
    )
    batch = {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.randint(5, (2, 16, 16))}
    batch["labels"][:, :3] = 255
    return transformers.SegformerForSemanticSegmentation(config), batch


@pytest.mark.parametrize("make", [masked_model, sequence_to_sequence_model, speech_model, segmentation_model])
def test_the_losses_of_other_kinds_of_model_run_on_eaves(transformers, make):
    original, batch = make(transformers)
    converted = eaves.nn.convert(copy.deepcopy(original.eval()))
    rows = [row for row in eaves.nn.summary(converted) if row.name in (":cross_entropy", ":loss_function")]
    assert [(row.converted, row.condition) for row in rows] == [(True, "when the model is given labels")]

    def train(model):
        with eaves.explain() as launches:
            output = model(**batch)
            gradients = torch.autograd.grad(
                output.loss, [each for each in model.parameters() if each.requires_grad], allow_unused=True
            )
        return (output.loss, output.logits, gradients), sum("target" in launch.arguments for launch in launches)

    (found, launches), (expected, _) = train(converted), train(original)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert launches >= 2
