"""The settings of a task. This module imports no heavy library, so that the command's help is instant."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any

from hf_incremental.errors import IncrementalError

DEFAULT_REPLAY_PER_LABEL = 10
DEFAULT_REPLAY_ROWS = 256
DEFAULT_SHARE = 0.5
DEFAULT_ALPHA = 0.1
# Apart from the fields, because `HfArgumentParser` hands all of their metadata to argparse.
_RANGES: dict[str, tuple[type, float, float]] = {
    "replay_per_label": (Integral, 1, math.inf),
    "replay_rows": (Integral, 1, math.inf),
    "max_length": (Integral, 4, math.inf),
    "generated_rows": (Integral, 0, math.inf),
    "max_forgetting": (Real, 0, math.inf),
    "ewc_lambda": (Real, 0, math.inf),
    "fdr_fraction": (Real, 0, 1),
    "border_top_k": (Integral, 1, math.inf),
    "shutoff_share": (Real, 0, 1),
    "alpha": (Real, 0, math.inf),
    "distill_weight": (Real, 0, math.inf),
}
# The fields that are settings of the SSFN head, and their names there.
SSFN_SETTINGS = {
    "ssfn_update": "update",
    "ssfn_layers": "num_layers",
    "ssfn_width": "width",
    "forgetting_factor": "forgetting_factor",
}
_ALWAYS_READ = ("hub_rows", "max_forgetting", "max_length", "rebuild_state", "allow_forgetting", "note")


def _choice(*choices: str, help: str) -> Any:
    return field(default=choices[0], metadata={"help": help, "choices": choices})


def _option(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


def check_range(name: str, value: Any, kind: type, low: float, high: float = math.inf) -> None:
    number: Any = value if isinstance(value, kind) and not isinstance(value, bool) else math.nan
    if not (math.isfinite(number) and low <= number <= high):
        limits = f"at least {low:g}" if math.isinf(high) else f"{low:g} to {high:g}"
        raise IncrementalError(f"`{name}` must be a {'whole ' * (kind is Integral)}number, {limits}; got {value!r}.")


@dataclass
class IncrementalConfig:
    """How a task keeps what earlier ones taught. Each field is also a flag of `hf-incremental learn`.

    Args:
        replay, replay_per_label, replay_rows, fdr_fraction, border_top_k: Which examples are stored, and how many.
        generated_rows: How many examples a language model or tagger without stored ones generates.
        max_length: The length limit of a language model's examples, which later tasks keep.
        protect, shutoff_mode, shutoff_share, alpha, ewc_lambda: How important weights are held in place.
        max_forgetting: The limit that this protection adapts to.
        distill, distill_weight: Which outputs of the previous model the new one stays close to, and how close.
        realign_head: Whether the head is fitted to all labels after each task.
        sort_batches: Whether single-label examples are batched by length.
        ssfn_update, ssfn_layers, ssfn_width, forgetting_factor, auto_bf16: Settings of the SSFN head.
        allow_repeat, restore_labels, trust_label_ids: Whether known rows, former labels and whole-number labels are
            learned as they are given.
        fully_tagged: Whether a label that multi-label rows never list is absent from them, and not unknown.
        allow_forgetting: Whether to train a model that cannot be protected.
        rebuild_state: Whether to fit the state to weights that were trained further elsewhere.
        note: A remark for the task's entry in the history.
        hub_rows: Where a push may put the stored examples and the ledger.

    Example:
        >>> IncrementalTrainer(model, args, incremental=IncrementalConfig(replay_per_label=20, max_forgetting=0.02))
    """

    replay: str = _choice(
        "auto",
        "fdr",
        "border_control",
        "random",
        "none",
        help="Which rows are stored and trained on again in later tasks. 'none' also discards rows already stored, and "
        "holds for later tasks until one sets `replay_per_label` or a method.",
    )
    replay_per_label: int | None = _option(
        None, f"Rows stored for each label, at most. By default as in the checkpoint, or {DEFAULT_REPLAY_PER_LABEL}."
    )
    replay_rows: int | None = _option(
        None,
        "Rows stored in all, at most, for regression and language models. By default as in the checkpoint, or "
        f"{DEFAULT_REPLAY_ROWS}.",
    )
    generated_rows: int | None = _option(
        None,
        "Rows that a chat model, or a language model or tagger without stored rows, generates to replay. By default "
        "they follow the size of the task. 0 turns this off.",
    )
    fdr_fraction: float | None = _option(
        None, "With replay 'fdr', as published: add this share of each task's rows, with no budget."
    )
    border_top_k: int | None = _option(
        None,
        "With replay 'border_control', as published: add each task's k largest errors and the row farthest from "
        "each, with no budget.",
    )
    protect: str = _choice(
        "auto",
        "shutoff",
        "ewc",
        "none",
        help="How important weights are held in place. 'auto' uses shut-off for language models that do not chat, "
        "and under `max_forgetting`, and otherwise only stores their importance. 'none' does not store it.",
    )
    shutoff_mode: str = _choice(
        "auto", "hard", "regularised", help="Whether shut-off weights are frozen, or pulled back after each step."
    )
    shutoff_share: float | None = _option(
        None,
        "The share of the weights with any importance that are shut off. 1 is the paper's rule. By default it adapts, "
        f"from {DEFAULT_SHARE}.",
    )
    alpha: float | None = _option(None, "The strength of the pull-back in regularised shut-off. By default it adapts.")
    ewc_lambda: float | None = _option(None, "The λ of EWC. By default it adapts.")
    max_forgetting: float | None = _option(
        None,
        "How much may be forgotten: 0.02 is two points of accuracy or F1, or a loss that is higher by a fiftieth. "
        "Protection adapts to it, and the task reports whether it held.",
    )
    distill: str = _choice(
        "features", "logits", "none", help="Which outputs of the previous model the new one is kept close to."
    )
    distill_weight: float = _option(3.0, "The weight of distillation. Lower it to let the encoder change more.")
    realign_head: bool = _option(True, "Refit the head to all labels from stored statistics after each task.")
    sort_batches: bool = _option(
        True, "Batch single-label rows by length, also where `train_sampling_strategy` is 'random'."
    )
    ssfn_update: str | None = field(
        default=None,
        metadata={
            "help": "How a new SSFN head learns: 'exact' by default, or the paper's 'lwf'.",
            "choices": ("exact", "lwf"),
        },
    )
    ssfn_layers: int | None = _option(None, "Random layers of the SSFN head. By default it chooses them.")
    ssfn_width: int | None = _option(None, "Random nodes in each layer of a new SSFN head.")
    forgetting_factor: float | None = _option(None, "The λ of the update 'lwf'. A larger one favours old labels.")
    auto_bf16: bool = _option(
        True, "Run an SSFN head's encoder in bfloat16 on a large task, where the CPU has it and the features agree."
    )
    allow_repeat: bool = _option(False, "Learn also the rows that the model has learned, which then count twice.")
    restore_labels: bool = _option(False, "Learn labels that were retired, renamed or merged under those names again.")
    trust_label_ids: bool = _option(
        False, "Do not check that whole-number labels mean what they meant before, or that a new entity type is new."
    )
    fully_tagged: bool = _option(
        False, "The multi-label rows were tagged for all of the model's labels, also for those that they never list."
    )
    allow_forgetting: bool = _option(
        False, "Train a model that has no state without old or unlabelled rows, though little then keeps what it knew."
    )
    rebuild_state: bool = _option(
        False,
        "For a model that was trained further elsewhere: keep its state's rows and history, and compute the rest anew.",
    )
    note: str | None = _option(None, "A remark for the history, which the report shows.")
    hub_rows: str = _choice(
        "private",
        "public",
        "none",
        help="Where a push may put the stored rows and the ledger: in a private repository only, in a public one too, "
        "or nowhere.",
    )
    max_length: int | None = _option(
        None,
        "Tokens in an example of a language model, at most. By default as in the checkpoint, or 2,048 for a "
        "conversation, 1,024 for a text and 128 for a block of running text.",
    )

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if value is None and option.default is None:
                continue
            if (choices := option.metadata.get("choices")) and value not in choices:
                raise IncrementalError(f"`{option.name}` must be one of {', '.join(choices)}; got {value!r}.")
            if option.name in _RANGES:
                check_range(option.name, value, *_RANGES[option.name])
        for name, method in (("fdr_fraction", "fdr"), ("border_top_k", "border_control")):
            if getattr(self, name) is not None and (self.replay != method or self.replay_per_label is not None):
                raise IncrementalError(f"`{name}` needs replay={method!r}, and replaces `replay_per_label`.")

    def ssfn_settings(self) -> dict[str, Any]:
        return {theirs: value for name, theirs in SSFN_SETTINGS.items() if (value := getattr(self, name)) is not None}

    def unused(self, read: Collection[str]) -> list[str]:
        """The fields that were set, and are not among those that a task's strategies `read`."""
        changed = (f.name for f in fields(self) if getattr(self, f.name) not in (f.default, "none"))
        return [name for name in changed if name not in (*read, *_ALWAYS_READ)]

    def after(self, earlier: dict[str, Any] | None) -> IncrementalConfig:
        """Following a task with the `earlier` settings. Whoever kept rows out of a checkpoint need not say so again."""
        asked = self.replay != "auto" or self.replay_per_label or self.replay_rows
        replay = "none" if not asked and (earlier or {}).get("replay") == "none" else self.replay
        return replace(self, replay=replay, max_length=self.max_length or (earlier or {}).get("max_length"))

    def protection(self, by_default: bool) -> str | None:
        """What holds the weights in place in this task: "shutoff", "ewc" or nothing."""
        if self.protect == "auto":
            return "shutoff" if by_default or self.max_forgetting is not None else None
        return None if self.protect == "none" else self.protect

    def adapts(self, protection: str | None) -> bool:
        """Whether a setting of the `protection` is left to adaptive regularisation."""
        free = {
            "shutoff": self.shutoff_share is None or (self.alpha is None and not self.hard_shutoff),
            "ewc": self.ewc_lambda is None,
        }
        return free.get(protection or "", False) or self.max_forgetting is not None

    @property
    def hard_shutoff(self) -> bool:
        return self.shutoff_mode == "hard"


@dataclass(frozen=True)
class Decoding:
    """How a language model writes its answers. Each field is also a flag of `hf-incremental predict`."""

    max_new_tokens: int | None = _option(
        None, "Tokens to write, at most. By default 512 for a reply, and 128 for a text."
    )
    temperature: float | None = _option(None, "Sample at this temperature. By default, and at 0, decoding is greedy.")
    top_p: float | None = _option(None, "Sample from the likeliest tokens that make up this probability.")
    top_k: int | None = _option(None, "List a classifier's K likeliest labels, or sample from the K likeliest tokens.")
    num_beams: int | None = _option(None, "Search with so many beams.")
    repetition_penalty: float | None = _option(None, "Above 1, it makes tokens that have occurred less likely.")
    chat_template: bool = _option(
        True, "Give a chat model each text as a request. Without it, the model goes on with the text."
    )

    def __post_init__(self) -> None:
        counts = dict.fromkeys(("max_new_tokens", "top_k", "num_beams"), (Integral, 1, math.inf))
        numbers = {
            "temperature": (Real, 0, math.inf),
            "top_p": (Real, 0, 1),
            "repetition_penalty": (Real, 0.01, math.inf),
        }
        for name, limits in {**counts, **numbers}.items():
            if getattr(self, name) is not None:
                check_range(name, getattr(self, name), *limits)

    def for_generate(self) -> dict[str, Any]:
        """What is not given stays as in the model's `generation_config`."""
        sampling = {name: getattr(self, name) for name in ("temperature", "top_p", "top_k")}
        samples = self.temperature != 0 and any(value is not None for value in sampling.values())
        given = {"num_beams": self.num_beams, "repetition_penalty": self.repetition_penalty} | (
            sampling if samples else {}
        )
        return {"do_sample": samples} | {name: value for name, value in given.items() if value is not None}
