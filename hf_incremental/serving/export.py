"""Write a checkpoint as a folder that ONNX Runtime and `tokenizers` can serve."""

import json
import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from hf_incremental.backend.first_token import first_token_only
from hf_incremental.checkpoint.layout import HIDDEN
from hf_incremental.checkpoint.reporting import reported
from hf_incremental.checkpoint.wrapping import has_adapter
from hf_incremental.data import Batch
from hf_incremental.data.padding import Padding
from hf_incremental.data.text_format import TextFormat
from hf_incremental.errors import CheckpointError, IncrementalError
from hf_incremental.files.table import Item
from hf_incremental.serving.agreement import Agreement, check_outputs, measure_agreement, probes
from hf_incremental.serving.folder import GRAPH, INSTALL, SEAL, SETTINGS, TOKENIZER, Settings, is_export, seal
from hf_incremental.serving.images import image_settings
from hf_incremental.serving.torch_runtime import ServedModel, TorchRuntime

try:
    import onnx
    from onnxruntime.quantization import quantize_dynamic
    from onnxscript.optimizer import optimize
except ImportError as error:
    raise IncrementalError(f"Exporting needs {error.name}. {INSTALL}") from None

from hf_incremental.serving.onnx_runtime import OnnxRuntime

# The first with attention as one operator.
OPSET = 23
# Of one protobuf message.
MAX_BYTES = 2**31 - 2**26


def check_folder(folder: Path) -> None:
    """It must be new, empty, or an earlier export."""
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"{folder} is a file. Name a folder for the export.")
    if not is_export(str(folder)) and (others := sorted(folder.glob("[!.]*"))):
        raise CheckpointError(f"{folder} is not an export, and holds files, such as {others[0].name}. Name a new one.")


def export(source: TorchRuntime, folder: Path, int8: bool, rows: Sequence[Item] = ()) -> Agreement:
    """Nothing reaches `folder` unless it agrees with `source`, on made-up rows and on `rows` or the stored ones."""
    _check_source(source)
    made_up, learned = probes(source), source.learned_labels()
    is_text, text_format = source.description.modality == "text", TextFormat.of(source.model)
    settings = Settings(
        **asdict(source.description),
        unlearned=[label for label in source.description.labels if source.task.has_labels and label not in learned],
        word_prefix=" " * (getattr(source.processor, "add_prefix_space", None) is False),
        prompt=text_format.prompt,
        lowercase=text_format.lowercase,
        image=None if is_text else image_settings(source.processor),
    )
    texts = {SETTINGS: json.dumps(asdict(settings), indent=1) + "\n"}
    texts |= {TOKENIZER: _tokenizer(source).to_str()} if is_text else {}
    try:
        graph = _traced(source, source.inputs(made_up).batch([0, 1, 2]))
    except torch.onnx.OnnxExporterError as error:
        raise IncrementalError(
            f"torch cannot export a {type(source.model).__name__}: {error.__cause__ or error}\n"
            "`predict` and `Predictor` take its checkpoint."
        ) from None
    onnx.helper.set_model_props(graph, {SEAL: seal(texts[SETTINGS], texts.get(TOKENIZER, ""))})
    with reported(f"Exporting to {folder} failed"), _staged(folder) as stage:
        for name, text in texts.items():
            (stage / name).write_text(text, encoding="utf-8")
        onnx.save(graph, stage / GRAPH)
        check_outputs(source, OnnxRuntime(stage), made_up)
        if int8:
            _quantise(graph, stage / GRAPH)
        return measure_agreement(source, OnnxRuntime(stage), rows, made_up)


def _check_source(source: TorchRuntime) -> None:
    description = source.description
    if not source.task.has_head or description.modality == "audio":
        raise IncrementalError(
            f"Classifiers, regressions and taggers of texts or images can be exported, and this is a "
            f"{description.task} model of {description.modality}. `predict` and `Predictor` take its checkpoint."
        )
    if description.modality == "text" and not hasattr(source.processor, "backend_tokenizer"):
        raise IncrementalError(f"{type(source.processor).__name__} cannot be exported: `tokenizers` cannot run it.")
    if 4 * sum(parameter.numel() for parameter in source.served.parameters()) > MAX_BYTES:
        raise IncrementalError("The model's weights take over 2 GB, which is more than an export can hold.")


def _tokenizer(source: TorchRuntime) -> Tokenizer:
    """With the length limit and the padding that the graph expects."""
    processor, limit = source.processor, source.description.max_tokens
    tokenizer, padding = Tokenizer.from_str(processor.backend_tokenizer.to_str()), Padding.of(source.model, processor)
    tokenizer.enable_truncation(limit, direction=processor.truncation_side) if limit else tokenizer.no_truncation()
    tokenizer.enable_padding(pad_id=padding.token, pad_token=tokenizer.id_to_token(padding.token))
    return tokenizer


class _Positional(nn.Module):
    def __init__(self, served: ServedModel, names: Sequence[str]) -> None:
        super().__init__()
        self.served, self._names = served, names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.served(dict(zip(self._names, inputs, strict=True))).values())


@torch.no_grad()
def _traced(source: TorchRuntime, batch: Batch) -> onnx.ModelProto:
    served = source.served.cpu()
    if has_adapter(source.model):
        source.model.merge_adapter()
    # This first pass also draws an SSFN head's random matrices, which tracing could not.
    outputs = list(served(batch))
    axes = {0: "rows"} | ({1: "tokens"} if "input_ids" in batch else {})
    with _quiet(), (first_token_only(source.model, training=False) or nullcontext)():
        program = torch.onnx.export(
            _Positional(served, list(batch)).eval(),
            tuple(batch.values()),
            dynamic_shapes=((axes,) * len(batch),),
            input_names=list(batch),
            output_names=outputs,
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
        assert program
        # torch's own pass also fuses rotary embeddings, into an operator that fails on more than one row.
        optimize(program.model)
    # The program shares the model's weights until here.
    graph = program.model_proto
    if has_adapter(source.model):
        source.model.unmerge_adapter()
    # The exporter's notes hold stack traces, with this machine's paths.
    for part in (graph.graph, *graph.graph.node, *graph.graph.input, *graph.graph.output, *graph.graph.initializer):
        del part.metadata_props[:]
    del graph.graph.value_info[:]
    return graph


def _quantise(graph: onnx.ModelProto, path: Path) -> None:
    """The output layer and the rejection rule keep their precision: their large weights cancel one another."""
    makers = {name: node for node in graph.graph.node for name in node.output}
    weights = {one.name for one in graph.graph.initializer}
    kept, waiting = set[str](), ["logits"]
    while waiting:
        if (node := makers.get(waiting.pop())) and node.name not in kept:
            kept.add(node.name)
            waiting += [] if node.op_type in ("MatMul", "Gemm") and node.input[1] in weights else node.input
    kept |= {node.name for node in graph.graph.node if any(name.startswith("served.scope.") for name in node.input)}
    with _quiet():
        # With seven bits for a weight, sums cannot overflow on processors that lack VNNI. A Gemm gets a new name.
        excluded = [*kept, *(f"{name}_MatMul" for name in kept)]
        quantize_dynamic(graph, path, ["MatMul"], per_channel=True, reduce_range=True, nodes_to_exclude=excluded)


@contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """Files that go to `folder` if the block ends well. It is left as it was otherwise."""
    nearest = next(one for one in (folder.absolute(), *folder.absolute().parents) if one.exists())
    with tempfile.TemporaryDirectory(prefix=f"{HIDDEN}-export-", dir=nearest) as name:
        yield (stage := Path(name))
        folder.mkdir(parents=True, exist_ok=True)
        for file in (GRAPH, TOKENIZER, SETTINGS):
            if (stage / file).exists():
                (stage / file).replace(folder / file)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter and the quantiser give advice about things that the user has no say in."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
