"""A task's record, as metrics and in words."""

import copy
import logging
from collections.abc import Sequence
from itertools import product
from typing import Any

from hf_incremental.evaluation.transfer import HELD_OUT, Score, earlier_score, fall, gains, transfer_metrics
from hf_incremental.evaluation.uncertainty import FEW_ROWS, MEASURABLE_ROWS

logger = logging.getLogger(__name__)
# The whole matrix of 34 tasks. Beyond that, the earliest rows keep their own task and one score for all before it.
KEPT_SCORES = 600
_DETAILS = (("shutoff", "layers"), ("drift", "kinds"), ("drift", "worst"))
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
    parts = [changed_answers(record["drift"])] if "drift" in record else []
    is_loss = record.get("retention", {}).get("measure", "loss") == "loss"
    if (old := earlier_score(record, task)) and is_loss:
        rise = old.after / max(old.before or 0, 1e-12) - 1 if parts else measured
        change = f"{'rose' if rise > 0 else 'fell'} by {100 * abs(rise):.1f}%"
        parts.append(f"the old rows' loss {change} on the {source_name(old.source)} ({old.rows:,})")
    elif old:
        parts.append(_lost_points(record, old))
    if limit is not None:
        parts.append(
            f"the limit of {100 * limit:g}{'%' if is_loss else ' points'} {'held' if held else 'was exceeded'}"
        )
    return "; ".join(parts)


def _lost_points(record: dict[str, Any], old: Score) -> str:
    forgetting, source = record["forgetting"], source_name(old.source)
    evaluation = {} if old.source == HELD_OUT else record.get("evaluation", {})
    rows, after = (
        evaluation.get("old_rows", old.rows),
        evaluation.get(f"old_{record['retention']['measure']}", old.after),
    )
    if rows < MEASURABLE_ROWS:
        return f"not measured, since the {source} of the old labels are too few ({rows:,})"
    # The difference of the figures as they are shown.
    lost = round(100 * (after + forgetting["measured"]), 1) - round(100 * after, 1)
    margin = f" ± {100 * forgetting['margin']:.1f}" if "margin" in forgetting and rows < FEW_ROWS else ""
    return (
        f"the old labels {'lost' if lost >= 0 else 'gained'} {abs(lost):.1f}{margin} points on the {source} ({rows:,})"
    )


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


def abridged(history: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """So that the manifest grows only in proportion to the tasks. The transfer metrics stay what they were."""
    history = copy.deepcopy(history)
    for entry, (name, detail) in product(history[:-1], _DETAILS):
        entry.get(name, {}).pop(detail, None)
    # Evaluation rows tell more of each label than the few held-out ones of a later task.
    counted = [entry for entry in history if "by_label" in entry]
    kept = next((entry for entry in reversed(counted) if "rows" in entry["evaluation"]), counted and counted[-1])
    for entry in (entry for entry in counted if entry is not kept):
        del entry["by_label"]
    measured = [(number, entry) for number, entry in enumerate(history, 1) if entry.get("retention")]
    whole = [
        (number, entry)
        for number, entry in measured
        if "earlier" not in entry["retention"] and earlier_score(entry, number)
    ]
    while len(whole) > 2 and sum(len(entry["retention"]["scores"]) for _, entry in whole) > KEPT_SCORES:
        (number, entry), (following, heir) = whole.pop(0), whole[0]
        steps = gains(history[:following])
        for score in heir["retention"]["scores"]:
            own = steps.get(score["task"], [])
            score["so_far"] = [sum(own) + fall(own), -fall(own)] if len(own) > 1 else own
        pooled, retention = earlier_score(entry, number), entry["retention"]
        assert pooled
        retention.pop("worst_labels", None)
        retention["earlier"] = {"rows": pooled.rows, "before": pooled.before, "after": pooled.after}
        retention["scores"] = [score for score in retention["scores"] if score["task"] == number]
    return history
