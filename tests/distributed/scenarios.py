"""Tasks whose results must not depend on where they run. Each returns what is then compared.

Row counts do not divide evenly, and some leave a process without a row. The optimizer is SGD, since Adam would blow up
the rounding errors of gradients that are zero.
"""

from dataclasses import dataclass, field
from pathlib import Path

import peft
import torch
import transformers
from accelerate import PartialState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from torch.distributed.tensor import DTensor
from transformers import Trainer

from hf_incremental import FisherShutoffCallback, IncrementalTrainer, attach_ssfn_head, compute_fisher
from hf_incremental.backend.sharding import whole
from hf_incremental.checkpoint.locate import attached
from hf_incremental.strategies.fisher.importance import Importance
from tests import tiny
from tests.conftest import _trainer
from tests.tiny import FIRST, SECOND
from tests.trainer.test_language import language_model, texts, tokenizer
from tests.trainer.test_task_types import as_stock, image_model, pictures, scored, tagged, with_two_topics

NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
BATCH_ROWS = 8
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


class Sharding(IncrementalTrainer):
    """Accelerate turns FSDP on only for accelerators, but all of it works on a mesh of CPUs."""

    loads_on_main = False

    def create_accelerator_and_postprocess(self):
        super().create_accelerator_and_postprocess()
        state, self.is_fsdp_enabled = self.accelerator.state, True
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            cpu_ram_efficient_loading=self.loads_on_main,
            state_dict_type="FULL_STATE_DICT",
        )

    def training_step(self, model, *args, **kwargs):
        assert any(isinstance(parameter, DTensor) for parameter in model.parameters())
        if shutoff := next((one.callback for one in self._task.strategies if hasattr(one, "callback")), None):
            held = sum(window.mask.numel() for weights, *_ in shutoff._held for window in weights._windows)
            assert held < 0.8 * sum(parameter.numel() for parameter in model.parameters())
        return super().training_step(model, *args, **kwargs)


@dataclass
class Place:
    folder: Path
    processes: int = 1
    cls: type = IncrementalTrainer
    args: dict = field(default_factory=dict)

    def trainer(self, model, rows, config=None, options=None, cls=None, batch=BATCH_ROWS, **args):
        defaults = {"optim": "sgd", "learning_rate": 0.05, "per_device_train_batch_size": batch // self.processes}
        args = defaults | {"num_train_epochs": 1} | self.args | args
        trainer = _trainer(self.folder, model, rows, config, cls or self.cls, options, **args)
        assert trainer.args.world_size == self.processes
        return trainer

    def learn(self, model, first, second, config=None, **args):
        self.trainer(model, first, **args).train()
        self.trainer(model, second, config, **args).train()
        return outcome(model)


def outcome(model):
    state = attached(model)
    return {
        "weights": {name: whole(values).cpu().clone() for name, values in model.state_dict().items()},
        "importance": dict(Importance(state.importance)),
        "statistics": state.statistics,
        "labels": state.labels,
        "replay": state.replay.to_list() if state.replay else [],
        "tasks": state.tasks,
    }


@scenario
def classifier(place):
    """One trainer, which evaluates first. The last step of each task has one row."""
    model, config = tiny.classifier(**NO_DROPOUT), {"protect": "shutoff", "alpha": 0.3, "shutoff_share": 0.5}
    options = {"eval_dataset": tiny.rows(FIRST + SECOND, 3, seed=5)}
    args = {"gradient_accumulation_steps": 2, "eval_strategy": "epoch", "per_device_eval_batch_size": 3}
    trainer = place.trainer(model, tiny.rows(FIRST, 11), config, options, **args)
    trainer.predict(tiny.rows(FIRST, 2).remove_columns("label"))
    trainer.train()
    trainer.train_dataset = tiny.rows(SECOND, 18).select(range(35))
    trainer.train()
    trainer.save_model(place.folder / "saved")
    return outcome(model) | {"predictions": torch.tensor(trainer.predict(options["eval_dataset"]).predictions)}


@scenario
def hard_shutoff(place):
    config = {"protect": "shutoff", "shutoff_mode": "hard", "shutoff_share": 0.95, "distill": "logits"}
    args = {"weight_decay": 0.1, "max_grad_norm": 0.2, tiny.CHECKPOINTING: True}
    return place.learn(tiny.classifier(**NO_DROPOUT), tiny.rows(FIRST, 7), tiny.rows(SECOND, 7), config, **args)


@scenario
def own_loss_and_ewc(place):
    def loss(outputs, labels, num_items_in_batch):
        return torch.nn.functional.cross_entropy(outputs.logits, labels, reduction="sum") / num_items_in_batch

    first, second, options = tiny.rows(FIRST, 3), tiny.rows(SECOND, 4), {"compute_loss_func": loss}
    return place.learn(tiny.classifier(**NO_DROPOUT), first, second, {"protect": "ewc"}, options=options)


@scenario
def without_a_state(place):
    model = tiny.classifier(id2label=dict(enumerate(FIRST)), **NO_DROPOUT)
    place.trainer(model, as_stock(model, tiny.rows(FIRST, 8)), cls=Trainer, num_train_epochs=4).train()
    place.trainer(model, tiny.rows(SECOND, 5), {"allow_forgetting": True}).train()
    return outcome(model)


@scenario
def multi_label(place):
    model = tiny.classifier(problem_type="multi_label_classification", **NO_DROPOUT)
    return place.learn(model, with_two_topics(FIRST).select(range(25)), with_two_topics(SECOND).select(range(11)))


@scenario
def regression(place):
    first, second = scored(FIRST).select(range(0, 90, 4)), scored(SECOND).select(range(0, 60, 7))
    return place.learn(tiny.classifier(num_labels=1, **NO_DROPOUT), first, second, {"replay_rows": 12})


@scenario
def tagger(place):
    torch.manual_seed(0)
    model = transformers.AutoModelForTokenClassification.from_config(tiny.config(**NO_DROPOUT))
    return place.learn(model, tagged(FIRST).select(range(25)), tagged(SECOND, 1).select(range(13)))


@scenario
def images(place):
    torch.manual_seed(0)
    (model, processor), some = image_model("resnet"), range(0, 32, 2)
    first, second = pictures(["red", "green"]).select(some), pictures(["blue", "grey"]).select(some[1:])
    return place.learn(model, first, second, {"protect": "shutoff"}, options={"processing_class": processor})


def _language(place, model, config=None, **args):
    options = {"processing_class": tokenizer()}
    return place.learn(model, texts(FIRST, count=14), texts(SECOND, count=13), config, options=options, **args)


@scenario
def causal_lm(place):
    """It starts as a trained model, so it generates rows. A step replays one row."""
    model = language_model("llama", tie_word_embeddings=True)
    torch.nn.init.normal_(model.model.norm.weight, 1, 0.1)
    return _language(place, model, batch=4, train_sampling_strategy="group_by_length")


@scenario
def lora(place):
    settings = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    return _language(place, peft.get_peft_model(language_model("llama"), settings), gradient_accumulation_steps=2)


@scenario
def seq2seq(place):
    return _language(place, language_model("t5", dropout_rate=0))


@scenario
def resumed(place):
    options, args = {"processing_class": tokenizer()}, {"save_strategy": "steps", "save_steps": 5, "max_steps": 8}
    models = [language_model("llama"), language_model("llama")]
    for model, checkpoint in zip(models, [None, str(place.folder / "checkpoint-5")], strict=True):
        place.trainer(model, texts(FIRST, count=7), options=options).train()
        trainer = place.trainer(
            model, texts(SECOND, count=13), options=options, optim="adamw_torch", learning_rate=1e-3, **args
        )
        trainer.train(checkpoint)
    torch.testing.assert_close(*(outcome(model)["weights"] for model in models), atol=1e-6, rtol=0)
    return {"replay": sorted(attached(models[1]).replay["task"])}


def _ssfn(place, **settings):
    """The first task has two batches, and the second leaves a process without any."""
    model = attach_ssfn_head(tiny.classifier().base_model, width=32, num_layers=2, **settings)
    found = place.learn(model, tiny.rows(FIRST, 91), tiny.rows(SECOND, 1).select([0]))
    del found["weights"]
    return found | {"logits": tiny.logits(model.cpu(), tiny.rows(FIRST + SECOND, 3, seed=5))}


@scenario
def ssfn(place):
    return _ssfn(place)


@scenario
def ssfn_lwf(place):
    return _ssfn(place, update="lwf")


@scenario
def parts_with_a_stock_trainer(place):
    model, found = tiny.classifier(id2label=dict(enumerate(FIRST)), **NO_DROPOUT), {}
    trainer = place.trainer(model, as_stock(model, tiny.rows(FIRST, 8)), cls=Trainer)
    for count in (1, 7):
        rows = tiny.rows(FIRST).select(range(count))
        fisher = compute_fisher(model, rows, tiny.tokenizer(), shared_by=trainer.args)
        found[f"fisher of {count}"] = {name: values.cpu() for name, values in fisher.items()}
    trainer.add_callback(callback := FisherShutoffCallback(model, fisher, mode="regularised"))
    trainer.train()
    betas = {name: beta.cpu() for name, beta in callback.betas.items()}
    return found | {"betas": betas, "weights": tiny.weights(model.cpu())}


def unlabeled(place):
    model = tiny.classifier(id2label={0: "no", 1: "yes"})
    model.classifier.bias.data += 0.01
    traffic = tiny.rows(FIRST)["text"][:] + tiny.rows(["drum"], 10, seed=1)["text"][:]
    place.trainer(model, tiny.rows(["drum"]), options={"unlabeled_dataset": traffic}).train()
    assert attached(model).tasks[0]["unlabeled_left_out"] > 0
    return outcome(model)


def assert_same(found, expected, tolerance=1e-3, path=""):
    """Real numbers to the tolerance, as a share of their tensor's size, and all else exactly."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), path
        for key in expected.keys() - {"world_size"}:
            if key == "importance":
                # Each is rounded to a step of 9%. Some tensors' are only noise, far below the others'.
                ours, theirs = (
                    torch.cat([torch.zeros(1), *(one[key][name].flatten() for name in expected[key])])
                    for one in (found, expected)
                )
                assert (ours - theirs).abs().sum() <= 10 * tolerance * theirs.sum(), f"{path} {key}"
            else:
                assert_same(found[key], expected[key], tolerance, f"{path} {key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), path
        for ours, theirs in zip(found, expected, strict=True):
            assert_same(ours, theirs, tolerance, path)
    elif isinstance(expected, torch.Tensor):
        assert found.shape == expected.shape, path
        assert (found.double() - expected.double()).norm() <= tolerance * (expected.double().norm() + 1e-2), path
    elif isinstance(expected, float):
        assert abs(found - expected) <= tolerance * max(1, abs(expected)), path
    else:
        assert found == expected, path
