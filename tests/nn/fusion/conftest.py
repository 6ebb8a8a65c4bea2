from unittest import mock

import pytest
import torch

from eaves.nn.fusion import neighbours


@pytest.fixture(params=["cpu", "cuda"])
def as_if_large(request):
    """A device on which every tensor takes the paths of a large one on a GPU. A CPU then runs their decompositions."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    with mock.patch.multiple(neighbours, DEVICE_TYPE=request.param, FEWEST_ELEMENTS=1):
        yield request.param
