import pytest
import torch
from nn.support import as_large_on


@pytest.fixture(params=["cpu", "cuda"])
def as_if_large(request):
    """A device on which every tensor takes the paths of a large one on a GPU."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    with as_large_on(request.param):
        yield request.param
