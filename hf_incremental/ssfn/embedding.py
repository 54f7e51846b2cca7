"""How a pretrained model makes its embedding, and what its architecture says of that."""

from dataclasses import dataclass, field

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from hf_incremental.data.text_format import TextFormat
from hf_incremental.ssfn.projection import Layer


@dataclass
class Embedding:
    """`weights` are named as in the projection that `layers` describe."""

    pooling: str
    layers: list[Layer] = field(default_factory=list)
    weights: dict[str, Tensor] = field(default_factory=dict)
    text_format: TextFormat | None = None

    def append(self, layer: Layer, **weights: Tensor) -> None:
        self.weights |= {f"{len(self.layers)}.{name}": values for name, values in weights.items()}
        self.layers.append(layer)


def encoder_of(model: PreTrainedModel) -> PreTrainedModel:
    """Without its head. Of CLIP and its kin, the image encoder."""
    has_towers = hasattr(model, "vision_model") and hasattr(model, "get_text_features")
    return model.vision_model if has_towers else model.base_model


def architecture_embedding(model: PreTrainedModel) -> Embedding:
    encoder = encoder_of(model)
    if encoder is getattr(model, "vision_model", None):
        embedding = Embedding("pooler")
        if isinstance(linear := getattr(model, "visual_projection", None), nn.Linear):
            sizes = {"in_features": linear.in_features, "out_features": linear.out_features}
            embedding.append({"type": "Linear", **sizes, "bias": linear.bias is not None}, **linear.state_dict())
        return embedding
    if any(name.endswith(("cls_token", "class_embedding")) for name, _ in encoder.named_parameters()):
        return Embedding("cls")
    config = encoder.config
    generates = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not config.is_encoder_decoder
    # BERT and its kin are listed as causal models too, but are so only when configured as decoders.
    causal = config.model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES or getattr(config, "is_decoder", False)
    return Embedding("last" if generates and causal else "mean")
