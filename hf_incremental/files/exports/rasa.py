"""Rasa's training data: intents with their examples, in which entities are marked up."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from hf_incremental.errors import DataError
from hf_incremental.files.decoding import TextFile
from hf_incremental.files.table import Request, Row, Table, check_fits_in_memory

SUFFIXES = [".yml", ".yaml"]
_COLUMNS = ["text", "intent", "entities"]
# [Paris](city), [NYC](city:New York), [Paris]{"entity": "city"}, or a list of such objects.
_ENTITY = re.compile(r"\[([^\[\]]+)\](?:\(([^:()]+)(?::[^)]+)?\)|(\{[^{}]+\}|\[\s*\{[^\[\]]*\}\s*\]))")
_JOINING_PLUS = re.compile(r"(?<=\w)\+(?=\w)")
_MARKDOWN_SECTION = re.compile(r"##\s*(intent|synonym|regex|lookup):(.+)")
_MARKDOWN_COMMENT = re.compile(r"<!--.*?-->")


def wrote(table: Table, request: Request) -> bool:
    return set(table.columns) >= set(_COLUMNS)


def settle(table: Table, request: Request) -> None:
    """An example with several intents joins them with +."""
    if request.options.exact_labels:
        return
    intent, entities = map(table.columns.index, _COLUMNS[1:])

    def split(rows: Iterable[Row]) -> Iterator[Row]:
        for number, cells in rows:
            if isinstance(cells[intent], str) and _JOINING_PLUS.search(cells[intent]):
                cells[intent] = _JOINING_PLUS.split(cells[intent])
            cells[entities] = cells[entities] or []
            yield number, cells

    table.rows = split(table.filled_rows())


def json_examples(document: Any) -> list[Any] | None:
    """Those of the older JSON form, which has its entities as spans."""
    data = document.get("rasa_nlu_data") if isinstance(document, dict) else None
    examples = data.get("common_examples") if isinstance(data, dict) else None
    if not isinstance(examples, list):
        return None
    return [{"entities": []} | one if isinstance(one, dict) else one for one in examples]


def read_yaml(file: TextFile, request: Request) -> Table:
    return _table(file.name, list(_yaml_rows(file)))


def read_yaml_folder(root: Path, paths: Sequence[Path], request: Request, notes: list[str]) -> Table:
    """Stories and rules lie in the same folder, and hold no examples."""
    rows: list[Row] = []
    for path in paths:
        with path.open("rb") as stream:
            rows += _yaml_rows(file := TextFile(str(path), stream, request.options.encoding))
        notes += file.notes
    return _table(str(root), rows, *notes)


def is_markdown(file: TextFile) -> bool:
    lines = (_MARKDOWN_COMMENT.sub("", line).strip() for line in file.lines())
    return bool(_MARKDOWN_SECTION.match(next(filter(None, lines), "")))


def read_markdown(file: TextFile) -> Table:
    rows, intent = [], None
    for number, line in enumerate((_MARKDOWN_COMMENT.sub("", line).strip() for line in file.lines()), 1):
        if section := _MARKDOWN_SECTION.match(line):
            intent = section[2].strip() if section[1] == "intent" else None
        elif intent and line:
            rows.append(_row(file.name, number, _list_item(file.name, number, line, "-*+"), intent))
    return _table(file.name, rows)


def _table(name: str, rows: list[Row], *notes: str) -> Table:
    if not rows:
        raise DataError(f"{name} holds no Rasa intents: a list under `nlu`, each with `intent` and `examples`.")
    return Table(name, list(_COLUMNS), iter(rows), notes=list(notes), declares_labels=True)


def _yaml_rows(file: TextFile) -> Iterator[Row]:
    """Nodes know their lines, and keep an intent called `yes` or `007` as it is written."""
    check_fits_in_memory(file.name, file.size, "a YAML document")
    try:
        documents = list(yaml.compose_all("".join(file.lines()), yaml.BaseLoader))
    except (yaml.YAMLError, RecursionError) as error:
        raise DataError(f"{file.name}: not valid YAML ({' '.join(str(error).split())}). Correct it.") from None
    blocks = (_keys(document).get("nlu") for document in documents)
    for item in (item for block in blocks if isinstance(block, yaml.SequenceNode) for item in block.value):
        intent, examples = map(_keys(item).get, ("intent", "examples"))
        if isinstance(intent, yaml.ScalarNode) and examples:
            yield from (_row(file.name, *one, intent.value) for one in _yaml_examples(file.name, examples))


def _yaml_examples(name: str, examples: yaml.Node) -> Iterator[tuple[int, str]]:
    if isinstance(examples, yaml.ScalarNode):
        if examples.style == ">":
            raise DataError(f"{name}, line {examples.start_mark.line + 1}: > joins the examples. Write `examples: |`.")
        for number, line in enumerate(map(str.strip, examples.value.split("\n")), examples.start_mark.line + 2):
            if line and not line.startswith("#"):
                yield number, _list_item(name, number, line, "-")
        return
    for example in examples.value if isinstance(examples, yaml.SequenceNode) else [examples]:
        if not isinstance(text := _keys(example).get("text", example), yaml.ScalarNode):
            raise DataError(f"{name}, line {example.start_mark.line + 1}: not an example. Write `examples: |` above.")
        yield text.start_mark.line + 1, text.value.strip()


def _keys(node: yaml.Node) -> dict[str, yaml.Node]:
    pairs = node.value if isinstance(node, yaml.MappingNode) else []
    return {str(key.value): value for key, value in pairs}


def _list_item(name: str, number: int, line: str, bullets: str) -> str:
    if line[0] not in bullets:
        raise DataError(f"{name}, line {number}: not an example. Start each with a dash, and keep it on one line.")
    return line[1:].strip()


def _row(name: str, number: int, example: str, intent: str) -> Row:
    text, spans, done = "", [], 0
    for found in _ENTITY.finditer(example):
        text, done = text + example[done : found.start()] + found[1], found.end()
        try:
            described = json.loads(found[3]) if found[3] else {"entity": found[2]}
            labels = [one["entity"] for one in (described if isinstance(described, list) else [described])]
        except ValueError, KeyError, TypeError:
            raise DataError(
                f'{name}, line {number}: {found[0]} names no entity. Write it as [Paris]{{"entity": "city"}}.'
            ) from None
        where = {"start": len(text) - len(found[1]), "end": len(text), "text": found[1]}
        spans += [where | {"label": label} for label in labels]
    return number, [text + example[done:], intent, spans]
