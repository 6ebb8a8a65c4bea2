"""Ultralytics' models need no adapter. Its wrapper, though, builds a new model when it trains."""

import warnings

from torch import nn

from eaves.runtime.arrays.kind import derives_from


def warn_of_trainer(model: nn.Module) -> None:
    if derives_from(type(model), "ultralytics", "Model"):
        warnings.warn(
            "Ultralytics' trainer rebuilds the model, which undoes convert. To train with Eaves, call "
            'model.add_callback("on_pretrain_routine_end", lambda trainer: eaves.nn.convert(trainer.model))',
            stacklevel=3,
        )
