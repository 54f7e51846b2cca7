"""A pretrained encoder with an SSFN head, as a Transformers model."""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutput

from hf_incremental.data.inputs import SCAN_ROWS, Inputs
from hf_incremental.data.text_format import TextFormat
from hf_incremental.errors import IncrementalError
from hf_incremental.ssfn.configuration import InstalledCode, SSFNConfig
from hf_incremental.ssfn.embedding import Embedding, encoder_of
from hf_incremental.ssfn.expansion import Expansion
from hf_incremental.ssfn.heads import ExactHead, Head, LayerwiseHead
from hf_incremental.ssfn.pooling import POOLINGS, Features
from hf_incremental.ssfn.projection import build_projection
from hf_incremental.ssfn.sentence_format import trained_embedding
from hf_incremental.ssfn.settings import MULTI_LABEL, REGRESSION, SINGLE_LABEL, SSFNSettings
from hf_incremental.ssfn.token_rows import is_pair

_AUTO_CLASSES = (
    "AutoModel",
    "AutoModelForSequenceClassification",
    "AutoModelForImageClassification",
    "AutoModelForAudioClassification",
)
# Saved beside the weights, so that `trust_remote_code=True` can stand in for importing this package.
_LOADER = "modeling_ssfn"
_LOADER_SOURCE = "from hf_incremental.ssfn.model import SSFNConfig, SSFNModel  # noqa: F401\n"


class SSFNModel(InstalledCode, PreTrainedModel):
    """A frozen encoder and a head that is solved in closed form. Make one with :func:`attach_ssfn_head`.

    The softmax of its logits is calibrated; for multi-label targets, their sigmoid is.
    """

    config_class = SSFNConfig
    base_model_prefix = "ssfn_encoder"
    _keep_in_fp32_modules_strict = ("ssfn_head", "ssfn_projection")
    # The encoder checks its own support.
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = True
    accepts_loss_kwargs = False

    def __init__(self, config: SSFNConfig, encoder: PreTrainedModel | None = None) -> None:
        super().__init__(config)
        self.ssfn_encoder = _build_encoder(config.encoder_config) if encoder is None else encoder
        # The pooler is never read, and many checkpoints lack it: it would be random, and differ at each load.
        if "add_pooling_layer" in inspect.signature(type(self.ssfn_encoder)).parameters:
            self.ssfn_encoder.pooler = None
        self.main_input_name = self.ssfn_encoder.main_input_name
        self.ssfn_projection = build_projection(config.projection or ())
        self.ssfn_head: Head | None = None
        if config.head_shapes:
            matrices = {name: torch.zeros(shape, dtype=torch.float32) for name, shape in config.head_shapes.items()}
            expansion = config.expansion
            self.ssfn_head = ExactHead(matrices, Expansion(**expansion)) if expansion else LayerwiseHead(matrices)
        self.post_init()
        self.train(self.training)

    @property
    def encoder(self) -> PreTrainedModel:
        return self.ssfn_encoder

    @property
    def settings(self) -> SSFNSettings:
        return SSFNSettings(**self.config.settings or {})

    def train(self, mode: bool = True) -> Self:
        """The encoder never drops out: a row must always give the same features."""
        super().train(mode)
        self.encoder.eval()
        return self

    @torch.no_grad()
    def features(self, **inputs: Any) -> Tensor:
        """What the head reads, in float32: a row for each example. Inputs that the encoder lacks are ignored."""
        encoder = self.encoder.get_encoder() if self.encoder.config.is_encoder_decoder else self.encoder
        accepted = inspect.signature(encoder.forward).parameters
        tensors = {name: value for name, value in inputs.items() if name in accepted and isinstance(value, Tensor)}
        if self.main_input_name not in tensors:
            raise IncrementalError(
                f"Expected a tensor named {self.main_input_name!r}, but got {sorted(tensors)}. "
                "Prepare the rows with the encoder's own tokenizer or processor."
            )
        config, text_format = self.config, TextFormat.of(self)
        features = Features(
            encoder, config.pooling, self.ssfn_projection, config.depths or (), text_format, config.pairs
        )
        return features(tensors)

    def choose_pair_features(self, inputs: Inputs) -> None:
        """Before a first task: have a sentence encoder embed two texts separately, if most rows are pairs."""
        if self.ssfn_head is not None or not (text_format := TextFormat.of(self)).separator:
            return
        rows = inputs.unpadded(range(0, len(inputs), 1 + len(inputs) // SCAN_ROWS))
        pairs = sum(bool(is_pair({"input_ids": row["input_ids"][None]}, text_format)) for row in rows)
        if 2 * pairs > len(rows):
            # Random layers fit the pairs at hand no better, and fall below the plain cosine on other topics.
            settings = replace(self.settings, num_layers=self.settings.num_layers or 0, baseline_input=True)
            self.config.pairs, self.config.settings = True, asdict(settings)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        input_values: Tensor | None = None,
        input_features: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> SequenceClassifierOutput:
        """The inputs are named one by one because ``Trainer`` keeps only the columns that this signature names."""
        if self.ssfn_head is None:
            raise IncrementalError("This SSFN head has learned nothing yet. Train it with IncrementalTrainer first.")
        features = self.features(
            input_ids=input_ids,
            attention_mask=attention_mask,
            token_type_ids=token_type_ids,
            pixel_values=pixel_values,
            input_values=input_values,
            input_features=input_features,
            **kwargs,
        )
        logits = self.ssfn_head(features.to(self.ssfn_head.weight.device))
        return SequenceClassifierOutput(loss=None if labels is None else self._loss(logits, labels), logits=logits)

    def set_head(self, head: Head, labels: Sequence[str], problem_type: str) -> None:
        """Install a solved head, whose outputs are ``labels``."""
        self.ssfn_head = head.to(self.device, torch.float32)
        self.config.head_shapes = {name: list(matrix.shape) for name, matrix in head.named_parameters()}
        self.config.expansion = asdict(head.expansion) if isinstance(head, ExactHead) else None
        self.config.id2label = dict(enumerate(labels))
        self.config.label2id = {label: index for index, label in enumerate(labels)}
        # Transformers refuses to load a single-label configuration that has only one label.
        self.config.problem_type = None if problem_type == SINGLE_LABEL and len(labels) == 1 else problem_type

    def save_pretrained(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        """Save as any model, with the module that lets it load where this package has not been imported."""
        self.config.auto_map = {"AutoConfig": f"{_LOADER}.SSFNConfig"} | dict.fromkeys(
            _AUTO_CLASSES, f"{_LOADER}.SSFNModel"
        )
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        Path(save_directory, f"{_LOADER}.py").write_text(_LOADER_SOURCE, encoding="utf-8")
        # Legacy key names belong to the encoder's own checkpoints, and would not be converted back under this one.
        super().save_pretrained(save_directory, *args, **kwargs | {"save_original_format": False})

    def _init_weights(self, module: nn.Module) -> None:
        """The encoder initialises itself, and the head is solved."""

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.config.problem_type == REGRESSION:
            return nn.functional.mse_loss(logits, labels.to(logits).view_as(logits))
        if self.config.problem_type == MULTI_LABEL:
            return nn.functional.binary_cross_entropy_with_logits(logits, labels.to(logits))
        return nn.functional.cross_entropy(logits, labels.to(logits.device).view(-1))


def attach_ssfn_head(
    encoder: PreTrainedModel,
    *,
    problem_type: str | None = None,
    pooling: str | None = None,
    depths: Sequence[float] = (1 / 3, 2 / 3),
    revision: str | None = None,
    **settings: Any,
) -> SSFNModel:
    """Put an untrained SSFN head on a text, image or audio encoder, or on a decoder.

    The encoder is shared and not copied. Its weights never change; its own head and pooler, if any, are dropped.

    Args:
        encoder: Any pretrained Transformers model. Of CLIP and its kin, the image encoder is used.
        problem_type: As in Transformers. By default the first rows decide.
        pooling: ``"mean"``, ``"cls"``, ``"last"``, ``"max"``, ``"weighted_mean"`` or ``"mean_sqrt_len"``. By default,
            the embedding that the encoder was trained for, with all that its Sentence Transformers files declare.
        depths: Further hidden states to read, each averaged over its tokens: 0 is the embeddings, 1 the last layer.
        revision: The Hub revision that the encoder came from, in which to look for those files.
        **settings: The fields of `SSFNSettings`.

    Returns:
        A model for `IncrementalTrainer`.

    Example:
        >>> model = attach_ssfn_head(AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"))
    """
    if not isinstance(encoder, PreTrainedModel) or isinstance(encoder, SSFNModel):
        raise IncrementalError(
            f"Expected a Transformers model without an SSFN head, but got {type(encoder).__name__}. "
            "Load the encoder with AutoModel.from_pretrained."
        )
    if pooling not in (None, *POOLINGS):
        raise IncrementalError(f"Expected `pooling` to be None or one of {POOLINGS}, but got {pooling!r}.")
    if not all(0 <= depth <= 1 for depth in depths):
        raise IncrementalError(f"Expected `depths` to be fractions of the encoder's depth, 0 to 1, but got {depths}.")
    checked = SSFNSettings(**settings)
    embedding = Embedding(pooling) if pooling else trained_embedding(encoder, revision)
    source, encoder = encoder.name_or_path, encoder_of(encoder)
    encoder_config = copy.deepcopy(encoder.config)
    encoder_config.name_or_path = ""  # A nested configuration would be saved with it, local path and all.
    encoder_config.architectures = [type(encoder).__name__]
    config = SSFNConfig(
        encoder_config=encoder_config,
        encoder_name="" if Path(source).exists() else source,
        pooling=embedding.pooling,
        projection=embedding.layers,
        text_format=embedding.text_format and asdict(embedding.text_format),
        depths=[float(depth) for depth in depths],
        settings=asdict(checked),
        problem_type=problem_type,
    )
    config.id2label, config.label2id = {}, {}
    # Without this mark, `post_init` draws anew any module that was not loaded by `from_pretrained`.
    for module in encoder.modules():
        module._is_hf_initialized = True
    model = SSFNModel(config, encoder)
    model.ssfn_projection.to(encoder.device).requires_grad_(False).load_state_dict(embedding.weights)
    return model.eval()


def _build_encoder(config: PreTrainedConfig) -> PreTrainedModel:
    """The class that was attached, which is not always ``AutoModel``'s choice: T5's encoder alone, for one."""
    attached = getattr(transformers, (config.architectures or [""])[0], None)
    return AutoModel.from_config(config) if attached is None else attached._from_config(config)


for _name in _AUTO_CLASSES:
    getattr(transformers, _name).register(SSFNConfig, SSFNModel, exist_ok=True)
