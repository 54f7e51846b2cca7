import copy

import pytest
import torch
from transformers import AutoModel

from hf_incremental import attach_ssfn_head
from tests import tiny
from tests.cli.conftest import command, encoder, write  # noqa: F401


@pytest.fixture
def teach(make_trainer):
    """teach(rows, ...) learns each set of rows in turn, with a new SSFN head or a copy of `start`."""

    def run(*tasks, start=None, **config):
        torch.manual_seed(0)
        model = copy.deepcopy(start) or attach_ssfn_head(AutoModel.from_config(tiny.config()), width=32, num_layers=1)
        for rows in tasks:
            make_trainer(model, rows, config).train()
        return model

    return run
