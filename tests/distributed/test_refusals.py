"""What is not shown to be right is refused before training, with the alternative named."""

from types import SimpleNamespace

import pytest
import torch
from accelerate import ParallelismConfig
from transformers import Trainer

from hf_incremental import FisherShutoffCallback, IncrementalError, IncrementalTrainer, attach_ssfn_head
from tests import tiny
from tests.trainer.test_task_types import as_stock

LAUNCHES = {
    "DDP or FSDP2": lambda trainer: (trainer.args, "deepspeed_plugin", object()),
    "version to 2": lambda trainer: (trainer.accelerator.state, "fsdp_plugin", SimpleNamespace(fsdp_version=1)),
    "Tensor, context": lambda trainer: (
        trainer.accelerator.state,
        "parallelism_config",
        ParallelismConfig(tp_size=2),
    ),
    "CUDA_VISIBLE_DEVICES": lambda trainer: (trainer.args, "_n_gpu", 2),
}


@pytest.mark.parametrize("advice", LAUNCHES)
def test_the_trainer_and_the_callback_refuse(make_trainer, monkeypatch, advice):
    """A CPU cannot start any of these, so the settings that they would leave are put in place."""

    class Launched(IncrementalTrainer):
        def create_accelerator_and_postprocess(self):
            super().create_accelerator_and_postprocess()
            monkeypatch.setattr(*LAUNCHES[advice](self), raising=False)

    model = tiny.classifier(id2label=dict(enumerate(tiny.FIRST)))
    stock = make_trainer(model, as_stock(model, tiny.rows(tiny.FIRST, 1)), cls=Trainer)
    callback = FisherShutoffCallback(model, {"classifier.bias": torch.ones(3)})
    with monkeypatch.context() as patch, pytest.raises(IncrementalError, match=advice):
        patch.setattr(*LAUNCHES[advice](stock), raising=False)
        callback.on_train_begin(stock.args, stock.state, stock.control)
    if advice != "CUDA_VISIBLE_DEVICES":
        with pytest.raises(IncrementalError, match=advice):
            make_trainer(model, None, cls=Launched)


@pytest.mark.parametrize("ssfn", [False, True])
def test_a_process_that_sees_two_gpus_uses_one(make_trainer, caplog, ssfn):
    class SeesTwo(IncrementalTrainer):
        def create_accelerator_and_postprocess(self):
            super().create_accelerator_and_postprocess()
            self.args._n_gpu = 2

    model = attach_ssfn_head(tiny.classifier().base_model, width=32) if ssfn else tiny.classifier()
    steps = make_trainer(model, tiny.rows(tiny.FIRST), cls=SeesTwo).train().global_step
    assert (steps, tiny.accuracy(model, tiny.FIRST) > 0.9) == (0 if ssfn else 12, True)
    assert "sees 2 GPUs" in caplog.text


def test_processes_that_would_not_work_together_are_refused(make_trainer, monkeypatch):
    args = make_trainer(tiny.classifier(), None).args
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(IncrementalError, match="use_cpu"):
        IncrementalTrainer(tiny.classifier(), args)
