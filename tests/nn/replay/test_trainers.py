"""Real trainers, whose losses must follow those of the original model. A GPU takes 100 steps, and a CPU a few."""

import copy
from types import SimpleNamespace

import pytest
import torch
from replaying import status, with_graphs
from torch import nn
from torch.nn import functional as F


def classifier():
    def stage(before, after):
        return nn.Sequential(nn.Conv2d(before, after, 3, 2, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU())

    return nn.Sequential(stage(3, 16), stage(16, 32), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4))


def images(count):
    labels = torch.arange(count) % 4
    return torch.utils.data.TensorDataset(torch.randn(count, 3, 8, 8) + labels.view(-1, 1, 1, 1), labels)


def follow(model, fit, device, tolerance):
    """`fit` takes a model and a count of steps, and gives the losses. The result is the copy that was replayed."""
    steps, replayed, losses = 100 if device == "cuda" else 6, with_graphs(copy.deepcopy(model)), []
    for each in (model, replayed):
        torch.manual_seed(1)
        losses.append(torch.tensor(fit(each, steps)))
    gap = ((losses[1] - losses[0]).abs() / losses[0][0]).max()
    print(
        f"{len(losses[0])} losses from {losses[0][0]:.4f} to {losses[0][-1]:.4f} and {losses[1][-1]:.4f}, gap {gap:.1e}"
    )
    assert len(losses[0]) >= steps
    assert gap < (tolerance if device == "cuda" else 1e-4)
    return replayed


def test_a_loop_with_a_loss_scaler_accumulation_and_clipping(device):
    def fit(model, steps):
        optimizer = torch.optim.AdamW(model.to(device).parameters(), 1e-3)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        scaler, losses = torch.amp.GradScaler(device, init_scale=2.0**18), []
        for x, labels in torch.utils.data.DataLoader(images(32 * steps), 16):
            with torch.autocast(device, torch.float16, enabled=device == "cuda"):
                losses.append(F.cross_entropy(model(x.to(device)), labels.to(device)))
            scaler.scale(losses[-1]).backward()
            if len(losses) % 2 == 0:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                schedule.step()
        return [loss.item() for loss in losses]

    assert status(follow(classifier(), fit, device, 0.02)).replayed


@pytest.mark.filterwarnings("ignore")
def test_lightning(device):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.body, self.losses = classifier(), []

        def forward(self, x):
            return self.body(x)

        def training_step(self, batch):
            loss = F.cross_entropy(self(batch[0]), batch[1])
            self.losses.append(loss.item())
            return loss

        def validation_step(self, batch):
            self.log("accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01, 0.9)

    def fit(model, steps):
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        precision = "bf16-mixed" if device == "cuda" else "32-true"
        trainer = lightning.Trainer(accelerator=device, devices=1, max_epochs=2, precision=precision, **quiet)
        trainer.fit(model, *(torch.utils.data.DataLoader(images(count), 16) for count in (8 * steps + 5, 48)))
        return model.losses

    assert status(follow(Module(), fit, device, 0.02)).replayed


@pytest.mark.parametrize("has_checkpoints", [False, True])
def test_the_trainer_of_transformers(device, tmp_path, has_checkpoints):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2)
    if has_checkpoints:
        no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        config = transformers.GPT2Config(vocab_size=64, n_embd=32, n_head=2, n_layer=2, **no_dropout)
    model = transformers.AutoModelForCausalLM.from_config(config)

    def fit(model, steps):
        rows = (torch.randint(64, (4 * steps, 1)) + torch.arange(16)) % 64
        data = [{"input_ids": row, "labels": row, "attention_mask": torch.ones_like(row)} for row in rows]
        options = {"use_cpu": device == "cpu", "bf16": device == "cuda", "gradient_checkpointing": has_checkpoints}
        options |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
        options |= {"max_steps": steps, "per_device_train_batch_size": 4, "learning_rate": 1e-3}
        trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **options), train_dataset=data)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    assert status(follow(model, fit, device, 0.02)).reason is None


def test_ultralytics_with_its_own_loss(device, tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    tasks = pytest.importorskip("ultralytics.nn.tasks")
    layers = [[-1, 1, "Conv", [16, 3, 2]], [-1, 1, "Conv", [32, 3, 4]], [-1, 1, "C3k2", [32, False]]]
    model = tasks.DetectionModel({"nc": 2, "backbone": layers, "head": [[[2], 1, "Detect", ["nc"]]]}, verbose=False)
    model.args = SimpleNamespace(box=7.5, cls=0.5, dfl=1.5)

    def fit(model, steps):
        optimizer, losses = torch.optim.SGD(model.to(device).parameters(), 1e-4), []
        for step in range(steps):
            count = 2 + step % 5
            batch = {"img": torch.rand(4, 3, 64, 64), "bboxes": 0.3 + 0.3 * torch.rand(count, 4)}
            batch |= {
                "cls": torch.randint(2, (count, 1)).float(),
                "batch_idx": torch.randint(4, (count,)).sort()[0].float(),
            }
            loss = model({name: each.to(device) for name, each in batch.items()})[0].sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    model = follow(model, fit, device, 0.05)
    assert [status(model, name).replayed for name in ("", "model.2", "model.3")] == [False, True, True], status(
        model, "model.3"
    )
