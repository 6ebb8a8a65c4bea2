"""The frozen batch norm of torchvision's detectors, and its stochastic depth."""

from eaves.nn.adapters import recipes
from eaves.nn.adapters.library import LibraryLayer

LAYERS = (
    LibraryLayer(r"torchvision\.ops\.misc\.FrozenBatchNorm2d", recipes.frozen),
    LibraryLayer(r"torchvision\.ops\.stochastic_depth\.StochasticDepth", recipes.stochastic_depth, is_listed=False),
)
