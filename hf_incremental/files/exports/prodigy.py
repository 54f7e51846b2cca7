"""Prodigy: a row for each decision, whose `answer` is accept, reject or ignore."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from hf_incremental.errors import DataError
from hf_incremental.files.exports.answers import Answered, names_other_column, set_answers
from hf_incremental.files.lists import parsed
from hf_incremental.files.roles import column_key, find_inputs
from hf_incremental.files.table import Request, Row, Table, cell_text, is_empty

COLUMNS = {"answer", "accept", "label", "spans"}
_OWN_COLUMNS = {"_task_hash", "_input_hash", "_view_id"}
_ANSWERS = {"accept", "reject", "ignore"}


def wrote(table: Table, request: Request) -> bool:
    if "answer" not in table.columns:
        return False
    if not _OWN_COLUMNS.isdisjoint(table.columns):
        return True
    index = table.columns.index("answer")
    answers = {_answer(cells[index]) for _, cells in table.ahead()} - {""}
    is_target = column_key(request.options.label_column or "") == "answer" or request.target == "text_to_text"
    return bool(answers) and answers <= _ANSWERS and not is_target


def settle(table: Table, request: Request) -> None:
    columns, chosen = table.columns, column_key(request.options.label_column or "")
    wanted = ["spans"] if request.target == "tags" else ["accept", "label"]
    questions = [name for name in wanted if name in columns and chosen in ("", name)]
    if not (questions or chosen) and "spans" in columns:
        questions = ["spans"]
    if not request.labelled or not questions or names_other_column(table, request, questions):
        table.rows = _with_answer(
            table, table.filled_rows(), {"accept", "reject"} if chosen == "answer" else {"accept"}
        )
        return
    inputs = find_inputs(Table(table.name, columns, iter([])), request)
    # Several annotators, and the questions about one text, may be anywhere in the file.
    texts: defaultdict[str, list[Row]] = defaultdict(list)
    for number, cells in table.filled_rows():
        texts[cell_text([cells[index] for index in inputs])].append((number, cells))

    def answered() -> Iterator[Answered]:
        for rows in texts.values():
            tasks = [(number, dict(zip(columns, cells, strict=True))) for number, cells in rows]
            if accepted := list(_with_answer(table, rows, {"accept"})):
                tags = questions == ["spans"]
                yield *accepted[0], _spans(tasks, table.name) if tags else _labels(tasks, questions, request)

    set_answers(table, request, "Prodigy", questions[0], answered())


def _answer(cell: Any) -> str:
    return cell_text(cell).strip().lower()


def _with_answer(table: Table, rows: Iterable[Row], wanted: set[str]) -> Iterator[Row]:
    index = table.columns.index("answer")
    for number, cells in rows:
        if (answer := _answer(cells[index])) in wanted:
            yield number, cells
        elif answer in _ANSWERS or not answer:
            table.count(f"skipped rows whose answer is {answer or 'missing'}", f"row {number}")
        else:
            raise DataError(
                f"{table.name}, row {number}: the answer is {answer[:60]!r}. Write accept, reject or ignore."
            )


def _labels(tasks: list[tuple[int, dict[str, Any]]], questions: list[str], request: Request) -> list[Any]:
    """A list of choices is a whole answer. Binary decisions, each on one label, make one together."""
    answers: list[Any] = []
    votes: Counter[str] = Counter()
    for _, task in tasks:
        answer = _answer(task["answer"])
        if "accept" in questions and isinstance(choices := parsed(task["accept"]), list):
            answers += [_named(choices, parsed(task.get("options")))] * (answer == "accept")
        elif "label" in questions and not is_empty(task["label"]):
            labels = parsed(task["label"])
            for label in labels if isinstance(labels, list) else cell_text(labels).split("|"):
                votes[cell_text(label)] += (answer == "accept") - (answer == "reject")
    if request.target != "multi_label":
        return answers + [[label] for label in votes.elements()]
    return answers + [list(+votes)] * bool(+votes)


def _named(choices: list[Any], options: Any) -> list[Any]:
    """An option whose id is a number has its name in its text."""
    listed = [one for one in options if isinstance(one, dict)] if isinstance(options, list) else []
    names = {one["id"]: one.get("text", one["id"]) for one in listed if isinstance(one.get("id"), int)}
    return [names.get(choice, choice) if isinstance(choice, int) else choice for choice in choices]


def _spans(tasks: list[tuple[int, dict[str, Any]]], name: str) -> list[Any]:
    answers = []
    for number, task in tasks:
        if task.get("_view_id") in ("ner", "spans", "pos") or cell_text(task.get("_is_binary")).lower() == "true":
            raise DataError(
                f"{name}, row {number}: a binary decision on one entity, which leaves the text's other words open. "
                "Annotate whole texts, with ner.manual, ner.correct or ner.silver-to-gold."
            )
        spans = [] if is_empty(task["spans"]) else parsed(task["spans"])
        if isinstance(spans, list):
            spans = [one for one in spans if not isinstance(one, dict) or one.get("answer") in (None, "accept")]
        else:
            spans = [spans]
        answers += [spans] * (_answer(task["answer"]) == "accept")
    return answers
