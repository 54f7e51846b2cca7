"""Load a PEFT adapter with its labels, and with nothing that its author chose besides its base model."""

import logging
import os
import re
from pathlib import Path
from typing import Any

import transformers
from safetensors import safe_open
from transformers import PreTrainedConfig
from transformers.utils.hub import cached_file, resolve_revision

from hf_incremental.architecture import unwrapped
from hf_incremental.checkpoint.base_weights import PREFIX, fresh_weights
from hf_incremental.checkpoint.containment import check_folder, check_model
from hf_incremental.checkpoint.layout import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    STATE_ID,
    current_version,
    holds_adapter,
    read_json,
    record_in,
)
from hf_incremental.checkpoint.locate import ORIGIN
from hf_incremental.checkpoint.notes import noted_bases
from hf_incremental.checkpoint.reporting import reported
from hf_incremental.checkpoint.wrapping import restore_settings
from hf_incremental.errors import CheckpointError, IncrementalError
from hf_incremental.files.table import quoted
from hf_incremental.types import Model

Place = str | os.PathLike[str]

_HEADS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "CAUSAL_LM": "ForCausalLM",
    "SEQ_2_SEQ_LM": "ForConditionalGeneration",
}
# With these, PEFT imports a module, or opens a model or file, that the configuration names.
_REACHING = (
    "megatron_config",
    "adapters",
    "shadow_model",
    "tokenizer_name_or_path",
    "prompt_tuning_init_state_dict_path",
)
_HEAD_WEIGHT = re.compile(r"(^|\.)(classifier|score)(\.out_proj)?\.weight$")


def is_adapter(place: Place, revision: str | None = None) -> bool:
    """Whether a folder or Hub repository holds an adapter. One that cannot be reached does not."""
    if Path(place).exists():
        return holds_adapter(current_version(Path(place)))
    try:
        return bool(cached_file(place, ADAPTER_CONFIG, revision=revision))
    except OSError:
        return False


def adapter_config_of(place: Place, revision: str | None = None, base_model: Place | None = None) -> Any:
    """The base model's configuration, with the adapter's labels, architecture and state id."""
    with reported(f"The adapter {place} cannot be loaded"):
        return _Adapter(place, revision, base_model).config()


def load_adapter(
    place: Place,
    revision: str | None = None,
    auto_class: Any = None,
    *,
    base_model: Place | None = None,
    **options: Any,
) -> Model:
    """Load a PEFT adapter with its labels.

    Args:
        place: A folder or a Hub id.
        revision: Of the Hub repository.
        auto_class: Loads the base model. By default, the class that the adapter was saved from.
        base_model: The base model, in place of the one that the adapter names.
        **options: For the base model's `from_pretrained`.

    Returns:
        A trainable `PeftModel`.

    Example:
        >>> model = load_adapter("last-month", dtype=torch.bfloat16)
    """
    try:
        from peft import PeftModel
    except ImportError:
        raise IncrementalError(f"{place} is a PEFT adapter. Run `pip install 'hf-incremental[lora]'`.") from None
    with reported(f"The adapter {place} cannot be loaded"):
        adapter = _Adapter(place, revision, base_model, options.get("token"))
        config = adapter.config()
        # A head of the base's own may be smaller than the adapter's, which replaces it.
        options = {"trust_remote_code": False, "ignore_mismatched_sizes": True} | options
        kind = auto_class or _model_class(config)
        model = kind.from_pretrained(adapter.base, revision=adapter.base_revision, config=config, **options)
        if (size := adapter.record.get("vocab_size")) and size != getattr(config, "vocab_size", size):
            model.resize_token_embeddings(size, mean_resizing=False)
        lenient = {"is_trainable": True, "strict_adapter_check": "ignore"}
        model = PeftModel.from_pretrained(model, adapter.folder(), **lenient)
        # Only this call says what did not fit.
        _check_keys(model, *model.load_adapter(adapter.folder(), model.active_adapter, **lenient))
    if lost := adapter.lacks(fresh_weights(model)):
        logging.getLogger(__name__).warning(
            f"Neither the adapter {place} nor its base model holds {quoted(lost, 3)}. These weights are drawn at "
            "random, so the model does not predict what it did when it was trained. Train the adapter again."
        )
    settings = model.active_peft_config
    settings.base_model_name_or_path, settings.revision = adapter.base, adapter.base_revision
    setattr(unwrapped(model), ORIGIN, adapter.origin)
    return model.eval()


class _Adapter:
    def __init__(self, place: Place, revision: str | None, base: Place | None, token: str | None = None) -> None:
        self._token = token
        if Path(place).exists():
            check_folder(Path(place))
            self.origin, self._place, self._commit = str(place), str(current_version(Path(place))), None
        else:
            self._place, self._commit = str(place), resolve_revision(place, revision, token=token)
            self.origin = f"{place}@{getattr(self._commit, 'resolved', self._commit) or ''}"
        self._settings = settings = read_json(self._file(ADAPTER_CONFIG))
        if "peft_type" not in settings:
            raise CheckpointError(f"{place}/{ADAPTER_CONFIG} is truncated or not an adapter's. Copy it again.")
        if reaching := [key for key in _REACHING if settings.get(key)]:
            raise CheckpointError(
                f"{place}/{ADAPTER_CONFIG} sets `{reaching[0]}`, with which PEFT would load code or files from "
                "elsewhere. If you trust its author, load it with PEFT."
            )
        self.record = record_in(settings.get("auto_mapping"))
        self.base = os.fspath(base) if base else self._named_base()
        self.base_revision = None if base else settings.get("revision")
        check_model(self.base, self.base_revision)

    def _named_base(self) -> str:
        base = self._settings.get("base_model_name_or_path")
        if not base:
            raise CheckpointError(f"The adapter {self._place} names no base model. Name one with `base_model`.")
        is_path = Path(base).exists() or Path(base).is_absolute()
        if is_path and base not in noted_bases(self.record.get(STATE_ID)):
            raise CheckpointError(
                f"The adapter {self._place} names the local folder {base} as its base model, and was not saved here. "
                "If that folder is the right one, name it with `base_model`."
            )
        return str(base)

    def _file(self, name: str) -> Path:
        return Path(cached_file(self._place, name, revision=self._commit, token=self._token))

    def folder(self) -> str:
        """With weights in safetensors, so that PEFT never turns to a pickle."""
        return str(self._file(ADAPTER_WEIGHTS).parent)

    def config(self) -> Any:
        config = transformers.AutoConfig.from_pretrained(
            self.base, revision=self.base_revision, token=self._token, trust_remote_code=False
        )
        head = _HEADS.get(self._settings.get("task_type") or "")
        family = type(config).__name__.removesuffix("Config")
        if architecture := self.record.get("architecture") or (head and family + head):
            config.architectures = [architecture]
        if labels := self.record.get("labels"):
            config.id2label = dict(enumerate(map(str, labels)))
            config.label2id = {label: index for index, label in config.id2label.items()}
        elif (outputs := self._outputs()) and outputs != config.num_labels:
            config.num_labels = outputs
        restore_settings(config, self.record)
        if STATE_ID in self.record:
            setattr(config, STATE_ID, self.record[STATE_ID])
        return config

    def lacks(self, names: list[str]) -> list[str]:
        with safe_open(self._file(ADAPTER_WEIGHTS), "pt") as weights:
            return sorted(set(names).difference(key.removeprefix(PREFIX) for key in weights.keys()))  # noqa: SIM118

    def _outputs(self) -> int | None:
        """Of a head that PEFT saved without its labels."""
        with safe_open(self._file(ADAPTER_WEIGHTS), "pt") as weights:
            heads = filter(_HEAD_WEIGHT.search, weights.keys())
            return next((weights.get_slice(name).get_shape()[0] for name in heads), None)


def _check_keys(model: Model, missing: list[str], unexpected: list[str]) -> None:
    """PEFT saves resized embeddings that it also trains under a second name, which it does not know when it loads."""
    names = dict(model.named_parameters(remove_duplicate=False))
    second_names = {name.replace(f".{model.active_adapter}", "") for name in names}
    unexpected = [key for key in unexpected if key not in second_names]
    if missing or unexpected:
        raise ValueError(f"it does not fit its base model. Missing keys: {missing}. Unexpected keys: {unexpected}.")


def _model_class(config: PreTrainedConfig) -> type[transformers.PreTrainedModel]:
    kind = getattr(transformers, str((config.architectures or [""])[0]), None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise CheckpointError(f"Transformers has no model class {config.architectures}. Pass one as `auto_class`.")
    return kind
