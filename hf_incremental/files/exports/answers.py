"""From the answers that annotators gave for a text to the one that is learned."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

from hf_incremental.errors import DataError
from hf_incremental.files.roles import LABEL, TARGET_ROLES
from hf_incremental.files.spans import spans_in
from hf_incremental.files.table import Request, Row, Table, cell_text, is_empty, quoted

Answered = tuple[int, list[Any], list[Any]]
"""A row's number, its cells, and each annotator's answer. Where there are several, each is a list."""


def choose_question(table: Table, request: Request, questions: dict[str, Any]) -> str:
    """`questions` holds a sample answer to each. A tagger takes the one with spans, and any other model the other."""
    role = TARGET_ROLES.get(request.target, LABEL)
    if chosen := request.options.label_column:
        names = list(questions)
        found = [names[index] for index in role.matches(names, chosen)]
    else:
        fitting = [name for name, sample in questions.items() if bool(spans_in(sample)) == (request.target == "tags")]
        obvious = [fitting[index] for index in role.matches(fitting, None)]
        found = obvious or fitting or list(questions)
    if len(found) != 1:
        problem = f"holds answers to {quoted(questions)}. Choose one with --label-column"
        raise DataError(f"{table.name} {problem if questions else 'holds no annotations. Export it once it has some'}.")
    return found[0]


def names_other_column(table: Table, request: Request, questions: Iterable[str]) -> bool:
    """Whether the user asks for a column that came with the texts, and not for what the annotators said."""
    chosen = request.options.label_column
    role = TARGET_ROLES.get(request.target, LABEL)
    return bool(chosen and not role.matches(list(questions), chosen) and role.matches(table.columns, chosen))


def set_answers(table: Table, request: Request, tool: str, question: str, rows: Iterable[Answered]) -> None:
    """Make the agreed answers the table's target. `rows` must hold on to the table's present rows."""

    def agreed() -> Iterator[Row]:
        for number, cells, answers in rows:
            if not answers:
                table.count("skipped rows that nobody annotated", f"row {number}")
            elif (answer := _vote(answers, request)) is None:
                table.count("skipped rows on which the annotators are evenly split", f"row {number}")
            elif request.target not in ("multi_label", "tags") and (answer == [] or is_empty(answer)):
                table.count("skipped rows with no label", f"row {number}")
            else:
                yield number, [*cells, answer]

    table.notes.append(f"{table.name}: read as an export of {tool}, with the answers to {question!r}.")
    table.target, table.declares_labels = len(table.columns), True
    table.columns, table.rows = [*table.columns, f"answers to {question}"], agreed()


def _vote(answers: Sequence[Any], request: Request) -> Any:
    """The most frequent answer, or None for a tie. Numbers are averaged."""
    if len(answers) == 1:
        return answers[0]
    is_named = request.target in ("single_label", "multi_label")
    if not is_named and all(len(one) == 1 and isinstance(one[0], int | float) for one in answers):
        return fmean(number for (number,) in answers)
    keys = list(map(_key, answers))
    (winner, most), *others = Counter(keys).most_common(2)
    return None if others and others[0][1] == most else answers[keys.index(winner)]


def _key(answer: Any) -> frozenset[Any]:
    if spans := spans_in(answer):
        return frozenset(span[:3] for span in spans)
    return frozenset(map(cell_text, answer))
