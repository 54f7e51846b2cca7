"""What holds a task's weights in place, and how strongly."""

from typing import Any

from hf_incremental.config import DEFAULT_ALPHA, DEFAULT_SHARE, IncrementalConfig
from hf_incremental.errors import IncrementalError
from hf_incremental.strategies.adaptation import LANGUAGE_START, Adaptation
from hf_incremental.strategies.ewc.penalty import ElasticPenalty
from hf_incremental.strategies.fisher.importance import Importance
from hf_incremental.strategies.shutoff.callback import FisherShutoffCallback


class Protection:
    """A setting that the user gave stays as it is. The others follow `adapt`."""

    def __init__(self, config: IncrementalConfig, language: bool) -> None:
        self._config, self.method = config, config.protection(language)
        self.shutoff: FisherShutoffCallback | None = None
        self.ewc: ElasticPenalty | None = None
        self.adaptation = Adaptation(LANGUAGE_START if language else 1.0, DEFAULT_SHARE)

    @property
    def adapts(self) -> bool:
        config = self._config
        free = {
            "shutoff": config.shutoff_share is None or (config.alpha is None and not config.hard_shutoff),
            "ewc": config.ewc_lambda is None,
        }
        return free.get(self.method or "", False) or config.max_forgetting is not None

    @property
    def emphasis(self) -> float:
        """The factor on distillation, which rises only to meet a limit that the user stated."""
        return 1.0 if self._config.max_forgetting is None else max(1.0, self.adaptation.strength) ** 0.5

    def hold(self, model: Any, importance: Importance) -> None:
        config = self._config
        if self.method and not importance:
            if config.protect == "auto":
                return
            raise IncrementalError(
                f"protect={config.protect!r} has no weights to hold: none of the trainable ones has any importance. "
                "Run `prepare` on old rows first, or use protect='auto'."
            )
        if self.method == "shutoff":
            share = DEFAULT_SHARE if config.shutoff_share is None else config.shutoff_share
            self.shutoff = FisherShutoffCallback(model, importance, share, config.shutoff_mode, self.alpha)
        elif self.method == "ewc":
            self.ewc = ElasticPenalty(model, importance, config.ewc_lambda)
            self._first_lambda = self.ewc.strength
        self.adapt(self.adaptation)

    def adapt(self, adaptation: Adaptation) -> None:
        config, self.adaptation = self._config, adaptation
        if self.shutoff and config.shutoff_share is None and adaptation.share != self.shutoff.share:
            self.shutoff.set_share(adaptation.share)
        if self.ewc and config.ewc_lambda is None:
            self.ewc.strength = self._first_lambda * adaptation.strength

    @property
    def alpha(self) -> float:
        return DEFAULT_ALPHA * self.adaptation.strength if self._config.alpha is None else self._config.alpha

    def follow(self, optimizer: Any) -> None:
        """Scale an α that was not given with the learning rate's schedule. A pull-back that outlasted the steps would
        undo all that the shut-off weights have learned."""
        group = optimizer.param_groups[0]
        if self.shutoff and self._config.alpha is None:
            self.shutoff.alpha = self.alpha * (group["lr"] / group["initial_lr"] if group.get("initial_lr") else 1)

    def count_activations(self, counted: bool) -> None:
        if self.shutoff:
            self.shutoff.count_activations(counted)

    def record(self) -> dict[str, Any]:
        """The entries of the task's record: the values that training ended with."""
        if shutoff := self.shutoff:
            return {"shutoff": {"alpha": self.alpha, "share": shutoff.share, "layers": shutoff.layer_shares()}}
        return {"ewc_lambda": self.ewc.strength} if self.ewc else {}
