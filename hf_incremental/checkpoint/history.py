"""What the manifest's `tasks` and `edits` hold. Reports, cards and the next task all compute with these."""

import re
from types import NoneType
from typing import Any

_NUMBER = (int, float)
_MAYBE = (*_NUMBER, NoneType)
# A tuple lists types, a set values, and a list gives the form of every item. In a dict, `str` stands for any key.
_SCORE = {"task": (int,), "rows": (int,), "before": _MAYBE, "after": _MAYBE, "so_far": [_NUMBER]}
_EARLIER = {"rows": (int,), "before": _MAYBE, "after": _NUMBER}
_LABEL = {"label": (str,), "rows": (int,), "before": _MAYBE, "after": _NUMBER, "confused_with": {str: (int,)}}
_RETENTION = {
    "source": (str,),
    "measure": {"accuracy", "f1", "loss"},
    "scores": [_SCORE],
    "worst_labels": [_LABEL],
    "earlier": _EARLIER,
}
_STAMP = {"date": (str,), "note": (str,)}
_COUNTS: tuple[str, ...] = ("rows_known", "rows_corrected", "rows_skipped", "rows_set_aside", "corrections_right")
_COUNTS += ("rows_unlabeled", "unlabeled_left_out")
_DRIFT = {"requests": (int,), "divergence": _NUMBER, "changed": _NUMBER}
_ANSWER = {"request": (str,), "kind": (str,), "divergence": _NUMBER, "before": (str,), "after": (str,)}
_ENTRY = {
    "rows": (int,),
    "digest": (str,),
    "labels_added": [(str,)],
    "replay_rows": (int,),
    "evaluation": {str: _NUMBER},
    "retention": _RETENTION,
    "forgetting": {"measured": _MAYBE, "limit": _MAYBE, "held": (bool, NoneType), "margin": _NUMBER},
    "drift": _DRIFT | {"kinds": {str: _DRIFT}, "worst": [_ANSWER]},
    "shutoff": {"alpha": _MAYBE, "share": _NUMBER, "layers": {str: _NUMBER}},
    "by_label": {str: [(int,)]},
    "labels_left": {str: (int,)},
    "sample": (str,),
    **dict.fromkeys(_COUNTS, (int,)),
    **_STAMP,
}
_OPTIONAL = {"evaluation", "retention", "worst_labels", "forgetting", "shutoff", "layers", "drift", "kinds", "worst"}
_OPTIONAL |= {"so_far", "earlier", "margin", "by_label", "labels_left", "sample", *_COUNTS, *_STAMP}
# What each kind of edit must say, and what it may.
_EDITS = {
    "forget": ("digest",),
    "retire": ("label",),
    "rename": ("label", "to"),
    "merge_labels": ("label", "to"),
    "merge": ("models",),
    "rebuild": (),
    "calibrate": (),
}
_DETAILS = dict.fromkeys(("label", "to", "digest"), (str,)) | dict.fromkeys(("rows", "models", "after"), (int,))


def is_sound_history(tasks: list[Any], ssfn: bool) -> bool:
    form = _ENTRY | ({"bfloat16": (bool,)} if ssfn else {})
    return all(_fits(entry, form) and _agrees(entry, number) for number, entry in enumerate(tasks, 1))


def are_sound_edits(edits: Any, tasks: int) -> bool:
    def is_sound(edit: dict[str, Any]) -> bool:
        wanted = {"after", *_EDITS[edit["kind"]], *edit.keys() & _DETAILS.keys()}
        return _fits(edit, _STAMP | {key: _DETAILS[key] for key in wanted}) and 0 <= edit["after"] <= tasks

    return _fits(edits, [{"kind": set(_EDITS)}]) and all(map(is_sound, edits))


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
    is_hex = all(re.fullmatch("[0-9a-f ]*", entry.get(key, "")) for key in ("digest", "sample"))
    has_three = all(len(counts) == 3 for counts in entry.get("by_label", {}).values())
    return counted and is_hex and has_three and all(0 <= score["task"] <= number for score in scores)
