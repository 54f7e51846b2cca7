"""doccano: a row for each document, annotated or not. Its CSV joins labels with #."""

from collections.abc import Iterable, Iterator

from hf_incremental.files.exports.answers import Answered, set_answers
from hf_incremental.files.labels import JOINING_HASH
from hf_incremental.files.lists import parsed
from hf_incremental.files.roles import LABEL, TARGET_ROLES
from hf_incremental.files.table import Request, Row, Table, is_empty


def wrote(table: Table, request: Request) -> bool:
    columns = set(table.columns)
    return {"id", "text", "Comments"} <= columns and not columns.isdisjoint({"label", "cats", "entities"})


def settle(table: Table, request: Request) -> None:
    if request.target not in ("single_label", "multi_label", "tags"):
        return
    index = TARGET_ROLES.get(request.target, LABEL).find(table, request.options.label_column)
    # A spreadsheet may have the same columns, and join its labels in another way.
    joined = any(isinstance(cells[index], str) and JOINING_HASH.search(cells[index]) for _, cells in table.ahead())
    splits = joined and request.target != "tags" and not request.options.exact_labels

    def answered(rows: Iterable[Row]) -> Iterator[Answered]:
        for number, cells in rows:
            answer = [] if is_empty(cells[index]) else parsed(cells[index])
            if answer == [] and request.target != "single_label":
                table.count(
                    "took documents without labels as examples of none, which is wrong for any that nobody "
                    "annotated: doccano can export only the approved ones",
                    f"row {number}",
                )
            yield number, cells, [JOINING_HASH.split(answer) if splits and isinstance(answer, str) else answer]

    set_answers(table, request, "doccano", table.columns[index], answered(table.filled_rows()))
