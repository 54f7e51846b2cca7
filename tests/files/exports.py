"""The same annotations, as each labelling tool saves them.

A writer takes pairs of a text and its answer: a label, a list of labels, or a list of (start, end, label).
"""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def delimited(records, separator=","):
    stream = io.StringIO()
    writer = csv.DictWriter(stream, sorted({key for record in records for key in record}), delimiter=separator)
    writer.writeheader()
    for record in records:
        writer.writerow({key: json.dumps(one) if isinstance(one, list | dict) else one for key, one in record.items()})
    return stream.getvalue()


def parquet(records):
    stream = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), stream)
    return stream.getvalue()


def _listed(answer):
    return [answer] if isinstance(answer, str) else answer


def _span_objects(answer):
    return [{"start": start, "end": end, "label": label} for start, end, label in answer]


def _studio_values(text, answer, spans):
    if spans:
        return [{"start": start, "end": end, "text": text[start:end], "labels": [one]} for start, end, one in answer]
    return [{"choices": _listed(answer)}] if answer else []


def studio_annotation(values, question="verdict", **more):
    result = [{"from_name": question, "to_name": "text", "type": "choices", "value": value} for value in values]
    return {"id": 1, "result": result, "was_cancelled": False, "ground_truth": False} | more


def studio_task(text, *annotations, **data):
    return {"id": 1, "annotations": list(annotations), "drafts": [], "predictions": [], "data": {"text": text} | data}


def studio_tasks(rows, spans):
    return [studio_task(text, studio_annotation(_studio_values(text, answer, spans))) for text, answer in rows]


def studio_rows(rows, spans):
    records = []
    for number, (text, answer) in enumerate(rows):
        records.append({"text": text, "id": number, "annotator": 1, "annotation_id": number, "lead_time": 2.5})
        if values := _studio_values(text, answer, spans):
            records[-1]["verdict"] = values if spans else values[0] if len(_listed(answer)) > 1 else _listed(answer)[0]
    return records


def doccano(rows, spans, form=_listed):
    return [{"id": n, "text": text, "label": form(answer), "Comments": []} for n, (text, answer) in enumerate(rows)]


def doccano_relations(rows, spans):
    def entities(answer):
        return [{"id": 1, "label": label, "start_offset": start, "end_offset": end} for start, end, label in answer]

    return [{"id": 1, "text": text, "entities": entities(one), "relations": [], "Comments": []} for text, one in rows]


def prodigy_task(text, answer="accept", **more):
    return {"text": text, "_input_hash": len(text), "_task_hash": 7, "answer": answer} | more


def prodigy(rows, spans):
    def fields(text, answer):
        if not spans:
            return {"_view_id": "choice", "accept": _listed(answer), "options": [{"id": "other", "text": "other"}]}
        tokens = [{"text": text, "start": 0, "end": len(text), "id": 0, "ws": False}]
        return {"_view_id": "ner_manual", "tokens": tokens} | ({"spans": _span_objects(answer)} if answer else {})

    return [prodigy_task(text, **fields(text, answer)) for text, answer in rows]


def argilla_record(text, *values, status="completed"):
    responses = {"verdict": [{"value": value, "user_id": "u"} for value in values]} if values else {}
    suggestions = {"verdict": {"value": "guessed", "score": 0.5, "agent": None}}
    return {"id": "1", "fields": {"text": text}, "suggestions": suggestions, "responses": responses, "status": status}


def argilla_records(rows, spans):
    return [argilla_record(text, _span_objects(answer) if spans else answer) for text, answer in rows]


def argilla_row(text, values, statuses):
    responses = {"verdict.responses": values, "verdict.responses.status": statuses, "verdict.suggestion": "guessed"}
    return {"id": "1", "status": "completed", "text": text} | responses


def argilla_rows(rows, spans):
    return [argilla_row(text, [_span_objects(one) if spans else one], ["submitted"]) for text, one in rows]


def argilla_1(rows, spans):
    more = {"annotation_agent": "u", "status": "Validated"}
    return [
        {"text": text, "annotation": _span_objects(one) if spans else one, **more}
        | ({"tokens": text.split()} if spans else {})
        for text, one in rows
    ]


def _marked(text, answer, spans):
    for start, end, label in reversed(answer if spans else []):
        text = f"{text[:start]}[{text[start:end]}]({label}){text[end:]}"
    return ("inform" if spans else "+".join(_listed(answer))), text


def rasa_yaml(rows, spans):
    blocks = ("- intent: {}\n  examples: |\n    - {}\n".format(*_marked(*row, spans)) for row in rows)
    return 'version: "3.1"\nnlu:\n' + "".join(blocks)


def rasa_markdown(rows, spans):
    return "".join("## intent:{}\n- {}\n\n".format(*_marked(*row, spans)) for row in rows)


def rasa_json(rows, spans):
    examples = [{"text": text, "intent": _marked(text, answer, spans)[0]} for text, answer in rows]
    for example, (text, answer) in zip(examples, rows if spans else [], strict=False):
        if answer:
            example["entities"] = [
                {"start": a, "end": b, "value": text[a:b].upper(), "entity": c} for a, b, c in answer
            ]
    return json.dumps({"rasa_nlu_data": {"common_examples": examples, "entity_synonyms": []}}, indent=2)


def _saved(records, save):
    return lambda rows, spans: save(records(rows, spans))


WRITERS = {
    "label-studio.json": _saved(studio_tasks, json.dumps),
    "label-studio-min.json": _saved(studio_rows, json.dumps),
    "label-studio.csv": _saved(studio_rows, delimited),
    "label-studio.tsv": _saved(studio_rows, lambda records: delimited(records, "\t")),
    "doccano.jsonl": _saved(doccano, json_lines),
    "doccano.csv": lambda rows, spans: delimited(doccano(rows, spans, lambda one: "#".join(_listed(one)))),
    "doccano-relations.jsonl": _saved(doccano_relations, json_lines),
    "prodigy.jsonl": _saved(prodigy, json_lines),
    "argilla.json": _saved(argilla_records, json.dumps),
    "argilla.parquet": _saved(argilla_rows, parquet),
    "argilla-1.parquet": _saved(argilla_1, parquet),
    "rasa.yml": rasa_yaml,
    "rasa.md": rasa_markdown,
    "rasa.json": rasa_json,
}
