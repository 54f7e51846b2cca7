"""Read the files of a Sentence Transformers model, for the embedding that its `encode` gives. No code of it is run."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel

from hf_incremental.data.encoding import max_tokens
from hf_incremental.data.text_format import TextFormat
from hf_incremental.errors import CheckpointError, IncrementalError
from hf_incremental.ssfn.embedding import Embedding, architecture_embedding, encoder_of
from hf_incremental.ssfn.projection import ACTIVATIONS, build_projection
from hf_incremental.ssfn.source_files import SourceFiles
from hf_incremental.types import Processor

logger = logging.getLogger(__name__)

# A mode's flag in older files, its name in newer ones, and ours. Flagged modes are joined in this order.
_MODES = (
    ("cls_token", "cls", "cls"),
    ("max_tokens", "max", "max"),
    ("mean_tokens", "mean", "mean"),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens", "mean_sqrt_len"),
    ("weightedmean_tokens", "weightedmean", "weighted_mean"),
    ("lasttoken", "lasttoken", "last"),
)
# The library's first releases named the encoder's settings after its architecture.
_SETTINGS_NAMES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_LOADER_OPTIONS = ("model_args", "model_kwargs", "config_args", "config_kwargs", "processing_kwargs")
_EMBEDDING = "sentence_embedding"


def trained_embedding(model: PreTrainedModel, revision: str | None = None) -> Embedding:
    """What the files where `model` came from declare, or else what its architecture implies."""
    embedding = architecture_embedding(model)
    if not model.name_or_path:
        return embedding
    files = SourceFiles(model.name_or_path, revision)
    try:
        return _declared(files, encoder_of(model), embedding)
    except IncrementalError:
        raise
    except (KeyError, TypeError, AttributeError, ValueError, RuntimeError, OSError, SafetensorError) as error:
        raise CheckpointError(
            f"The Sentence Transformers files of {files.place} cannot be read ({error!r}). Repair them, or name a "
            "`pooling` in `attach_ssfn_head`."
        ) from error


def _declared(files: SourceFiles, encoder: PreTrainedModel, embedding: Embedding) -> Embedding:
    if not (modules := files.json("modules.json", list)):
        # A partial copy, such as a cache that an earlier release filled.
        if pooling := files.json("1_Pooling/config.json"):
            embedding.pooling = _pooling(pooling)
        return embedding
    general = files.json("config_sentence_transformers.json")
    # Cross-encoders and sparse encoders share the format, and have no sentence embedding.
    if general.get("model_type", "SentenceTransformer") != "SentenceTransformer":
        return embedding
    pooling = {}
    for position, module in enumerate(modules):
        package, kind = module["type"].partition(".")[0], module["type"].rpartition(".")[2]
        known = ("Pooling", "Dense", "LayerNorm", "Normalize", "Dropout") if position else ("Transformer", "CLIPModel")
        if package != "sentence_transformers" or kind not in known:
            raise _unsupported(files, f"the module {module['type']}")
        if kind == "Pooling":
            embedding.pooling = _pooling(pooling := _settings(files, module))
        elif kind == "Dense":
            _append_dense(embedding, files, module)
        elif kind == "LayerNorm":
            layer = {"type": kind, "normalized_shape": _settings(files, module)["dimension"]}
            embedding.append(layer, **_weights(files, module))
        elif kind == "Normalize":
            embedding.append({"type": kind})
    if size := general.get("truncate_dim"):
        embedding.append({"type": "Truncate", "size": int(size)})
    with torch.device("meta"):  # Only to check the weights' names and shapes.
        build_projection(embedding.layers).load_state_dict(embedding.weights, assign=True)
    if encoder.main_input_name == "input_ids":
        prompt = (general.get("prompts") or {}).get(general.get("default_prompt_name")) or ""
        embedding.text_format = _text_format(files, encoder, prompt, pooling.get("include_prompt", True))
    return embedding


def _pooling(settings: Mapping[str, Any]) -> str:
    flagged = [name for flag, name, _ in _MODES if settings.get(f"pooling_mode_{flag}")]
    modes, ours = settings.get("pooling_mode") or flagged or "mean", {name: own for _, name, own in _MODES}
    return "+".join(ours[mode] for mode in ([modes] if isinstance(modes, str) else modes))


def _append_dense(embedding: Embedding, files: SourceFiles, module: Mapping[str, Any]) -> None:
    settings = _settings(files, module)
    if {settings.get(f"module_{side}_name") or _EMBEDDING for side in ("input", "output")} != {_EMBEDDING}:
        raise _unsupported(files, f"a Dense module, {module['path']}, that does not work on the sentence embedding")
    activation = settings.get("activation_function", "torch.nn.Tanh")
    if not activation.startswith("torch.nn.") or (name := activation.rpartition(".")[2]) not in ACTIVATIONS:
        raise _unsupported(files, f"the activation {activation}")
    sizes = {key: settings[key] for key in ("in_features", "out_features")}
    embedding.append({"type": "Linear", **sizes, "bias": settings.get("bias", True)}, **_weights(files, module))
    embedding.append({"type": name})


def _file(files: SourceFiles, module: Mapping[str, Any], name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", folder := module["path"]):
        raise CheckpointError(f"modules.json of {files.place} names {folder!r}, which is not one of its own folders.")
    return f"{folder}/{name}"


def _settings(files: SourceFiles, module: Mapping[str, Any]) -> dict[str, Any]:
    if not (settings := files.json(name := _file(files, module, "config.json"))):
        raise CheckpointError(f"{files.place} lacks {name}, which its modules.json names. Copy the whole model.")
    return settings


def _weights(files: SourceFiles, module: Mapping[str, Any]) -> dict[str, Tensor]:
    if (path := files.path(name := _file(files, module, "model.safetensors"))) is None:
        raise CheckpointError(
            f"{files.place} lacks {name}, and pickled weights are never opened. If you trust the model, convert it "
            f"with `SentenceTransformer({files.place!r}).save(FOLDER)`, and use that folder."
        )
    return {key.rpartition(".")[2]: values for key, values in load_file(path).items()}


def _text_format(files: SourceFiles, encoder: PreTrainedModel, prompt: str, pools_prompt: bool) -> TextFormat:
    candidates = (files.json(f"sentence_{name}_config.json") for name in _SETTINGS_NAMES)
    settings: dict[str, Any] = next(filter(None, candidates), {})
    if "message" in settings.get("modality_config", ()):
        raise _unsupported(files, "a chat template around its texts")
    if unread := {key: settings[key] for key in _LOADER_OPTIONS if settings.get(key)}:
        logger.warning(f"{files.place} has options for Sentence Transformers that are not applied here: {unread}")
    options = settings.get("processor_kwargs") or settings.get("tokenizer_args") or {}
    tokenizer = AutoTokenizer.from_pretrained(files.place, revision=files.revision, trust_remote_code=False)
    published = min(tokenizer.model_max_length, 2**31)
    if limit := options.get("model_max_length") or settings.get("max_seq_length"):
        tokenizer.model_max_length = limit
    lowercase = bool(settings.get("do_lower_case"))
    prompt = prompt.lower() if lowercase else prompt
    alone = tokenizer(prompt)["input_ids"] if prompt and not pools_prompt else []
    return TextFormat(
        max_tokens=max_tokens(encoder, tokenizer),
        tokenizer_limit=published,
        lowercase=lowercase,
        prompt=prompt,
        prompt_ids=tokenizer(prompt.rstrip(" "), add_special_tokens=False)["input_ids"],
        # As the library counts: the prompt as a text of its own, without a closing special token.
        unpooled=len(alone) - any(token in tokenizer.all_special_ids for token in alone[-1:]),
        **_layout(tokenizer),
    )


def _layout(tokenizer: Processor) -> dict[str, Any]:
    """Where the special tokens stand, from a text and a pair of one word each."""
    word = tokenizer("a", add_special_tokens=False)["input_ids"]
    single, pair = tokenizer("a")["input_ids"], tokenizer("a", "a")["input_ids"]
    opening = next(at for at in range(len(single)) if single[at : at + len(word)] == word)
    first, second = single[: opening + len(word)], single[opening:]
    separator = pair[len(first) : len(pair) - len(second)]
    fits = pair == first + separator + second
    return {"opening": opening, "closing": len(second) - len(word), "separator": separator if fits else []}


def _unsupported(files: SourceFiles, what: str) -> CheckpointError:
    return CheckpointError(
        f"{files.place} has {what}, so its embeddings cannot be computed here. To use its encoder alone, name a "
        "`pooling` in `attach_ssfn_head`, or pass `--method finetune`."
    )
