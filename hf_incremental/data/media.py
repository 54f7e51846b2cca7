"""Images and audio as the bytes that a checkpoint stores, and back to model inputs."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import datasets

from hf_incremental.data.collation import Collation
from hf_incremental.data.encoding import Encoder
from hf_incremental.data.inputs import Record
from hf_incremental.data.padding import Batch, split
from hf_incremental.errors import DataError
from hf_incremental.files import open_image
from hf_incremental.types import DatasetLike, Model, Processor

KINDS = {"image": datasets.Image, "audio": datasets.Audio}


class Media:
    """`column` is where a data set has its images or audio, raw or under a transform, or None."""

    def __init__(self, dataset: DatasetLike, collation: Collation, model: Model, processor: Processor) -> None:
        self._dataset, self._collation, self._model, self._processor = dataset, collation, model, processor
        self._transformed = isinstance(dataset, datasets.Dataset) and dataset.format["type"] == "custom"
        features = dataset.features if self._transformed else {}
        found = [(name, kind) for name, one in features.items() for kind in KINDS if isinstance(one, KINDS[kind])]
        if not found and collation.encoder and not collation.encoder.is_text:
            found, self._transformed = [(collation.encoder.columns[0],) * 2], False
        self.column: str
        self.column, self._kind = found[0] if len(found) == 1 and "input_ids" not in collation.inputs else ("", "")

    def records(self, positions: Sequence[int]) -> list[Record]:
        source = self._dataset
        if isinstance(source, datasets.Dataset) and isinstance(source.features.get(self.column), KINDS[self._kind]):
            cells = source.with_format("arrow", columns=[self.column])[list(positions)][self.column].to_pylist()
        else:
            cells = [source[position][self.column] for position in positions]
        return [{self._kind: _content(cell)} for cell in cells]

    def inputs(self, kind: str, contents: Sequence[bytes]) -> list[Batch]:
        """Stored rows go the way that the new ones do: through the data set's transform, or else the processor."""
        cells = [{"bytes": content, "path": None} for content in contents]
        if not (self._transformed and kind == self._kind):
            if self._processor is None:
                raise DataError(f"The checkpoint's replay rows hold {kind} files. Pass the `processing_class`.")
            return split(Encoder(self._model, self._processor, (kind,))([{kind: cell} for cell in cells]))
        # The transform may read other columns, which the first new row lends.
        columns = self._dataset.with_format("arrow")[[0] * len(cells)].to_pydict() | {self.column: cells}
        rows = datasets.Dataset.from_dict(columns, self._dataset.features)
        rows.set_transform(self._dataset.format["format_kwargs"]["transform"], self._dataset.format["columns"])
        return split(self._collation.model_inputs(rows.__getitems__(list(range(len(cells))))))


def _content(cell: Any) -> bytes:
    """A path would mean nothing on another machine."""
    if isinstance(cell, Mapping):
        try:
            return cell.get("bytes") or Path(cell["path"]).read_bytes()
        except OSError as error:
            raise DataError(f"{cell['path']} cannot be read: {error.strerror}. Replace or remove it.") from None
    file = io.BytesIO()
    open_image(cell).save(file, "PNG")
    return file.getvalue()
