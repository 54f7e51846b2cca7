import pytest
import torch


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    # TensorFloat-32 convolutions round far more than a CPU's.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
