"""Load the model that `--model` names."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from hf_incremental.checkpoint.publish import CONFIG, current_version
from hf_incremental.errors import CheckpointError, IncrementalError
from hf_incremental.files.table import quoted
from hf_incremental.heads.linear import head_is_trained
from hf_incremental.ssfn.model import SSFNConfig, attach_ssfn_head

_PROCESSORS = {"input_ids": "AutoTokenizer", "pixel_values": "AutoImageProcessor"}


class ModelSource:
    """A folder, or a Hub id with an optional @revision. None of its code is ever run."""

    def __init__(self, name: str) -> None:
        # Reports on fresh and unused heads are noise here.
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.name, path = name, Path(name)
        if path.exists() and not (path / CONFIG).is_file():
            raise CheckpointError(f"{name} is not a model's folder: it has no {CONFIG}.")
        if not path.exists() and (path.is_absolute() or name.startswith(".") or name.split("@")[0].count("/") > 1):
            raise CheckpointError(f"No folder {name} exists. Check the path.")
        repository, _, revision = name.partition("@")
        self._place, self._revision = (
            (str(current_version(path)), None) if path.exists() else (repository, revision or None)
        )
        self.config = self._load(AutoConfig)
        self.is_ssfn = isinstance(self.config, SSFNConfig)
        self.is_classifier = any(kind.endswith("Classification") for kind in self.config.architectures or ())

    def load(self) -> tuple[Any, Any]:
        """The SSFN model, or else a text classifier, with a fresh head if the model has none; and its processor."""
        if not self.is_ssfn and not self._classifies_text():
            raise IncrementalError(
                f"{self.name} is neither a text classifier nor a text encoder. To teach it labels for images or "
                "audio, run `hf-incremental learn --method ssfn`."
            )
        # Small updates round away in half-precision weights.
        kind = AutoModel if self.is_ssfn else AutoModelForSequenceClassification
        model, report = self._load(kind, dtype=torch.float32, output_loading_info=True)
        if report["missing_keys"] and (self.is_ssfn or self.is_classifier):
            raise CheckpointError(
                f"The weights of {self.name} lack {quoted(sorted(report['missing_keys']), 3)}. Copy them again."
            )
        return model, self._processor(model)

    def load_with_new_ssfn_head(self) -> tuple[Any, Any]:
        encoder = self._load(AutoModel, dtype=torch.float32)
        model = attach_ssfn_head(encoder, revision=self._revision)
        return model, self._processor(model)

    def load_trained(self) -> tuple[Any, Any]:
        """On the accelerator, if there is one."""
        model, processor = self.load()
        if not (model.config.id2label if self.is_ssfn else head_is_trained(model)):
            raise IncrementalError(f"{self.name} has not learned any labels. Teach it with `hf-incremental learn`.")
        return model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu"), processor

    def _classifies_text(self) -> bool:
        heads = [kind for kind in self.config.architectures or () if kind.endswith("Classification")]
        supported = type(self.config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        return supported and all(kind.endswith("SequenceClassification") for kind in heads)

    def _processor(self, model: Any) -> Any:
        processor = self._load(getattr(transformers, _PROCESSORS.get(model.main_input_name, "AutoFeatureExtractor")))
        if model.main_input_name == "input_ids":
            if len(processor) <= len(processor.all_special_ids):
                raise CheckpointError(f"{self.name} has no tokenizer files. Save its tokenizer in the same folder.")
            if processor.pad_token is None:
                processor.pad_token = processor.eos_token
            if getattr(model.config, "pad_token_id", None) is None:
                model.config.pad_token_id = processor.pad_token_id
        return processor

    def _load(self, kind: Any, **options: Any) -> Any:
        try:
            return kind.from_pretrained(self._place, revision=self._revision, trust_remote_code=False, **options)
        except Exception as error:  # A damaged file surfaces as whatever its parser happens to raise.
            where = "" if Path(self.name).exists() else "No folder of that name exists, and the Hub gave: "
            raise CheckpointError(f"The model {self.name} cannot be loaded. {where}{error}") from None


def bfloat16_is_native() -> bool:
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return not torch.accelerator.is_available() and any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))
