"""`hf-incremental report`."""

import argparse
import json
import sys
from pathlib import Path
from typing import TextIO

from hf_incremental.checkpoint.sources import read_manifest
from hf_incremental.errors import IncrementalError
from hf_incremental.evaluation.report.content import Report
from hf_incremental.evaluation.report.page import as_html
from hf_incremental.evaluation.report.text import as_text
from hf_incremental.tasks.traits import traits_named


def run(arguments: argparse.Namespace, results: TextIO) -> None:
    folder = Path(arguments.model)
    # A page gets passed around, and need not tell where the model lay.
    name, manifest = folder.resolve().name if folder.exists() else arguments.model, read_manifest(arguments.model)
    # A regression's outputs have names too.
    report = Report(name, manifest | ({} if traits_named(manifest["task"]).has_labels else {"labels": []}))
    if arguments.html:
        _write(as_html(report), arguments.html)
    text = json.dumps(report.as_json()) if arguments.json else as_text(report)
    encoding = results.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=results)


def _write(page: str, path: Path) -> None:
    try:
        if path.exists() and path.suffix.lower() not in (".html", ".htm"):
            raise IncrementalError(f"{path} exists and is not a page. Give --html a file name such as report.html.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise IncrementalError(f"{path} cannot be written: {error.strerror}. Give --html another place.") from None
    print(f"Wrote {path}", file=sys.stderr)
