"""Run a checkpoint. An export is a copy of the same computation."""

import logging
import threading
from collections.abc import Iterator, Sequence
from functools import cached_property

from torch import Tensor, nn

from hf_incremental.architecture import inputs_of, is_ssfn
from hf_incremental.checkpoint.layout import STATE_ID
from hf_incremental.checkpoint.locate import find_state, learned_labels
from hf_incremental.checkpoint.models import ModelSource
from hf_incremental.checkpoint.wrapping import adapter_record
from hf_incremental.config import Decoding
from hf_incremental.data import Batch, DatasetInputs, Inference
from hf_incremental.data.chat_template import has_template
from hf_incremental.data.encoding import max_tokens
from hf_incremental.data.inputs import Record
from hf_incremental.data.padding import unpadded
from hf_incremental.errors import CheckpointError
from hf_incremental.files.table import Item, Modality
from hf_incremental.serving.calibration import ScopeScore
from hf_incremental.serving.folder import is_export
from hf_incremental.serving.runtime import Description, Outputs, Runtime, StoredExample
from hf_incremental.state import CALIBRATED, STALE, State
from hf_incremental.tasks import TaskType, task_type

logger = logging.getLogger(__name__)
_MODALITIES: dict[str, Modality] = {"input_ids": "text", "pixel_values": "image"}


class ServedModel(nn.Module):
    """Gives the fields of `Outputs` that come from the model."""

    def __init__(self, task: TaskType) -> None:
        super().__init__()
        self.model, self._task = task.model, task
        self.temperature = 1.0
        self.scope: ScopeScore | None = None

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        if self._task.targets_follow_tokens:
            return {"logits": self.model(**batch)["logits"]}
        with inputs_of(self.model.ssfn_head if is_ssfn(self.model) else self._task.output_layer()) as seen:
            logits = self.model(**batch)["logits"]
        features = self._task.pooled(seen[0], batch)
        found = {"logits": logits / self.temperature, "features": features}
        return found | ({"in_scope": self.scope(logits, features)} if self.scope else {})


class TorchRuntime(Runtime):
    """Unless it is `calibrated`, it gives what the model itself does."""

    def __init__(self, name: str, base_model: str | None = None, calibrated: bool = True) -> None:
        if is_export(name):
            raise CheckpointError(f"{name} is an exported model. Name the checkpoint that it was exported from.")
        self._source = ModelSource(name, base_model)
        self.model, self.processor = self._source.load_trained()
        self.task = task_type(self.model)
        self.has_chat_template = has_template(self.processor)
        self.served = ServedModel(self.task).eval()
        # Hooks and the tokenizer's settings belong to one call at a time.
        self._lock = threading.RLock()
        self._examples: list[StoredExample] | None = None
        threshold = self._apply_calibration() if calibrated else None
        modality = _MODALITIES.get(self.model.main_input_name, "audio")
        limit = max_tokens(self.model, self.processor) if modality == "text" else None
        task = self.task
        self.description = Description(
            task.name, task.decoder, task.file_target, modality, task.names, limit, threshold
        )

    @cached_property
    def state(self) -> State | None:
        return find_state(self.model)

    def _apply_calibration(self) -> float | None:
        """Returns its threshold. Other models predict without their state."""
        state_id = adapter_record(self.model).get(STATE_ID, getattr(self.model.config, STATE_ID, None))
        if not (str(state_id).startswith(CALIBRATED) and self.state and (calibration := self.state.calibration)):
            return None
        if calibration["version"] != self.state.version:
            logger.warning(f"{self._source.name}: {STALE}")
            return None
        self.served.temperature = calibration["temperature"]
        if not (rule := calibration["rule"]):
            return None
        self.served.scope = ScopeScore(self.state, rule).to(self.model.device)
        return rule["threshold"]

    def inputs(self, items: Sequence[Item]) -> DatasetInputs:
        return DatasetInputs(items, self.model, self.processor)

    def run(self, items: Sequence[Item]) -> Outputs:
        with self._lock:
            inputs = self.inputs(items)
            rows = Inference(self.model).map(inputs, self._rows)
            word_ids = inputs.word_ids() if "tokens" in items[0] else None
        found = Outputs(truncated=[int(one) == self.description.max_tokens for one in inputs.lengths])
        found.word_ids = word_ids or []
        for name in rows[0]:
            setattr(found, name, [row[name].numpy() for row in rows])
        return found

    def _rows(self, batch: Batch) -> Iterator[dict[str, Tensor]]:
        found = self.served(batch)
        # A copy, since features may be a view that keeps all tokens' states alive.
        columns = (unpadded(one, batch) if one.ndim == 3 else one.to("cpu", copy=True) for one in found.values())
        return (dict(zip(found, row, strict=True)) for row in zip(*columns, strict=True))

    def generate(self, items: Sequence[Item], decoding: Decoding) -> list[str]:
        with self._lock:
            return self.task.generate(items, self.processor, decoding)

    def learned_labels(self) -> list[str]:
        try:
            return learned_labels(self.model, None if is_ssfn(self.model) else self.state)
        except CheckpointError as error:
            raise CheckpointError(
                f"{str(error).splitlines()[0]}\nOnly the state of {self._source.name} tells which of its labels it has "
                f"learned. Name a whole checkpoint, or remove {STATE_ID} from its configuration to count all of them."
            ) from None

    def stored_rows(self) -> list[tuple[Item, Record]]:
        """The replay rows that can be given to `run`, each beside its record."""
        found, stored = [], not is_ssfn(self.model) and self.state and self.state.replay
        for record in stored.to_list() if stored else ():
            if content := record.get(self.description.modality):
                is_text = isinstance(content, str)
                pair = {"text_pair": record["text_pair"]} if record.get("text_pair") else {}
                found.append(({self.description.modality: content if is_text else {"bytes": content}, **pair}, record))
            elif ids := record.get("input_ids"):
                found.append(({"text": self.processor.decode(ids, skip_special_tokens=True)}, record))
        return found

    def stored_examples(self) -> list[StoredExample]:
        with self._lock:
            if self._examples is None:
                self._examples, rows = [], self.stored_rows()
                # Pairs and single texts may be stored together.
                for width in {len(item) for item, _ in rows}:
                    items, records = zip(*(row for row in rows if len(row[0]) == width), strict=True)
                    for item, record, features in zip(items, records, self.run(items).features, strict=True):
                        self._examples.append(
                            StoredExample(item.get("text"), record["label"], record["task"], features)
                        )
            return self._examples
