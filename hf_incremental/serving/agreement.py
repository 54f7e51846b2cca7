"""Compare an export with its checkpoint, from raw inputs to answers."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from PIL import Image

from hf_incremental.errors import IncrementalError
from hf_incremental.files.table import Item
from hf_incremental.serving.decoders import Options
from hf_incremental.serving.predictor import CHUNK_ROWS, decoder_of
from hf_incremental.serving.runtime import Runtime
from hf_incremental.serving.torch_runtime import TorchRuntime

# Of an output's range. torchvision and Pillow resize a little differently.
TOLERANCE = {"text": 2e-3, "image": 5e-2}
# Rounding to int8 changes about one answer in a hundred. A model that it has broken changes most.
LEAST_AGREEMENT, MOST_SCORE_CHANGE, MOST_NUMBER_CHANGE = 0.95, 0.1, 0.02
# Made-up rows are close calls far more often.
LEAST_MADE_UP_AGREEMENT = 0.5
MAX_STORED_ROWS, MAX_LABEL_ROWS = 500, 100


@dataclass(frozen=True)
class Agreement:
    rows: int
    kind: str
    same: float | None
    """The share of equal answers: of rows, or of a tagger's words. Numbers have none."""
    change: float
    """The mean change of a score, or of a number as a share of the largest."""

    def __str__(self) -> str:
        rows = f"On {self.rows:,} {self.kind} rows"
        if self.same is None:
            return f"{rows}, its numbers differ from the checkpoint's by {self.change:.2%} of the largest, on average."
        return f"{rows}, {self.same:.2%} of its answers are the checkpoint's, and scores differ by {self.change:.4f}."


def probes(source: TorchRuntime) -> list[Item]:
    """Made-up rows of many sizes, so that a graph which only fits the traced size is found out."""
    chance, description = random.Random(0), source.description
    if description.modality == "image":
        patches = (Image.frombytes("RGB", (4, 4), chance.randbytes(48)) for _ in range(9))
        sizes = ((chance.randint(20, 500), chance.randint(20, 500)) for _ in range(9))
        return [{"image": one.resize(size)} for one, size in zip(patches, sizes, strict=True)]
    words = source.processor.decode(chance.choices(range(len(source.processor)), k=2000), skip_special_tokens=True)
    lengths = (9, 5, 3, 1, 2, 14, 30, 70, min(description.max_tokens or 0, 1024) + 9)
    texts = [" ".join(chance.choices(words.split(), k=length)) for length in lengths]
    texts += ["Où est Zoë's café, 東京?", *(re.sub("[_-]", " ", one) for one in description.labels[:MAX_LABEL_ROWS])]
    return [
        {"tokens": text.split()} if decoder_of(source).reads_words else {"text": text} for text in texts if text.strip()
    ]


def check_outputs(source: TorchRuntime, exported: Runtime, made_up: Sequence[Item]) -> None:
    """Before any rounding to int8, all outputs must be the checkpoint's."""
    groups = [made_up, made_up[3:4]]
    if "text" in made_up[0]:
        groups.append([one | {"text_pair": other["text"]} for one, other in pairwise(made_up[:5])])
    for items in groups:
        theirs, ours = source.run(items), exported.run(items)
        for name in ("logits", "in_scope"):
            # An exported tagger's rows end in padding.
            pairs = [
                (one.ravel(), other.ravel()[: one.size])
                for one, other in zip(getattr(theirs, name), getattr(ours, name), strict=True)
            ]
            limit = TOLERANCE[source.description.modality] * max((np.abs(one).max() for one, _ in pairs), default=0)
            if not all(one.size == other.size and np.abs(one - other).max() <= limit + 1e-5 for one, other in pairs):
                raise IncrementalError(f"The export's {name} are not the checkpoint's, so nothing was written.")


def measure_agreement(
    source: TorchRuntime, exported: Runtime, given: Sequence[Item], made_up: Sequence[Item]
) -> Agreement:
    """On the most real rows that there are. Too little is refused."""
    stored = [] if given else [item for item, _ in source.stored_rows()]
    stored = [item for item in stored[:: 1 + len(stored) // MAX_STORED_ROWS] if len(item) == len(stored[0])]
    kind, items = ("given", given) if given else ("stored", stored) if stored else ("made-up", made_up)
    same, changes, largest = list[bool](), list[float](), 1e-30
    decoders = decoder_of(source), decoder_of(exported)
    for start in range(0, len(items), CHUNK_ROWS):
        chunk = items[start : start + CHUNK_ROWS]
        for theirs, ours in zip(*(one.predict(chunk, Options()) for one in decoders), strict=True):
            same += decoders[0].same_answers(theirs, ours)
            one, other = (np.ravel(row["label"] if row["score"] is None else row["score"]) for row in (theirs, ours))
            changes += np.abs(one - other).tolist() if len(one) == len(other) else []
            largest = np.abs(one).max(initial=largest)
    change = float(np.mean(changes or [0]))
    found = Agreement(len(items), kind, float(np.mean(same)) if same else None, change if same else change / largest)
    least = LEAST_MADE_UP_AGREEMENT if kind == "made-up" else LEAST_AGREEMENT
    most = MOST_NUMBER_CHANGE if found.same is None else MOST_SCORE_CHANGE
    if not (found.change <= most and (found.same is None or found.same >= least)):
        raise IncrementalError(
            f"The export disagrees with the checkpoint, so nothing was written. {found} Leave out --int8, or compare "
            "them on typical rows with --data."
        )
    return found
