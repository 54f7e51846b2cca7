import pytest
import torch


@pytest.fixture
def blobs():
    """Makes shuffled Gaussian clusters, as float64 features and label names. The centres do not depend on `seed`."""

    def make(rows=240, labels=4, inputs=8, spread=0.7, seed=0):
        centres = torch.randn(labels, inputs, generator=torch.Generator().manual_seed(99), dtype=torch.float64)
        generator = torch.Generator().manual_seed(seed)
        ids = torch.randperm(rows, generator=generator) % labels
        noise = torch.randn(rows, inputs, generator=generator, dtype=torch.float64)
        return centres[ids] + spread * noise, [f"label{index}" for index in ids.tolist()]

    return make
