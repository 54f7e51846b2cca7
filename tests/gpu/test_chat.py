"""A chat model writes its conversations, and is kept by them, in each precision."""

import pytest

from tests.chat import tiny_chat
from tests.chat.tiny_chat import MODES, NEW, dataset, load, score

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "precision", [{}, {"bf16": True}, {"fp16": True}, {"bf16": True, "gradient_checkpointing": True}]
)
def test_a_chat_model_keeps_its_modes(make_trainer, chat_model, precision):
    args = {
        "per_device_train_batch_size": 8,
        "num_train_epochs": 3,
        "learning_rate": 5e-3,
        "use_cpu": False,
    } | precision
    trainer = make_trainer(
        load(chat_model), dataset(), trainer_kwargs={"processing_class": tiny_chat.tokenizer()}, **args
    )
    assert trainer.train().metrics["answers_changed"] < 0.1 and trainer.model.device.type == "cuda"
    assert score(trainer.model, topics=NEW, reply="intent {0}") == 1
    assert all(score(trainer.model, mode) > 0.9 for mode in MODES if mode != "system")
