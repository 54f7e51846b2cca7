"""MkDocs hooks. Pages are written to be read in the repository, and these make a site of them."""

import io
import logging
import os
import posixpath
import re
from contextlib import redirect_stdout, suppress
from dataclasses import fields
from pathlib import Path
from unittest.mock import patch

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

from hf_incremental.cli.arguments import parse
from hf_incremental.config import IncrementalConfig

logger = logging.getLogger("mkdocs.hooks")

ROOT = Path(__file__).parents[1]
# Pages of the site that live outside docs/.
OUTSIDE = {
    "index.md": "README.md",
    "examples.md": "examples/README.md",
    "changelog.md": "CHANGELOG.md",
    "contributing.md": "CONTRIBUTING.md",
}
RELATIVE_LINK = re.compile(r"(?P<image>!?)\[(?P<text>[^][]*)\]\((?P<path>[\w./-]+)(?P<anchor>#[^)]*)?\)")


class ExampleSections(griffe.Extension):
    """Griffe reads a section as a Python session only if it is called "Examples"."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for page, source in OUTSIDE.items():
        files.append(File.generated(config, page, abs_src_path=str(ROOT / source)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    markdown = RELATIVE_LINK.sub(lambda link: _site_link(link, page.file.src_uri), markdown)
    generated = {"<!-- help -->": _subcommands, "<!-- config -->": _config_fields}
    return re.sub("|".join(generated), lambda marker: generated[marker[0]](), markdown)


def _site_link(link: re.Match[str], page: str) -> str:
    """A link to a file that the site lacks becomes plain text."""
    folder = posixpath.dirname(OUTSIDE.get(page, f"docs/{page}"))
    target = posixpath.normpath(posixpath.join(folder, link["path"]))
    if not (ROOT / target).exists():
        logger.warning("%s links to %s, which does not exist.", page, target)
        return link["text"]
    in_site = {source: name for name, source in OUTSIDE.items()}.get(target)
    if not in_site and not target.startswith("docs/"):
        return link["text"]
    path = posixpath.relpath(in_site or target.removeprefix("docs/"), posixpath.dirname(page) or ".")
    return f"{link['image']}[{link['text']}]({path}{link['anchor'] or ''})"


def _config_fields() -> str:
    rows = ["| Field | Default | Meaning |", "|---|---|---|"]
    for field in fields(IncrementalConfig):
        choices = ", ".join(f"`{choice!r}`" for choice in field.metadata.get("choices", ()))
        meaning = field.metadata["help"] + f" One of {choices}." * bool(choices)
        rows.append(f"| `{field.name}` | `{field.default!r}` | {meaning} |")
    return "\n".join(rows)


def _subcommands() -> str:
    names = re.findall(r"\{([\w,-]+)\}", _help())[0].split(",")
    return "\n".join(f"### `{name}`\n\n```text\n{_help(name)}```\n" for name in names)


def _help(*subcommand: str) -> str:
    with (
        patch.dict(os.environ, COLUMNS="96", NO_COLOR="1"),
        redirect_stdout(io.StringIO()) as out,
        suppress(SystemExit),
    ):
        parse([*subcommand, "--help"])
    return out.getvalue()
