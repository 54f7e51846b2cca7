"""Load the model that `--model` names."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from hf_incremental.checkpoint.publish import CONFIG, current_version
from hf_incremental.errors import CheckpointError, IncrementalError
from hf_incremental.heads.linear import head_is_trained


@contextmanager
def _loading(name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The arguments of `from_pretrained`. Its reports on fresh heads are noise here, and its failures the user's."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    path = Path(name)
    if path.exists() and not (path / CONFIG).is_file():
        raise CheckpointError(f"{name} is not a model's folder: it has no {CONFIG}.")
    if not path.exists() and (path.is_absolute() or name.startswith(".") or len(path.parts) > 2):
        raise CheckpointError(f"No folder {name} exists. Check --model.")
    repository, _, revision = name.partition("@")
    source = (str(current_version(path)), None) if path.exists() else (repository, revision or None)
    try:
        yield source[0], {"revision": source[1], "trust_remote_code": False}
    except (OSError, ValueError, RuntimeError, KeyError, SafetensorError) as error:
        raise CheckpointError(f"The model {name} cannot be loaded: {error}") from None


def load_config(name: str) -> Any:
    with _loading(name) as (source, options):
        return AutoConfig.from_pretrained(source, **options)


def load_classifier(name: str) -> tuple[Any, Any]:
    """A text classifier, with a fresh head if the model has none, and its tokenizer."""
    with _loading(name) as (source, options):
        # Small updates round away in half-precision weights.
        model = AutoModelForSequenceClassification.from_pretrained(source, dtype=torch.float32, **options)
        tokenizer = AutoTokenizer.from_pretrained(source, **options)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise CheckpointError(f"The model {name} has no tokenizer files. Save its tokenizer in the same folder.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if model.config.pad_token_id is None:
        model.config.pad_token_id = tokenizer.pad_token_id
    return model, tokenizer


def load_for_inference(name: str) -> tuple[Any, Any]:
    model, processor = load_classifier(name)
    if not head_is_trained(model):
        raise IncrementalError(f"The model {name} has not learned any labels. Teach it with `hf-incremental learn`.")
    return model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu"), processor


def bfloat16_is_native() -> bool:
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return not torch.accelerator.is_available() and any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))
