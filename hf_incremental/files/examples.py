"""Read the rows to train or evaluate on into a data set."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import datasets

from hf_incremental.errors import DataError
from hf_incremental.files.chat_tables import ChatReader, chat_reader
from hf_incremental.files.conversations import OPTIONS, PLACE, conversation_column
from hf_incremental.files.exports import is_export, settle_answers
from hf_incremental.files.inputs import InputColumns
from hf_incremental.files.roles import LABEL, find_target
from hf_incremental.files.sources import open_table
from hf_incremental.files.span_tags import tag_spans
from hf_incremental.files.storage import store
from hf_incremental.files.table import Item, Modality, Request, Table, Target, is_empty
from hf_incremental.files.targets import STRING, TARGET_COLUMNS, TargetColumn
from hf_incremental.read_options import ReadOptions

__all__ = ["LoadedRows", "Target", "has_labels", "read_examples"]

INPUT_FEATURES = {
    "text": STRING,
    "text_pair": STRING,
    "tokens": datasets.List(STRING),
    "image": datasets.Image(decode=False),
    "audio": datasets.Audio(decode=False),
}


@dataclass
class LoadedRows:
    rows: datasets.Dataset
    """The input ("text" and maybe "text_pair", "tokens", "image" or "audio"), then "label" if the target has one."""
    notes: list[str]
    """Lines for the summary."""
    continuous: bool = False
    """The rows are consecutive pieces of running text, and give that text when they are joined."""

    @property
    def modality(self) -> Modality:
        first = self.rows.column_names[0]
        return "text" if first in ("tokens", "messages") else first


def read_examples(
    source: str,
    options: ReadOptions,
    *,
    known_labels: Sequence[str] = (),
    target: Target = "single_label",
    default_split: str = "train",
    training: bool = True,
    templated: bool = False,
    labelled: bool = True,
) -> LoadedRows:
    """Read a file, a folder or a Hub data set. `known_labels` are the model's labels, in id order.

    With `training`, a row without a label is an error. Without it, such rows are skipped, and they and the labels
    that the model does not know are counted in the notes.
    """
    request = Request(options, default_split, target, predicting=not labelled, templated=templated)
    with open_table(source, request) as table:
        if read := chat_reader(table, request):
            return _conversations(table, read)
        settle_answers(table, request)
        inputs = InputColumns(table, request)
        features = datasets.Features({key: INPUT_FEATURES[key] for key in inputs.keys})
        if request.labelled:
            index = find_target(table, request, inputs.indices)
            if target == "tags":
                tag_spans(table, inputs.indices[0], index, known_labels)
            targets = TARGET_COLUMNS[target](table, request, known_labels, training)
            features["label"] = targets.feature
            rows = store(_labelled(table, inputs, index, targets, training), features, targets.settle)
        else:
            rows = store((item for _, _, item in _usable(table, inputs)), features, lambda: None)
        notes = table.summary()
    if not len(rows) or (table.continuous and not any(text.strip() for text in rows["text"])):
        wanted = f"both {inputs.modality} and a label" if request.labelled else "text"
        raise DataError(" ".join([f"{table.name} has no rows with {wanted}. Check the file and its columns.", *notes]))
    return LoadedRows(rows, notes, table.continuous)


def has_labels(source: str, options: ReadOptions) -> bool:
    """Whether the rows come with labels, and are not only texts."""
    request = Request(options, "train", "single_label", predicting=False)
    with open_table(source, request) as table:
        is_chat = conversation_column([column.lower() for column in table.columns])
        return (
            len(table.columns) > 1
            and not is_chat
            and bool(LABEL.matches(table.columns, None) or is_export(table, request))
        )


def _conversations(table: Table, read: ChatReader) -> LoadedRows:
    features = datasets.Features(dict.fromkeys(("messages", OPTIONS, PLACE), STRING))
    if not len(rows := store((read(*row) for row in table.filled_rows()), features, lambda: None)):
        raise DataError(f"{table.name} has no conversations. Check the file.")
    return LoadedRows(rows, table.summary())


def _usable(table: Table, inputs: InputColumns) -> Iterator[tuple[int, list[object], Item]]:
    for number, cells in table.filled_rows():
        if item := inputs.read(number, cells):
            yield number, cells, item


def _labelled(table: Table, inputs: InputColumns, index: int, targets: TargetColumn, training: bool) -> Iterator[Item]:
    for number, cells, item in _usable(table, inputs):
        if not is_empty(cells[index]):
            item["label"] = targets.read(number, cells[index], item)
            yield item
        elif training:
            raise DataError(
                f"{table.name}, row {number}: the label is missing (column {table.columns[index]!r}). "
                "Fill it in, or delete the row." + targets.hint
            )
        else:
            inputs.skip("rows with no label", f"row {number}")
