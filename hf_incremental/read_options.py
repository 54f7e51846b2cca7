"""What a user can say about a source of rows."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ReadOptions:
    """Each field is a flag of the command, which error messages name."""

    text_column: str | None = field(default=None, metadata={"help": "The column with the texts, images or audio."})
    text_pair_column: str | None = field(default=None, metadata={"help": "The column with each pair's second text."})
    label_column: str | None = field(default=None, metadata={"help": "The column with the labels, tags or targets."})
    encoding: str | None = field(default=None, metadata={"help": "The encoding of a text file, such as cp1251."})
    literal_quotes: bool = field(
        default=False, metadata={"help": "In a CSV or TSV file, read double quotes as ordinary characters."}
    )
    label_ids: bool = field(default=False, metadata={"help": "Read whole-number labels as the model's own ids."})
    split: str | None = field(default=None, metadata={"help": "The split of a data set, or the sheet of a workbook."})
    subset: str | None = field(default=None, metadata={"help": "The configuration of a Hub data set."})
    exact_labels: bool = field(
        default=False, metadata={"help": "Keep labels apart that differ only by case, spaces or Unicode form."}
    )
