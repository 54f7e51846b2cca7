"""The configuration of a model with an SSFN head. Importing this lets the `Auto` classes load one."""

from importlib import import_module
from typing import Any, ClassVar

from transformers import AutoConfig, PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec


class InstalledCode:
    @classmethod
    def register_for_auto_class(cls, auto_class: Any = "AutoModel") -> None:
        """Loading with ``trust_remote_code`` calls this, after which saving would copy this package's source."""


class SSFNConfig(InstalledCode, PreTrainedConfig):
    """The configuration of :class:`SSFNModel`.

    Attributes:
        encoder_name: The Hub id that the encoder came from. A local path is not recorded.
        pooling, depths: See :func:`attach_ssfn_head`. Several poolings side by side are joined by "+".
        projection: The layers after the pooling.
        text_format: For a sentence encoder, the fields of :class:`TextFormat`.
        pairs: Whether a row is two texts that are embedded separately.
        settings: The fields of :class:`SSFNSettings`.
        head_shapes: The shape of each matrix of the head; ``None`` until it has learned.
        expansion: The random layers of an exact head, which are drawn again and not stored.
    """

    model_type = "ssfn"
    sub_configs_defaults: ClassVar = {"encoder_config": SubConfigSpec(config_class=AutoConfig, model_type="bert")}

    encoder_config: PreTrainedConfig | dict | None = None
    encoder_name: str = ""
    pooling: str = "mean"
    depths: list[float] | None = None
    projection: list[dict] | None = None
    text_format: dict | None = None
    pairs: bool = False
    settings: dict | None = None
    head_shapes: dict | None = None
    expansion: dict | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        # The model's class registers itself. Importing it takes seconds, and the `Auto` classes read this first.
        import_module(f"{__package__}.model")
        super().__post_init__(**kwargs)


AutoConfig.register(SSFNConfig.model_type, SSFNConfig, exist_ok=True)
