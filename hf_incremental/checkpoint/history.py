"""What an entry of the manifest's `tasks` holds. Reports, cards and the next task all compute with these."""

from types import NoneType
from typing import Any

_NUMBER = (int, float)
_MAYBE = (*_NUMBER, NoneType)
# A tuple lists types, a set values, and a list gives the form of every item. In a dict, `str` stands for any key.
_SCORE = {"task": (int,), "rows": (int,), "before": _MAYBE, "after": _MAYBE}
_LABEL = {"label": (str,), "rows": (int,), "before": _MAYBE, "after": _NUMBER, "confused_with": {str: (int,)}}
_RETENTION = {"source": (str,), "measure": {"accuracy", "f1", "loss"}, "scores": [_SCORE], "worst_labels": [_LABEL]}
_DRIFT = {"requests": (int,), "divergence": _NUMBER, "changed": _NUMBER}
_ANSWER = {"request": (str,), "kind": (str,), "divergence": _NUMBER, "before": (str,), "after": (str,)}
_ENTRY = {
    "rows": (int,),
    "digest": (str,),
    "labels_added": [(str,)],
    "replay_rows": (int,),
    "evaluation": {str: _NUMBER},
    "retention": _RETENTION,
    "forgetting": {"measured": _MAYBE, "limit": _MAYBE, "held": (bool, NoneType)},
    "drift": _DRIFT | {"kinds": {str: _DRIFT}, "worst": [_ANSWER]},
    "shutoff": {"alpha": _MAYBE, "share": _NUMBER, "layers": {str: _NUMBER}},
}
_OPTIONAL = {"evaluation", "retention", "worst_labels", "forgetting", "shutoff", "layers", "drift", "kinds", "worst"}


def is_sound_history(tasks: list[Any], ssfn: bool) -> bool:
    form = _ENTRY | ({"sample": (str,)} if ssfn else {})
    return all(_fits(entry, form) and _agrees(entry, number) for number, entry in enumerate(tasks, 1))


def _fits(value: Any, form: Any) -> bool:
    if isinstance(form, tuple):
        return isinstance(value, form)
    if isinstance(form, set):
        return isinstance(value, str) and value in form
    if isinstance(form, list):
        return isinstance(value, list) and all(_fits(item, form[0]) for item in value)
    if not isinstance(value, dict):
        return False
    if str in form:
        return all(_fits(item, form[str]) for item in value.values())
    return all(_fits(value[key], part) if key in value else key in _OPTIONAL for key, part in form.items())


def _agrees(entry: dict[str, Any], number: int) -> bool:
    """A task scores no later task, and a figure comes with its number of rows."""
    scores, metrics = entry.get("retention", {}).get("scores", ()), entry.get("evaluation", {}).keys()
    counted = "rows" in metrics or metrics.isdisjoint(("accuracy", "f1", "loss"))
    return counted and all(0 <= score["task"] <= number for score in scores)
