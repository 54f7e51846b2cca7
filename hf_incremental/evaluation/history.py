"""A task's record, as metrics and in words."""

import logging
from collections.abc import Sequence
from typing import Any

from hf_incremental.evaluation.transfer import HELD_OUT, transfer_metrics

logger = logging.getLogger(__name__)
UNMEASURED = (
    "There are no old rows that were not trained on. `prepare` holds some out of a sample of the old data, and a "
    "model that has labels also takes them from the evaluation rows."
)


def source_name(source: str) -> str:
    return "held-out rows" if source == HELD_OUT else source


def verdict(history: Sequence[dict[str, Any]]) -> str | None:
    """What the latest task forgot, and whether that was within the user's limit."""
    record, task = history[-1], len(history)
    if not (forgetting := record.get("forgetting")):
        return None
    measured, limit, held = (forgetting[key] for key in ("measured", "limit", "held"))
    if measured is None:
        return f"not measured{'' if limit is None else ', so the limit could not be checked'}. {UNMEASURED}"
    parts, retention = [changed_answers(record["drift"])] if "drift" in record else [], record.get("retention", {})
    old, unit = [score for score in retention.get("scores", ()) if score["task"] < task], "%"
    if old:
        sizes = [score["rows"] for score in old]
        # F1 scores every task on all the evaluation rows.
        rows = max(sizes) if retention["measure"] == "f1" and retention["source"] != HELD_OUT else sum(sizes)
        if parts:
            before, after = (sum(score["rows"] * score[key] for score in old) for key in ("before", "after"))
            measured = after / max(before, 1e-12) - 1
        if retention["measure"] == "loss":
            text = f"the old rows' loss {'rose' if measured > 0 else 'fell'} by"
        else:
            unit, text = " points", f"the old labels {'lost' if measured >= 0 else 'gained'}"
        parts.append(f"{text} {100 * abs(measured):.1f}{unit} on the {source_name(retention['source'])} ({rows:,})")
    if limit is not None:
        parts.append(f"the limit of {100 * limit:g}{unit} {'held' if held else 'was exceeded'}")
    return "; ".join(parts)


def changed_answers(drift: dict[str, Any]) -> str:
    changed = f"{round(drift['changed'] * drift['requests'])} of {drift['requests']} answers"
    return f"{changed} to general requests changed (drift {drift['divergence']:.3f} nats a token)"


def metrics_of(history: list[dict[str, Any]]) -> dict[str, float]:
    """Of the latest task. If it had a limit on forgetting, the user is told how that went."""
    record = history[-1]
    # `Trainer` has its own "loss".
    metrics = {name.replace("loss", "task_loss"): value for name, value in record["evaluation"].items()}
    metrics = {name: value for name, value in metrics.items() if "rows" not in name and name != "tokens"}
    forgetting = record.get("forgetting", {})
    if forgetting.get("limit") is not None:
        logger.warning(f"Forgetting: {verdict(history)}")
    if drift := record.get("drift"):
        metrics |= {"drift": drift["divergence"], "answers_changed": drift["changed"]}
    if forgetting.get("measured") is not None:
        metrics["forgotten_in_task"] = forgetting["measured"]
    if forgetting.get("held") is not None:
        metrics["forgetting_limit_held"] = float(forgetting["held"])
    return metrics | transfer_metrics(history)


def with_drift(record: dict[str, Any]) -> dict[str, Any]:
    """A chat model has forgotten at least the share of its answers that have changed."""
    if "drift" not in record:
        return record
    measured, limit = record["forgetting"]["measured"], record["forgetting"]["limit"]
    measured = record["drift"]["changed"] if measured is None else max(measured, record["drift"]["changed"])
    return record | {
        "forgetting": {"measured": measured, "limit": limit, "held": None if limit is None else measured <= limit}
    }


def abridged(record: dict[str, Any]) -> dict[str, Any]:
    """Only the latest task keeps its details, so that the manifest stays small."""
    details = {"shutoff": ("layers",), "drift": ("kinds", "worst")}
    return record | {
        name: {key: value for key, value in record[name].items() if key not in details[name]}
        for name in details.keys() & record.keys()
    }
