"""The report as one HTML page, which loads nothing and runs nothing."""

from itertools import takewhile

import jinja2

from hf_incremental.evaluation.report.characters import visible
from hf_incremental.evaluation.report.charts import curves, scale_of, timeline
from hf_incremental.evaluation.report.content import Report
from hf_incremental.evaluation.report.overview import DRIFT_COLUMNS, LABEL_COLUMNS, drift_table, label_table


def as_html(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    scale, shutoff = scale_of(report), report.shutoff()
    layers = (shutoff or {}).get("layers") or {}
    levels = zip(*(name.split(".")[:-1] for name in layers), strict=False)
    shared = takewhile(lambda parts: len(set(parts)) == 1, levels)
    return environment.get_template("page.html").render(
        report=report,
        scale=scale,
        curves=curves(report, scale),
        timeline=timeline(report),
        label_columns=LABEL_COLUMNS,
        label_rows=label_table(report.label_counts),
        drift_columns=DRIFT_COLUMNS,
        drift_rows=drift_table(report.drift() or {}),
        shutoff=shutoff,
        layers=layers,
        prefix="".join(f"{parts[0]}." for parts in shared),
    )


def _as_text(value: object) -> object:
    """What the templates' own macros return is markup, and stays so."""
    return visible(value) if type(value) is str else value
