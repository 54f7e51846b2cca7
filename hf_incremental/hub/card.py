"""The model card: Hub metadata, and a text filled in from the manifest."""

import json
import re
from importlib.resources import files
from typing import Any

import yaml
from huggingface_hub.repocard import REGEX_YAML_BLOCK
from jinja2 import Environment, StrictUndefined

from hf_incremental.checkpoint.layout import as_object, is_hub_id
from hf_incremental.evaluation.transfer import MEASURES, accuracy_matrix, main_measure, measure_of, transfer_metrics
from hf_incremental.hub.edits import with_edits
from hf_incremental.hub.upload import Upload
from hf_incremental.tasks.traits import traits_named

LISTED_LABELS = 500


def model_card(upload: Upload, name: str, earlier: list[str], metadata: dict[str, Any], tag: str | None) -> str:
    """The card of the repository `name`. What people added to the `earlier` cards stays, and the first of them wins."""
    base = upload.base_model if is_hub_id(upload.base_model) and upload.base_model != name else None
    pipeline = _pipeline(upload)
    data = {
        "library_name": "peft" if upload.is_adapter else "transformers",
        "pipeline_tag": pipeline,
        "base_model": base,
    }
    tags = ["hf-incremental", "continual-learning", *(["ssfn"] if upload.manifest["method"] == "ssfn" else [])]
    cards = [_split(text) for text in earlier if text.strip()]
    for given in [*(front for front, _ in reversed(cards)), metadata]:
        data |= given
        tags += [given["tags"]] if isinstance(given.get("tags"), str) else given.get("tags") or []
    # Other tools write a folder there, which the Hub refuses.
    if isinstance(data["base_model"], str) and not is_hub_id(data["base_model"]):
        data["base_model"] = base
    front = {key: value for key, value in data.items() if value is not None} | {"tags": list(dict.fromkeys(tags))}
    text = with_edits(_generated(upload, name, base, pipeline, tag), [text for _, text in cards])
    return f"---\n{yaml.safe_dump(front, sort_keys=False, allow_unicode=True)}---\n\n{text}"


def as_text(value: Any) -> str:
    """Markdown that shows `value` as it is, also in a table, whatever markup it holds."""
    text = "".join(one if one.isprintable() else one.encode("unicode_escape").decode() for one in str(value))
    if re.fullmatch(r"[\w .,/+-]+", text):
        return f"`{text}`"
    return "<code>" + "".join(one if one.isalnum() or one == " " else f"&#{ord(one)};" for one in text) + "</code>"


def _split(card: str) -> tuple[dict[str, Any], str]:
    block = REGEX_YAML_BLOCK.search(card)
    return (as_object(yaml.safe_load(block[2])), card[block.end() :]) if block else ({}, card)


def _pipeline(upload: Upload) -> str | None:
    processors = [file for name, file in upload.files.items() if name.endswith("processor_config.json")]
    described = " ".join(key for file in processors if isinstance(file, bytes) for key in json.loads(file))
    kind = "image" if "image_processor" in described else "audio" if "feature_extractor" in described else "text"
    pipeline = traits_named(upload.manifest["task"]).pipeline
    return pipeline and pipeline.format(kind)


def _generated(upload: Upload, name: str, base: str | None, pipeline: str | None, tag: str | None) -> str:
    manifest, task_type = upload.manifest, traits_named(upload.manifest["task"])
    history, measure = manifest["tasks"], measure_of(manifest["tasks"])
    matrix = accuracy_matrix(history)

    def figure(value: float | None, loss: bool = measure == "loss") -> str:
        return "–" if value is None else f"{value:.4g}" if loss else f"{value:.1%}"

    def overall(task: dict[str, Any]) -> str:
        measured = task.get("evaluation", {})
        key = main_measure(measured)
        return f"{MEASURES[key]} {figure(measured[key], key == 'loss')} on {measured['rows']:,} rows" if key else "–"

    environment = Environment(undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"text": as_text, "figure": figure, "overall": overall, "count": "{:,}".format}
    template = environment.from_string(files(__package__).joinpath("card_template.md").read_text(encoding="utf-8"))
    return template.render(
        name=name,
        tag=tag,
        base=base,
        pipeline=pipeline,
        adapter=upload.is_adapter,
        ssfn=manifest["method"] == "ssfn",
        task=manifest["task"],
        pipeline_options=task_type.pipeline_options,
        labels=manifest["labels"] if task_type.has_labels else [],
        listed=LISTED_LABELS,
        history=history,
        measure=MEASURES.get(measure or "", ""),
        # A column for each task would outgrow the page, so each task's first and latest score stand for its column.
        scores=[
            (task, matrix.get(task, {}).get(task), matrix.get(len(history), {}).get(task))
            for task in sorted({int(task) for row in matrix.values() for task in row})
        ],
        figures={key.replace("f1", "F1"): value for key, value in transfer_metrics(history).items()},
        rows=upload.has_rows,
        withheld=bool(history and history[-1].get("replay_rows")),
        settings={key: value for key, value in manifest["settings"].items() if value is not None and key != "hub_rows"},
    )
