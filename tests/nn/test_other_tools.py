"""Converted models under the tools that replace their batch norms, and under trainers."""

import pytest
import torch
from nn.support import WIDTH, compare, conv, images, original_and_converted
from torch import nn

import eaves.nn

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


@pytest.fixture
def pair():
    return original_and_converted(nn.Sequential(conv(), nn.BatchNorm2d(WIDTH), nn.ReLU()).eval())


@pytest.mark.filterwarnings("error::UserWarning")
def test_pytorchs_convert_sync_batchnorm_keeps_the_fusion(pair):
    original, converted = pair
    assert type(nn.SyncBatchNorm.convert_sync_batchnorm(converted)[1]) is nn.SyncBatchNorm
    assert compare(original, converted) == ["relu"]


@pytest.mark.filterwarnings("error::UserWarning")
def test_our_convert_sync_batchnorm_keeps_the_fusion(pair):
    original, converted = pair
    assert compare(original, eaves.nn.SyncBatchNorm.convert_sync_batchnorm(converted)) == ["relu"]
    assert type(converted[1]) is eaves.nn.SyncBatchNorm


def test_our_convert_sync_batchnorm_keeps_the_forward_of_a_subclass():
    class WithRelu(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).relu()

    with pytest.warns(UserWarning, match="WithRelu has a forward of its own"):
        model = eaves.nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(WithRelu(WIDTH)))
    assert model(images(dtype=torch.float32)).min() == 0


def test_lightning_trains_converted_after_it_has_synchronized():
    lightning = pytest.importorskip("lightning.pytorch")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = nn.Sequential(conv(), nn.BatchNorm2d(WIDTH), nn.ReLU())

        def setup(self, stage):
            # With `sync_batchnorm=True` and GPUs, the trainer does this between the two hooks.
            lightning.plugins.TorchSyncBatchNorm().apply(self)

        def on_fit_start(self):
            eaves.nn.convert(self.model, sync=True)

        def training_step(self, batch):
            return self.model(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    module, trainer = Module(), lightning.Trainer(max_steps=2, accelerator="cpu", **quiet)
    with eaves.explain() as launches:
        trainer.fit(module, torch.utils.data.DataLoader(images(4, torch.float32), batch_size=2))
    assert launches
    assert type(module.model[1]) is eaves.nn.SyncBatchNorm
    assert eaves.nn.summary(module)[0].fused == ("relu",)


def test_ultralytics_trains_converted_from_its_callback(tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    ultralytics, image = pytest.importorskip("ultralytics"), pytest.importorskip("PIL.Image")
    for split in ("train", "val"):
        for label in range(2):
            (folder := tmp_path / "data" / split / str(label)).mkdir(parents=True)
            for index in range(2):
                image.effect_noise((32, 32), 50).convert("RGB").save(folder / f"{index}.png")
    model, rows = ultralytics.YOLO("yolo11n-cls.yaml"), []
    with pytest.warns(UserWarning, match="on_pretrain_routine_end"):
        eaves.nn.convert(model)
    model.add_callback("on_pretrain_routine_end", lambda trainer: eaves.nn.convert(trainer.model))
    model.add_callback("on_train_batch_end", lambda trainer: rows.extend(eaves.nn.summary(trainer.model)))
    settings = {"epochs": 1, "imgsz": 32, "batch": 4, "workers": 0, "device": "cpu", "amp": False, "plots": False}
    threads = torch.get_num_threads()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with eaves.explain() as launches:
        model.train(data=str(tmp_path / "data"), project=str(tmp_path), deterministic=False, **settings)
    torch.set_num_threads(threads)
    assert launches
    assert all(row.converted for row in rows)
    assert sum(row.fused == ("silu",) for row in rows) > 30
