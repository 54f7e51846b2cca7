"""Load the model that `--model` names."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModel
from transformers.models.auto import modeling_auto

from hf_incremental.checkpoint.adapters import adapter_config_of, is_adapter, load_adapter
from hf_incremental.checkpoint.containment import check_model
from hf_incremental.checkpoint.foreign_heads import ForeignHead, head_beside, head_within
from hf_incremental.checkpoint.frozen_base import FrozenBase
from hf_incremental.checkpoint.layout import CONFIG, STATE_ID, current_version
from hf_incremental.checkpoint.locate import attach, find_state
from hf_incremental.checkpoint.publish import settled
from hf_incremental.errors import CheckpointError, IncrementalError
from hf_incremental.files.table import quoted
from hf_incremental.head import head_is_trained
from hf_incremental.ssfn.model import SSFNConfig, attach_ssfn_head
from hf_incremental.tasks import TaskType, task_type, task_type_named
from hf_incremental.types import Model, Processor

_PROCESSORS = {"input_ids": "AutoTokenizer", "pixel_values": "AutoImageProcessor"}
_ARCHITECTURES = {
    "AutoModelForSequenceClassification": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForImageClassification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForAudioClassification": modeling_auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForTokenClassification": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForMaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
}


class ModelSource:
    """A folder, or a Hub id with an optional @revision. None of its code is ever run."""

    def __init__(self, name: str, base_model: str | None = None) -> None:
        # Reports on fresh and unused heads are noise here.
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.name, self._base, path = name, base_model, Path(name)
        if not path.exists() and (path.is_absolute() or name.startswith(".") or name.split("@")[0].count("/") > 1):
            raise CheckpointError(f"No folder {name} exists. Check the path and its permissions.")
        repository, _, revision = name.partition("@")
        self._place, self._revision = (
            (str(current_version(path)), None) if path.exists() else (repository, revision or None)
        )
        self._origin = name if path.exists() else repository
        check_model(self._origin, self._revision)
        self.is_adapter = is_adapter(self._origin, self._revision)
        if path.exists() and not self.is_adapter and not (path / CONFIG).is_file():
            raise CheckpointError(f"{name} is not a model's folder: it has no {CONFIG}.")
        self.config = (
            adapter_config_of(self._origin, self._revision, base_model) if self.is_adapter else self._load(AutoConfig)
        )
        self.is_ssfn = isinstance(self.config, SSFNConfig)
        self.has_state = bool(getattr(self.config, STATE_ID, None))
        saved = set(self.config.architectures or ())
        own = (auto for auto in _ARCHITECTURES if saved.intersection(self._classes(auto)))
        self.auto_class = next(own, None)
        """The `Auto` class that the model was saved from, or None for a bare encoder."""
        self.has_head = any(one.endswith("Classification") for one in saved)
        self.unused: Collection[str] = ()
        """The tensors that loading it for another task has left out."""

    def _classes(self, auto_class: str) -> tuple[str, ...]:
        found = _ARCHITECTURES[auto_class].get(self.config.model_type, ())
        return (found,) if isinstance(found, str) else tuple(found)

    def load(self, task: type[TaskType] | None = None, frozen: FrozenBase | None = None) -> tuple[Model, Processor]:
        """The model and its processor. For another task type than its own, it gets a fresh head."""
        auto_class = "AutoModel" if self.is_ssfn else self._class_for(task)
        loader = getattr(transformers, auto_class)
        # A classifier's predictions and exports are defined in float32.
        frozen = frozen or (FrozenBase() if self.is_adapter and not self.has_head else None)
        # Small updates round away in half-precision weights.
        options = frozen.options(loader, self.config) if frozen else {"dtype": torch.float32}
        if self.is_adapter:
            model = load_adapter(self._origin, self._revision, loader, base_model=self._base, **options)
            return model, self._processor(model)
        # A speech encoder's last layer keeps little but letters, so a new head reads the mean of all. An adapter could
        # not record that.
        is_new = not (frozen or self.has_head) and auto_class == "AutoModelForAudioClassification"
        if reads_layers := is_new and hasattr(self.config, "use_weighted_layer_sum"):
            options |= {"use_weighted_layer_sum": True} | (
                {"layerdrop": 0.0} if hasattr(self.config, "layerdrop") else {}
            )
        model, report = self._load(loader, output_loading_info=True, **options)
        if reads_layers:
            # wav2vec2 leaves them uninitialised.
            torch.nn.init.constant_(model.layer_weights, 1 / len(model.layer_weights))
        if report["missing_keys"] and (self.is_ssfn or auto_class == self.auto_class):
            raise CheckpointError(
                f"The weights of {self.name} lack {quoted(sorted(report['missing_keys']), 3)}. Copy them again."
            )
        if not self.is_ssfn and auto_class != self.auto_class:
            self.unused = report["unexpected_keys"]
        return model, self._processor(model)

    def foreign_head(self, model: Model) -> ForeignHead | None:
        """A head that was not loaded into `model`, of a kind that this package cannot continue."""
        if self.has_state or self.has_head or self.is_adapter:
            return None
        within = None if self.auto_class else head_within(self.name, self.config.to_dict(), self.unused)
        return head_beside(self._place, self._revision, model) or within

    def _class_for(self, task: type[TaskType] | None) -> str:
        if task is None and self.auto_class:
            return self.auto_class
        task = task or task_type_named("classification")
        wanted = task.auto_classes
        if self.auto_class and self.auto_class in wanted:
            return self.auto_class
        if self.has_head or self.is_adapter:
            raise IncrementalError(
                f"{self.name} is a {(self.config.architectures or ['model'])[0]}, whose head does not fit {task.name}. "
                "Leave out --task, or start from a model without a head."
            )
        task.check_config(self.config, self.name)
        if found := next(filter(self._classes, wanted), None):
            return found
        raise IncrementalError(
            f"Transformers has no {task.name} model of the type {self.config.model_type!r}. For labels or numbers, run "
            "`hf-incremental learn --method ssfn`."
        )

    def load_with_new_ssfn_head(self) -> tuple[Model, Processor]:
        encoder, report = self._load(AutoModel, dtype=torch.float32, output_loading_info=True)
        self.unused = report["unexpected_keys"]
        model = attach_ssfn_head(encoder, revision=self._revision)
        return model, self._processor(model)

    def load_trained(self) -> tuple[Model, Processor]:
        """On the accelerator, if there is one."""
        model, processor = self.load()
        if not (model.config.id2label if self.is_ssfn else not task_type(model).has_head or head_is_trained(model)):
            if head := self.foreign_head(model):
                raise IncrementalError(head.problem)
            raise IncrementalError(f"{self.name} has not learned any labels. Teach it with `hf-incremental learn`.")
        return model.to(
            torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
        ), processor

    def _processor(self, model: Model) -> Processor:
        processor = self._load(getattr(transformers, _PROCESSORS.get(model.main_input_name, "AutoFeatureExtractor")))
        if model.main_input_name == "input_ids":
            if len(processor) <= len(processor.all_special_ids):
                raise CheckpointError(f"{self.name} has no tokenizer files. Save its tokenizer in the same folder.")
            if processor.pad_token is None:
                processor.pad_token = processor.eos_token
            if getattr(model.config, "pad_token_id", None) is None:
                model.config.pad_token_id = processor.pad_token_id
        return processor

    def _load(self, loader: Any, **options: Any) -> Any:
        try:
            return loader.from_pretrained(self._place, revision=self._revision, trust_remote_code=False, **options)
        except Exception as error:  # A damaged file surfaces as whatever its parser happens to raise.
            where = "" if Path(self.name).exists() else "No folder of that name exists, and the Hub gave: "
            raise CheckpointError(f"The model {self.name} cannot be loaded. {where}{error}") from None


def load_checkpoint(name: str, base_model: str | None = None) -> tuple[Model, Processor]:
    """A trained model with its state, both from one version of a folder that may be being saved to."""

    def load() -> tuple[Model, Processor]:
        model, processor = ModelSource(name, base_model).load_trained()
        attach(model, find_state(model))
        return model, processor

    return settled(name, load)
