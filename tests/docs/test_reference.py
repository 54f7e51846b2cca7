import re

import hf_incremental
from tests.examples.conftest import ROOT


def test_the_reference_lists_every_public_name():
    page = (ROOT / "docs/reference/python.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"^::: hf_incremental\.(\w+)$", page, re.MULTILINE)) == hf_incremental.__all__
