"""The command line. Options are described once, in the dataclasses that they fill."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, get_args

from hf_incremental import __version__
from hf_incremental.cli.push_flags import add_push_flags
from hf_incremental.cli.report_flags import add_report_flags
from hf_incremental.config import Decoding, IncrementalConfig
from hf_incremental.read_options import ReadOptions
from hf_incremental.types import Model

type Settings = IncrementalConfig | ReadOptions | Decoding
# Each value of --task, and the task type that it stands for. The Hub's names for them are taken too.
_TASK_TYPES = {
    "classification": (
        "text-classification",
        "image-classification",
        "audio-classification",
        "sequence-classification",
    ),
    "multi-label": ("multi-label-classification",),
    "regression": (),
    "token-classification": ("ner",),
    "causal-lm": ("text-generation",),
    "masked-lm": ("fill-mask",),
    "seq2seq": ("summarization", "translation", "text2text-generation"),
}
TASKS = {name: flag for flag, others in _TASK_TYPES.items() for name in (flag, *others)}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """`training_flags` holds what is left for `TrainingArguments`, which is too slow to import here."""
    parser = argparse.ArgumentParser(
        prog="hf-incremental", description="Teach a model new labels and data without its old training set."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(
        name: str, help: str, reads: bool = True, saves: bool = True, **model: Model
    ) -> argparse.ArgumentParser:
        one = commands.add_parser(name, help=help, description=help, allow_abbrev=False)
        one.add_argument(
            "--model", required=True, metavar="M", help="A folder, or a Hub id with an optional @revision.", **model
        )
        if name not in ("merge", "report", "push"):
            one.add_argument("--base-model", metavar="M", help="An adapter's base model, in place of the one it names.")
        if name == "evaluate":
            one.add_argument(
                "--max-length", type=int, metavar="N", help="Tokens in a language model's row. Longer texts are split."
            )
        if saves:
            one.add_argument(
                "--output",
                required=True,
                metavar="DIR",
                help="Where the checkpoint goes. It may be the model's folder.",
            )
            one.add_argument(
                "--overwrite",
                action="store_true",
                help="Save to DIR even if it holds other files, or a task or an edit that M lacks.",
            )
        if name in ("merge", "forget", "rename"):
            one.add_argument("--note", metavar="TEXT", help="A remark for the history, which the report shows.")
        if reads:
            _add_fields(one.add_argument_group("reading data"), ReadOptions)
        return one

    learn = command("learn", "Learn one task, and save a checkpoint that the next one can start from.")
    learn.epilog = (
        "Every field of TrainingArguments is a flag too, such as --learning-rate (1e-4, or by a chat model's size), "
        "--num-train-epochs (2 to 10, by task and size), "
        "--per-device-train-batch-size (8 to 32, by task), --push-to-hub and --hub-model-id."
    )
    learn.add_argument("--train", required=True, metavar="DATA", help="The new rows.")
    learn.add_argument("--eval", metavar="DATA", help="Rows of old and new labels to score the model on.")
    learn.add_argument(
        "--method",
        choices=["auto", "finetune", "ssfn"],
        default="auto",
        help="'auto' continues a checkpoint by its own method, gives a bare encoder the SSFN head, and fine-tunes "
        "everything else.",
    )
    learn.add_argument(
        "--task",
        choices=TASKS,
        type=lambda name: name.lower().replace("_", "-"),
        metavar="T",
        help=f"One of {', '.join(_TASK_TYPES)}. By default the model's own task, or classification for an encoder.",
    )
    learn.add_argument("--new-head", action="store_true", help="Drop a stock model's labels, such as ImageNet's.")
    learn.add_argument(
        "--lora-rank",
        type=int,
        metavar="R",
        help="Train a new LoRA adapter of this rank, and save that. Needs hf-incremental[lora].",
    )
    learn.add_argument(
        "--load-in-4bit",
        action="store_true",
        help="Quantise an adapter's base model, as QLoRA does. Needs hf-incremental[qlora]. Give it in each task.",
    )

    prepare = command("prepare", "Give a trained model its importance and replay rows, without changing a weight.")
    prepare.add_argument("--data", metavar="OLD", help="A sample of the model's old data, if you have any.")
    for one in (learn, prepare):
        one.add_argument(
            "--unlabeled", metavar="DATA", help="Inputs that the model sees in use. What it makes of them is to stay."
        )
        one.add_argument(
            "--incremental-state", metavar="SOURCE", help="Where the model's state is, if not with it, or 'none'."
        )
        _add_fields(one.add_argument_group("keeping what was learned"), IncrementalConfig)

    predict = command("predict", "Write each row with its prediction and score, as CSV.", saves=False)
    predict.add_argument("--data", required=True, help="The rows, or - for standard input.")
    predict.add_argument("--threshold", type=float, metavar="P", help="Predict no label whose probability is below P.")
    predict.add_argument("--seed", type=int, default=0, metavar="N", help="For a language model that samples.")
    _add_fields(predict.add_argument_group("decoding"), Decoding)
    predict.add_argument("--spans", action="store_true", help="Give a tagger's entities, with their offsets.")
    predict.add_argument(
        "--explain", action="store_true", help="Also give the words that mattered, and the nearest stored examples."
    )
    predict.add_argument(
        "--suggest", type=int, metavar="N", help="Write only the N rows most worth labelling, and group rejected rows."
    )

    calibrate = command("calibrate", "Fit a classifier's probabilities, and a rule that rejects out-of-scope rows.")
    calibrate.add_argument("--data", required=True, metavar="VALID", help="Labelled rows that were not trained on.")
    calibrate.add_argument(
        "--reject", type=float, default=0.05, metavar="X", help="The share of such rows to reject. Default: 0.05."
    )

    export = command(
        "export", "Write a folder that ONNX Runtime serves, without torch. Needs hf-incremental[onnx].", saves=False
    )
    export.add_argument("--output", required=True, metavar="DIR", help="A new or empty folder, or an earlier export.")
    export.add_argument("--int8", action="store_true", help="Quantise the weights, for a smaller and quicker model.")
    export.add_argument("--data", help="Rows on which to compare the export with the checkpoint.")

    evaluate = command("evaluate", "Measure accuracy, F1 or loss on labelled rows.", saves=False)
    evaluate.add_argument("--data", help="The rows. Without them, a chat model's drift from --baseline is measured.")
    evaluate.add_argument("--json", action="store_true", help="Write the figures as JSON.")

    evaluate.add_argument("--baseline", metavar="OLD", help="An earlier model, to compare with on its labels.")
    evaluate.add_argument(
        "--max-drop",
        type=float,
        metavar="X",
        help="Exit with 1 if accuracy on OLD's labels fell by more than X, or a greater share of a chat model's "
        "answers changed.",
    )

    evaluate.add_argument(
        "--max-label-drop", type=float, metavar="X", help="Exit with 1 if any of OLD's labels fell by more than X."
    )

    for one in (predict, evaluate):
        # Scripts may still ask for what is now the only precision.
        one.add_argument("--float32", action="store_true", help=argparse.SUPPRESS)

    add_report_flags(command("report", "Show what each task kept and lost.", reads=False, saves=False))
    add_push_flags(command("push", "Upload a checkpoint to the Hub, in one commit.", reads=False, saves=False))

    merge = command("merge", "Combine SSFN checkpoints into the model of all their rows.", nargs="+", action="extend")
    merge.add_argument("--base", metavar="M", help="The checkpoint that they all continued from.")
    merge.add_argument("--data", help="Rows that include all which several of them have learned or removed since then.")

    what = command("forget", "Remove rows or labels from a checkpoint.").add_mutually_exclusive_group(required=True)
    what.add_argument("--data", help="Rows to remove exactly from an SSFN head.")
    what.add_argument("--label", nargs="+", action="extend", help="Labels to retire.")

    rename = command("rename", "Give a label another name.", reads=False)
    rename.add_argument("--label", required=True, help="Its present name.")
    rename.add_argument("--to", required=True, metavar="NAME", help="Its new name.")
    rename.add_argument("--merge", action="store_true", help="Join it with the label that has that name.")

    arguments, rest = parser.parse_known_args(argv)
    if rest and arguments.command not in ("learn", "prepare"):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    arguments.training_flags = rest
    return arguments


def _add_fields(group: argparse._ActionsContainer, options: type[Settings]) -> None:
    """The flags that `HfArgumentParser` would make, without the import of torch that it costs."""
    for field in fields(options):
        flags = list(dict.fromkeys([f"--{field.name.replace('_', '-')}", f"--{field.name}"]))
        settings: dict[str, Any] = dict(field.metadata) | {"default": field.default}
        if field.default is not None and field.default is not False:
            settings["help"] += " Default: %(default)s."
        if field.type is bool:
            group.add_argument(*flags, type=_boolean, nargs="?", const=True, metavar="true|false", **settings)
            if field.default:
                group.add_argument(
                    f"--no-{flags[0][2:]}",
                    f"--no_{field.name}",
                    dest=field.name,
                    action="store_false",
                    help=f"Turn {flags[0]} off.",
                )
        else:
            group.add_argument(*flags, type=(get_args(field.type) or [field.type])[0], **settings)


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"expected true or false, got {text!r}")
    return text.lower() == "true"


def with_flags(message: str) -> str:
    """A message of the Python interface, with the settings that it names spelled as flags."""
    names = "|".join([*(field.name for field in fields(IncrementalConfig)), "incremental_state", "base", "base_model"])
    names += "|threshold|top_k|spans|explain|suggest|overwrite|merge|" + "|".join(
        field.name for field in fields(Decoding)
    )
    message = message.replace("`dataset`", "--data")
    return re.sub(f"`({names})`", lambda match: "--" + match[1].replace("_", "-"), message)


def filled[Options: Settings](options: type[Options], arguments: argparse.Namespace) -> Options:
    return options(**{field.name: getattr(arguments, field.name) for field in fields(options)})
